use std::any::{Any, TypeId};
use std::sync::Arc;
use std::time::Duration;

use super::{
    Channel, Condition, Graph, GraphBuilder, Node, NodeInput, NodeOutputs, Origin, Value, ValueId,
};
use crate::base::{Weighers, error};
use crate::layer::{Layer, Layers};
use crate::{Batching, Call, Hedge, Port, Program, Retry, Tensor, TensorMut, Type};

/// A node under construction, from [`GraphBuilder::node`].
#[derive(Debug)]
#[must_use = "a node joins its graph only when `output`, `outputs` or `done` is called"]
pub struct NodeBuilder<'a> {
    graph: &'a mut GraphBuilder,
    name: Arc<str>,
    program: Program,
    devices: Vec<Arc<str>>,
    fallbacks: Vec<Arc<str>>,
    copies: usize,
    is_optional: bool,
    layers: Option<Box<Layers>>,
    body: Option<Graph>,
    inputs: Vec<NodeInput>,
    after: Vec<ValueId>,
    conditions: Vec<(ValueId, bool)>,
}

impl<'a> NodeBuilder<'a> {
    pub(super) fn new(graph: &'a mut GraphBuilder, name: Arc<str>, program: Program) -> Self {
        graph.claim_node_name(&name);
        Self {
            graph,
            name,
            program,
            devices: Vec::new(),
            fallbacks: Vec::new(),
            copies: 1,
            is_optional: false,
            layers: None,
            body: None,
            inputs: Vec::new(),
            after: Vec::new(),
            conditions: Vec::new(),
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

    /// Also loads the node on `device`, which gets a call only when the node's own devices are lost or
    /// have each failed it. Without [`retry`](Self::retry), a call that fails with a
    /// [transient](crate::Error::is_transient) error goes at once to each device in turn.
    pub fn fallback(mut self, device: impl Into<Arc<str>>) -> Self {
        self.fallbacks.push(device.into());
        self.layers.get_or_insert_default();
        self
    }

    /// Repeats a call that fails, on another replica if there is one. Only for kernels that are safe
    /// to call twice with the same inputs.
    pub fn retry(mut self, retry: Retry) -> Self {
        self.layers.get_or_insert_default().retry = Some(retry);
        self
    }

    /// Gives up on one attempt after `limit`, its wait for the device included, with
    /// [`AttemptTimedOut`](crate::ErrorKind::AttemptTimedOut). Work that cannot be interrupted keeps
    /// its slot until it ends, but the run does not wait for it.
    pub fn attempt_timeout(mut self, limit: Duration) -> Self {
        if limit.is_zero() {
            self.note("its attempt time-out is zero");
        }
        self.unordered_layers("give one up").attempt_timeout = Some(limit);
        self
    }

    /// Starts a second attempt beside one that is slow, and takes the first to succeed. Only for kernels that are safe to
    /// call twice with the same inputs. A `Duration` stands for [`Hedge::after`].
    pub fn hedge(mut self, hedge: impl Into<Hedge>) -> Self {
        self.unordered_layers("be hedged").hedge = Some(hedge.into());
        self
    }

    /// Lets several runs share one call. Only for kernels whose rows are independent.
    pub fn batch(mut self, batching: Batching) -> Self {
        self.unordered_layers("be batched").batching = Some(batching);
        self
    }

    /// Keeps the node's results, and lets identical calls share one. Only for kernels whose result follows from their
    /// inputs, or from the cache's key.
    #[cfg(feature = "cache")]
    pub fn cache(mut self, cache: crate::Cache) -> Self {
        self.unordered_layers("be cached").cache = Some(Box::new(cache));
        self
    }

    /// Lets the run go on if this node fails, panics or times out. Its outputs are then absent, as those of a
    /// [skipped](Self::when) node are.
    ///
    /// A reader sees the error through [`Value::result`] or [`Call::input_failure`], and the caller in
    /// [`Outputs::failures`](crate::Outputs::failures). A node that is still at work when the run's deadline passes
    /// fails the run all the same, unless it [gives up](Self::give_up_before) in time.
    pub fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    /// Makes the node [optional](Self::optional), and gives it up this long before the run's deadline, so that the nodes
    /// after it have time to answer without it. Its error is then
    /// [`DeadlineExceeded`](crate::ErrorKind::DeadlineExceeded). A run without a deadline waits for it.
    pub fn give_up_before(mut self, margin: Duration) -> Self {
        if margin.is_zero() {
            self.note("it gives up no time before the deadline, which would leave none to answer");
        }
        self.unordered_layers("give one up").give_up_before = Some(margin);
        self.optional()
    }

    /// Says how much work a call is, in any unit, such as tokens or pixels. By default that is the number of elements in
    /// its tensors, which says nothing of a Rust value or a context.
    ///
    /// Calls are timed by their [size](Call::size), for [early refusal](crate::ExecutorBuilder::refuse_early) and for the
    /// size of batches, and [`Batching::max_size`] limits it.
    pub fn work_size(
        mut self,
        size: impl Fn(&Call) -> anyhow::Result<usize> + Send + Sync + 'static,
    ) -> Self {
        self.layers.get_or_insert_default().set_work_size(size);
        self
    }

    /// Wraps the kernel in a layer of your own. A call passes those in the order given, and then the cache,
    /// retry, hedge, attempt time-out and batching.
    pub fn layer(mut self, layer: impl Layer) -> Self {
        self.layers.get_or_insert_default().custom.push(Box::new(layer));
        self
    }

    /// Runs the node only if `condition` is true, and skips it otherwise.
    ///
    /// A skipped node's outputs are absent. A node that reads or waits for an absent value is skipped
    /// too, unless it takes it as [optional](Self::optional_input) or is a
    /// [merge](GraphBuilder::first_present). The node's parents run either way.
    pub fn when(self, condition: Value<impl Condition>) -> Self {
        self.require(condition, true)
    }

    /// As [`NodeBuilder::when`], if `condition` is false. An absent condition skips the node too.
    pub fn unless(self, condition: Value<impl Condition>) -> Self {
        self.require(condition, false)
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
        self.wire(None, value, false)
    }

    /// Wires `value` to the kernel's next input, and runs the node even if it is absent; see
    /// [`Call::has_input`](crate::Call::has_input). A kernel with a signature decides this
    /// [itself](crate::Signature::optional_input).
    pub fn optional_input<T>(self, value: Value<T>) -> Self {
        self.wire(None, value, true)
    }

    /// Wires `channel` to the kernel's next input, where [`Call::emitter`] finds it.
    pub fn emits<T>(self, channel: Channel<T>) -> Self {
        self.optional_input(channel.0)
    }

    /// As [`NodeBuilder::emits`], for the input that the kernel's signature calls `port`.
    pub fn named_emits<T>(self, port: impl Into<Arc<str>>, channel: Channel<T>) -> Self {
        self.named_input(port, channel.0)
    }

    /// Wires `values` to the kernel's next inputs.
    pub fn inputs<T>(self, values: impl IntoIterator<Item = Value<T>>) -> Self {
        values.into_iter().fold(self, Self::input)
    }

    /// Wires `value` to the input that the kernel's signature calls `port`. A node is wired all by
    /// name or all by position.
    pub fn named_input<T>(self, port: impl Into<Arc<str>>, value: Value<T>) -> Self {
        self.wire(Some(port.into()), value, false)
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
        let values: Vec<Value<Tensor>> = ports.iter().map(|port| self.add_output(port)).collect();
        self.finish_named(ports, values.iter().map(|value| value.id).collect());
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

    /// Applies the options of a typed closure, which reads exactly the inputs that it was given.
    pub(crate) fn with_options(self, options: impl FnOnce(Self) -> Self) -> Self {
        let wired = self.inputs.len();
        let mut node = options(self);
        if node.inputs.len() != wired {
            node.note("`with` cannot add an input: put it among the closure's inputs");
        }
        node
    }

    pub(crate) fn into_map(self, body: Graph, payload: impl Any + Send + Sync) -> Self {
        Self { program: self.program.with_payload(payload), body: Some(body), ..self }
    }

    pub(crate) fn weighers(&mut self) -> &mut Weighers {
        &mut self.graph.weighers
    }

    /// One of several outputs, for `finish_named`.
    pub(super) fn add_output<T: 'static>(&mut self, port: &str) -> Value<T> {
        if port.is_empty() {
            self.note("an output has an empty name");
        }
        self.add_value(format!("{}.{port}", self.name).into())
    }

    pub(super) fn finish_named(self, ports: Vec<Arc<str>>, values: Vec<ValueId>) {
        self.finish(NodeOutputs::Named { ports, values });
    }

    /// Its layers, for one that a node that goes in order cannot have.
    fn unordered_layers(&mut self, what_it_cannot: &str) -> &mut Layers {
        if self.program.is_in_order() {
            self.note(format_args!(
                "it takes one call at a time, in order, so it cannot {what_it_cannot}"
            ));
        }
        self.layers.get_or_insert_default()
    }

    fn require<T>(mut self, condition: Value<T>, expected: bool) -> Self {
        let condition = self.own(condition, "a condition");
        self.conditions.extend(condition.map(|condition| (condition, expected)));
        self
    }

    fn wire<T>(mut self, port: Option<Arc<str>>, value: Value<T>, is_optional: bool) -> Self {
        if self.inputs.first().is_some_and(|first| first.port.is_some() != port.is_some()) {
            self.note("some inputs are wired by name and some by position");
        }
        if let Some(value) = self.own(value, format_args!("input {}", { self.inputs.len() })) {
            self.inputs.push(NodeInput { port, value, is_optional });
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

    pub(crate) fn note(&mut self, mistake: impl std::fmt::Display) {
        self.graph.note(error!(InvalidGraph, "{mistake}").at_node(&self.name));
    }

    fn add_value<T: 'static>(&mut self, name: Arc<str>) -> Value<T> {
        if TypeId::of::<T>() == TypeId::of::<TensorMut>() {
            self.note("it returns a `TensorMut`: `freeze` it to return a tensor");
        }
        let origin = Origin::Node(self.graph.next_node());
        self.graph.add_value("a node", Port::new(name, Type::of::<T>()), origin)
    }

    fn finish(self, outputs: NodeOutputs) {
        self.graph.add_node(Node {
            name: self.name,
            program: self.program,
            devices: self.devices,
            fallbacks: self.fallbacks,
            copies: self.copies,
            is_optional: self.is_optional,
            layers: self.layers,
            body: self.body,
            inputs: self.inputs,
            after: self.after,
            conditions: self.conditions,
            outputs,
        });
    }
}
