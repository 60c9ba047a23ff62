//! Places shapes in rows from top to bottom, so that no arrow crosses a shape.

use std::collections::{BTreeSet, HashMap};

use super::figure::Figure;

const GAP: f64 = 28.0;
const ROW_GAP: f64 = 40.0;
const SWEEPS: usize = 8;

/// A shape, or a place where the arrows of one pass a row.
#[derive(Clone, Default)]
pub(super) struct Cell {
    /// Its middle.
    pub(super) x: f64,
    pub(super) y: f64,
    pub(super) width: f64,
    pub(super) height: f64,
    /// Half the height of its row.
    pub(super) reach: f64,
    row: usize,
}

pub(super) struct Layout {
    /// The figure's shapes come first.
    pub(super) cells: Vec<Cell>,
    /// From a cell to one in the next row, and whether data flows.
    pub(super) links: BTreeSet<(usize, usize, bool)>,
}

impl Layout {
    pub(super) fn new(figure: &Figure, sizes: impl Iterator<Item = (f64, f64)>) -> Self {
        let mut cells: Vec<_> =
            sizes.map(|(width, height)| Cell { width, height, ..Cell::default() }).collect();
        for &(from, to) in figure.arrows.keys() {
            cells[to].row = cells[to].row.max(cells[from].row + 1);
        }
        // Arrows from one shape share their way down.
        let (mut passes, mut links) = (HashMap::new(), BTreeSet::new());
        for (&(from, to), &flows) in &figure.arrows {
            let mut last = from;
            for row in cells[from].row + 1..cells[to].row {
                let pass = *passes.entry((from, row, flows)).or_insert_with(|| {
                    cells.push(Cell { row, ..Cell::default() });
                    cells.len() - 1
                });
                links.insert((std::mem::replace(&mut last, pass), pass, flows));
            }
            links.insert((last, to, flows));
        }
        let mut layout = Self { cells, links };
        layout.arrange();
        layout
    }

    fn arrange(&mut self) {
        let Self { cells, links } = self;
        let mut rows = vec![Vec::new(); cells.iter().map(|cell| cell.row + 1).max().unwrap_or(0)];
        cells.iter().enumerate().for_each(|(id, cell)| rows[cell.row].push(id));
        let (mut above, mut below) = (vec![Vec::new(); cells.len()], vec![Vec::new(); cells.len()]);
        for &(from, to, _) in &*links {
            above[to].push(from);
            below[from].push(to);
        }
        for _ in 0..SWEEPS {
            rows.iter_mut().rev().for_each(|row| settle(cells, row, &below));
            rows.iter_mut().for_each(|row| settle(cells, row, &above));
        }

        let left = cells.iter().map(|cell| cell.x - cell.width / 2.0).fold(f64::MAX, f64::min);
        let mut top = 0.0;
        for row in rows {
            let reach = row.iter().map(|&id| cells[id].height / 2.0).fold(0.0, f64::max);
            for id in row {
                cells[id] = Cell { x: cells[id].x - left, y: top + reach, reach, ..cells[id] };
            }
            top += 2.0 * reach + ROW_GAP;
        }
    }
}

/// Moves each cell of a row towards its `neighbours`, as far as the others leave room.
fn settle(cells: &mut [Cell], row: &mut [usize], neighbours: &[Vec<usize>]) {
    for &id in row.iter().filter(|&&id| !neighbours[id].is_empty()) {
        cells[id].x =
            neighbours[id].iter().map(|&it| cells[it].x).sum::<f64>() / neighbours[id].len() as f64;
    }
    row.sort_by(|&a, &b| cells[a].x.total_cmp(&cells[b].x));
    let (mut free, mut pushed) = (f64::MIN, 0.0);
    for &id in &*row {
        let cell = &mut cells[id];
        let x = cell.x.max(free + cell.width / 2.0);
        pushed += x - std::mem::replace(&mut cell.x, x);
        free = x + cell.width / 2.0 + GAP;
    }
    row.iter().for_each(|&id| cells[id].x -= pushed / row.len() as f64);
}
