use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::run::{self, Parent, RunState};
use crate::trace::Trace;
use crate::{Error, ErrorKind, Plan, Request, Result, Run, RunId};

/// A loop of runs that is admitted once, from [`Plan::sequence`].
///
/// Its runs never queue for admission and are never refused, even while the plan is replaced or the
/// executor shuts down. They share its deadline, cancellation, priority, tenant, context and plan version. A
/// run that fails does not end it.
///
/// It counts as one running run, and shutdown waits for it, until it is dropped, expires or is
/// cancelled. Dropping it cancels its runs.
///
/// ```
/// # use fanin::{Plan, Request, Tensor};
/// # async fn iterate(plan: Plan, mut state: Tensor) -> fanin::Result<Tensor> {
/// let sequence = plan.sequence(Request::new().timeout(std::time::Duration::from_secs(30))).await?;
/// for _ in 0..200 {
///     let step = Request::new().input("state", state).leave_on_device();
///     state = sequence.run(step).await?.take("next_state")?;
/// }
/// # Ok(state) }
/// ```
#[must_use = "dropping a sequence ends it"]
pub struct Sequence {
    id: RunId,
    plan: Plan,
    traces: Vec<Trace>,
    /// The error once it has ended, so that one that is merely kept holds nothing.
    held: Arc<Held>,
}

type Held = Mutex<Result<Arc<RunState>>>;

impl Sequence {
    pub(super) async fn start(plan: &Plan, params: Request) -> Result<Self> {
        let traces = params.traces.clone();
        let (state, run) = run::start_sequence(&plan.current(), params).await?;
        let held = Arc::new(Mutex::new(Ok(state.clone())));
        let watcher = Watcher { held: held.clone(), run };
        state.plan.shared.spawn(&state.params.runtime, watcher.release_at_the_end());
        Ok(Self { id: state.params.id, plan: plan.clone(), traces, held })
    }

    /// Starts one run. Its request may add to what the sequence gives it, as with a time-out for this step.
    ///
    /// To feed one run's output to the next without a copy, [take](crate::Outputs::take) it and bind it,
    /// and [leave it on its device](Request::leave_on_device).
    ///
    /// # Errors
    /// As [`Plan::run`], or what ended the sequence.
    pub fn run(&self, request: Request) -> Run {
        self.run_on(&self.plan, request)
    }

    /// As [`Sequence::run`], on another plan, such as the encoder before a decoder. The sequence keeps to
    /// the version that it first finds there, as it does for nested runs, and unloading waits for it.
    ///
    /// # Errors
    /// As [`Sequence::run`].
    pub fn run_on(&self, plan: &Plan, mut request: Request) -> Run {
        let held = self.held.lock().clone();
        request.traces.extend(self.traces.iter().cloned());
        match held {
            Ok(state) => run::start(&plan.current(), &mut request, Some(Parent::Sequence(state))),
            Err(error) => Run::refused(request.id.unwrap_or(self.id), error),
        }
    }

    /// The id that its runs have unless they set their own.
    pub fn id(&self) -> RunId {
        self.id
    }
}

/// Ends the sequence with `error`, unless it has ended.
fn release(held: &Held, error: Error) {
    let mut held = held.lock();
    let Ok(state) = held.clone() else { return };
    *held = Err(error.clone());
    drop(held);
    state.fail(error);
}

/// The task that lets go of a sequence's state when it expires or is cancelled.
struct Watcher {
    held: Arc<Held>,
    run: Run,
}

impl Watcher {
    async fn release_at_the_end(mut self) {
        release(&self.held, (&mut self.run).await.err().unwrap_or_else(Error::cancelled));
    }
}

/// Comes before `run` is dropped, which would pass for a cancellation.
impl Drop for Watcher {
    fn drop(&mut self) {
        release(&self.held, Error::runtime_stopped());
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        release(&self.held, Error::new(ErrorKind::Cancelled, "the sequence was dropped"));
    }
}

impl fmt::Debug for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sequence").field("id", &self.id).finish_non_exhaustive()
    }
}
