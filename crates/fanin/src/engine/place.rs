//! Loads one node's program on its devices.

use std::sync::{Arc, Weak};

use super::dispatch::{Instance, Replica, Replicas};
use super::load::{Devices, Placed, Target, add_new};
use super::wire::Wiring;
use super::{Loaded, Loader};
use crate::device::{Desk, Foresight};
use crate::error::{error, listing};
use crate::executor::{ASYNC_DEVICE, Shared};
use crate::graph::{Node, Origin};
use crate::layer::{Site, SiteInput};
use crate::{Error, ErrorKind, LoadContext, Port, Result, Signature};

pub(super) struct Found {
    /// The node's own, and then its fallbacks.
    pub(super) all: Devices,
    own: Devices,
}

pub(super) fn find_devices(executor: &Shared, node: &Node) -> Result<Found> {
    let known = || listing(executor.devices.iter().map(|device| &*device.name));
    let add = |found: &mut Devices, name: &str| {
        let is_named = |&index: &usize| {
            let device = &executor.devices[index];
            *device.group == *name || *device.name == *name
        };
        let named: Devices = (0..executor.devices.len()).filter(is_named).collect();
        add_new(found, &named);
        match named[..] {
            [] => Err(error!(UnknownDevice, "there is no device {name:?} (devices: {})", known())),
            _ => Ok(()),
        }
    };
    let default = node.program.default_device().filter(|_| node.devices.is_empty());
    let mut own = Devices::new();
    node.devices
        .iter()
        .map(|name| &**name)
        .chain(default)
        .try_for_each(|name| add(&mut own, name))?;
    if own.is_empty() {
        return Err(error!(UnknownDevice, "no device was chosen with `on` (devices: {})", known()));
    }
    let mut all = own.clone();
    node.fallbacks.iter().try_for_each(|name| add(&mut all, name))?;
    Ok(Found { all, own })
}

/// A node whose kernels are loaded, but not yet wired.
#[derive(Default)]
pub(super) struct Placing {
    /// None for a merge.
    replicas: Vec<Replica>,
    is_plain_closure: bool,
    pub(super) inner_plans: Vec<Weak<Loaded>>,
}

impl Placing {
    /// Loads `node` on those of its devices that are not lost, and drops the others from the list.
    pub(super) async fn load(
        loader: &Loader<'_>,
        node: &Node,
        found: &mut Found,
        is_measured: bool,
    ) -> Result<Self> {
        let mut placing = Self::default();
        if node.is_merge() {
            return Ok(placing);
        }
        let mut fault = None;
        found.all.retain(|&mut device| {
            loader.executor.devices[device].health.fault().map(|own| fault = Some(own)).is_none()
        });
        for &device in &found.all {
            placing.add(loader, node, device, !found.own.contains(&device), is_measured).await?;
        }
        let Some(first) = placing.replicas.first() else {
            return Err(fault.expect("a node has a device"));
        };
        let differs = |replica: &&Replica| {
            replica.copies.iter().any(|copy| copy.kernel.info().signature() != placing.signature())
        };
        if let Some(other) = placing.replicas[1..].iter().find(differs) {
            let (first, other) = (&first.desk.device.name, &other.desk.device.name);
            return Err(error!(
                LoadFailed,
                "devices {first:?} and {other:?} disagree on its signature"
            ));
        }
        placing.is_plain_closure =
            found.all[..] == [ASYNC_DEVICE] && !is_measured && !node.program.is_in_order();
        Ok(placing)
    }

    async fn add(
        &mut self,
        loader: &Loader<'_>,
        node: &Node,
        index: usize,
        is_fallback: bool,
        is_measured: bool,
    ) -> Result<()> {
        let (executor, device) = (loader.executor, &loader.executor.devices[index]);
        let mut copies = Vec::with_capacity(node.copies);
        for _ in 0..node.copies {
            let context = LoadContext::new(loader, node, device);
            let kernel = device.device.load(&node.program, &context).await;
            let kernel = kernel.map_err(|cause| Error::from_cause(ErrorKind::LoadFailed, cause))?;
            let (_memory, inner_plans) = context.finish();
            self.inner_plans.extend(inner_plans);
            copies.push(Instance { kernel, calls: Arc::default(), _memory });
        }
        // The time of a whole graph includes its queues, where its own nodes decide better.
        let foresight = match executor.refuses_early && self.inner_plans.is_empty() {
            true => Foresight::Refuses,
            false if is_measured => Foresight::Measures,
            false => Foresight::None,
        };
        let lane = loader.family.device_lanes[index].clone();
        let desk = Arc::new(Desk::new(device.clone(), lane, is_fallback, foresight));
        let (info, placement) = (copies[0].kernel.info(), executor.placement);
        let own = info.space.clone().filter(|_| placement.keeps_resident);
        let peers = if placement.copies_peer_to_peer { info.peers.clone() } else { Vec::new() };
        self.replicas.push(Replica { desk, own, peers, copies, turn: 0.into() });
        Ok(())
    }

    pub(super) fn signature(&self) -> Option<&Signature> {
        self.replicas.first()?.copies[0].kernel.info().signature()
    }

    pub(super) fn couples_rows(&self) -> bool {
        self.replicas.iter().any(|replica| replica.copies[0].kernel.info().couples_rows())
    }

    pub(super) fn desks(&self) -> Vec<Arc<Desk>> {
        self.replicas.iter().map(|replica| replica.desk.clone()).collect()
    }

    pub(super) fn finish(
        self,
        loader: &Loader<'_>,
        node: &Node,
        wiring: &Wiring,
        ports: &[Port],
    ) -> Result<Placed> {
        let signature = self.signature().cloned().map(Box::new);
        let Some(first) = self.replicas.first() else {
            return Ok(Placed { target: Target::Merge, signature });
        };
        let kernel = first.copies[0].kernel.clone();
        let target = match &node.layers {
            Some(layers) => {
                let count = wiring.guard.as_ref().map_or(wiring.inputs.len(), |guard| guard.ports);
                let input = |value: usize| SiteInput {
                    port: ports[value].clone(),
                    is_constant: matches!(loader.graph.value(value).origin, Origin::Constant(_)),
                };
                let inputs = (0..count).map(|index| wiring.value_at(index).map(input)).collect();
                let info = kernel.info().clone().with_coupled_rows(self.couples_rows());
                let site = Site::new(node.name.clone(), inputs, Replicas::new(self.replicas));
                Target::Layered(layers.wrap(&site, &info)?)
            }
            None if self.is_plain_closure && wiring.guard.is_none() => Target::Direct(kernel),
            None => Target::Replicas(Box::new(Replicas::new(self.replicas))),
        };
        Ok(Placed { target, signature })
    }
}
