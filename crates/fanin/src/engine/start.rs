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

use super::bind::{Bindings, Bound, bind};
use super::forecast::Forecast;
use super::lease::{Interruption, Lease, Terms};
use super::lobby::{self, Lobby, Pin};
use super::nesting::{InsideNode, Lineage, Parent};
use super::probe::Probe;
use super::turn::Turns;
use super::{Loaded, Schedule, route};
use crate::admission::{OnGrant, Pass};
use crate::error::error;
use crate::graph::Origin;
use crate::{CancellationToken, Error, ErrorKind, IfBusy, Request, Result, Run, RunId};

#[inline]
pub(crate) fn start(plan: &Arc<Loaded>, mut request: Request, parent: Option<Parent<'_>>) -> Run {
    let lineage = parent.map(|parent| parent.bequeath(&mut request));
    let id = run_id(plan, &request);
    let probe = Probe::start(plan, id, &request);
    try_start(plan, id, request, lineage, probe.clone()).unwrap_or_else(|error| {
        probe.iter().for_each(|probe| probe.answer(Some(error.kind())));
        Run::refused(id, error)
    })
}

fn try_start(
    plan: &Arc<Loaded>,
    id: RunId,
    mut request: Request,
    lineage: Option<Box<Lineage>>,
    probe: Option<Arc<Probe>>,
) -> Result<Run> {
    let pin = lineage.as_ref().and_then(|lineage| lineage.pin(plan));
    let plan = pin.as_ref().map_or(plan, |pin| &pin.plan);
    let runtime = runtime(plan)?;
    let Bound { schedule, values, buffers } = bind(plan, &mut request)?;
    let (mut terms, answer, timer) = terms(plan, id, schedule, &runtime, &mut request)?;
    (terms.buffers, terms.probe) = (buffers, probe);
    if let Some(lineage) = &lineage {
        lineage.check(plan, &terms.schedule)?;
    }
    if plan.is_measured {
        let _clock = runtime.enter();
        let now = Instant::now();
        let time = terms.deadline.map(|deadline| (now, deadline.saturating_duration_since(now)));
        let may_refuse = !lineage.as_ref().is_some_and(|lineage| lineage.serves_a_sequence);
        let forecast =
            Forecast::new(plan, &terms.schedule, &values, time, terms.priority, may_refuse);
        terms.forecast = Some(forecast?);
    }

    let is_admitted = lineage.as_ref().is_some_and(|lineage| lineage.is_admitted_by(plan));
    let pinned = pin.as_ref().map(|pin| pin.kernels.clone());
    let if_busy = request.if_busy.unwrap_or_default();
    terms.lineage = lineage;
    terms.pass = if is_admitted { None } else { enter_at_once(plan, if_busy)? };

    let lease = if is_admitted || terms.pass.is_some() {
        let pass = terms.pass.clone();
        let lease = |state, seat| Lease::new(plan.clone(), Some(state), None, seat, terms);
        let lease = plan.states.lend(plan, &runtime, pinned, lease);
        let lease = lease.inspect_err(|_| plan.leave(pass))?;
        lease.watch_other_tokens(&mut request.tokens);
        let turns = if lease.schedule.in_order.is_empty() {
            Turns::new()
        } else {
            plan.family.lines.join(&plan.graph, &lease.schedule)
        };
        launch(&lease, values, turns);
        lease
    } else {
        let in_order = (!terms.schedule.in_order.is_empty()).then_some(&terms.schedule);
        let (turns, on_grant) = in_order.map(|schedule| lobby::take_turns(plan, schedule)).unzip();
        let lease = enter_lobby(plan, &runtime, terms, if_busy, on_grant)?;
        lease.watch_other_tokens(&mut request.tokens);
        runtime.spawn(lobby::start_when_admitted(lease.clone(), values, turns));
        lease
    };
    Ok(Run::new(id, answer, Arc::downgrade(&lease), alarm(timer, request.tokens.pop())))
}

/// A lease that runs nothing itself, and the `Run` that hears when it fails.
pub(crate) fn start_sequence(
    plan: &Arc<Loaded>,
    mut request: Request,
) -> Result<(Arc<Lease>, Run)> {
    let id = run_id(plan, &request);
    let mut started = || {
        if !request.is_only_terms() {
            return Err(error!(
                InvalidInput,
                "the request for a sequence has inputs or outputs: give those to each of its runs"
            ));
        }
        let (runtime, schedule) = (runtime(plan)?, plan.schedules.default.clone());
        let (mut terms, answer, timer) = terms(plan, id, schedule, &runtime, &mut request)?;
        let if_busy = request.if_busy.unwrap_or_default();
        (terms.is_sequence, terms.probe) = (true, Probe::start(plan, id, &request));
        terms.pass = enter_at_once(plan, if_busy)?;
        let lease = enter_lobby(plan, &runtime, terms, if_busy, None)?;
        lease.watch_other_tokens(&mut request.tokens);
        let run = Run::new(id, answer, Arc::downgrade(&lease), alarm(timer, request.tokens.pop()));
        Ok((lease, run))
    };
    started().map_err(|error| error.in_run(id))
}

fn run_id(plan: &Loaded, request: &Request) -> RunId {
    request.id.unwrap_or_else(|| plan.executor.next_run_id.fetch_add(1, Relaxed).into())
}

#[inline]
fn terms(
    plan: &Loaded,
    id: RunId,
    schedule: Arc<Schedule>,
    runtime: &Handle,
    request: &mut Request,
) -> Result<(Terms, oneshot::Receiver<Result<crate::Outputs>>, Option<Sleep>)> {
    let timer = if request.is_timed() { timer(runtime, request)? } else { None };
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
        buffers: Vec::new(),
        context: std::mem::take(&mut request.context),
        deadline: timer.as_ref().map(Sleep::deadline),
        priority: request.priority.unwrap_or_default(),
        token: request.tokens.first().map(CancellationToken::child_token),
        span,
        has_node_spans,
        probe: None,
        leaves_on_device: request.leaves_on_device,
        pass: None,
        lineage: None,
        forecast: None,
        is_sequence: false,
    };
    Ok((terms, receiver, timer))
}

/// `None` if the run has to join the line.
#[inline]
fn enter_at_once(plan: &Loaded, if_busy: IfBusy) -> Result<Option<Pass>> {
    let (admission, lane) = (&plan.executor.admission, &plan.family.lane);
    match admission.try_enter(lane) {
        None if if_busy != IfBusy::Refuse && InsideNode::is(plan.executor.id()) => {
            admission.barge(lane).map(Some).map_err(|refusal| lobby::refused(plan, refusal))
        }
        pass => Ok(pass),
    }
}

/// Makes a lease without a state, and puts it in line unless it has a pass.
#[cold]
fn enter_lobby(
    plan: &Arc<Loaded>,
    runtime: &Handle,
    mut terms: Terms,
    if_busy: IfBusy,
    on_grant: Option<OnGrant>,
) -> Result<Arc<Lease>> {
    let pins = vec![Pin::new(plan).inspect_err(|_| plan.leave(terms.pass.take()))?].into();
    if terms.pass.is_none() {
        let ticket =
            plan.executor.admission.join(&plan.family.lane, terms.priority, if_busy, on_grant);
        terms.pass = Some(Pass::Ticket(ticket.map_err(|refusal| lobby::refused(plan, refusal))?));
    }
    let token = terms.token.clone().unwrap_or_default();
    let (state, ending) = Default::default();
    let lobby = Box::new(Lobby { state, runtime: runtime.clone(), token, pins, ending });
    Ok(plan.states.list(|seat| Lease::new(plan.clone(), None, Some(lobby), seat, terms)))
}

/// Sets an admitted run going.
#[inline]
pub(super) fn launch(lease: &Arc<Lease>, values: Bindings, turns: Turns) {
    lease.probe.iter().for_each(|probe| probe.leave_the_line());
    for (node, turn) in turns {
        lease.state().mailbox(node).inbox.lock().turn = Some(Box::new(turn));
    }
    for (value, data) in values {
        route::deliver(lease, value, data, None);
    }
    for &source in &lease.schedule.sources {
        if let Origin::Constant(data) = &lease.plan.graph.value(source).origin {
            route::deliver(lease, source, data.clone(), None);
        }
    }
    for &root in &lease.schedule.roots {
        route::start_root(lease, root);
    }
}

pub(crate) fn warm(plan: &Arc<Loaded>, states: usize) -> Result<()> {
    let steps = plan.schedules.default.steps.iter().enumerate();
    let own_task = steps.filter(|(_, step)| step.needed && !step.fused).map(|(node, _)| node);
    plan.check_open()?;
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
