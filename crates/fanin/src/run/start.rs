//! From a request to a running graph.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use fanin_pool::CarriedSpan;
use futures::future::select;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::admission;
use super::execution_state::ExecutionState;
use super::lifecycle::Lifecycle;
use super::nesting::{Lineage, Parent};
use super::plan::{Kernels, VersionGuard};
use super::race::Races;
use super::results::Results;
use super::route::{self, Ready, Router};
use super::run_state::{RunGuard, RunSpan};
use super::timer::Timer;
use super::turn::RunTurns;
use super::{PlanVersion, Run, RunState};
use crate::base::{Clock, catch_panic, error, now_on};
use crate::compile::{Bindings, Bound, Schedule, bind};
use crate::graph::Origin;
use crate::kernel::{RunParams, RunToken};
use crate::limit::{Permit, Tenant};
use crate::observe::Probe;
use crate::{Error, Request, Result, RunId};

/// A run that is checked, and holds nothing yet.
struct PendingRun {
    params: RunParams,
    schedule: Option<Arc<Schedule>>,
    results: Results,
    turns: Option<Arc<RunTurns>>,
    races: Option<Box<Races>>,
    input_bytes: u64,
    lineage: Option<Box<Lineage>>,
    /// Whether its `Run` watches the deadline too.
    has_timer: bool,
}

#[inline]
pub(crate) fn start(
    plan: &Arc<PlanVersion>,
    request: &mut Request,
    parent: Option<Parent<'_>>,
) -> Run {
    let may_be_refused =
        parent.as_ref().map_or(request.has_deadline(), |it| it.lets_be_refused(request));
    let lineage = parent.as_ref().map(|parent| parent.pass_on(request));
    let of_map = if let Some(Parent::Map { version, .. }) = parent { Some(version) } else { None };
    let of_sequence =
        lineage.as_ref().filter(|_| of_map.is_none()).map_or(Ok(None), |it| it.version_of(plan));
    let pinned = of_sequence.as_ref().map(|version| version.as_ref().or(of_map));
    let plan = if let Ok(Some(pinned)) = pinned { &pinned.plan } else { plan };
    let (id, runtime) = (run_id(plan, request), plan.executor().runtime());
    let probe = probe(plan, id, request, runtime.as_ref().ok());
    let started = runtime.and_then(|runtime| {
        let mut params = params(id, runtime, probe.as_ref().map(|probe| probe.started), request);
        (params.probe, params.may_be_refused) = (probe.clone(), may_be_refused);
        params.tenant = tenant(plan, request, lineage.as_deref());
        if let Some(parent) = &parent {
            (params.jitter, params.mixes_tenants) = (parent.jitter(), parent.mixes_tenants());
        }
        try_start(plan, pinned.map_err(Error::clone)?, request, params, lineage, of_map.is_none())
    });
    started.unwrap_or_else(|error| {
        if let Some(probe) = probe {
            probe.answered(Some(error.kind()), None);
        }
        Run::refused(id, error)
    })
}

#[inline]
fn try_start(
    plan: &Arc<PlanVersion>,
    pinned: Option<&VersionGuard>,
    request: &mut Request,
    mut params: RunParams,
    mut lineage: Option<Box<Lineage>>,
    has_timer: bool,
) -> Result<Run> {
    let compiled = &plan.compiled;

    let Bound { own_schedule, values, buffers } = bind(compiled, request)?;
    let schedule = own_schedule.as_ref().unwrap_or(&compiled.schedules.default);
    let turns = (!schedule.in_order.is_empty())
        .then(|| RunTurns::new(&plan.shared.turns, compiled, schedule));
    if let Some(lineage) = &mut lineage {
        lineage.check(compiled, schedule, turns.as_deref())?;
        lineage.shared_work.iter().for_each(|work| work.add_version(&plan.as_used()));
    }
    if compiled.is_timed {
        params.size = values.iter().map(|(_, data)| data.size()).sum();
        compiled.check_queues(schedule, &params)?;
    }

    let shares_admission = lineage.as_ref().is_some_and(|lineage| lineage.is_admitted_by(plan));
    // A closure that weighs an input may panic, so this comes before the run holds a permit.
    let input_bytes =
        catch_panic(|| Ok(values.iter().map(|(value, data)| compiled.weigh(*value, data)).sum()))?;
    let permit = (!shares_admission)
        .then(|| {
            admission::acquire(
                plan,
                (request, &params),
                (&values, Some(input_bytes)),
                turns.as_ref(),
            )
        })
        .transpose()?;
    let is_queued = matches!(permit, Some(Permit::Queued(_)));
    let results = Results::new(schedule.outputs.values.len(), buffers, request.leaves_on_device);
    let races = (!schedule.races.is_empty()).then(|| Races::new(schedule));
    let pending = PendingRun {
        params,
        schedule: own_schedule,
        results,
        turns,
        races,
        input_bytes,
        lineage,
        has_timer,
    };
    let (run, handle, idle) = pending.accept(plan, permit, request, !is_queued);

    let kernels = || pinned.map_or_else(|| plan.kernels(), |pinned| Ok(pinned.kernels.clone()));
    let state = match idle {
        Some(state) => state,
        None => match kernels() {
            Ok(kernels) if is_queued => {
                return Ok(start_when_admitted(run, kernels, values, handle));
            }
            Ok(kernels) => ExecutionState::new(plan, &run.params.runtime, kernels),
            Err(closed) => {
                run.fail(closed);
                return Ok(handle);
            }
        },
    };
    if let Some(turns) = &run.turns {
        turns.enqueue();
    }
    if let Some(probe) = &run.params.probe {
        probe.admitted_at_once();
    }
    launch(RunGuard::new(run), state, values);
    Ok(handle)
}

/// Gives a queued run a task, which makes the deadline hold even if nobody polls the `Run`.
#[cold]
fn start_when_admitted(
    run: Arc<RunState>,
    kernels: Arc<Kernels>,
    values: Bindings,
    handle: Run,
) -> Run {
    let guard = RunGuard::new(run.clone());
    run.plan.shared.spawn(&run.params.runtime, async move {
        // Declared first, to be dropped after the run (invariant 5).
        let (kernels, run) = (kernels, guard);
        select(pin!(run.admitted()), pin!(run.failed())).await;
        run.fail_if_interrupted();
        if run.has_failed() {
            drop(values);
            return run.release();
        }
        let (plan, runtime) = (&run.plan, &run.params.runtime);
        let idle = plan.states.take_idle(&runtime.id());
        let state = idle.unwrap_or_else(|| ExecutionState::new(plan, runtime, kernels.clone()));
        launch(run, state, values);
    });
    handle
}

/// Sets an admitted run going.
#[inline]
fn launch(run: RunGuard, state: Box<ExecutionState>, values: Bindings) {
    _ = run.state.set(state);
    let mut router = Router::from_caller(&run);
    if run.lifecycle.transition_to_running() {
        for (value, data) in values {
            router.send(value, data);
        }
        for &source in &run.schedule().sources {
            if let Origin::Constant(data) = &run.plan.compiled.graph.value(source).origin {
                router.send(source, data.clone());
            }
        }
        for &node in &run.schedule().roots {
            router.start_root(node);
        }
    }
    match router.last {
        Some(Ready::Parked(last)) => route::wake(last, run),
        _ => run.release(),
    }
}

/// Waits for a sequence's admission. The `Run` hears when the sequence fails.
pub(crate) async fn start_sequence(
    plan: &Arc<PlanVersion>,
    mut request: Request,
) -> Result<(Arc<RunState>, Run)> {
    let id = run_id(plan, &request);
    let mut accept = || {
        if request.names_values() {
            return Err(error!(
                InvalidInput,
                "the request for a sequence has inputs or outputs: give those to each of its runs"
            ));
        }
        let mut params = params(id, plan.executor().runtime()?, None, &mut request);
        params.tenant = tenant(plan, &mut request, None);
        let version = plan.guard()?;
        let permit = admission::acquire(plan, (&request, &params), (&[], None), None)?;
        let pending = PendingRun {
            params,
            schedule: None,
            results: Results::default(),
            turns: None,
            races: None,
            input_bytes: 0,
            lineage: None,
            has_timer: true,
        };
        Ok((version, pending.accept(plan, Some(permit), &mut request, false)))
    };
    let (version, (run, mut handle, _)) = accept().map_err(|error| error.in_run(id))?;
    select(pin!(run.admitted()), &mut handle).await;
    run.fail_if_interrupted();
    if run.lifecycle.transition_to_sequence(vec![version]) {
        return Ok((run, handle));
    }
    Err(run.lifecycle.failure().expect("only a failure keeps a run in the queue").in_run(id))
}

impl PendingRun {
    /// From here on the run holds its permit, and can be found and cancelled. With `wants_state` this also takes an
    /// idle state for it, if there is one.
    #[inline]
    fn accept(
        self,
        plan: &Arc<PlanVersion>,
        permit: Option<Permit>,
        request: &mut Request,
        wants_state: bool,
    ) -> (Arc<RunState>, Run, Option<Box<ExecutionState>>) {
        let (answer, receiver) = oneshot::channel();
        let run = Arc::new(RunState {
            span: span(plan, self.params.id),
            params: self.params,
            plan: plan.clone(),
            schedule: self.schedule,
            lifecycle: Lifecycle::new(answer),
            state: Default::default(),
            permit,
            key: Default::default(),
            turns: self.turns,
            races: self.races,
            input_bytes: self.input_bytes,
            lineage: self.lineage,
            results: self.results.into(),
            on_demand: Default::default(),
        });
        let (key, idle) =
            plan.states.add_run(Arc::downgrade(&run), wants_state.then(|| run.params.runtime.id()));
        run.key.store(key, Relaxed);
        let spare = idle.as_ref().map(|state| &state.spare_timer);
        let timer = run
            .params
            .deadline
            .filter(|_| self.has_timer)
            .map(|deadline| Timer::new(deadline, &run.params.runtime, spare));
        let timer = timer.and_then(|timer| timer.map_err(|error| run.fail(error)).ok());
        // The run's own token is a child of the first.
        if request.tokens.len() > 1 {
            run.watch(request.tokens.split_off(1));
        }
        let handle = Run::new(&run, receiver, timer, request.tokens.pop());
        (run, handle, idle)
    }
}

fn run_id(plan: &PlanVersion, request: &Request) -> RunId {
    request.id.unwrap_or_else(|| plan.executor().counters.next_run_id.fetch_add(1, Relaxed).into())
}

/// The deadline is on the clock of the runtime that runs the nodes. `now` is its time, if that has just been read.
#[inline]
fn params(id: RunId, runtime: Handle, now: Option<Instant>, request: &mut Request) -> RunParams {
    let now = || now.unwrap_or_else(|| now_on(&runtime));
    let deadline = request.has_deadline().then(|| request.expiry(now())).flatten();
    RunParams {
        id,
        deadline,
        priority: request.priority.unwrap_or_default(),
        tenant: None,
        mixes_tenants: false,
        context: std::mem::take(&mut request.context),
        trace_context: request.trace_context.take(),
        runtime,
        token: request.tokens.first().map(RunToken::child_of).unwrap_or_default(),
        probe: None,
        may_be_refused: false,
        size: 0,
        jitter: 0,
        emit_gate: request.emit_gate.take(),
    }
}

#[inline]
fn tenant(
    plan: &PlanVersion,
    request: &mut Request,
    lineage: Option<&Lineage>,
) -> Option<Arc<Tenant>> {
    let name = request.tenant.take()?;
    let inherited = lineage.and_then(|lineage| lineage.tenant(&name, plan));
    Some(inherited.unwrap_or_else(|| plan.executor().tenants.get(name)))
}

#[inline]
fn probe(
    plan: &PlanVersion,
    id: RunId,
    request: &mut Request,
    runtime: Option<&Handle>,
) -> Option<Arc<Probe>> {
    let periods = &plan.executor().periods;
    let is_observed =
        !request.traces.is_empty() || plan.observer.meter_name().is_some() || periods.is_any_open();
    is_observed.then(|| {
        request.traces.extend(periods.traces());
        Probe::start(
            &plan.observer,
            id,
            request.tenant.as_ref(),
            std::mem::take(&mut request.traces),
            runtime.map(Clock::of).unwrap_or_default(),
        )
    })
}

#[inline]
fn span(plan: &PlanVersion, id: RunId) -> RunSpan {
    let mut is_own = false;
    let span = CarriedSpan::capture(|| {
        let graph = plan.compiled.graph.name();
        let span = tracing::debug_span!("run", graph, id = u64::from(id), otel.name = graph);
        is_own = !span.is_disabled();
        span
    });
    match span {
        Some(span) if is_own => RunSpan::Own(span),
        span => RunSpan::Callers(span),
    }
}
