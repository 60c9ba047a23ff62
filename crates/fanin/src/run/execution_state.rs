//! An execution state: the parked tasks of one plan on one runtime, for one run at a time.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::mailbox::Mailbox;
use super::node;
use super::plan::Kernels;
use super::run_state::RunGuard;
use super::state_pool::PooledState;
use super::timer::SpareTimer;
use super::{Closed, PlanVersion, RunState};
use crate::base::{InputList, NodeId};
use crate::device::SlotHolder;
use crate::kernel::NodeActivity;

pub(super) struct ExecutionState {
    runtime: Handle,
    pub(super) nodes: Box<[NodeState]>,
    tasks: Mutex<JoinSet<()>>,
    status: Arc<Status>,
    pub(super) spare_timer: SpareTimer,
    pub(super) kernels: Arc<Kernels>,
}

pub(super) struct NodeState {
    pub(super) mailbox: Mailbox<InputList, oneshot::Sender<RunGuard>>,
    pub(super) activity: NodeActivity,
    pub(super) slot: SlotHolder,
}

/// What a state shares with its tasks. The pool's lock orders both flags.
struct Status {
    plan: Weak<PlanVersion>,
    runtime: runtime::Id,
    has_tasks: AtomicBool,
    has_lost_a_task: AtomicBool,
}

impl ExecutionState {
    pub(super) fn new(
        plan: &Arc<PlanVersion>,
        runtime: &Handle,
        kernels: Arc<Kernels>,
    ) -> Box<Self> {
        let node = |_| NodeState {
            mailbox: Mailbox::new(),
            activity: NodeActivity::default(),
            slot: SlotHolder::default(),
        };
        let (has_tasks, has_lost_a_task) = Default::default();
        Box::new(Self {
            runtime: runtime.clone(),
            nodes: kernels.nodes.iter().map(node).collect(),
            tasks: Mutex::default(),
            spare_timer: SpareTimer::default(),
            status: Status {
                plan: Arc::downgrade(plan),
                runtime: runtime.id(),
                has_tasks,
                has_lost_a_task,
            }
            .into(),
            kernels,
        })
    }

    pub(super) fn warm(&self, node: NodeId) {
        self.nodes[node].mailbox.collect(Some(self.spawn(node)));
    }

    /// Starts a node's task, parked until the returned sender is used.
    #[cold]
    pub(super) fn spawn(&self, node: NodeId) -> oneshot::Sender<RunGuard> {
        let (sender, receiver) = oneshot::channel();
        self.status.has_tasks.store(true, Relaxed);
        let task = node::serve(node, receiver, EvictOnDrop(Some(self.status.clone())));
        self.tasks.lock().spawn_on(task, &self.runtime);
        sender
    }

    /// Drops the inputs that a failed run or a race left with nodes that never started.
    pub(super) fn clear_mailboxes(&self) {
        self.nodes.iter().for_each(|node| drop(node.mailbox.collect(None)));
    }
}

impl PooledState for Box<ExecutionState> {
    type Runtime = runtime::Id;
    type Kernels = Arc<Kernels>;
    type Closed = Closed;
    type Run = Weak<RunState>;

    fn runtime(&self) -> runtime::Id {
        self.status.runtime
    }

    /// A state without tasks is not kept, as nothing would evict it when its runtime stops.
    fn is_reusable(&self) -> bool {
        self.status.has_tasks.load(Relaxed) && !self.status.has_lost_a_task.load(Relaxed)
    }
}

/// Retires the state without blocking: its tasks end when their senders are dropped, and another task joins them.
impl Drop for ExecutionState {
    fn drop(&mut self) {
        let mut tasks = std::mem::take(self.tasks.get_mut());
        if !tasks.is_empty() {
            self.kernels.plan.spawn(&self.runtime, async move {
                while let Some(joined) = tasks.join_next().await {
                    if let Some(error) = joined.err().filter(|error| error.is_panic()) {
                        tracing::error!("a node's {error}");
                    }
                }
            });
        }
    }
}

/// Lives in a node's task, to evict its runtime's states if the task is dropped (invariant 4).
pub(super) struct EvictOnDrop(Option<Arc<Status>>);

impl EvictOnDrop {
    pub(super) fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for EvictOnDrop {
    fn drop(&mut self) {
        let Some(status) = &self.0 else { return };
        status.has_lost_a_task.store(true, Relaxed);
        if let Some(plan) = status.plan.upgrade() {
            plan.states.evict(&status.runtime);
        }
    }
}
