//! Loads a graph's programs on their devices.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use futures::FutureExt;
use smallvec::SmallVec;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::dispatch::{Instance, Replica, Replicas};
use super::schedule::Schedules;
use super::state_pool::StatePool;
use super::turn::Lines;
use super::wire::{Wiring, wire};
use crate::device::Attached;
use crate::error::{error, listing};
use crate::executor::{ASYNC_DEVICE, Placement, Shared};
use crate::graph::{Node, Origin, ValueId};
use crate::{
    DType, Error, ErrorKind, Graph, Kernel, LoadContext, Port, Result, Signature, TensorError,
    TensorMut,
};

/// Indices into the executor's devices.
type Devices = SmallVec<[usize; 2]>;

/// What a `Plan` points to.
// Aligned, to keep the reference count, which every run writes, off the lines that every node reads.
#[repr(align(128))]
pub(crate) struct Loaded {
    // First, so that the kernels are dropped before the devices.
    pub(crate) states: StatePool,
    pub(crate) graph: Graph,
    pub(super) wiring: Vec<Wiring>,
    /// Each value's name and type, as narrow as its kernel's signature makes it.
    pub(crate) ports: Vec<Port>,
    pub(super) schedules: Schedules,
    pub(crate) executor: Arc<Shared>,
    /// For each node, where it is loaded.
    devices: Vec<Devices>,
    /// For each value, the devices that read it and then those that write it.
    users: Vec<Devices>,
    pub(super) lines: Lines,
    pub(super) next_lane: AtomicUsize,
}

/// Only an open pool and its states hold these, so unloading frees them.
pub(super) struct Kernels {
    pub(super) placed: Vec<Placed>,
    /// The plan's and the executor's (invariant 4). Last, so that they outlive the kernels.
    pub(super) _tracked: [TaskTrackerToken; 2],
}

pub(super) enum Target {
    /// An async closure on the built-in device, with no queue, order, replica or memory to mind.
    Direct(Arc<dyn Kernel>),
    Replicas(Box<Replicas>),
}

/// A node's kernels.
pub(super) struct Placed {
    pub(super) target: Target,
    pub(super) signature: Option<Box<Signature>>,
}

impl Loaded {
    /// Zeroed host memory for `value`, from one of its devices if any supplies it.
    pub(crate) fn alloc(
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

    /// The fault of a node whose every device is lost.
    pub(crate) fn fault(&self) -> Option<Error> {
        self.devices.iter().zip(self.graph.nodes()).find_map(|(devices, node)| {
            let faults = devices.iter().map(|&device| self.executor.devices[device].health.fault());
            Some(faults.reduce(|first, next| next.and(first))??.at_node(&node.name))
        })
    }
}

pub(crate) async fn load(executor: &Arc<Shared>, graph: &Graph) -> Result<Loaded> {
    // Before any model is read, so that a misspelt device fails fast.
    let devices = graph
        .nodes()
        .iter()
        .map(|node| find_devices(executor, node).map_err(|error| error.at_node(&node.name)));
    let mut devices: Vec<_> = devices.collect::<Result<_>>()?;

    let mut ports: Vec<Port> = graph.values().iter().map(|value| value.port.clone()).collect();
    let mut wiring = Vec::with_capacity(devices.len());
    let mut kernels = Vec::with_capacity(devices.len());
    for (node, devices) in graph.nodes().iter().zip(&mut devices) {
        let loading = async {
            let placed = place(executor, graph, node, devices).await?;
            wiring.push(wire(node, placed.signature.as_deref(), &mut ports)?);
            kernels.push(placed);
            Ok(())
        };
        let loaded = AssertUnwindSafe(loading).catch_unwind().await;
        loaded
            .unwrap_or_else(|payload| Err(Error::from_panic(&*payload)))
            .map_err(|error| error.at_node(&node.name))?;
        tokio::task::coop::consume_budget().await;
    }

    Ok(Loaded {
        states: StatePool::new(kernels, executor),
        schedules: Schedules::new(graph, &wiring, executor.fuse_chains),
        graph: graph.clone(),
        users: users(graph, &devices),
        wiring,
        ports,
        executor: executor.clone(),
        devices,
        lines: Lines::new(graph),
        next_lane: 0.into(),
    })
}

fn find_devices(executor: &Shared, node: &Node) -> Result<Devices> {
    let known = || listing(executor.devices.iter().map(|device| &*device.name));
    let default = node.program.default_device().filter(|_| node.devices.is_empty());
    let mut found = Devices::new();
    for name in node.devices.iter().map(|name| &**name).chain(default) {
        let is_named = |&index: &usize| {
            let device = &executor.devices[index];
            *device.group == *name || *device.name == *name
        };
        let named: Devices = (0..executor.devices.len()).filter(is_named).collect();
        if named.is_empty() {
            return Err(error!(
                UnknownDevice,
                "there is no device {name:?} (devices: {})",
                known()
            ));
        }
        add_new(&mut found, &named);
    }
    if found.is_empty() {
        return Err(error!(UnknownDevice, "no device was chosen with `on` (devices: {})", known()));
    }
    Ok(found)
}

/// Loads `node` on those of `devices` that are not lost, and drops the others from the list.
async fn place(
    executor: &Shared,
    graph: &Graph,
    node: &Node,
    devices: &mut Devices,
) -> Result<Placed> {
    let mut fault = None;
    devices.retain(|&mut device| {
        executor.devices[device].health.fault().map(|own| fault = Some(own)).is_none()
    });
    let mut replicas = Vec::with_capacity(devices.len());
    for &device in &*devices {
        replicas
            .push(load_replica(graph, node, &executor.devices[device], executor.placement).await?);
    }
    let Some(first) = replicas.first() else { return Err(fault.expect("a node has a device")) };

    let kernel = &first.copies[0].kernel;
    let signature = kernel.info().signature();
    let differs = |replica: &&Replica| {
        replica.copies.iter().any(|copy| copy.kernel.info().signature() != signature)
    };
    if let Some(other) = replicas[1..].iter().find(differs) {
        let (first, other) = (&first.device.name, &other.device.name);
        return Err(error!(
            LoadFailed,
            "devices {first:?} and {other:?} disagree on its signature"
        ));
    }
    let signature = signature.cloned().map(Box::new);
    let target = match devices[..] {
        [ASYNC_DEVICE] if !node.program.is_in_order() => Target::Direct(kernel.clone()),
        _ => Target::Replicas(Box::new(Replicas::new(replicas))),
    };
    Ok(Placed { target, signature })
}

async fn load_replica(
    graph: &Graph,
    node: &Node,
    device: &Arc<Attached>,
    placement: Placement,
) -> Result<Replica> {
    let mut copies = Vec::with_capacity(node.copies);
    for _ in 0..node.copies {
        let context = LoadContext::new(graph, node, device);
        let kernel = device.device.load(&node.program, &context).await;
        let kernel = kernel.map_err(|cause| Error::from_cause(ErrorKind::LoadFailed, cause))?;
        copies.push(Instance {
            kernel,
            calls: Arc::default(),
            _memory: context.into_reservation(),
        });
    }
    let info = copies[0].kernel.info();
    let own = info.space.clone().filter(|_| placement.keeps_resident);
    let peers = if placement.copies_peer_to_peer { info.peers.clone() } else { Vec::new() };
    Ok(Replica { device: device.clone(), own, peers, copies, turn: 0.into() })
}

fn users(graph: &Graph, devices: &[Devices]) -> Vec<Devices> {
    let mut users = vec![Devices::new(); graph.values().len()];
    for (node, devices) in graph.nodes().iter().zip(devices) {
        node.inputs.iter().for_each(|input| add_new(&mut users[input.value], devices));
    }
    for (value, users) in graph.values().iter().zip(&mut users) {
        if let Origin::Node(node) = value.origin {
            add_new(users, &devices[node]);
        }
    }
    users
}

fn add_new(devices: &mut Devices, more: &[usize]) {
    for device in more {
        if !devices.contains(device) {
            devices.push(*device);
        }
    }
}
