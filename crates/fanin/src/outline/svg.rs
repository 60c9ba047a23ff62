//! A picture that needs no other program.

use super::figure::{Figure, Shape};
use super::layout::{Cell, Layout};

/// Of a monospaced font of 12 pixels.
const CHARACTER: f64 = 7.3;
const LINE: f64 = 16.0;
const PADDING: f64 = 10.0;
const INK: &str = "#47505c";

pub(super) fn draw(figure: &Figure) -> String {
    let layout = Layout::new(figure, figure.shapes.iter().map(size));
    let extent =
        |end: fn(&Cell) -> f64| layout.cells.iter().map(end).fold(0.0, f64::max) + 2.0 * PADDING;
    let (width, height) = (extent(|it| it.x + it.width / 2.0), extent(|it| it.y + it.reach));
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0}" height="{height:.0}" viewBox="0 0 {width:.0} {height:.0}" font-family="monospace" font-size="12" text-anchor="middle">
<title>{}</title>
<defs><marker id="tip" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="7" markerHeight="7" orient="auto"><path d="M0 0L8 4L0 8z" fill="{INK}"/></marker></defs>
<rect width="100%" height="100%" fill="white"/>
<g transform="translate({PADDING} {PADDING})">
"#,
        escape(&figure.title)
    );
    for &(from, to, flows) in &layout.links {
        svg += &link(&layout.cells[from], &layout.cells[to], flows);
    }
    svg.extend(figure.shapes.iter().zip(&layout.cells).map(|(shape, cell)| boxed(shape, cell)));
    svg + "</g>\n</svg>\n"
}

fn size(shape: &Shape) -> (f64, f64) {
    // East Asian scripts and emoji are twice as wide.
    let columns =
        |line: &String| line.chars().map(|char| 1 + usize::from(char >= '\u{2e80}')).sum();
    let columns: usize = shape.lines.iter().map(columns).max().unwrap_or(0);
    (columns as f64 * CHARACTER + 2.0 * PADDING, shape.lines.len() as f64 * LINE + PADDING)
}

/// Straight within the two rows, and curved between them.
fn link(from: &Cell, to: &Cell, flows: bool) -> String {
    let towards = |own: &Cell, other: &Cell| {
        own.x + ((other.x - own.x) / 2.0).clamp(-own.width / 3.0, own.width / 3.0)
    };
    let (x0, x1) = (towards(from, to), towards(to, from));
    let (start, end) = (from.y + from.height / 2.0, to.y - to.height / 2.0);
    let (y0, y1) = (from.y + from.reach, to.y - to.reach - 7.0);
    let middle = y0.midpoint(y1);
    let tip = if to.width > 0.0 { r#" marker-end="url(#tip)""# } else { "" };
    let dashes = if flows { "" } else { r#" stroke-dasharray="4 3""# };
    format!(
        "<path d=\"M{x0:.1} {start:.1}V{y0:.1}C{x0:.1} {middle:.1} {x1:.1} {middle:.1} {x1:.1} {y1:.1}V{end:.1}\" \
         fill=\"none\" stroke=\"{INK}\"{tip}{dashes}/>\n"
    )
}

fn boxed(
    Shape { lines, is_node, colour }: &Shape,
    &Cell { x, y, width, height, .. }: &Cell,
) -> String {
    let (left, top, radius) = (x - width / 2.0, y - height / 2.0, if *is_node { 3 } else { 16 });
    let mut svg = format!(
        "<rect x=\"{left:.1}\" y=\"{top:.1}\" width=\"{width:.1}\" height=\"{height:.1}\" rx=\"{radius}\" \
         fill=\"{colour}\" stroke=\"{INK}\"/>\n"
    );
    for (index, line) in lines.iter().enumerate() {
        let (y, weight) = (
            top + 1.0 + LINE * (index + 1) as f64,
            if index == 0 { r#" font-weight="bold""# } else { "" },
        );
        svg += &format!("<text x=\"{x:.1}\" y=\"{y:.1}\"{weight}>{}</text>\n", escape(line));
    }
    svg
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
