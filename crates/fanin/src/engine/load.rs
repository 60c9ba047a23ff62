//! A loaded graph, and how it is made.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};

use fanin_pool::Proven;
use futures::FutureExt;
use smallvec::SmallVec;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::dispatch::Replicas;
use super::place::{self, Placing};
use super::readers::{Readers, note_readers};
use super::schedule::{Edition, Schedules};
use super::state_pool::{Closed, StatePool};
use super::turn::Lines;
use super::wire::{Wiring, wire};
use crate::admission::{Bounds, Lane, Pass};
use crate::device::Desk;
use crate::executor::Shared;
use crate::graph::{Names, NodeId, Origin, ValueId};
use crate::memory::SMALLEST_COUNTED;
use crate::metrics::Meters;
use crate::{
    DType, Error, Graph, Kernel, Port, Result, Signature, TensorError, TensorMut, with_element,
};

/// Indices into the executor's devices.
pub(super) type Devices = SmallVec<[usize; 2]>;

/// What all versions of a plan share.
pub(crate) struct Family {
    pub(super) lane: Arc<Lane>,
    pub(super) lines: Lines,
    /// Its share of each device's queue.
    pub(super) device_lanes: Vec<Arc<Lane>>,
    /// Its own, and then those of the plans that it is a part of.
    pub(crate) trackers: Vec<TaskTracker>,
}

impl Family {
    pub(crate) fn new(executor: &Shared, bounds: Bounds, outer: &[TaskTracker]) -> Self {
        let own = TaskTracker::new();
        own.close();
        Self {
            lane: Lane::new(bounds).into(),
            lines: Lines::default(),
            device_lanes: executor.devices.iter().map(|_| Lane::unbounded().into()).collect(),
            trackers: [own].into_iter().chain(outer.iter().cloned()).collect(),
        }
    }
}

/// One version of a plan.
// Aligned, to keep the reference count, which every run writes, off the lines that every node reads.
#[repr(align(128))]
pub(crate) struct Loaded {
    // First, so that the kernels are dropped before the devices.
    pub(crate) states: StatePool,
    pub(crate) graph: Graph,
    /// The graph's, and those of the versions before it.
    pub(crate) names: Arc<Names>,
    pub(crate) version: u64,
    pub(crate) family: Arc<Family>,
    pub(super) wiring: Vec<Wiring>,
    /// Each value's name and type, as narrow as its kernel's signature makes it.
    pub(crate) ports: Vec<Port>,
    pub(super) schedules: Schedules,
    pub(crate) executor: Proven<Arc<Shared>>,
    /// For each node, where it is loaded.
    pub(super) desks: Vec<Vec<Arc<Desk>>>,
    /// Whether any of its kernels [couples rows](crate::KernelInfo::couples_rows).
    pub(crate) couples_rows: bool,
    /// Whether its calls are timed.
    pub(super) is_measured: bool,
    /// The plans that its nodes' kernels run.
    inner_plans: Vec<(NodeId, Weak<Loaded>)>,
    /// For each value, the devices that read it and then those that write it.
    users: Vec<Devices>,
    pub(super) next_lane: AtomicUsize,
    pub(crate) meters: Option<Meters>,
}

/// Only an open pool and its states hold these, so unloading frees them.
pub(super) struct Kernels {
    pub(super) placed: Vec<Placed>,
    pub(super) executor: usize,
    /// The plan's and the executor's (invariant 4). Last, so that they outlive the kernels.
    pub(super) _tracked: Vec<TaskTrackerToken>,
}

pub(super) enum Target {
    /// An async closure on the built-in device, with no queue, order, replica, guard or cost to mind.
    Direct(Arc<dyn Kernel>),
    Replicas(Box<Replicas>),
    /// The outermost layer.
    Layered(Arc<dyn Kernel>),
    Merge,
}

/// A node's kernels.
pub(super) struct Placed {
    pub(super) target: Target,
    pub(super) signature: Option<Box<Signature>>,
}

impl Loaded {
    pub(crate) fn readers(&self, node: NodeId) -> Readers {
        self.wiring[node].readers
    }

    /// Zeroed host memory for `value`, which counts against the memory budget if it is large.
    pub(crate) fn alloc(
        &self,
        value: Option<ValueId>,
        dtype: DType,
        shape: &[usize],
    ) -> Result<TensorMut> {
        let len = shape.iter().try_fold(1_isize, |len, &it| len.checked_mul(it.try_into().ok()?));
        let element = with_element!(dtype, T => size_of::<T>() as u64);
        let bytes = len.map(|len| element.saturating_mul(len as u64));
        // A shape that overflows is an error of its own.
        let Some(bytes @ SMALLEST_COUNTED..) = bytes else {
            return Ok(self.zeros(value, dtype, shape)?);
        };
        let held = self.executor.memory.hold_buffer(bytes)?;
        let mut buffer = self.zeros(value, dtype, shape)?;
        buffer.attach(held);
        Ok(buffer)
    }

    /// From one of the value's devices if any supplies memory, and otherwise from the pool.
    fn zeros(
        &self,
        value: Option<ValueId>,
        dtype: DType,
        shape: &[usize],
    ) -> Result<TensorMut, TensorError> {
        let users = value.iter().flat_map(|&value| &self.users[value]);
        users
            .filter_map(|&user| self.executor.devices[user].device.alloc_host(dtype, shape))
            .find(|buffer| buffer.dtype() == dtype && buffer.shape() == shape)
            .map_or_else(|| self.executor.buffers.zeros(dtype, shape), Ok)
    }

    /// The graph's outputs, under their own names.
    pub(crate) fn outputs(&self) -> Vec<Port> {
        let outputs = self.graph.output_names().zip(self.graph.output_ids());
        outputs.map(|(name, value)| self.ports[value].named(name.into())).collect()
    }

    pub(crate) fn is_constant(&self, node: NodeId, input: usize) -> bool {
        let value = self.wiring[node].value_at(input);
        value.is_some_and(|value| matches!(self.graph.value(value).origin, Origin::Constant(_)))
    }

    #[inline]
    pub(super) fn leave(&self, pass: Option<Pass>) {
        pass.into_iter().for_each(|pass| self.executor.admission.leave(&self.family.lane, pass));
    }

    pub(crate) fn check_open(&self) -> Result<()> {
        self.states.check_open(&self.graph)?;
        let is_closed = self.executor.admission.is_closed();
        if is_closed { Err(Closed::ShuttingDown.error(&self.graph)) } else { Ok(()) }
    }

    /// The fault of a node whose every device is lost.
    pub(crate) fn fault(&self) -> Option<Error> {
        let own = self.desks.iter().enumerate().filter_map(|(node, desks)| {
            let faults = desks.iter().map(|desk| desk.device.health.fault());
            Some((node, faults.reduce(|first, next| next.and(first))??))
        });
        let inner = self.inner_plans.iter();
        let inner = inner.filter_map(|(node, plan)| Some((*node, plan.upgrade()?.fault()?)));
        own.chain(inner).next().map(|(node, fault)| fault.at_node(&self.graph.node(node).name))
    }
}

/// A load in progress.
pub(crate) struct Loader<'a> {
    pub(crate) executor: &'a Arc<Shared>,
    pub(crate) graph: &'a Graph,
    pub(crate) family: &'a Arc<Family>,
}

impl Loader<'_> {
    /// Loads the version that follows `previous`.
    pub(crate) async fn load(&self, previous: Option<&Loaded>) -> Result<Loaded> {
        let Self { executor, graph, family } = *self;
        // Before any model is read, so that a misspelt device fails fast.
        let devices = graph.nodes().iter().map(|node| {
            place::find_devices(executor, node).map_err(|error| error.at_node(&node.name))
        });
        let mut devices: Vec<_> = devices.collect::<Result<_>>()?;

        let is_measured =
            executor.refuses_early || graph.nodes().iter().any(|node| node.layers.is_some());
        let mut ports: Vec<Port> = graph.values().iter().map(|value| value.port.clone()).collect();
        let (mut wiring, mut kernels) = (Vec::new(), Vec::new());
        let (mut desks, mut inner_plans) = (Vec::new(), Vec::new());
        let mut couples_rows = false;
        for (id, (node, devices)) in graph.nodes().iter().zip(&mut devices).enumerate() {
            let loading = async {
                let placing = Placing::load(self, node, devices, is_measured).await?;
                let wired = wire(node, placing.signature(), &mut ports)?;
                couples_rows |= placing.couples_rows();
                desks.push(placing.desks());
                inner_plans.extend(placing.inner_plans.iter().map(|plan| (id, plan.clone())));
                kernels.push(placing.finish(self, node, &wired, &ports)?);
                wiring.push(wired);
                Ok(())
            };
            let loaded = AssertUnwindSafe(loading).catch_unwind().await;
            loaded
                .unwrap_or_else(|payload| Err(Error::from_panic(&*payload)))
                .map_err(|error| error.at_node(&node.name))?;
            tokio::task::coop::consume_budget().await;
        }

        note_readers(graph, &mut wiring);
        let (names, version) = match previous {
            Some(previous) => {
                (graph.names().succeeding(&previous.names).into(), previous.version + 1)
            }
            None => (graph.names().clone(), 1),
        };
        let edition = Edition { names: Arc::clone(&names), version, fuse: executor.fuse_chains };
        Ok(Loaded {
            states: StatePool::new(kernels, executor, &family.trackers),
            schedules: Schedules::new(graph, &wiring, edition),
            graph: graph.clone(),
            names,
            version,
            family: family.clone(),
            users: users(graph, devices.iter().map(|found| &found.all)),
            wiring,
            ports,
            executor: Proven::new(executor.clone()),
            desks,
            couples_rows,
            is_measured,
            inner_plans,
            next_lane: 0.into(),
            meters: (executor.meters.as_ref())
                .map(|all| all.meters(graph, previous.and_then(|it| it.meters.as_ref()))),
        })
    }
}

fn users<'a>(graph: &Graph, devices: impl Iterator<Item = &'a Devices>) -> Vec<Devices> {
    let devices: Vec<_> = devices.collect();
    let mut users = vec![Devices::new(); graph.values().len()];
    for (node, devices) in graph.nodes().iter().zip(&devices) {
        node.inputs.iter().for_each(|input| add_new(&mut users[input.value], devices));
    }
    for (value, users) in graph.values().iter().zip(&mut users) {
        if let Origin::Node(node) = value.origin {
            add_new(users, devices[node]);
        }
    }
    users
}

pub(super) fn add_new(devices: &mut Devices, more: &[usize]) {
    for device in more {
        if !devices.contains(device) {
            devices.push(*device);
        }
    }
}
