//! The boxes and arrows that every kind of picture shows.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use super::{NodeOutline, Outline};
use crate::{Port, Type};

pub(super) struct Figure {
    pub(super) title: String,
    /// An arrow goes to a later shape.
    pub(super) shapes: Vec<Shape>,
    /// From and to, and whether any data flows.
    pub(super) arrows: BTreeMap<(usize, usize), bool>,
}

pub(super) struct Shape {
    /// The first is the name. None holds a control character.
    pub(super) lines: Vec<String>,
    pub(super) is_node: bool,
    pub(super) colour: String,
}

impl Figure {
    pub(super) fn new(outline: &Outline) -> Self {
        let mut figure =
            Self { title: printable(&outline.name), shapes: Vec::new(), arrows: BTreeMap::new() };
        let mut origins = HashMap::new();
        for port in outline.inputs.iter().chain(&outline.constants) {
            origins.insert(port.name(), figure.add_port(port));
        }
        let total = outline.nodes.iter().filter_map(|node| node.time).sum();
        let mut emitters = HashMap::<_, Vec<_>>::new();
        for node in &outline.nodes {
            let to = figure.add_node(node, total);
            node.emits.iter().for_each(|channel| emitters.entry(&**channel).or_default().push(to));
            let waited = node.after.iter().chain(node.conditions.iter().map(|(value, _)| value));
            let edges = waited.map(|it| (it, false)).chain(node.inputs.iter().map(|it| (it, true)));
            figure
                .arrows
                .extend(edges.filter_map(|(it, flows)| Some(((*origins.get(&**it)?, to), flows))));
            origins.extend(node.outputs.iter().map(|port| (port.name(), to)));
        }
        for channel in &outline.channels {
            let to = figure.add_port(channel);
            figure.arrows.extend(
                emitters.get(channel.name()).into_iter().flatten().map(|&from| ((from, to), true)),
            );
        }
        for (port, value) in outline.outputs.iter().zip(&outline.returned) {
            let to = figure.add_port(port);
            figure.arrows.extend(origins.get(&**value).map(|&from| ((from, to), true)));
        }
        figure
    }

    fn add_port(&mut self, port: &Port) -> usize {
        self.add(vec![port.name().into(), describe(port.ty())], false, "#eef1f5".into())
    }

    fn add_node(&mut self, node: &NodeOutline, total: Duration) -> usize {
        let mut lines = vec![node.name.clone()];
        // A model's label is its path.
        let program = node.program.label().rsplit(['/', '\\']).next().unwrap_or_default();
        lines.push(match node.devices.join(", ").as_str() {
            "" => program.into(),
            devices => format!("{program} on {devices}"),
        });
        let condition = |(value, is): &(String, bool)| {
            format!("{} {value}", if *is { "when" } else { "unless" })
        };
        lines.extend(node.conditions.iter().map(condition));
        lines.extend(node.notes.iter().cloned());
        lines.extend(node.outputs.iter().map(
            |port| match port.name().get(node.name.len() + 1..) {
                Some(own) => format!("{own}: {}", describe(port.ty())),
                None => describe(port.ty()),
            },
        ));
        let share = node.time.map(|time| time.div_duration_f64(total.max(Duration::from_nanos(1))));
        lines.extend(
            node.time.zip(share).map(|(time, share)| format!("{time:.1?}, {:.0}%", 100.0 * share)),
        );
        // From white to orange.
        let fade = |by: f64| 255 - (by * share.unwrap_or(0.0)) as u8;
        self.add(lines, true, format!("#ff{:02x}{:02x}", fade(60.0), fade(125.0)))
    }

    fn add(&mut self, lines: Vec<String>, is_node: bool, colour: String) -> usize {
        let lines = lines.iter().map(|line| printable(line)).collect();
        self.shapes.push(Shape { lines, is_node, colour });
        self.shapes.len() - 1
    }
}

/// A Rust type loses the paths of its modules, which would make its box several times as wide.
fn describe(ty: &Type) -> String {
    let full = ty.to_string();
    if let Type::Tensor(_) = ty {
        return full;
    }
    let mut parts: Vec<_> = full.trim_start_matches("a Rust value of type ").split("::").collect();
    let last = parts.pop();
    let without_module =
        |part| str::trim_end_matches(part, |it: char| it.is_alphanumeric() || it == '_');
    parts.into_iter().map(without_module).chain(last).collect()
}

/// XML has no way to write most control characters, nor the last two of a plane.
fn printable(text: &str) -> String {
    let show = |char: char| match char.is_control() || matches!(char, '\u{fffe}' | '\u{ffff}') {
        true => char.escape_default().to_string(),
        false => char.into(),
    };
    text.chars().map(show).collect()
}

#[test]
fn a_rust_type_is_shown_without_its_modules() {
    assert_eq!(describe(&Type::of::<Vec<(String, Option<u8>)>>()), "Vec<(String, Option<u8>)>");
}
