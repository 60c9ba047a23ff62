use std::sync::Arc;

use super::{GraphBuilder, Node, NodeInput, NodeOutputs, Origin, Value, ValueId};
use crate::error::error;
use crate::{Port, Program, Tensor, Type};

/// A node under construction, from [`GraphBuilder::node`].
#[derive(Debug)]
#[must_use = "a node joins its graph only when `output`, `outputs` or `done` is called"]
pub struct NodeBuilder<'a> {
    graph: &'a mut GraphBuilder,
    name: Arc<str>,
    program: Program,
    devices: Vec<Arc<str>>,
    copies: usize,
    inputs: Vec<NodeInput>,
    after: Vec<ValueId>,
}

impl<'a> NodeBuilder<'a> {
    pub(super) fn new(graph: &'a mut GraphBuilder, name: Arc<str>, program: Program) -> Self {
        graph.claim_node_name(&name);
        Self {
            graph,
            name,
            program,
            devices: Vec::new(),
            copies: 1,
            inputs: Vec::new(),
            after: Vec::new(),
        }
    }

    /// Places the node on the device or the replicas that the executor knows by this name. Closures
    /// need no placing; see [`Host`](crate::Host).
    pub fn on(self, device: impl Into<Arc<str>>) -> Self {
        self.on_any([device])
    }

    /// Loads the node on each of `devices`, and sends each call to one of them, as if they were
    /// replicas.
    pub fn on_any(mut self, devices: impl IntoIterator<Item = impl Into<Arc<str>>>) -> Self {
        self.devices = devices.into_iter().map(Into::into).collect();
        if self.devices.is_empty() {
            self.note("it is placed on an empty list of devices");
        }
        self
    }

    /// Loads the program this many times on each of its devices, for kernels that serve one call at a
    /// time. A call goes to the least busy copy.
    pub fn copies(mut self, copies: usize) -> Self {
        const MOST: usize = 1024;
        if !(1..=MOST).contains(&copies) {
            self.note(format_args!("its copies must be from 1 to {MOST}, not {copies}"));
        }
        self.copies = copies;
        self
    }

    /// Wires `value` to the kernel's next input.
    pub fn input<T>(self, value: Value<T>) -> Self {
        self.wire(None, value)
    }

    /// Wires `values` to the kernel's next inputs.
    pub fn inputs<T>(self, values: impl IntoIterator<Item = Value<T>>) -> Self {
        values.into_iter().fold(self, Self::input)
    }

    /// Wires `value` to the input that the kernel's signature calls `port`. A node is wired all by
    /// name or all by position.
    pub fn named_input<T>(self, port: impl Into<Arc<str>>, value: Value<T>) -> Self {
        self.wire(Some(port.into()), value)
    }

    /// Waits for `value` without reading it. A run that needs this node needs that value too.
    pub fn after<T>(mut self, value: Value<T>) -> Self {
        let value = self.own(value, "a value that it waits for");
        self.after.extend(value);
        self
    }

    /// Adds the node, whose kernel returns one tensor.
    pub fn output(self) -> Value {
        self.output_value()
    }

    /// Adds the node, whose kernel returns one `T`.
    pub fn output_value<T: Send + Sync + 'static>(mut self) -> Value<T> {
        let value = self.add_value(self.name.clone());
        self.finish(NodeOutputs::Only(value.id));
        value
    }

    /// Adds the node, whose kernel returns several tensors.
    ///
    /// If the kernel has a signature, these names pick from its outputs, in any order, and the rest
    /// are discarded. Otherwise they name all its outputs, in order.
    pub fn outputs<const N: usize>(self, ports: [&str; N]) -> [Value; N] {
        let values = self.output_list(ports);
        std::array::from_fn(|index| values[index])
    }

    /// As [`NodeBuilder::outputs`], for a number of outputs that is known only at run time.
    pub fn output_list(
        mut self,
        ports: impl IntoIterator<Item = impl Into<Arc<str>>>,
    ) -> Vec<Value> {
        let ports: Vec<Arc<str>> = ports.into_iter().map(Into::into).collect();
        if ports.iter().any(|port| port.is_empty()) {
            self.note("an output has an empty name");
        }
        let values: Vec<Value<Tensor>> = ports
            .iter()
            .map(|port| self.add_value(format!("{}.{port}", self.name).into()))
            .collect();
        self.finish(NodeOutputs::Named {
            ports,
            values: values.iter().map(|value| value.id).collect(),
        });
        values
    }

    /// Adds a node that runs for its effect, and discards its reply. Like any node it runs only if
    /// needed: make the result an output of the graph, or wait for it with [`NodeBuilder::after`].
    #[must_use = "a node that nothing needs never runs"]
    pub fn done(mut self) -> Value<()> {
        let value = self.add_value(self.name.clone());
        self.finish(NodeOutputs::Done(value.id));
        value
    }

    fn wire<T>(mut self, port: Option<Arc<str>>, value: Value<T>) -> Self {
        if self.inputs.first().is_some_and(|first| first.port.is_some() != port.is_some()) {
            self.note("some inputs are wired by name and some by position");
        }
        if let Some(value) = self.own(value, format_args!("input {}", { self.inputs.len() })) {
            self.inputs.push(NodeInput { port, value });
        }
        self
    }

    fn own<T>(&mut self, value: Value<T>, role: impl std::fmt::Display) -> Option<ValueId> {
        let id = self.graph.own(value);
        if id.is_none() {
            self.note(format_args!("{role} comes from another graph"));
        }
        id
    }

    fn note(&mut self, mistake: impl std::fmt::Display) {
        self.graph.note(error!(InvalidGraph, "{mistake}").at_node(&self.name));
    }

    fn add_value<T: 'static>(&mut self, name: Arc<str>) -> Value<T> {
        let origin = Origin::Node(self.graph.next_node());
        self.graph.add_value("a node", Port::new(name, Type::of::<T>()), origin)
    }

    fn finish(self, outputs: NodeOutputs) {
        let Self { graph, name, program, devices, copies, inputs, after } = self;
        graph.add_node(Node { name, program, devices, copies, inputs, after, outputs });
    }
}
