//! A call's view of its run: who asked, how urgently, and whether they still wait.

use std::any::type_name;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Call, RunParams, SharedWork};
use crate::base::{Sink, error, now_on};
use crate::trace::TraceContext;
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
        let is_empty =
            |it: &Data| it.is_absent() || it.get::<()>().is_some() || it.get::<Sink>().is_some();
        for input in inputs.filter(|input| !is_empty(input)) {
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
            None if self.hides_context() => error!(
                KernelFailed,
                "a cached call has no context, as other requests get its result: give the cache a key that covers it"
            ),
            None => error!(InvalidInput, "the request has no context of type {}", type_name::<T>()),
        })
    }

    /// The run's id. For a batch, that of its first member.
    pub fn run_id(&self) -> RunId {
        self.params().id
    }

    /// The request's [trace context](crate::Request::trace_context). For a batch, that of the first member that has one.
    pub fn trace_context(&self) -> Option<&TraceContext> {
        self.members().iter().find_map(|member| member.params().trace_context.as_ref())
    }

    /// The request's [tenant](crate::Request::tenant). A batch has one only if all its members have the same.
    pub fn tenant(&self) -> Option<&str> {
        self.tenant_name().map(|name| &**name)
    }

    /// Its tenant's [weight](crate::TenantLimits::weight), for a kernel that has a queue of its own.
    pub fn tenant_weight(&self) -> u32 {
        self.params().share().weight()
    }

    pub(crate) fn tenant_name(&self) -> Option<&Arc<str>> {
        let (tenant, id) = (self.params().tenant.as_ref()?, self.params().share().tenant);
        self.members().iter().all(|it| it.params().share().tenant == id).then_some(&tenant.name)
    }

    /// Whether it has no tenant because it works for several. What it computes should then be kept for nobody.
    pub fn mixes_tenants(&self) -> bool {
        let has_any = |it: &Self| it.params().tenant.is_some() || it.params().mixes_tenants;
        self.tenant_name().is_none() && self.members().iter().any(has_any)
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
        let (deadline, now) = (self.wanted_until()?, self.now());
        let until = |deadline: Instant| deadline.saturating_duration_since(now);
        let for_run = match self.merged_from() {
            Some(members) => members.iter().filter_map(Self::time_left).max(),
            None => self.shared_work().map_or(self.params().deadline, |it| it.wanted_until()).map(
                |run| {
                    // What later nodes need is only an estimate, so it never takes all the time.
                    until(run).saturating_sub(self.time_after()).max(until(run) / 4)
                },
            ),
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
            None => self.shared_work().is_none() && run.has_ended(),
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
        self.members().iter().all(|member| match member.shared_work() {
            Some(work) => work.wanted_until().is_some(),
            None => member.params().may_be_refused,
        })
    }

    /// Its deadline. A shared call has none, but is of no use after the latest of its waiters'.
    pub(crate) fn wanted_until(&self) -> Option<Instant> {
        self.deadline().into_iter().chain(self.shared_work().and_then(|it| it.wanted_until())).min()
    }

    /// Its deadline or, inside a shared call, that of the run which started that.
    pub(crate) fn answer_by(&self) -> Option<Instant> {
        self.shared_work_around()
            .filter_map(|work| work.first_deadline)
            .chain(self.deadline())
            .min()
    }

    /// Reports something that has failed inside this call without failing it, such as one of several sources. Callers
    /// find it in [`Outputs::failures`](crate::Outputs::failures), and no cache keeps the call's result.
    pub fn note_failure(&self, error: &Error) {
        for member in self.members() {
            match member.shared_work() {
                Some(work) => work.add_failure(error.clone()),
                None => member.claim.run.note_failure(member.claim.node, error.clone()),
            }
        }
    }

    /// The shared calls whose results follow from this one's.
    pub(crate) fn shared_work_around(&self) -> impl Iterator<Item = &Arc<SharedWork>> {
        self.members()
            .iter()
            .flat_map(|it| it.shared_work().into_iter().chain(it.claim.run.shared_work()))
    }

    pub(crate) fn work_size(&self) -> WorkSize {
        if let Some(size) = self.stated_size() {
            return WorkSize { size, is_telling: true };
        }
        let has_context = self.members().iter().any(|member| !member.contexts().is_empty());
        WorkSize::of(self.variable_inputs(), has_context)
    }

    pub(crate) fn contexts(&self) -> &[Data] {
        if self.merged_from().is_some() || self.hides_context() {
            &[]
        } else {
            &self.params().context
        }
    }

    fn hides_context(&self) -> bool {
        self.shared_work().is_some_and(|work| !work.has_context)
    }
}
