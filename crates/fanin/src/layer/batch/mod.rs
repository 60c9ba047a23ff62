//! Dynamic batching.
//!
//! There is no batcher task. Every call waits in its device's queue, and the one that gets a slot takes
//! others that are still waiting along. So batches form exactly while the device is busy.

mod evidence;
mod kernel;
mod layout;
mod queue;
mod rows;
mod shared;

use std::sync::Arc;
use std::time::Duration;

use self::evidence::Evidence;
use self::queue::BatchQueue;
use self::shared::BatchKernel;
use super::copy::Side;
use super::{Layer, Site};
use crate::{Element, Kernel, Tensor};

/// How a node combines calls along their first axis, for
/// [`NodeBuilder::batch`](crate::graph::NodeBuilder::batch).
///
/// Calls that wait for a busy device are combined if their other axes match, as far as every
/// deadline allows. Each call gets its own rows back. Constants and scalars have no rows.
///
/// The calls of a kernel that [couples its rows](crate::KernelInfo::with_coupled_rows) are neither
/// combined nor split, so that no answer depends on other runs.
///
/// - A batch is chosen from the first 128 waiting calls, or from four times the maximum rows if
///   that is more.
/// - Calls of [sequences](crate::Sequence) that use different versions of a plan never share a
///   batch.
/// - A call with no rows gets empty outputs, if the kernel declares its outputs. It reaches the
///   device only if the declared shapes are hints.
/// - On a device that [limits partial batches](crate::DeviceInfo::partial_batches), a call that can
///   join none of several waiting calls is not held back with them.
///
/// If the outputs' shapes are [hints](crate::Signature::hinted), no answer relies on them until
/// replies have confirmed them:
///
/// - A batch's outputs are divided among its calls only after replies with two different numbers of
///   rows have matched their inputs. Until then, the calls are repeated individually.
/// - A dimension is padded only after calls of two different extents have returned the hinted
///   shapes.
/// - A reply that contradicts the hints turns padding off, and a reply with the wrong number of
///   rows turns batching off. Either logs a warning.
/// - Nothing is batched if an output is hinted to have a fixed number of rows other than 1.
///
/// ```
/// # use fanin::Batching;
/// // Up to 16 rows, with at most 256 elements of padding.
/// let batching = Batching::new(16).pad(["sequence_length"], 256);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Batching {
    max_rows: usize,
    max_size: usize,
    side: Side,
    padded_dims: Vec<Arc<str>>,
    padding_budget: usize,
    fillers: Vec<(Arc<str>, Tensor)>,
    shared: Vec<Arc<str>>,
    wait: Duration,
    isolates: bool,
}

impl Batching {
    /// At most `max_rows` rows in one call. A request with more is split, and its results are
    /// joined in order. It fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) instead if
    /// it has more than 65,536 rows and they have no elements.
    pub fn new(max_rows: usize) -> Self {
        Self {
            max_rows,
            max_size: usize::MAX,
            side: Side::End,
            padded_dims: Vec::new(),
            padding_budget: 0,
            fillers: Vec::new(),
            shared: Vec::new(),
            wait: Duration::ZERO,
            isolates: true,
        }
    }

    /// Joins calls only while their [sizes](crate::Call::size) add up to no more than `size`, as for a budget of tokens.
    /// A larger call goes in alone. Padding counts too, unless the node
    /// [states](crate::graph::NodeBuilder::work_size) its sizes.
    pub fn max_size(mut self, size: usize) -> Self {
        self.max_size = size;
        self
    }

    /// Also joins calls that differ in the dimensions that the kernel's signature calls `dims`. Inputs
    /// are padded at the end, with at most `budget` elements in the whole batch, and outputs that have
    /// those dimensions are trimmed again.
    ///
    /// Only for a kernel that ignores padding, as one does that takes an attention mask. If its
    /// shapes are [hints](crate::Signature::hinted), a dimension is padded once calls with two different
    /// extents have borne them out, and none is after a reply has contradicted them.
    pub fn pad(
        mut self,
        dims: impl IntoIterator<Item = impl Into<Arc<str>>>,
        budget: usize,
    ) -> Self {
        self.padded_dims = dims.into_iter().map(Into::into).collect();
        self.padding_budget = budget;
        self
    }

    /// Pads and trims at the start of each padded dimension, in place of its end, as a decoder needs that reads its answer
    /// at the last position.
    pub fn pad_at_start(mut self) -> Self {
        self.side = Side::Start;
        self
    }

    /// Pads the kernel's `input` with `value` in place of zero.
    pub fn pad_with(mut self, input: impl Into<Arc<str>>, value: impl Element) -> Self {
        self.fillers.push((input.into(), Tensor::scalar(value)));
        self
    }

    /// Treats `input` as a setting without rows: a batch has one, and only calls in which it is equal
    /// go together. Use the kernel's name for it or, if it has no signature, the graph's.
    pub fn share(mut self, input: impl Into<Arc<str>>) -> Self {
        self.shared.push(input.into());
        self
    }

    /// Delays a call by up to this long, so that others can join it. The delay ends sooner if the
    /// batch fills, or when the call has used half of the time that its deadline leaves to spare.
    ///
    /// By default no call is delayed, so a device without a limit on slots gets no batches.
    pub fn wait(mut self, wait: Duration) -> Self {
        self.wait = wait;
        self
    }

    /// Whether a failed batch is tried again in halves, and so on down to single calls, so that a bad request fails
    /// no other. On by default. A [transient](crate::Error::is_transient) error goes to all members either way.
    pub fn isolate(mut self, isolates: bool) -> Self {
        self.isolates = isolates;
        self
    }
}

impl Layer for Batching {
    fn wrap(&self, inner: Arc<dyn Kernel>, site: &Site) -> anyhow::Result<Arc<dyn Kernel>> {
        anyhow::ensure!(self.max_rows > 0, "a batch needs room for at least 1 row");
        let layout = layout::Layout::new(self, inner.info().signature(), site)?;
        if layout.has_doubtful_rows {
            tracing::warn!(
                node = site.node(),
                "an output is declared with a fixed number of rows, so calls go in alone; give the \
                 node a signature in which that axis is free"
            );
            return Ok(inner);
        }
        let evidence = (inner.info().signature())
            .and_then(|signature| Evidence::new(site.node(), signature, self.padded_dims.len()));
        if self.wait.is_zero() && !site.has_queue() {
            tracing::warn!(
                node = site.node(),
                "calls never wait for its device, so they are split but not joined; limit the device's slots, or \
                 set `Batching::wait`"
            );
        }
        let kernel = BatchKernel { inner, layout, evidence, isolates: self.isolates };
        Ok(Arc::new(kernel::Batched(BatchQueue::new(site.clone(), self.clone(), kernel))))
    }
}
