use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{
    Channel, Definition, Graph, Merge, Names, Node, NodeBuilder, NodeId, Origin, Value, ValueId,
    ValueInfo,
};
use crate::base::{Weigher, Weighers, error};
use crate::device::host;
use crate::{Data, Error, Port, Program, Result, Spec, Type};

/// Builds a [`Graph`]. Mistakes are kept until [`GraphBuilder::build`], which reports the first.
///
/// Every value has a name, by which requests can ask for it. A node's [`output`](NodeBuilder::output) is named
/// after the node, and each of its [`outputs`](NodeBuilder::outputs) `node.output`.
#[derive(Debug)]
#[must_use]
pub struct GraphBuilder {
    nodes: Vec<Node>,
    values: Vec<ValueInfo>,
    names: Names,
    node_names: HashSet<Arc<str>>,
    output_names: HashSet<Arc<str>>,
    pub(super) weighers: Weighers,
    mistake: Option<Error>,
}

impl GraphBuilder {
    pub(super) fn new(name: Arc<str>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            mistake: name.is_empty().then(|| error!(InvalidGraph, "the graph's name is empty")),
            node_names: HashSet::new(),
            output_names: HashSet::new(),
            weighers: Weighers::default(),
            nodes: Vec::new(),
            values: Vec::new(),
            names: Names {
                graph_id: NEXT_ID.fetch_add(1, Relaxed),
                graph: name,
                values: Vec::new(),
                ids: HashMap::new(),
                inputs: Vec::new(),
                channels: Vec::new(),
                outputs: Vec::new(),
                earlier: Vec::new(),
            },
        }
    }

    /// Declares a tensor that requests supply. Dimension names must agree across all inputs.
    pub fn input(&mut self, name: impl Into<Arc<str>>, spec: Spec) -> Value {
        self.add_value("an input", Port::new(name, spec), Origin::Input)
    }

    /// Declares a tensor that requests supply for a kernel's input `port`. It has that port's name and
    /// type, and its [hints](crate::Signature::hinted) stay hints.
    pub fn input_for(&mut self, port: &Port) -> Value {
        self.add_value("an input", port.clone(), Origin::Input)
    }

    /// Declares a Rust value that requests supply.
    pub fn input_value<T: Send + Sync + 'static>(&mut self, name: impl Into<Arc<str>>) -> Value<T> {
        self.add_value("an input", Port::new(name, Type::of::<T>()), Origin::Input)
    }

    /// Declares a tensor that requests may leave out. It is then absent, as the output of a
    /// [skipped](NodeBuilder::when) node is.
    pub fn optional_input(&mut self, name: impl Into<Arc<str>>, spec: Spec) -> Value {
        self.add_value("an input", Port::new(name, spec).optional(), Origin::Input)
    }

    /// As [`GraphBuilder::optional_input`], for a Rust value.
    pub fn optional_input_value<T: Send + Sync + 'static>(
        &mut self,
        name: impl Into<Arc<str>>,
    ) -> Value<T> {
        self.add_value("an input", Port::new(name, Type::of::<T>()).optional(), Origin::Input)
    }

    /// Declares a tensor or Rust value that is the same in every run. Devices see it at load, and
    /// requests cannot replace it.
    pub fn constant<T: Send + Sync + 'static>(
        &mut self,
        name: impl Into<Arc<str>>,
        value: T,
    ) -> Value<T> {
        let data = Data::new(value);
        self.add_value("a constant", Port::new(name, data.ty()), Origin::Constant(data))
    }

    /// Declares a way for nodes to send items to the caller while the run goes on, which
    /// [`Plan::run_streaming`](crate::Plan::run_streaming) reads. Several nodes may emit to one channel. Items of several
    /// kinds go in one channel of an enum, which also keeps their order.
    ///
    /// Emitting does not make a node needed: like any other, it runs only if an output needs it.
    pub fn channel<T: Send + 'static>(&mut self, name: impl Into<Arc<str>>) -> Channel<T> {
        Channel(self.add_value(
            "a channel",
            Port::new(name, Type::channel::<T>()).optional(),
            Origin::Input,
        ))
    }

    /// Says how many bytes a `T` holds, wherever one is a value of this graph, for the
    /// [limit on bytes](crate::Limits::bytes) and for caches.
    ///
    /// That is known already for tensors, strings, `Vec`s of those and of numbers, and types that own nothing. Any other
    /// type counts as nothing at admission, and cannot be cached.
    ///
    /// ```
    /// struct Page { html: String }
    ///
    /// # let mut graph = fanin::Graph::builder("crawl");
    /// graph.weigh(|page: &Page| page.html.len());
    /// ```
    pub fn weigh<T: 'static>(&mut self, bytes: impl Fn(&T) -> usize + Send + Sync + 'static) {
        self.weighers.add(bytes);
    }

    /// Starts a node. It joins the graph when its outputs are named.
    pub fn node(&mut self, name: impl Into<Arc<str>>, program: Program) -> NodeBuilder<'_> {
        NodeBuilder::new(self, name.into(), program)
    }

    /// Merges branches: waits for all of `values`, and is the first of them that is not absent. It
    /// copies nothing, and is absent if they all are. With a constant last, it gives a default.
    #[must_use = "a node that nothing needs never runs"]
    pub fn first_present<T: Send + Sync + 'static>(
        &mut self,
        name: impl Into<Arc<str>>,
        values: impl IntoIterator<Item = Value<T>>,
    ) -> Value<T> {
        self.merge(name.into(), Program::new("a merge", Merge::FirstPresent), values)
    }

    /// Races branches: is the first of `values` to be computed, and cancels the others.
    ///
    /// A branch is made of the nodes that only the race needs. If one of those fails, only its branch does, and the error
    /// is among the run's [failures](crate::Outputs::failures). A node that something else needs too is not cancelled,
    /// and fails the run as usual.
    ///
    /// If no branch gives a value and some have failed, the race fails with the kind of the first of those in `values`.
    /// If they are all just absent, so is the race.
    #[must_use = "a node that nothing needs never runs"]
    pub fn first_ok<T: Send + Sync + 'static>(
        &mut self,
        name: impl Into<Arc<str>>,
        values: impl IntoIterator<Item = Value<T>>,
    ) -> Value<T> {
        self.merge(name.into(), Program::new("a race", Merge::FirstOk), values)
    }

    fn merge<T: Send + Sync + 'static>(
        &mut self,
        name: Arc<str>,
        program: Program,
        values: impl IntoIterator<Item = Value<T>>,
    ) -> Value<T> {
        let mut values = values.into_iter().peekable();
        if values.peek().is_none() {
            self.note(error!(InvalidGraph, "it has no values to merge").at_node(&name));
        }
        let node = self.node(name, program.with_default_device(host::ASYNC));
        values.fold(node, NodeBuilder::optional_input).output_value()
    }

    /// Returns `value` from every run that does not choose its own outputs, and adds `name` to its
    /// names.
    pub fn output<T>(&mut self, name: impl Into<Arc<str>>, value: Value<T>) {
        let name = name.into();
        let Some(id) = self.own(value) else {
            return self.note(error!(InvalidGraph, "output {name:?} is a value of another graph"));
        };
        if !self.output_names.insert(name.clone()) {
            self.note(error!(InvalidGraph, "two outputs are named {name:?}"));
        }
        self.add_name("an output", &name, id);
        self.names.outputs.push((name, id));
    }

    /// Finishes the graph.
    ///
    /// # Errors
    /// [`InvalidGraph`](crate::ErrorKind::InvalidGraph) for the first mistake: an empty or repeated name,
    /// a value from another graph, or options of a node that are out of range or do not go together.
    pub fn build(self) -> Result<Graph> {
        let Self { nodes, mut values, names, mut weighers, mistake, .. } = self;
        values.iter_mut().for_each(|value| value.weigher = weighers.of(&value.port.ty));
        mistake.map_or_else(
            || Ok(Graph(Arc::new(Definition { nodes, values, names: names.into() }))),
            Err,
        )
    }

    pub(super) fn note(&mut self, mistake: Error) {
        self.mistake.get_or_insert(mistake);
    }

    pub(super) fn own<T>(&self, value: Value<T>) -> Option<ValueId> {
        (value.graph == self.names.graph_id).then_some(value.id)
    }

    pub(super) fn next_node(&self) -> NodeId {
        self.nodes.len()
    }

    pub(super) fn claim_node_name(&mut self, name: &Arc<str>) {
        if name.is_empty() {
            self.note(error!(InvalidGraph, "a node has an empty name"));
        } else if !self.node_names.insert(name.clone()) {
            self.note(error!(InvalidGraph, "two nodes are named {name:?}"));
        }
    }

    pub(super) fn add_node(&mut self, node: Node) {
        self.nodes.push(node);
    }

    pub(super) fn add_value<T>(&mut self, role: &str, port: Port, origin: Origin) -> Value<T> {
        let id = self.values.len();
        self.add_name(role, &port.name, id);
        self.names.values.push(port.name.clone());
        match (&origin, &port.ty) {
            (Origin::Input, Type::Channel(_)) => self.names.channels.push(id),
            (Origin::Input, _) => self.names.inputs.push(id),
            _ => {}
        }
        self.values.push(ValueInfo { port, origin, weigher: Weigher::Unknown });
        Value::new(self.names.graph_id, id)
    }

    fn add_name(&mut self, role: &str, name: &Arc<str>, id: ValueId) {
        if name.is_empty() {
            return self.note(error!(InvalidGraph, "{role} has an empty name"));
        }
        match self.names.ids.entry(name.clone()) {
            Entry::Vacant(entry) => _ = entry.insert(id),
            Entry::Occupied(entry) if *entry.get() == id => {}
            Entry::Occupied(_) => self.note(error!(InvalidGraph, "two values are named {name:?}")),
        }
    }
}
