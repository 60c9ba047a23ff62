use std::collections::HashSet;
use std::sync::Arc;

use crate::base::Checker;
use crate::base::listing;
use crate::{Dim, Port, Spec, Tensor};

/// The device whose factory every manager has.
pub(super) const HOST: &str = "host";

/// What a queue's batches hold, how many may wait, and where.
///
/// ```
/// # use fanin::{Spec, queue::QueueOptions};
/// let fixed = QueueOptions::new().tensor("pixels", Spec::f32().shape([8, 3, 224, 224])).on("gpu");
/// let dynamic = QueueOptions::new()
///     .tensor("ids", Spec::i64().shape(["batch", "tokens"]))
///     .tensor("labels", Spec::i64().dim("batch"))
///     .capacity(16);
/// assert!(fixed.is_fixed() && !dynamic.is_fixed());
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct QueueOptions {
    pub(super) tensors: Vec<Port>,
    pub(super) capacity: usize,
    pub(super) device: Arc<str>,
}

impl QueueOptions {
    /// A queue on the host with room for two batches, and no tensors yet.
    pub fn new() -> Self {
        Self { tensors: Vec::new(), capacity: 2, device: HOST.into() }
    }

    /// Appends a tensor to every batch. Dimension names must agree within a batch, and may differ
    /// from one batch to the next.
    pub fn tensor(mut self, name: impl Into<Arc<str>>, spec: Spec) -> Self {
        self.tensors.push(Port::new(name, spec));
        self
    }

    /// How many batches may wait. The default is two: one to take next while another uploads.
    pub fn capacity(mut self, batches: usize) -> Self {
        self.capacity = batches;
        self
    }

    /// Stages batches with the factory that is [registered](super::QueueManager::register) for
    /// `device`.
    pub fn on(mut self, device: impl Into<Arc<str>>) -> Self {
        self.device = device.into();
        self
    }

    /// The tensors of a batch, in order.
    pub fn tensors(&self) -> &[Port] {
        &self.tensors
    }

    /// What [`QueueOptions::capacity`] set.
    pub fn max_batches(&self) -> usize {
        self.capacity
    }

    /// Whether every type and extent is fixed, so that a factory can allocate its slots in advance.
    pub fn is_fixed(&self) -> bool {
        let all_fixed = |dims: &[Dim]| dims.iter().all(|dim| matches!(dim, Dim::Fixed(_)));
        let mut specs = self.tensors.iter().filter_map(|port| port.ty.spec());
        specs.all(|spec| spec.dtype().is_some() && spec.dims().is_some_and(all_fixed))
    }

    pub(super) fn validate(&self) -> Result<(), String> {
        let mut seen = HashSet::new();
        match self.names().find(|name| name.is_empty() || !seen.insert(*name)) {
            Some("") => Err("a tensor has an empty name".into()),
            Some(name) => Err(format!("two tensors are named {name:?}")),
            None if self.tensors.is_empty() => Err("it declares no tensor".into()),
            None if self.capacity == 0 => Err("its capacity must be at least 1".into()),
            None => Ok(()),
        }
    }

    #[inline]
    pub(super) fn check(&self, batch: &[Tensor]) -> Result<(), String> {
        let (expected, got) = (self.tensors.len(), batch.len());
        if expected != got {
            return Err(format!(
                "expected {expected} tensors ({}), got {got}",
                listing(self.names())
            ));
        }
        let mut checker = Checker::default();
        let mut pairs = self.tensors.iter().zip(batch.iter());
        pairs
            .try_for_each(|(port, tensor)| checker.check_tensor(port, tensor))
            .map_err(|wrong| format!("tensor {wrong}"))
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.iter().map(Port::name)
    }
}

impl Default for QueueOptions {
    fn default() -> Self {
        Self::new()
    }
}
