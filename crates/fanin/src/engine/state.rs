//! An execution state: the parked tasks of one plan on one runtime, for one run at a time.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::runtime::{self, Handle};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::Loaded;
use super::load::Kernels;
use super::mailbox::Mailbox;
use super::node::{self, Wake};
use crate::CancellationToken;
use crate::graph::NodeId;

pub(crate) struct State {
    pub(super) runtime: Handle,
    pub(super) token: CancellationToken,
    kernels: Arc<Kernels>,
    mailboxes: Box<[Mailbox]>,
    tasks: Mutex<JoinSet<()>>,
    vitals: Arc<Vitals>,
}

impl State {
    pub(super) fn new(plan: &Arc<Loaded>, runtime: &Handle, kernels: Arc<Kernels>) -> Box<Self> {
        Box::new(Self {
            runtime: runtime.clone(),
            token: CancellationToken::new(),
            mailboxes: kernels.placed.iter().map(|_| Mailbox::default()).collect(),
            kernels,
            tasks: Mutex::default(),
            vitals: Arc::new(Vitals {
                plan: Arc::downgrade(plan),
                runtime: runtime.id(),
                lost_a_task: false.into(),
            }),
        })
    }

    #[inline]
    pub(crate) fn mailbox(&self, node: NodeId) -> &Mailbox {
        &self.mailboxes[node]
    }

    /// Starts a node's task, parked until the returned sender is used.
    #[cold]
    pub(super) fn spawn(&self, node: NodeId) -> oneshot::Sender<Wake> {
        let (sender, receiver) = oneshot::channel();
        let task =
            node::serve(node, receiver, self.kernels.clone(), Sentinel(Some(self.vitals.clone())));
        self.tasks.lock().spawn_on(task, &self.runtime);
        sender
    }

    /// Starts a task that ends with the current run.
    pub(super) fn spawn_for_run(&self, task: impl Future<Output = ()> + Send + 'static) {
        let mut tasks = self.tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn_on(task, &self.runtime);
    }

    /// Drops the inputs that a failed run left with nodes that never started.
    pub(super) fn clear_mailboxes(&mut self) {
        for mailbox in &mut self.mailboxes {
            mailbox.clear();
        }
    }

    /// A state without tasks is not kept, as nothing would evict it when its runtime stops.
    pub(super) fn is_reusable(&mut self) -> bool {
        !self.vitals.lost_a_task.load(Acquire) && !self.tasks.get_mut().is_empty()
    }
}

/// Retires the state without blocking: its tasks end, and another task joins them.
impl Drop for State {
    fn drop(&mut self) {
        let mut tasks = std::mem::take(self.tasks.get_mut());
        let held = self.kernels.clone();
        self.mailboxes = Box::default();
        if !tasks.is_empty() {
            self.runtime.spawn(async move {
                while tasks.join_next().await.is_some() {}
                drop(held);
            });
        }
    }
}

struct Vitals {
    plan: Weak<Loaded>,
    runtime: runtime::Id,
    lost_a_task: AtomicBool,
}

/// Lives in a node's task, to evict its runtime's states if the task is dropped (invariant 3).
pub(super) struct Sentinel(Option<Arc<Vitals>>);

impl Sentinel {
    pub(super) fn stand_down(mut self) {
        self.0 = None;
    }
}

impl Drop for Sentinel {
    fn drop(&mut self) {
        let Some(vitals) = &self.0 else { return };
        // Set before the pool is locked, so a state that is out now cannot be shelved afterwards.
        vitals.lost_a_task.store(true, Release);
        if let Some(plan) = vitals.plan.upgrade() {
            plan.states.evict(vitals.runtime);
        }
    }
}
