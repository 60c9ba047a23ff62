//! From a request to a running graph.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use fanin_pool::CarriedSpan;
use futures::FutureExt;
use futures::future::{BoxFuture, select};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::{Instant, Sleep};

use super::bind::{Bound, bind};
use super::lease::{Interruption, Lease, Terms};
use super::{Loaded, route};
use crate::graph::Origin;
use crate::{CancellationToken, Error, ErrorKind, Request, Result, Run, RunId};

pub(crate) fn start(plan: &Arc<Loaded>, request: Request) -> Run {
    let id = request.id.unwrap_or_else(|| plan.executor.next_run_id.fetch_add(1, Relaxed).into());
    try_start(plan, id, request).unwrap_or_else(|error| Run::refused(id, error))
}

fn try_start(plan: &Arc<Loaded>, id: RunId, mut request: Request) -> Result<Run> {
    let runtime = runtime(plan)?;
    let Bound { schedule, values, buffers } = bind(plan, &mut request)?;
    let timer = if request.is_timed() { timer(&runtime, &request)? } else { None };

    let mut has_node_spans = false;
    let span = CarriedSpan::capture(|| {
        let span = tracing::info_span!("run", graph = plan.graph.name(), id = u64::from(id));
        has_node_spans = !span.is_disabled();
        span
    });

    let (answer, receiver) = oneshot::channel();
    let terms = Terms {
        id,
        schedule,
        answer,
        buffers,
        context: request.context,
        deadline: timer.as_ref().map(Sleep::deadline),
        token: request.token.as_ref().map(CancellationToken::child_token),
        span,
        has_node_spans,
        leaves_on_device: request.leaves_on_device,
    };
    let lease = plan
        .states
        .lend(plan, &runtime, |state, seat| Lease::new(plan.clone(), state, seat, terms))?;
    let run = Run::new(id, receiver, Arc::downgrade(&lease), alarm(timer, request.token));

    if !lease.schedule.in_order.is_empty() {
        plan.lines.join(&lease);
    }
    for (value, data) in values {
        route::deliver(&lease, value, data, None);
    }
    for &source in &lease.schedule.sources {
        if let Origin::Constant(data) = &plan.graph.value(source).origin {
            route::deliver(&lease, source, data.clone(), None);
        }
    }
    for &root in &lease.schedule.roots {
        route::start_root(&lease, root);
    }
    Ok(run)
}

pub(crate) fn warm(plan: &Arc<Loaded>, states: usize) -> Result<()> {
    let steps = plan.schedules.default.steps.iter().enumerate();
    let own_task = steps.filter(|(_, step)| step.needed && !step.fused).map(|(node, _)| node);
    plan.states.warm(plan, &runtime(plan)?, states, &own_task.collect::<Vec<_>>())
}

fn runtime(plan: &Loaded) -> Result<Handle> {
    plan.executor.runtime.clone().or_else(|| Handle::try_current().ok()).ok_or_else(|| {
        let message = "there is no Tokio runtime here: start runs inside one, \
                       or give one to `ExecutorBuilder::runtime`";
        Error::new(ErrorKind::RuntimeUnavailable, message)
    })
}

/// A timer on the clock of the runtime that runs the nodes, which need not be the caller's.
fn timer(runtime: &Handle, request: &Request) -> Result<Option<Sleep>> {
    let _clock = runtime.enter();
    let Some(deadline): Option<Instant> = request.expiry() else { return Ok(None) };
    // Tokio offers no way to ask whether timers are enabled, and panics if they are not.
    catch_unwind(|| Some(tokio::time::sleep_until(deadline))).map_err(|_| {
        let message = "a deadline needs a Tokio runtime with timers enabled";
        Error::new(ErrorKind::RuntimeUnavailable, message)
    })
}

fn alarm(
    timer: Option<Sleep>,
    token: Option<CancellationToken>,
) -> Option<BoxFuture<'static, Interruption>> {
    // A timer panics when polled after its runtime has stopped.
    let expired = timer.map(|timer| {
        let fired = AssertUnwindSafe(timer).catch_unwind();
        fired.map(|fired| fired.map_or(Interruption::RuntimeStopped, |()| Interruption::Expired))
    });
    let cancelled = token.map(|token| token.cancelled_owned().map(|()| Interruption::Cancelled));
    Some(match (cancelled, expired) {
        (None, None) => return None,
        (None, Some(expired)) => expired.boxed(),
        (Some(cancelled), None) => cancelled.boxed(),
        (Some(cancelled), Some(expired)) => {
            async move { select(pin!(cancelled), pin!(expired)).await.factor_first().0 }.boxed()
        }
    })
}
