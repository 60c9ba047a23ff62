//! A call's view of its run: who asked, how urgently, and whether they still wait.

use std::any::type_name;
use std::time::Duration;

use tokio::time::Instant;

use super::{Call, RunParams};
use crate::base::{error, now_on};
use crate::{CancellationToken, DType, Data, Error, Priority, Result, RunId, Tensor};

/// How much work a call is, for estimating its cost.
#[derive(Clone, Copy, Default)]
pub(crate) struct WorkSize {
    /// As [`Call::size`] counts it.
    pub(crate) size: usize,
    /// Whether that says how much there is to do. A Rust value or a context may hold any amount of work, and a lone
    /// integer is more often a count than data.
    pub(crate) is_telling: bool,
}

impl WorkSize {
    pub(crate) fn of<'a>(inputs: impl Iterator<Item = &'a Data>, has_context: bool) -> Self {
        let (mut size, mut has_data, mut hides_work) = (0, false, has_context);
        for input in inputs.filter(|input| !input.is_absent() && input.get::<()>().is_none()) {
            let is_count = |tensor: &Tensor| {
                let is_integer =
                    matches!(tensor.dtype(), DType::I32 | DType::I64 | DType::U32 | DType::U64);
                is_integer && matches!(tensor.shape(), [] | [1])
            };
            (size, has_data) = (size + input.size(), true);
            hides_work |= input.get().is_none_or(is_count);
        }
        Self { size, is_telling: has_data && !hides_work }
    }
}

impl Call {
    /// The `T` that the request attached with [`Request::context`](crate::Request::context).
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
        self.params().id
    }

    /// Where the call stands in its device's queue.
    pub fn priority(&self) -> Priority {
        self.claim.layered.as_ref().map_or_else(|| self.params().priority, |it| it.priority)
    }

    /// When the run or this attempt expires, if it does.
    pub fn deadline(&self) -> Option<Instant> {
        self.claim.layered.as_ref().map_or_else(|| self.params().deadline, |it| it.deadline)
    }

    /// How long this node may still take: until the deadline, less what later nodes are measured to
    /// need, up to three quarters of it. They are measured if the plan has a layer or its executor refuses early.
    pub fn time_left(&self) -> Option<Duration> {
        let (deadline, now) = (self.deadline()?, self.now());
        let until = |deadline: Instant| deadline.saturating_duration_since(now);
        let for_run = match self.merged_from() {
            Some(members) => members.iter().filter_map(Self::time_left).max(),
            None => self.params().deadline.map(|run| {
                // What later nodes need is only an estimate, so it never takes all the time.
                until(run).saturating_sub(self.time_after()).max(until(run) / 4)
            }),
        };
        Some(until(deadline).min(for_run.unwrap_or(Duration::MAX)))
    }

    /// Whether nobody wants this result: the run has failed, expired or been cancelled, or a layer
    /// has given this attempt up. Cheap enough for a loop, on any thread.
    pub fn is_cancelled(&self) -> bool {
        let run = &self.claim.run;
        let Some(layered) = &self.claim.layered else { return run.has_ended() };
        let has_ended = match self.merged_from() {
            Some(members) => members.iter().all(Self::is_cancelled),
            None => run.has_ended(),
        };
        let own_deadline = layered.deadline.filter(|&own| Some(own) != run.params().deadline);
        has_ended
            || layered.token.as_ref().is_some_and(|token| token.is_cancelled())
            || own_deadline.is_some_and(|deadline| self.now() >= deadline)
    }

    /// A token that fires when nobody wants this result, for work that outlives the kernel's future.
    /// Cancelling it cancels the run or, under a layer, this call alone.
    pub fn cancellation(&self) -> &CancellationToken {
        match self.claim.layered.as_ref().and_then(|layered| layered.token.as_ref()) {
            Some(own) => own.get(self.params()),
            None => self.params().token.share(),
        }
    }

    /// Whether the kernel may reply with tensors on its device that are still being computed, so that
    /// the next node can queue its work behind them. It must then keep this call until the work has
    /// ended, and [fail](Call::fail) it if need be.
    ///
    /// It may not if something depends on the end itself: a layer, early refusal, a merge, a turn in
    /// order, or a node that only waits for this one.
    pub fn may_reply_early(&self) -> bool {
        self.claim.layered.is_none() && !self.node_info().end_is_awaited
    }

    /// How many nodes of the graph read this one's outputs. The caller counts as one.
    pub fn reader_count(&self) -> usize {
        self.node_info().reader_count as usize
    }

    /// Fails the run at this node, from any thread, for work that goes wrong after its kernel has
    /// replied.
    pub fn fail(self, cause: impl Into<anyhow::Error>) {
        self.claim.run.fail_at(self.claim.node, Error::from(cause.into()));
    }

    /// Those of its run. For a batch, those of its first member.
    #[inline]
    pub(crate) fn params(&self) -> &RunParams {
        self.claim.run.params()
    }

    pub(crate) fn now(&self) -> Instant {
        now_on(&self.params().runtime)
    }

    /// What the nodes after this one are likely to take at least.
    pub(crate) fn time_after(&self) -> Duration {
        self.claim.run.time_after(self.claim.node)
    }

    pub(crate) fn may_be_refused(&self) -> bool {
        self.members().iter().all(|member| member.params().may_be_refused)
    }

    pub(crate) fn work_size(&self) -> WorkSize {
        let has_context = self.members().iter().any(|member| !member.params().context.is_empty());
        WorkSize::of(self.variable_inputs(), has_context)
    }

    pub(crate) fn contexts(&self) -> &[Data] {
        if self.merged_from().is_some() { &[] } else { &self.params().context }
    }
}
