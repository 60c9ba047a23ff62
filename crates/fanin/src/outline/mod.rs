//! What a graph consists of, to list or to draw.
//!
//! In a picture, a dashed arrow is a condition or an ordering constraint. A node's box says whether
//! the node is optional, cached or hedged. A channel is drawn like an output.
//!
//! ```
//! # fn draw(plan: &fanin::Plan, trace: &fanin::trace::Trace) -> std::io::Result<()> {
//! std::fs::write("graph.svg", plan.outline().with_trace(trace).svg())
//! # }
//! ```

mod figure;
mod layout;
mod svg;
mod text;

use std::time::Duration;

use self::figure::Figure;
use crate::base::ValueId;
use crate::graph::{Node, NodeOutputs, Origin};
use crate::trace::Trace;
use crate::{Graph, Plan, Port, Program, Type};

/// From [`Graph::outline`], or with the types that kernels declare from [`Plan::outline`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outline {
    /// The graph's name.
    pub name: String,
    /// Its inputs.
    pub inputs: Vec<Port>,
    /// Its channels.
    pub channels: Vec<Port>,
    /// Its constants.
    pub constants: Vec<Port>,
    /// Its nodes, parents first.
    pub nodes: Vec<NodeOutline>,
    /// Its outputs, under their own names.
    pub outputs: Vec<Port>,
    /// For each of `outputs`, the name of its value.
    pub returned: Vec<String>,
}

/// One node of an [`Outline`]. Values go by their names.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NodeOutline {
    /// Its name.
    pub name: String,
    /// What it does.
    pub program: Program,
    /// For a [map](crate::GraphBuilder::map), what it runs for each item. For a [graph as a
    /// node](Program::graph), that graph.
    pub body: Option<Outline>,
    /// Where it is placed, fallbacks last.
    pub devices: Vec<String>,
    /// The values that it reads.
    pub inputs: Vec<String>,
    /// The channels that it emits to.
    pub emits: Vec<String>,
    /// The values that it only waits for.
    pub after: Vec<String>,
    /// It runs only if each of these values is as given.
    pub conditions: Vec<(String, bool)>,
    /// Its options that pictures show, in words, such as `optional` and `cached`.
    pub notes: Vec<String>,
    /// The values that it gives.
    pub outputs: Vec<Port>,
    /// A measured time, for pictures to show.
    pub time: Option<Duration>,
}

impl Graph {
    /// What it consists of, to list or to draw.
    pub fn outline(&self) -> Outline {
        Outline::unloaded(self)
    }
}

impl Plan {
    /// What its graph consists of, to list or to draw.
    pub fn outline(&self) -> Outline {
        let plan = &self.current().compiled;
        Outline::new(&plan.graph, &plan.ports)
    }
}

impl Outline {
    /// `ports` has one for each value.
    fn new(graph: &Graph, ports: &[Port]) -> Self {
        let name = |value: ValueId| ports[value].name.to_string();
        let node = |node: &Node| {
            let default = node.program.default_device().filter(|_| node.devices.is_empty());
            let devices = node.devices.iter().map(|it| &**it).chain(default);
            let outputs = match &node.outputs {
                NodeOutputs::Done(value) => std::slice::from_ref(value),
                outputs => outputs.values(),
            };
            let wired = node.inputs.iter().map(|input| input.value);
            let (emits, inputs): (Vec<_>, _) =
                wired.partition(|&value| matches!(ports[value].ty, Type::Channel(_)));
            let notes = node.layers.iter().flat_map(|layers| layers.notes());
            NodeOutline {
                name: node.name.to_string(),
                program: node.program.clone(),
                body: node
                    .body
                    .as_ref()
                    .or_else(|| node.program.graph.as_ref()?.downcast_ref())
                    .map(Graph::outline),
                devices: devices
                    .chain(node.fallbacks.iter().map(|it| &**it))
                    .map(Into::into)
                    .collect(),
                inputs: inputs.into_iter().map(name).collect(),
                emits: emits.into_iter().map(name).collect(),
                notes: node
                    .is_optional
                    .then(|| "optional".into())
                    .into_iter()
                    .chain(notes)
                    .collect(),
                after: node.after.iter().copied().map(name).collect(),
                conditions: node.conditions.iter().map(|&(value, is)| (name(value), is)).collect(),
                outputs: outputs.iter().map(|&value| ports[value].clone()).collect(),
                time: None,
            }
        };
        let constants = graph.values().iter().filter(|it| matches!(it.origin, Origin::Constant(_)));
        let outputs = graph.output_names().zip(graph.output_ids());
        Self {
            name: graph.name().into(),
            inputs: graph.inputs().cloned().collect(),
            channels: graph.channels().cloned().collect(),
            constants: constants.map(|value| value.port.clone()).collect(),
            nodes: graph.nodes().iter().map(node).collect(),
            outputs: outputs.map(|(name, id)| ports[id].named(name.into())).collect(),
            returned: graph.output_ids().map(name).collect(),
        }
    }

    /// With the types that programs declare before they are loaded.
    fn unloaded(graph: &Graph) -> Self {
        let mut ports: Vec<_> = graph.values().iter().map(|value| value.port.clone()).collect();
        for node in graph.nodes() {
            let declared = node.program.signature().map_or(&[][..], |it| it.outputs());
            for (index, &value) in node.outputs.values().iter().enumerate() {
                let port = match &node.outputs {
                    NodeOutputs::Named { ports, .. } => {
                        declared.iter().find(|it| it.name == ports[index])
                    }
                    _ => declared.first(),
                };
                port.into_iter().for_each(|port| ports[value].ty = port.ty.clone());
            }
        }
        Self::new(graph, &ports)
    }

    /// Gives each node the mean time for which it copied and computed in `trace`.
    #[must_use]
    pub fn with_trace(mut self, trace: &Trace) -> Self {
        let graph = trace.summary().graphs.into_iter().find(|graph| graph.name == self.name);
        let times = graph.iter().flat_map(|graph| &graph.nodes);
        let times = times.map(|it| (&it.name, (it.copying + it.computing) / it.runs.max(1)));
        let times: std::collections::HashMap<_, _> = times.collect();
        self.nodes.iter_mut().for_each(|node| node.time = times.get(&node.name).copied());
        self
    }

    /// A picture in Graphviz's language.
    pub fn dot(&self) -> String {
        text::dot(&Figure::new(self))
    }

    /// A picture as a Mermaid flowchart.
    pub fn mermaid(&self) -> String {
        text::mermaid(&Figure::new(self))
    }

    /// A picture as an SVG file.
    pub fn svg(&self) -> String {
        svg::draw(&Figure::new(self))
    }
}
