//! One node's kernels on one device.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::context::Claims;
use super::late_load::{LateLoad, Loading};
use super::{DeviceBinding, LoadContext, NodeSpec};
use crate::{Call, Error, ErrorKind, Kernel, KernelInfo, MemorySpace, Result};

pub(crate) struct Replica {
    pub(crate) binding: Arc<DeviceBinding>,
    kernels: Arc<OnceLock<Copies>>,
    late: Option<LateLoad>,
}

/// All copies of a program on one device.
pub(crate) struct Copies {
    copies: Vec<KernelCopy>,
    next: AtomicUsize,
    /// Where inputs may be beside the host, as far as the executor's options allow.
    pub(super) own: Option<MemorySpace>,
    peers: Vec<MemorySpace>,
}

pub(super) struct KernelCopy {
    pub(super) kernel: Arc<dyn Kernel>,
    /// Has a weak reference for each call in the kernel.
    pub(super) calls: Arc<()>,
    /// After the kernel, so that memory is not offered again before it is free.
    _claims: Claims,
}

impl Copies {
    pub(crate) async fn load(node: &NodeSpec, binding: &DeviceBinding) -> Result<Self> {
        let mut copies = Vec::with_capacity(node.copies);
        for copy in 0..node.copies {
            let context = LoadContext::new(node, binding, copy);
            let kernel = binding.device.device.load(&node.program, &context).await;
            let kernel = kernel.map_err(|cause| Error::from_cause(ErrorKind::LoadFailed, cause))?;
            copies.push(KernelCopy {
                kernel,
                calls: Arc::default(),
                _claims: context.into_claims(),
            });
        }
        let info = copies[0].kernel.info();
        let own = info.space.clone().filter(|_| node.transfers.keeps_resident);
        let peers =
            if node.transfers.copies_peer_to_peer { info.peers.clone() } else { Vec::new() };
        Ok(Self { copies, next: 0.into(), own, peers })
    }

    pub(crate) fn first(&self) -> &Arc<dyn Kernel> {
        &self.copies[0].kernel
    }

    pub(crate) fn have_signature_of(&self, info: &KernelInfo) -> bool {
        self.copies.iter().all(|copy| copy.kernel.info().signature() == info.signature())
    }

    pub(super) fn can_read(&self, space: &MemorySpace) -> bool {
        self.own.iter().chain(&self.peers).any(|known| known == space)
    }

    /// Among equals, each in turn.
    pub(super) fn least_busy(&self) -> &KernelCopy {
        let count = self.copies.len();
        let first = if count > 1 { self.next.fetch_add(1, Relaxed) % count } else { 0 };
        let in_turn = self.copies[first..].iter().chain(&self.copies[..first]);
        in_turn.min_by_key(|copy| Arc::weak_count(&copy.calls)).unwrap_or(&self.copies[0])
    }
}

impl Replica {
    pub(crate) fn loaded(binding: Arc<DeviceBinding>, copies: Copies) -> Self {
        Self { binding, kernels: Arc::new(copies.into()), late: None }
    }

    pub(crate) fn late(
        binding: Arc<DeviceBinding>,
        node: Arc<NodeSpec>,
        expected: KernelInfo,
    ) -> Self {
        Self { binding, kernels: Arc::default(), late: Some(LateLoad::new(node, expected)) }
    }

    pub(super) fn copies(&self) -> Option<&Copies> {
        self.kernels.get()
    }

    pub(super) fn is_usable(&self) -> bool {
        self.copies().is_some() && self.binding.is_healthy()
    }

    /// If the device is back and has no kernels, their load, which this starts if need be.
    pub(super) fn catch_up(&self, call: &Call) -> Option<Loading> {
        let late = self
            .late
            .as_ref()
            .filter(|_| self.copies().is_none() && self.binding.fault().is_none())?;
        Some(late.start(&self.binding, &self.kernels, call))
    }
}
