//! A node that is called once for each row of its inputs.

use fanin::graph::NodeBuilder;
use fanin::{Dim, Graph, GraphBuilder, MapBuilder, Port, Program, Spec, Value};
use toml::Spanned;

use super::Settings;
use super::source::unknown;

/// The table `map` of a node.
pub(super) struct Mapping {
    concurrency: Option<usize>,
    /// For each of the node's inputs, whether it goes whole to every call.
    is_shared: Vec<bool>,
}

/// A node's program and its wiring.
pub(super) struct Wired<'a> {
    pub(super) name: &'a str,
    pub(super) program: Program,
    /// With the program's name for each, unless they are a list.
    pub(super) inputs: Vec<(Option<&'a str>, Value)>,
    /// `None` for an only output without a name.
    pub(super) outputs: Option<Vec<&'a str>>,
}

impl Wired<'_> {
    pub(super) fn add(
        self,
        graph: &mut GraphBuilder,
        options: impl FnOnce(NodeBuilder<'_>) -> NodeBuilder<'_>,
    ) -> Vec<Value> {
        let node = options(graph.node(self.name, self.program));
        let node = self.inputs.into_iter().fold(node, |node, (port, value)| match port {
            Some(port) => node.named_input(port, value),
            None => node.input(value),
        });
        match self.outputs {
            Some(outputs) => node.output_list(outputs),
            None => vec![node.output()],
        }
    }
}

impl Mapping {
    /// `inputs` are the names that the node's program, or else its file, has for those that are wired.
    pub(super) fn read(mut table: Settings<'_>, inputs: &[&str]) -> anyhow::Result<Self> {
        let shared: Vec<_> = table.names("share")?.into_iter().map(Spanned::into_inner).collect();
        if let Some(wrong) = shared.iter().find(|name| !inputs.contains(&name.as_str())) {
            return Err(table.error_at("share", unknown("input", wrong, inputs.iter().copied())));
        }
        let is_shared: Vec<_> =
            inputs.iter().map(|input| shared.iter().any(|name| name == input)).collect();
        if !is_shared.contains(&false) {
            return Err(table.error("it has no input to take the rows from"));
        }
        let concurrency = table.count("concurrency")?;
        table.finish().map(|()| Self { concurrency, is_shared })
    }

    pub(super) fn takes_rows_of(&self, input: usize) -> bool {
        !self.is_shared[input]
    }

    /// Adds a map whose body is the one node. `inner` sets that node's options, and `outer` those of the map.
    pub(super) fn add(
        &self,
        graph: &mut GraphBuilder,
        node: Wired<'_>,
        inner: impl FnOnce(NodeBuilder<'_>) -> NodeBuilder<'_>,
        outer: impl FnOnce(NodeBuilder<'_>) -> NodeBuilder<'_>,
    ) -> fanin::Result<Vec<Value>> {
        let Wired { name, program, inputs, outputs } = node;
        let (mut body, ports) =
            (Graph::builder(name), program.signature().map_or(&[][..], |it| it.inputs()));
        let mut rows = Vec::new();
        for (index, &(port, _)) in inputs.iter().enumerate() {
            let declared = port_for(ports, index, port);
            let declare = if declared.is_some_and(Port::is_optional) {
                GraphBuilder::optional_input
            } else {
                GraphBuilder::input
            };
            // An output may have the name of an input.
            let own =
                declared.map_or(format!("input {index}"), |port| format!("input {}", port.name()));
            rows.push((port, declare(&mut body, own, Spec::any())));
        }
        let results =
            Wired { name: "each row", program, inputs: rows.clone(), outputs: outputs.clone() }
                .add(&mut body, inner);
        for (output, &value) in outputs.as_deref().unwrap_or(&["result"]).iter().zip(&results) {
            body.output(*output, value);
        }

        let mut map = graph.map(name, &body.build()?).with(outer);
        for (index, ((_, row), (_, value))) in rows.into_iter().zip(inputs).enumerate() {
            map = if self.takes_rows_of(index) {
                map.each_row(row, value)
            } else {
                map.share(row, value)
            };
        }
        let map = self.concurrency.into_iter().fold(map, MapBuilder::concurrency);
        Ok(match outputs {
            Some(outputs) => map.stack_list(outputs),
            None => vec![map.stack(results[0])],
        })
    }
}

/// The port that a node's input is for: the one of its name, or else the one at its position.
pub(super) fn port_for<'a>(
    ports: &'a [Port],
    position: usize,
    name: Option<&str>,
) -> Option<&'a Port> {
    match name {
        Some(name) => ports.iter().find(|port| port.name() == name),
        None => ports.get(position),
    }
}

/// The type of any number of rows, where one call has `spec`. A scalar counts as one row.
pub(super) fn of_rows(spec: Spec) -> Spec {
    match spec.dims().map(<[Dim]>::to_vec) {
        Some(dims) => spec.shape([Dim::Free].into_iter().chain(dims.into_iter().skip(1))),
        None => spec,
    }
}
