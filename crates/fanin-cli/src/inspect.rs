//! `fanin inspect`.

use bytesize::ByteSize;
use fanin::Port;
use fanin::outline::NodeOutline;
use fanin_onnx::Model;

use crate::output;
use crate::target::{self, Target};

pub async fn run(args: target::Args) -> anyhow::Result<()> {
    let target = args.read().await?;
    let mut outline = target.graph().outline();
    // A map in a pipeline file is one node that is called for each row.
    for node in &mut outline.nodes {
        if let Some(inner) =
            node.body.take_if(|body| body.nodes.len() == 1).and_then(|mut body| body.nodes.pop())
        {
            (node.program, node.devices, node.body) = (inner.program, inner.devices, inner.body);
            node.notes.extend(["for each row".into()].into_iter().chain(inner.notes));
        }
    }
    let weights = |node: &NodeOutline| {
        target::models(node)
            .iter()
            .map(|(model, _)| model.weight_bytes())
            .reduce(u64::saturating_add)
    };
    let size = |bytes| ByteSize(bytes).display().si().to_string();

    let port = |port: &Port| {
        [
            port.name().into(),
            port.ty().to_string(),
            if port.is_optional() { "optional" } else { "" }.into(),
        ]
    };
    let node = |node: &NodeOutline| {
        let program = Model::of(&node.program).and_then(|model| model.path().file_name());
        [
            node.name.clone(),
            program.map_or(node.program.label().into(), |name| name.to_string_lossy().into()),
            format!(
                "on {}",
                target::models(node).first().map_or(&node.devices[..], |it| it.1).join(", ")
            ),
            weights(node).map(size).unwrap_or_default(),
            format!(
                "reads {}",
                if node.inputs.is_empty() { "nothing".into() } else { node.inputs.join(", ") }
            ),
            node.notes.join(", "),
        ]
    };
    let device = |(name, engine): (String, Option<_>)| {
        let here =
            outline.nodes.iter().flat_map(target::models).filter(|(_, on)| on.contains(&name));
        let held =
            format!("{} of weights", size(here.map(|(model, _)| model.weight_bytes()).sum()));
        [
            name,
            Option::map_or(engine, "remote".into(), |it: fanin_pipeline::Engine| it.to_string()),
            held,
        ]
    };
    let mut sections = vec![
        ("inputs", output::table(outline.inputs.iter().map(port))),
        ("outputs", output::table(outline.outputs.iter().map(port))),
        ("nodes", output::table(outline.nodes.iter().map(node))),
        ("devices", output::table(target.devices().into_iter().map(device))),
    ];
    if let Target::Task(task, ..) = &target {
        // Its nodes are the same for every model, and `fanin graph` draws them.
        sections.remove(2);
        sections.insert(
            0,
            (
                "model",
                output::table(task.choices().into_iter().map(|(name, it)| [name.into(), it])),
            ),
        );
    }
    let total = size(outline.nodes.iter().filter_map(weights).sum());
    let sections = sections
        .into_iter()
        .flat_map(|(title, rows)| [format!("{title}:")].into_iter().chain(rows));
    output::print(sections.chain([format!("weights: {total}")]))
}
