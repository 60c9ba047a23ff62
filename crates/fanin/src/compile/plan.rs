//! A loaded graph, and how it is made.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use smallvec::SmallVec;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::node_info::describe_nodes;
use super::place::{NodeKernel, Placement};
use super::schedule::{Schedule, ScheduleOptions, Schedules};
use super::wire::{Wiring, wire};
use crate::base::{NodeId, ValueId};
use crate::device::{AttachedDevice, CostMode, DeviceBinding, Transfers};
use crate::graph::{Names, Origin};
use crate::kernel::NodeInfo;
use crate::limit::Quota;
use crate::{Data, Error, Graph, Port, Result};

/// The executor's options that shape a plan.
#[derive(Clone, Copy)]
pub(crate) struct Options {
    pub(crate) fuses_chains: bool,
    pub(crate) refuses_early: bool,
    pub(crate) transfers: Transfers,
}

/// Everything about a loaded graph but its kernels, which unloading frees while this lives on.
pub(crate) struct CompiledPlan {
    pub(crate) graph: Graph,
    /// The graph's, and those of the versions before it.
    pub(crate) names: Arc<Names>,
    pub(crate) version: u64,
    /// Each value's name and type, as narrow as its kernel's signature makes it.
    pub(crate) ports: Vec<Port>,
    pub(crate) nodes: Vec<NodeInfo>,
    pub(crate) wiring: Vec<Wiring>,
    /// For each node, the devices that may run it.
    pub(crate) bindings: Vec<Vec<Arc<DeviceBinding>>>,
    pub(crate) schedules: Schedules,
    /// Whether any of its kernels [couples rows](crate::KernelInfo::couples_rows).
    pub(crate) couples_rows: bool,
    /// Whether its calls are timed.
    pub(crate) is_timed: bool,
    /// The nodes whose queues can have a run refused as it starts.
    pub(super) refusing_nodes: Vec<NodeId>,
    /// For each value, the added devices that read it and then those that write it.
    users: Vec<SmallVec<[Arc<AttachedDevice>; 1]>>,
}

/// What a graph is loaded with.
pub(crate) struct Compiler<'a> {
    pub(crate) devices: &'a [Arc<AttachedDevice>],
    /// The plan's share of each device's queue.
    pub(crate) quotas: &'a [Arc<Quota>],
    pub(crate) options: Options,
    /// These two go into each [`NodeSpec`](crate::device::NodeSpec).
    pub(crate) plan: Arc<dyn Any + Send + Sync>,
    pub(crate) tracked: Arc<[TaskTrackerToken]>,
}

impl Compiler<'_> {
    /// Loads the version that follows `previous`.
    pub(crate) async fn compile(
        &self,
        graph: &Graph,
        previous: Option<&CompiledPlan>,
    ) -> Result<(CompiledPlan, Vec<NodeKernel>)> {
        let mode = match self.options.refuses_early {
            true => CostMode::Refuse,
            false if graph.nodes().iter().any(|node| node.layers.is_some()) => CostMode::Measure,
            false => CostMode::Ignore,
        };
        // Before any model is read, so that a misspelt device fails fast.
        let bindings = graph
            .nodes()
            .iter()
            .map(|node| self.bind_devices(node, mode).map_err(|it| it.at_node(&node.name)));
        let bindings: Vec<_> = bindings.collect::<Result<_>>()?;

        let mut ports: Vec<Port> = graph.values().iter().map(|value| value.port.clone()).collect();
        let (mut wiring, mut kernels, mut couples_rows) = (Vec::new(), Vec::new(), false);
        for (node, bindings) in graph.nodes().iter().zip(&bindings) {
            let loading = async {
                let placement = Placement::load(self, graph, node, bindings).await?;
                let wired = wiring.push_mut(wire(node, placement.info.signature(), &mut ports)?);
                couples_rows |= placement.info.couples_rows();
                placement.finish(graph, node, wired, &ports)
            };
            let loaded = AssertUnwindSafe(loading).catch_unwind().await;
            let loaded = loaded.unwrap_or_else(|payload| Err(Error::from_panic(&*payload)));
            kernels.push(loaded.map_err(|error| error.at_node(&node.name))?);
            tokio::task::coop::consume_budget().await;
        }
        if graph.output_names().len() == 0 {
            tracing::warn!(
                graph = graph.name(),
                "it has no outputs, so a run does nothing unless it asks for values"
            );
        }

        let (names, version) = match previous {
            Some(previous) => {
                (graph.names().succeeding(&previous.names).into(), previous.version + 1)
            }
            None => (graph.names().clone(), 1),
        };
        let options =
            ScheduleOptions { names: Arc::clone(&names), version, fuse: self.options.fuses_chains };
        let can_refuse = |it: &Arc<DeviceBinding>| {
            it.refuses() && it.device.slots().is_some() && !it.is_fallback
        };
        let is_refusing = |&node: &NodeId| {
            !wiring[node].may_skip
                && graph.node(node).layers.as_ref().is_none_or(|layers| layers.cache.is_none())
                && !bindings[node].is_empty()
                && bindings[node].iter().all(can_refuse)
        };
        let plan = CompiledPlan {
            graph: graph.clone(),
            names,
            version,
            ports,
            nodes: describe_nodes(graph, &wiring, self.options.refuses_early),
            schedules: Schedules::new(graph, &wiring, options),
            refusing_nodes: (0..wiring.len()).filter(is_refusing).collect(),
            users: users(graph, &bindings),
            wiring,
            bindings,
            couples_rows,
            is_timed: mode != CostMode::Ignore,
        };
        Ok((plan, kernels))
    }
}

impl CompiledPlan {
    /// The graph's outputs, under their own names.
    pub(crate) fn outputs(&self) -> Vec<Port> {
        let outputs = self.graph.output_names().zip(self.graph.output_ids());
        outputs.map(|(name, value)| self.ports[value].named(name.into())).collect()
    }

    /// The inputs that a request for `outputs` must have.
    pub(crate) fn needed_inputs(&self, outputs: &[ValueId]) -> Vec<ValueId> {
        let mut outputs = outputs.to_vec();
        outputs.sort_unstable();
        outputs.dedup();
        let is_needed = |&value: &ValueId| {
            matches!(self.graph.value(value).origin, Origin::Input)
                && !self.ports[value].is_optional
        };
        self.schedules
            .get(&self.graph, &self.wiring, &outputs, &[])
            .sources
            .iter()
            .copied()
            .filter(is_needed)
            .collect()
    }

    /// The bytes of host memory that `data` holds as `value`.
    #[inline]
    pub(crate) fn weigh(&self, value: ValueId, data: &Data) -> u64 {
        self.graph.value(value).weigher.weigh(data)
    }

    /// The nodes that `node` waits for, once for each edge.
    pub(crate) fn parents(
        &self,
        schedule: &Schedule,
        node: NodeId,
    ) -> impl Iterator<Item = NodeId> {
        let Wiring { inputs, after, .. } = &self.wiring[node];
        inputs.iter().chain(after).filter_map(|&value| schedule.producer(&self.graph, value))
    }

    /// The devices that may supply host memory for `value`, the best first.
    pub(crate) fn users(&self, value: ValueId) -> impl Iterator<Item = &AttachedDevice> {
        self.users[value]
            .iter()
            .map(|device| &**device)
            .filter(|device| device.health.fault().is_none())
    }

    /// The fault of a node whose every device is lost, or that runs a graph with such a node.
    pub(crate) fn fault(&self) -> Option<Error> {
        self.bindings.iter().zip(&self.nodes).find_map(|(bindings, node)| {
            let faults = bindings
                .iter()
                .map(|it| it.fault().or_else(|| it.inner_plans().find_map(|plan| plan.fault())));
            Some(faults.reduce(|first, next| next.and(first))??.at_node(&node.name))
        })
    }
}

fn users(
    graph: &Graph,
    bindings: &[Vec<Arc<DeviceBinding>>],
) -> Vec<SmallVec<[Arc<AttachedDevice>; 1]>> {
    let nodes = graph.nodes().iter().enumerate();
    let readers =
        nodes.flat_map(|(id, node)| node.inputs.iter().map(move |input| (input.value, id)));
    let writers = graph.values().iter().enumerate().filter_map(|(value, info)| match info.origin {
        Origin::Node(node) => Some((value, node)),
        Origin::Input | Origin::Constant(_) => None,
    });
    let mut users = vec![SmallVec::new(); graph.values().len()];
    for (value, node) in readers.chain(writers) {
        for device in bindings[node].iter().map(|binding| &binding.device) {
            if !device.is_built_in && !users[value].iter().any(|known| Arc::ptr_eq(known, device)) {
                users[value].push(device.clone());
            }
        }
    }
    users
}
