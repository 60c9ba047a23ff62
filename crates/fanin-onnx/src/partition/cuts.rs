//! Chooses which operators go together.

use std::ops::Range;

use anyhow::{Context, bail, ensure};

use super::layout::{Layout, Needs};
use super::strategy::{Devices, Rule, Strategy};

// What a cut's flaws cost, as shares of one part's work that it is worth being out of balance by.
const BROKEN_FUSION: f64 = 0.25;
const EACH_VALUE: f64 = 0.01;
/// Operations that a device could do while one byte crosses to another.
const OPERATIONS_PER_BYTE: f64 = 50.0;

/// The operators of one part, in order, without the copied ones.
pub(super) struct Piece {
    pub(super) operators: Vec<usize>,
    pub(super) device: Option<String>,
}

pub(super) fn choose(
    layout: &Layout<'_>,
    strategy: &Strategy<'_>,
    devices: &Devices,
) -> anyhow::Result<Vec<Piece>> {
    let (whole, limit) = (0..layout.line.len(), strategy.memory_limit);
    let balanced = |span, count, device: Option<&String>| {
        let bounds = balance(layout, span, count, limit)?;
        let piece = |pair: &[usize]| Piece {
            operators: layout.line[pair[0]..pair[1]].to_vec(),
            device: device.cloned(),
        };
        anyhow::Ok(bounds.windows(2).map(piece).collect::<Vec<_>>())
    };
    match &strategy.rule {
        Rule::Parts(count) => balanced(whole, Some(*count), None),
        Rule::Fewest => balanced(whole, None, None),
        Rule::At(tensors) => at_tensors(layout, tensors),
        Rule::BySupport(_) => {
            let spans = by_support(layout, devices)?.into_iter();
            let pieces =
                spans.map(|(span, device)| balanced(span, None, Some(&devices.names[device])));
            Ok(pieces.collect::<anyhow::Result<Vec<_>>>()?.into_iter().flatten().collect())
        }
    }
}

/// The ends of `span`, and the positions between them that may be cut.
fn boundaries(layout: &Layout<'_>, span: Range<usize>) -> Vec<usize> {
    let inner = (span.start + 1..span.end).filter(|&position| layout.cuts[position].untyped == 0);
    [span.start].into_iter().chain(inner).chain([span.end]).collect()
}

/// The positions that cut `span` into `count` parts, or the fewest that fit, with its ends.
fn balance(
    layout: &Layout<'_>,
    span: Range<usize>,
    count: Option<usize>,
    limit: Option<u64>,
) -> anyhow::Result<Vec<usize>> {
    let places = boundaries(layout, span.clone());
    let last = places.len() - 1;
    // How many of the stretches between places fit in one part, taken in the order given.
    let fitting = |stretches: &mut dyn ExactSizeIterator<Item = usize>| {
        let Some(limit) = limit else { return stretches.len() };
        let mut needs = Needs::new(layout);
        let fits = |&stretch: &usize| {
            let operators = &layout.line[places[stretch]..places[stretch + 1]];
            operators.iter().for_each(|&index| needs.add_operator(index));
            needs.bytes <= limit
        };
        stretches.take_while(fits).count()
    };

    // `earliest[k]` is the first place from which the rest fits in `k` parts.
    let mut earliest = vec![last];
    while let Some(&end @ 1..) = earliest.last() {
        match fitting(&mut (0..end).rev()) {
            0 => bail!(too_large(layout, places[end - 1]..places[end], limit)),
            stretches => earliest.push(end - stretches),
        }
    }
    let (fewest, operators) = (earliest.len() - 1, span.len());
    let count = count.unwrap_or(fewest);
    ensure!(count > 0, "it cannot be cut into 0 parts");
    ensure!(
        count <= operators.max(1),
        "it cannot be cut into {count} parts: it has {operators} operators that depend on its inputs"
    );
    ensure!(
        count <= last,
        "it can be cut into {last} parts at most, not {count}: the other cuts cross values of unknown type"
    );
    ensure!(
        count >= fewest,
        "it needs {fewest} parts of at most {} bytes, not {count}",
        limit.unwrap_or(0)
    );

    let cut_at = |place: usize| layout.cuts[places[place]];
    let mut chosen = vec![0];
    for after in (1..count).rev() {
        let start = chosen[chosen.len() - 1];
        let share = (cut_at(last).cost_before - cut_at(start).cost_before) / (after + 1) as f64;
        let flaws = |place: usize| {
            let cut = cut_at(place);
            let imbalance = (cut.cost_before - cut_at(start).cost_before - share).abs();
            (imbalance + OPERATIONS_PER_BYTE * cut.bytes) / share
                + EACH_VALUE * cut.values as f64
                + BROKEN_FUSION * cut.fusable as f64
        };
        let first = earliest.get(after).copied().unwrap_or(0).max(start + 1);
        let farthest = (start + fitting(&mut (start..last))).min(last - after);
        let best = (first..=farthest).min_by(|&a, &b| flaws(a).total_cmp(&flaws(b)));
        chosen.push(best.context("no cut fits the memory limit")?);
    }
    chosen.push(last);
    Ok(chosen.into_iter().map(|place| places[place]).collect())
}

fn too_large(layout: &Layout<'_>, span: Range<usize>, limit: Option<u64>) -> String {
    let mut needs = Needs::new(layout);
    layout.line[span.clone()].iter().for_each(|&index| needs.add_operator(index));
    let (operator, limit) = (layout.operator(layout.line[span.start]), limit.unwrap_or(0));
    format!(
        "{operator} needs {} bytes of weights in one part, over the limit of {limit}",
        needs.bytes
    )
}

/// Spans of the line, each with the first device that runs all of it.
fn by_support(
    layout: &Layout<'_>,
    devices: &Devices,
) -> anyhow::Result<Vec<(Range<usize>, usize)>> {
    let mut spans: Vec<(Range<usize>, usize)> = Vec::new();
    for pair in boundaries(layout, 0..layout.line.len()).windows(2) {
        let operators = &layout.line[pair[0]..pair[1]];
        let runs_all = |&device: &usize| operators.iter().all(|&index| devices.runs(device, index));
        let device = (0..devices.names.len()).find(runs_all).with_context(|| {
            let [first, last] = [pair[0], pair[1] - 1].map(|at| layout.operator(layout.line[at]));
            format!("no one device runs all from {first} to {last}, and values of unknown type join them")
        })?;
        match spans.last_mut() {
            Some((span, same)) if *same == device => span.end = pair[1],
            _ => spans.push((pair[0]..pair[1], device)),
        }
    }
    Ok(spans)
}

fn at_tensors(layout: &Layout<'_>, tensors: &[String]) -> anyhow::Result<Vec<Piece>> {
    let producer = |name: &String| {
        let index =
            layout.flow.producer.get(name.as_str()).filter(|&&index| !layout.is_copied[index]);
        index.copied().with_context(|| format!("it computes no tensor {name:?} from its inputs"))
    };
    let mut ends = tensors.iter().map(producer).collect::<anyhow::Result<Vec<_>>>()?;
    ends.sort_unstable();
    ends.dedup();

    // An operator goes to the first part that needs it. Parents come first, so one pass back does it.
    let mut part_of = vec![ends.len(); layout.is_copied.len()];
    ends.iter().enumerate().for_each(|(part, &index)| part_of[index] = part);
    for &index in layout.line.iter().rev() {
        layout
            .flow
            .parents(index)
            .for_each(|parent| part_of[parent] = part_of[parent].min(part_of[index]));
    }
    let mut pieces: Vec<_> =
        (0..=ends.len()).map(|_| Piece { operators: Vec::new(), device: None }).collect();
    layout.line.iter().for_each(|&index| pieces[part_of[index]].operators.push(index));
    if let Some(&end) = ends.last().filter(|_| pieces[ends.len()].operators.is_empty()) {
        bail!("nothing is left after {}", layout.operator(end));
    }
    Ok(pieces)
}
