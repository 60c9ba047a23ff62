//! Describing a graph: its inputs, constants, nodes and outputs.

mod builder;
mod channel;
mod closures;
mod inputs;
mod key;
mod names;
mod node_builder;
pub(crate) mod outputs;
pub(crate) mod request;
mod value;

use std::fmt;
use std::sync::Arc;

pub use builder::GraphBuilder;
pub use channel::Channel;
pub use closures::OutputTuple;
pub use inputs::{After, Fallible, Inputs, Optional, Shared, With};
pub(crate) use key::Selector;
pub use key::{AnyKey, Key};
pub(crate) use names::Names;
pub use node_builder::NodeBuilder;
pub use value::{Condition, Value};

use crate::base::{NodeId, ValueId, Weigher, error};
use crate::layer::Layers;
use crate::{Data, Port, Program, Result};

/// A checked, immutable description of some work. Cheap to clone.
///
/// It holds no device state: load it with [`Executor::load`](crate::Executor::load) to run it.
#[derive(Clone)]
pub struct Graph(Arc<Definition>);

#[derive(Debug)]
struct Definition {
    nodes: Vec<Node>,
    values: Vec<ValueInfo>,
    names: Arc<Names>,
}

#[derive(Debug)]
pub(crate) struct ValueInfo {
    pub(crate) port: Port,
    pub(crate) origin: Origin,
    pub(crate) weigher: Weigher,
}

#[derive(Debug)]
pub(crate) enum Origin {
    /// A channel is one too: a request that reads it binds its sending end.
    Input,
    Constant(Data),
    Node(NodeId),
}

#[derive(Debug)]
pub(crate) struct Node {
    pub(crate) name: Arc<str>,
    pub(crate) program: Program,
    /// Devices and groups, any of which may run a call. Empty for the program's default.
    pub(crate) devices: Vec<Arc<str>>,
    /// Those that take over when these are lost or have failed a call.
    pub(crate) fallbacks: Vec<Arc<str>>,
    pub(crate) copies: usize,
    /// Whether its failure makes its outputs absent.
    pub(crate) is_optional: bool,
    pub(crate) layers: Option<Box<Layers>>,
    /// For a map, the graph that it ran when it was built.
    pub(crate) body: Option<Graph>,
    pub(crate) inputs: Vec<NodeInput>,
    /// Values that must exist first, though the node does not read them.
    pub(crate) after: Vec<ValueId>,
    /// The node runs only if each of these values is as given.
    pub(crate) conditions: Vec<(ValueId, bool)>,
    pub(crate) outputs: NodeOutputs,
}

/// The payload of a node that passes on one of its inputs, and needs no kernel for that.
#[derive(PartialEq)]
pub(crate) enum Merge {
    FirstPresent,
    FirstOk,
}

impl Node {
    pub(crate) fn is_merge(&self) -> bool {
        self.program.payload::<Merge>().is_some()
    }

    pub(crate) fn is_plain_source(&self) -> bool {
        // Others could wait for ever for a node that a slot or a layer holds back, or that may fail alone.
        self.program.reads_queue()
            && self.devices.is_empty()
            && self.layers.is_none()
            && !self.is_optional
    }

    pub(crate) fn is_race(&self) -> bool {
        self.program.payload() == Some(&Merge::FirstOk)
    }
}

#[derive(Debug)]
pub(crate) struct NodeInput {
    /// The kernel's name for it, if it is wired by name.
    pub(crate) port: Option<Arc<str>>,
    pub(crate) value: ValueId,
    pub(crate) is_optional: bool,
}

#[derive(Debug)]
pub(crate) enum NodeOutputs {
    Only(ValueId),
    Named {
        ports: Vec<Arc<str>>,
        values: Vec<ValueId>,
    },
    /// The reply is discarded, and this `()` marks the node's end.
    Done(ValueId),
}

impl NodeOutputs {
    /// The values that come from the kernel's reply.
    pub(crate) fn values(&self) -> &[ValueId] {
        match self {
            Self::Only(value) => std::slice::from_ref(value),
            Self::Named { values, .. } => values,
            Self::Done(_) => &[],
        }
    }
}

impl Graph {
    /// Starts a graph. The name appears in spans and reports.
    pub fn builder(name: impl Into<Arc<str>>) -> GraphBuilder {
        GraphBuilder::new(name.into())
    }

    /// The graph's name.
    pub fn name(&self) -> &str {
        &self.0.names.graph
    }

    /// The inputs, in the order declared.
    pub fn inputs(&self) -> impl Iterator<Item = &Port> {
        self.0.names.inputs.iter().map(|&input| &self.value(input).port)
    }

    /// The [channels](GraphBuilder::channel), in the order declared.
    pub fn channels(&self) -> impl Iterator<Item = &Port> {
        self.0.names.channels.iter().map(|&channel| &self.value(channel).port)
    }

    /// The names of the outputs that a run returns by default, in the order declared.
    pub fn output_names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.0.names.outputs.iter().map(|(name, _)| &**name)
    }

    /// The handle of the value called `name`, to bind or read it without a look-up on every run.
    ///
    /// # Errors
    /// If there is no such value, or it is not a `T`.
    pub fn handle<T: 'static>(&self, name: &str) -> Result<Value<T>> {
        let id = self.names().resolve(&name.selector(), String::new)?;
        let (asked, actual) = (crate::Type::of::<T>(), &self.value(id).port.ty);
        if !asked.overlaps(actual) {
            return Err(error!(InvalidInput, "{name:?} is {actual}, not {asked}"));
        }
        Ok(Value::new(self.0.names.graph_id, id))
    }

    pub(crate) fn nodes(&self) -> &[Node] {
        &self.0.nodes
    }

    pub(crate) fn has_node_in_order(&self) -> bool {
        self.nodes().iter().any(|node| node.program.is_in_order())
    }

    pub(crate) fn node(&self, id: NodeId) -> &Node {
        &self.0.nodes[id]
    }

    pub(crate) fn values(&self) -> &[ValueInfo] {
        &self.0.values
    }

    #[inline]
    pub(crate) fn value(&self, id: ValueId) -> &ValueInfo {
        &self.0.values[id]
    }

    pub(crate) fn output_ids(&self) -> impl Iterator<Item = ValueId> {
        self.0.names.outputs.iter().map(|&(_, value)| value)
    }

    #[inline]
    pub(crate) fn names(&self) -> &Arc<Names> {
        &self.0.names
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph")
            .field("name", &self.name())
            .field("nodes", &self.nodes().len())
            .finish_non_exhaustive()
    }
}
