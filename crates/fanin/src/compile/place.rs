//! Loads one node's program on its devices, and decides how its calls will reach them.

use std::sync::Arc;

use super::Compiler;
use super::wire::Wiring;
use crate::base::{ValueId, error, listing};
use crate::device::{Copies, CostMode, DeviceBinding, NodeSpec, Replica, Replicas};
use crate::graph::{Node, Origin};
use crate::layer::{Site, SiteInput};
use crate::{Graph, Kernel, KernelInfo, Port, Result, Signature, Tensor, Type};

/// What a node's task calls.
pub(crate) struct NodeKernel {
    pub(crate) target: Target,
    pub(crate) signature: Option<Box<Signature>>,
    /// Whether its wiring has one, so that other nodes need not look there.
    pub(crate) has_guard: bool,
    /// Its output, if that is the only one and may be any tensor. Such a reply needs no further check.
    pub(crate) plain_output: Option<ValueId>,
}

/// Chosen for each node by what that node uses.
pub(crate) enum Target {
    /// An async closure on the built-in device, which needs no slot. A call goes through `replicas` only if it is to
    /// be timed or has an input to download.
    Inline {
        kernel: Arc<dyn Kernel>,
        /// `None` if its calls are never timed.
        timed: Option<Arc<DeviceBinding>>,
        replicas: Box<Replicas>,
    },
    Replicas(Box<Replicas>),
    /// The outermost layer.
    Layered(Arc<dyn Kernel>),
    Merge,
    Race,
}

impl Compiler<'_> {
    /// The node's own devices, and then its fallbacks. A merge needs none.
    pub(super) fn bind_devices(
        &self,
        node: &Node,
        mode: CostMode,
    ) -> Result<Vec<Arc<DeviceBinding>>> {
        let known = || listing(self.devices.iter().map(|device| &*device.name));
        let default = node.program.default_device().filter(|_| node.devices.is_empty());
        let own = node.devices.iter().map(|name| &**name).chain(default);
        if own.clone().next().is_none() {
            return Err(error!(
                UnknownDevice,
                "no device was chosen with `on` (devices: {})",
                known()
            ));
        }
        let fallbacks = node.fallbacks.iter().map(|name| (&**name, true));
        let mut bindings = Vec::<Arc<DeviceBinding>>::new();
        for (name, is_fallback) in
            own.map(|name| (name, false)).chain(fallbacks).filter(|_| !node.is_merge())
        {
            let devices = self.devices.iter().zip(self.quotas);
            let mut named =
                devices.filter(|(it, _)| *it.group == *name || *it.name == *name).peekable();
            if named.peek().is_none() {
                return Err(error!(
                    UnknownDevice,
                    "there is no device {name:?} (devices: {})",
                    known()
                ));
            }
            for (device, quota) in named {
                if !bindings.iter().any(|known| Arc::ptr_eq(&known.device, device)) {
                    bindings.push(
                        DeviceBinding::new(device.clone(), quota.clone(), is_fallback, mode).into(),
                    );
                }
            }
        }
        Ok(bindings)
    }

    fn node_spec(&self, graph: &Graph, node: &Node) -> NodeSpec {
        let constant = |value| match &graph.value(value).origin {
            Origin::Constant(data) => Some(data.clone()),
            Origin::Input | Origin::Node(_) => None,
        };
        NodeSpec {
            name: node.name.clone(),
            program: node.program.clone(),
            copies: node.copies,
            inputs: node
                .inputs
                .iter()
                .map(|input| (input.port.clone(), constant(input.value)))
                .collect(),
            output_count: node.outputs.values().len(),
            transfers: self.options.transfers,
            plan: self.plan.clone(),
            _tracked: self.tracked.clone(),
        }
    }
}

/// A node whose kernels are loaded, but not yet wired.
#[derive(Default)]
pub(super) struct Placement {
    /// What holds for all its kernels.
    pub(super) info: KernelInfo,
    /// One of them. A merge has none.
    first: Option<Arc<dyn Kernel>>,
    replicas: Vec<Replica>,
}

impl Placement {
    /// Devices that are lost, or find out now that they are, get the program when they are back. One must take it now.
    pub(super) async fn load(
        compiler: &Compiler<'_>,
        graph: &Graph,
        node: &Node,
        bindings: &[Arc<DeviceBinding>],
    ) -> Result<Self> {
        let spec = Arc::new(compiler.node_spec(graph, node));
        let mut loads = Vec::new();
        for binding in bindings {
            loads.push(match binding.device.health.fault() {
                Some(fault) => Err(fault),
                None => match Copies::load(&spec, binding).await {
                    Err(error) if binding.is_healthy() => return Err(error),
                    loaded => loaded,
                },
            });
        }
        let loaded = || {
            bindings
                .iter()
                .zip(&loads)
                .filter_map(|(it, load)| Some((&it.device.name, load.as_ref().ok()?)))
        };
        let Some((device, copies)) = loaded().next() else {
            return loads.into_iter().find_map(Result::err).map_or(Ok(Self::default()), Err);
        };
        let first = copies.first().clone();
        if let Some((other, _)) =
            loaded().skip(1).find(|(_, it)| !it.have_signature_of(first.info()))
        {
            return Err(error!(
                LoadFailed,
                "devices {device:?} and {other:?} disagree on its signature"
            ));
        }
        let couples_rows = loaded().any(|(_, copies)| copies.first().info().couples_rows());
        let info = first.info().clone().with_coupled_rows(couples_rows);
        let replicas = bindings.iter().cloned().zip(loads).map(|(binding, load)| match load {
            Ok(copies) => Replica::loaded(binding, copies),
            Err(_) => Replica::late(binding, spec.clone(), info.clone()),
        });
        Ok(Self { replicas: replicas.collect(), info, first: Some(first) })
    }

    pub(super) fn finish(
        self,
        graph: &Graph,
        node: &Node,
        wiring: &Wiring,
        ports: &[Port],
    ) -> Result<NodeKernel> {
        let inline = match &self.replicas[..] {
            [only] if only.binding.is_inline() && !node.program.is_in_order() => {
                Some(only.binding.clone())
            }
            _ => None,
        };
        let replicas = Replicas::new(self.replicas);
        let target = match (self.first, &node.layers, inline) {
            (None, ..) if node.is_race() => Target::Race,
            (None, ..) => Target::Merge,
            (_, Some(layers), _) => {
                let input = |value: usize| SiteInput {
                    port: ports[value].clone(),
                    is_constant: matches!(graph.value(value).origin, Origin::Constant(_)),
                };
                let inputs = wiring.by_port().map(|value| value.map(input)).collect();
                let output =
                    |value: usize| (ports[value].clone(), graph.value(value).weigher.clone());
                let outputs = wiring.outputs.iter().map(|value| value.map(output)).collect();
                let site = Site::new(node.name.clone(), inputs, outputs, replicas);
                Target::Layered(layers.wrap(&site, &self.info)?)
            }
            (Some(kernel), None, Some(binding)) => Target::Inline {
                kernel,
                timed: binding.is_timed().then_some(binding),
                replicas: replicas.into(),
            },
            (_, None, None) => Target::Replicas(replicas.into()),
        };
        let signature = self.info.signature().cloned().map(Box::new);
        let plain_output = match wiring.outputs[..] {
            [Some(value)] if signature.is_none() && ports[value].ty == Type::of::<Tensor>() => {
                Some(value)
            }
            _ => None,
        };
        Ok(NodeKernel { plain_output, target, signature, has_guard: wiring.guard.is_some() })
    }
}
