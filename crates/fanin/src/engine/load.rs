//! Loads a graph's programs, and matches its wiring to the kernels' signatures.

use std::collections::{HashMap, HashSet};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use smallvec::SmallVec;
use tokio::sync::Semaphore;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::schedule::Schedules;
use super::state_pool::StatePool;
use crate::error::{error, listing};
use crate::executor::{Attached, Shared};
use crate::graph::{Node, NodeOutputs, ValueId};
use crate::{Error, ErrorKind, Graph, Kernel, LoadContext, Port, Result, Signature};

/// The value, if any, at each of a kernel's ports.
type ByPort = SmallVec<[Option<ValueId>; 1]>;

/// What a `Plan` points to.
// Aligned, to keep the reference count, which every run writes, off the lines that every node reads.
#[repr(align(128))]
pub(crate) struct Loaded {
    // First, so that the kernels are dropped before the devices.
    pub(crate) states: StatePool,
    pub(crate) graph: Graph,
    pub(super) wiring: Vec<Wiring>,
    /// Each value's name and type, as narrow as its kernel's signature makes it.
    pub(super) ports: Vec<Port>,
    pub(super) schedules: Schedules,
    pub(crate) executor: Arc<Shared>,
}

/// A node's values in its kernel's order.
pub(super) struct Wiring {
    pub(super) inputs: SmallVec<[ValueId; 2]>,
    /// `None` for an output that the graph does not use.
    pub(super) outputs: ByPort,
    pub(super) done: Option<ValueId>,
}

/// Only an open pool and its states hold these, so unloading frees them.
pub(super) struct Kernels {
    pub(super) placed: Vec<Placed>,
    /// The plan's and the executor's (invariant 4). Last, so that they outlive the kernels.
    pub(super) _tracked: [TaskTrackerToken; 2],
}

/// A kernel and the queue before its device.
pub(super) struct Placed {
    pub(super) kernel: Arc<dyn Kernel>,
    pub(super) queue: Option<Arc<Semaphore>>,
    pub(super) signature: Option<Box<Signature>>,
}

pub(crate) async fn load(executor: &Arc<Shared>, graph: &Graph) -> Result<Loaded> {
    // Before any model is read, so that a misspelt device fails fast.
    let devices = graph
        .nodes()
        .iter()
        .map(|node| find_device(executor, node).map_err(|error| error.at_node(&node.name)));
    let devices: Vec<_> = devices.collect::<Result<_>>()?;

    let mut ports: Vec<Port> = graph.values().iter().map(|value| value.port.clone()).collect();
    let mut wiring = Vec::with_capacity(devices.len());
    let mut kernels = Vec::with_capacity(devices.len());
    for (node, device) in graph.nodes().iter().zip(devices) {
        let context = LoadContext { graph, node, device };
        let loading = async {
            let kernel = device.device.load(&node.program, &context).await;
            let kernel = kernel.map_err(|cause| Error::from_cause(ErrorKind::LoadFailed, cause))?;
            let signature = kernel.info().signature().cloned().map(Box::new);
            wiring.push(wire(node, signature.as_deref(), &mut ports)?);
            kernels.push(Placed { kernel, queue: device.queue.clone(), signature });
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
        wiring,
        ports,
        executor: executor.clone(),
    })
}

fn find_device<'a>(executor: &'a Shared, node: &Node) -> Result<&'a Attached> {
    let name = node.device.as_deref().or(node.program.default_device());
    let found = executor.devices.iter().find(|device| Some(&*device.name) == name);
    found.ok_or_else(|| {
        let known = listing(executor.devices.iter().map(|device| &*device.name));
        match name {
            Some(name) => error!(UnknownDevice, "there is no device {name:?} (devices: {known})"),
            None => error!(UnknownDevice, "no device was chosen with `on` (devices: {known})"),
        }
    })
}

fn wire(node: &Node, signature: Option<&Signature>, ports: &mut [Port]) -> Result<Wiring> {
    if let Some(signature) = signature {
        check_names("input", signature.inputs())?;
        check_names("output", signature.outputs())?;
    }
    let (inputs, outputs) = match signature {
        Some(signature) => (
            wire_inputs(node, signature.inputs(), ports)?,
            wire_outputs(node, signature.outputs(), ports)?,
        ),
        None if node.inputs.iter().any(|input| input.port.is_some()) => {
            return Err(error!(
                InvalidGraph,
                "inputs are wired by name, but the kernel has no signature"
            ));
        }
        None => (
            node.inputs.iter().map(|input| input.value).collect(),
            node.outputs.values().iter().copied().map(Some).collect(),
        ),
    };
    let done = if let NodeOutputs::Done(value) = node.outputs { Some(value) } else { None };
    Ok(Wiring { inputs, outputs, done })
}

fn check_names(side: &str, ports: &[Port]) -> Result<()> {
    let mut seen = HashSet::new();
    match ports.iter().map(Port::name).find(|name| name.is_empty() || !seen.insert(*name)) {
        Some("") => Err(error!(InvalidGraph, "the kernel has an {side} with an empty name")),
        Some(name) => Err(error!(InvalidGraph, "the kernel has two {side}s named {name:?}")),
        None => Ok(()),
    }
}

fn wire_inputs(node: &Node, declared: &[Port], ports: &[Port]) -> Result<SmallVec<[ValueId; 2]>> {
    let wired: ByPort = if node.inputs.iter().any(|input| input.port.is_some()) {
        let named =
            node.inputs.iter().filter_map(|input| Some((input.port.as_ref()?, input.value)));
        match_names("input", named, declared)?
    } else if node.inputs.len() == declared.len() {
        node.inputs.iter().map(|input| Some(input.value)).collect()
    } else {
        let (expected, got, names) = (declared.len(), node.inputs.len(), names(declared));
        return Err(error!(InvalidGraph, "expected {expected} inputs ({names}), got {got}"));
    };

    let check = |(port, value): (&Port, Option<ValueId>)| {
        let value =
            value.ok_or_else(|| error!(InvalidGraph, "input {:?} is not wired", port.name))?;
        let given = &ports[value];
        if !port.ty.overlaps(&given.ty) {
            return Err(error!(
                InvalidGraph,
                "input {:?}: expected {}, but {:?} is {}", port.name, port.ty, given.name, given.ty
            ));
        }
        Ok(value)
    };
    declared.iter().zip(wired).map(check).collect()
}

fn wire_outputs(node: &Node, declared: &[Port], ports: &mut [Port]) -> Result<ByPort> {
    let wired = match &node.outputs {
        NodeOutputs::Only(value) if declared.len() == 1 => SmallVec::from([Some(*value)]),
        NodeOutputs::Only(_) => {
            let (count, names) = (declared.len(), names(declared));
            return Err(error!(
                InvalidGraph,
                "expected a kernel with 1 output, got one with {count} ({names}); choose with `outputs`"
            ));
        }
        NodeOutputs::Named { ports, values } => {
            match_names("output", ports.iter().zip(values.iter().copied()), declared)?
        }
        NodeOutputs::Done(_) => SmallVec::from_elem(None, declared.len()),
    };

    for (port, value) in declared.iter().zip(&wired) {
        let Some(value) = value else { continue };
        let ty = &mut ports[*value].ty;
        if !ty.overlaps(&port.ty) {
            let Port { name, ty: returned } = port;
            return Err(error!(
                InvalidGraph,
                "output {name:?}: expected {ty}, but the kernel returns {returned}"
            ));
        }
        *ty = port.ty.clone();
    }
    Ok(wired)
}

/// Puts each named value at the position of its port.
fn match_names<'a>(
    side: &str,
    named: impl Iterator<Item = (&'a Arc<str>, ValueId)>,
    declared: &[Port],
) -> Result<ByPort> {
    let positions: HashMap<&str, usize> = declared.iter().map(Port::name).zip(0..).collect();
    let mut wired = ByPort::from_elem(None, declared.len());
    for (name, value) in named {
        let position = *positions.get(&**name).ok_or_else(|| {
            error!(InvalidGraph, "the kernel has no {side} {name:?} ({side}s: {})", names(declared))
        })?;
        if wired[position].replace(value).is_some() {
            return Err(error!(InvalidGraph, "{side} {name:?} is wired twice"));
        }
    }
    Ok(wired)
}

fn names(ports: &[Port]) -> String {
    listing(ports.iter().map(Port::name))
}
