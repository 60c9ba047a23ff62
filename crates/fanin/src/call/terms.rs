//! A call's view of its run: who asked, how urgently, and whether they still wait.

use std::any::type_name;
use std::time::Duration;

use tokio::time::Instant;

use super::Call;
use crate::engine::{self, Lease, Parent};
use crate::error::error;
use crate::{CancellationToken, Data, Plan, Priority, Request, Result, Run, RunId};

impl Call {
    /// The `T` that the request attached with [`Request::context`].
    ///
    /// # Errors
    /// If it attached none, or this call serves several requests: see [`Call::members`].
    pub fn context<T: 'static>(&self) -> Result<&T> {
        self.contexts().iter().rev().find_map(Data::get).ok_or_else(|| match self.merged_from() {
            Some(_) => error!(KernelFailed, "a batch has no context: ask each of `Call::members`"),
            None => error!(InvalidInput, "the request has no context of type {}", type_name::<T>()),
        })
    }

    /// The run's id. For a batch, that of its first member.
    pub fn run_id(&self) -> RunId {
        self.claim.lease.id
    }

    /// Where the call stands in its device's queue.
    pub fn priority(&self) -> Priority {
        self.claim.layered.as_ref().map_or(self.claim.lease.priority, |layered| layered.priority)
    }

    /// When the run or this attempt expires, if it does.
    pub fn deadline(&self) -> Option<Instant> {
        self.claim.layered.as_ref().map_or(self.claim.lease.deadline, |layered| layered.deadline)
    }

    /// How long this node may still take: until the deadline, less what later nodes are measured to
    /// need. They are measured if the plan has a layer or its executor refuses early.
    pub fn time_left(&self) -> Option<Duration> {
        let (lease, deadline) = (&self.claim.lease, self.deadline()?);
        let _clock = lease.runtime().enter();
        let until = |deadline: Instant| deadline.saturating_duration_since(Instant::now());
        let for_run = match self.merged_from() {
            Some(members) => members.iter().filter_map(Self::time_left).max(),
            None => {
                lease.deadline.map(|run| until(run).saturating_sub(lease.tail(self.claim.node)))
            }
        };
        Some(until(deadline).min(for_run.unwrap_or(Duration::MAX)))
    }

    /// Whether nobody wants this result: the run has failed, expired or been cancelled, or a layer
    /// has given this attempt up. Cheap enough for a loop, on any thread.
    pub fn is_cancelled(&self) -> bool {
        let lease = &self.claim.lease;
        let Some(layered) = &self.claim.layered else { return lease.has_ended_from_any_thread() };
        let has_passed = |deadline| {
            let _clock = lease.runtime().enter();
            Instant::now() >= deadline
        };
        let has_ended = match self.merged_from() {
            Some(members) => members.iter().all(Self::is_cancelled),
            None => lease.has_ended_from_any_thread(),
        };
        has_ended
            || layered.token.as_ref().is_some_and(CancellationToken::is_cancelled)
            || layered.deadline.is_some_and(has_passed)
    }

    /// A token that fires when nobody wants this result, for work that outlives the kernel's future.
    /// Cancelling it cancels the run or, under a layer, this call alone.
    pub fn cancellation(&self) -> &CancellationToken {
        let of_run = self.claim.lease.share_token();
        self.claim.layered.as_ref().and_then(|layered| layered.token.as_ref()).unwrap_or(of_run)
    }

    /// Starts a run inside this one. It shares this run's admission, so it neither queues nor is
    /// refused at shutdown, and it inherits the deadline, cancellation, priority, id and context.
    ///
    /// # Errors
    /// As [`Plan::run`]. It fails at once with [`InvalidGraph`](crate::ErrorKind::InvalidGraph) if it
    /// needs a slot or a turn that an outer run holds, or is nested over 32 deep.
    pub fn run(&self, plan: &Plan, request: Request) -> Run {
        let parent = Parent {
            lease: &self.claim.lease,
            token: self.cancellation(),
            deadline: self.deadline(),
            priority: self.priority(),
            context: self.contexts(),
            holds: self.slot.as_ref().and_then(|slot| slot.limited_device()),
            serves_a_sequence: self.members().iter().any(|it| it.lease().is_in_a_sequence()),
        };
        engine::start(&plan.current(), request, Some(parent))
    }

    /// As `is_cancelled`, on the run's own runtime.
    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        if self.claim.layered.is_some() { self.is_cancelled() } else { self.lease().has_ended() }
    }

    /// The size of the inputs of the runs that it serves.
    pub(crate) fn run_size(&self) -> usize {
        self.members().iter().map(Self::lease).map(Lease::size).sum()
    }

    fn contexts(&self) -> &[Data] {
        if self.merged_from().is_some() { &[] } else { &self.claim.lease.context }
    }
}
