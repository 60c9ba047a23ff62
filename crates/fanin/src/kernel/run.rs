//! What a [`Call`](super::Call) knows of its run: the run's parameters, and one trait for what the engine owns.

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::Instant;

use super::{Barrier, EmitGate, NodeActivity, Resources, SharedWork, UsedVersion};
use crate::base::NodeId;
use crate::limit::{Share, Tenant};
use crate::observe::Probe;
use crate::trace::TraceContext;
use crate::{CancellationToken, DType, Data, Error, Priority, Result, RunId, TensorMut};

/// What is fixed when a run starts.
pub(crate) struct RunParams {
    pub(crate) id: RunId,
    pub(crate) deadline: Option<Instant>,
    pub(crate) priority: Priority,
    pub(crate) tenant: Option<Arc<Tenant>>,
    /// Whether it runs inside a batch of several tenants' calls.
    pub(crate) mixes_tenants: bool,
    pub(crate) context: Vec<Data>,
    pub(crate) trace_context: Option<TraceContext>,
    /// Where its tasks run, and whose clock its deadline is on.
    pub(crate) runtime: Handle,
    pub(crate) token: RunToken,
    pub(crate) probe: Option<Arc<Probe>>,
    /// Whether its caller has set a deadline, and it does not work for a sequence, which is admitted for good.
    pub(crate) may_be_refused: bool,
    /// The size of its inputs, if its plan's calls are timed.
    pub(crate) size: usize,
    /// Differs between the items of a map, which share their id.
    pub(crate) jitter: u32,
    /// `None` unless its caller, or that of a run around it, reads a channel.
    pub(crate) emit_gate: Option<Arc<EmitGate>>,
}

impl RunParams {
    pub(crate) fn share(&self) -> Share {
        Share::of(self.tenant.as_ref())
    }
}

/// Fires when the run fails. It is made on first use, so a run that never waits has none.
#[derive(Default)]
pub(crate) struct RunToken {
    token: OnceLock<CancellationToken>,
    /// Whether a caller or a kernel can cancel it. Only then is it worth its lock to look at it.
    is_shared: AtomicBool,
}

impl RunToken {
    pub(crate) fn child_of(parent: &CancellationToken) -> Self {
        Self { token: parent.child_token().into(), is_shared: true.into() }
    }

    pub(crate) fn get(&self) -> &CancellationToken {
        self.token.get_or_init(CancellationToken::new)
    }

    /// For code that may cancel it.
    pub(crate) fn share(&self) -> &CancellationToken {
        // Relaxed: the sharer's own later drop or wake-up orders this before any reader that counts.
        self.is_shared.store(true, Relaxed);
        self.get()
    }

    #[inline]
    pub(crate) fn is_cancelled_from_outside(&self) -> bool {
        self.is_shared.load(Relaxed) && self.get().is_cancelled()
    }
}

/// What calls know of their node.
pub(crate) struct NodeInfo {
    pub(crate) name: Arc<str>,
    /// The positions of the kernel's inputs that are wired to constants, in order.
    pub(crate) constant_inputs: Box<[usize]>,
    /// How many nodes read its outputs. The caller counts as one.
    pub(crate) reader_count: u32,
    /// Whether something counts on the node's work having ended, without reading its result.
    pub(crate) end_is_awaited: bool,
}

/// Which buffer a call asks for.
#[derive(Clone, Copy)]
pub(crate) enum Allocation {
    Input(usize),
    Output { index: usize, may_be_callers: bool },
}

/// Keeps the next call of a node that goes in order out.
pub(crate) type TurnGuard = Arc<tokio::sync::OwnedMutexGuard<()>>;

/// A running run. The run's work ends when the last handle is dropped.
pub(crate) trait RunHandle: Any + Send + Sync {
    fn params(&self) -> &RunParams;

    fn resources(&self) -> &Resources;

    fn node_info(&self, node: NodeId) -> &NodeInfo;

    fn activity(&self, node: NodeId) -> &NodeActivity;

    /// Whether it has failed, expired or been cancelled. Any thread may ask, and that changes nothing.
    fn has_ended(&self) -> bool;

    /// Fails the run for an error of `node`, unless it has ended for another reason.
    fn fail_at(&self, node: NodeId, error: Error);

    /// Tells the caller of something that has failed inside `node` without failing it.
    fn note_failure(&self, node: NodeId, error: Error);

    /// The shared calls that it runs inside.
    fn shared_work(&self) -> &[Arc<SharedWork>];

    fn alloc(
        &self,
        node: NodeId,
        buffer: Allocation,
        dtype: DType,
        shape: &[usize],
    ) -> Result<TensorMut>;

    /// What the nodes after `node` are likely to take at least.
    fn time_after(&self, node: NodeId) -> Duration;

    /// The turn that it has at `node`, if that goes in order.
    fn turn(&self, node: NodeId) -> Option<TurnGuard>;

    /// Where the source node `node` waits for the run's others, if it reads in step with any.
    fn source_barrier(&self, node: NodeId) -> Option<&Barrier>;

    /// Which replica of each node it keeps to, under static assignment.
    fn replica_set(&self) -> Option<usize>;

    /// Identifies the replaced versions of plans that its nested runs would still use, in sorted order.
    fn outdated_versions(&self) -> Vec<usize>;

    /// Makes its sequences keep to `version`, as if it had run that.
    #[cfg_attr(not(feature = "cache"), expect(dead_code))]
    fn keep_to(&self, version: &UsedVersion);
}
