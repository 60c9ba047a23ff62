//! Pictures that another program lays out. Names appear only in labels, never as identifiers.

use super::figure::{Figure, Shape};

pub(super) fn dot(figure: &Figure) -> String {
    // Graphviz also reads entities in labels.
    let escape =
        |text: &String| text.replace('\\', r"\\").replace('"', "\\\"").replace('&', "&amp;");
    let mut text = format!("digraph \"{}\" {{\n", escape(&figure.title));
    text += "  node [shape=box, fontname=\"Helvetica\", fontsize=11];\n";
    for (id, Shape { lines, is_node, colour }) in figure.shapes.iter().enumerate() {
        let label = lines.iter().map(escape).collect::<Vec<_>>().join(r"\n");
        let style = if *is_node { "filled" } else { "filled,rounded" };
        text +=
            &format!("  n{id} [label=\"{label}\", style=\"{style}\", fillcolor=\"{colour}\"];\n");
    }
    for (&(from, to), &flows) in &figure.arrows {
        text += &format!("  n{from} -> n{to}{};\n", if flows { "" } else { " [style=dashed]" });
    }
    text + "}\n"
}

pub(super) fn mermaid(figure: &Figure) -> String {
    let mut text = String::from("flowchart TD\n");
    for (id, Shape { lines, is_node, colour }) in figure.shapes.iter().enumerate() {
        let label = lines.iter().map(|line| inert(line)).collect::<Vec<_>>().join("<br>");
        let (open, close) = if *is_node { ("[", "]") } else { ("([", "])") };
        text +=
            &format!("  n{id}{open}\"{label}\"{close}\n  style n{id} fill:{colour},color:#000\n");
    }
    for (&(from, to), &flows) in &figure.arrows {
        text += &format!("  n{from} {} n{to}\n", if flows { "-->" } else { "-.->" });
    }
    text
}

/// Mermaid reads HTML, Markdown, icons and formulas in a label, so all that could start one is an entity.
fn inert(line: &str) -> String {
    let chars: Vec<_> = line.chars().collect();
    let is_in_word = |at: usize| chars.get(at).is_some_and(|char| char.is_alphanumeric());
    let write = |(at, &char): (usize, &char)| match char {
        ' ' | ',' | '[' | ']' | '?' if at > 0 => char.into(),
        '_' | '.' | '-' | '/' if is_in_word(at.wrapping_sub(1)) && is_in_word(at + 1) => {
            char.into()
        }
        ':' if chars.get(at + 1) == Some(&' ') => char.into(),
        _ if char.is_alphanumeric() => char.into(),
        _ => format!("#{};", u32::from(char)),
    };
    // It finds `direction TB` anywhere on a line.
    chars.iter().enumerate().map(write).collect::<String>().replace("direction ", "direction#32;")
}
