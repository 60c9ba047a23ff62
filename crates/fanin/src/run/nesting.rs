//! Runs inside runs, and the steps of a sequence.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;

use super::plan::VersionGuard;
use super::turn::RunTurns;
use super::{PlanVersion, RunState};
use crate::base::{NodeId, error};
use crate::compile::{CompiledPlan, Schedule};
use crate::kernel::SharedWork;
use crate::limit::{Hold, NestedWait, Tenant};
use crate::{Call, Error, Request, Result};

/// Recursion without end becomes an error, not exhausted memory.
const DEEPEST: usize = 32;

/// What starts a run that is not admitted by itself.
pub(crate) enum Parent<'a> {
    Call(&'a Call),
    /// A map, which gives all its items one version of their plan. It drops their `Run`s when it ends, so they need
    /// neither a token nor a timer.
    Map {
        call: &'a Call,
        item: usize,
        version: &'a VersionGuard,
    },
    Sequence(Arc<RunState>),
}

/// A run's link to its parent, which it keeps from ending.
pub(super) struct Lineage {
    /// For a batch, the run of its first member.
    pub(super) parent: Arc<RunState>,
    depth: usize,
    /// How many admitted runs it works for.
    pub(super) callers: u64,
    /// The sequences that it works for, whose versions of plans it keeps to. A batch may serve several.
    sequences: Vec<Arc<RunState>>,
    /// What the runs around it cannot give up until it has ended.
    held: Vec<Hold>,
    waits: Mutex<Vec<NestedWait>>,
    /// The shared calls that it runs inside.
    pub(super) shared_work: Vec<Arc<SharedWork>>,
}

fn run_of(call: &Call) -> Arc<RunState> {
    let run: Arc<dyn Any + Send + Sync> = call.run_handle().clone();
    run.downcast().expect("every call has a `RunState`")
}

fn state_of(call: &Call) -> &RunState {
    (&**call.run_handle() as &dyn Any).downcast_ref().expect("every call has a `RunState`")
}

fn add_new<T>(known: &mut Vec<Arc<T>>, more: impl IntoIterator<Item = Arc<T>>) {
    known.extend(more);
    known.sort_unstable_by_key(Arc::as_ptr);
    known.dedup_by(|a, b| Arc::ptr_eq(a, b));
}

/// The version of `plan` that a run inside `call` would get now, kept loaded.
pub(crate) fn version_for(call: &Call, plan: &Arc<PlanVersion>) -> Result<VersionGuard> {
    let lineage = Parent::Call(call).pass_on(&mut Request::new());
    lineage.version_of(plan)?.map_or_else(|| plan.guard(), Ok)
}

impl Parent<'_> {
    /// A run is refused early only if some caller has set a deadline, and not for an attempt's alone. A sequence is
    /// admitted for good.
    pub(super) fn lets_be_refused(&self, request: &Request) -> bool {
        let (Self::Call(call) | Self::Map { call, .. }) = self else { return false };
        let serves_a_sequence =
            |call| state_of(call).lineage.as_ref().is_some_and(|it| !it.sequences.is_empty());
        call.may_be_refused()
            || request.has_deadline() && !call.members().iter().any(serves_a_sequence)
    }

    /// Adds the parent's parameters to the request's own.
    pub(super) fn pass_on(&self, request: &mut Request) -> Box<Lineage> {
        let (mut sequences, mut held, mut shared_work) = (Vec::new(), Vec::new(), Vec::new());
        let parent = match self {
            Self::Call(call) | Self::Map { call, .. } => run_of(call),
            Self::Sequence(run) => run.clone(),
        };
        let (deadline, priority, tenant, context) = match self {
            Self::Call(call) | Self::Map { call, .. } => {
                for run in call.members().iter().map(state_of) {
                    add_new(&mut sequences, run.lineage.iter().flat_map(|it| it.sequences.clone()));
                    held.extend(run.lineage.iter().flat_map(|it| it.held.clone()));
                    held.extend(turns_from(run, call.node_id()));
                }
                held.extend(call.held_slot());
                add_new(&mut shared_work, call.shared_work_around().cloned());
                request
                    .traces
                    .extend(call.params().probe.iter().flat_map(|probe| probe.traces.clone()));
                request.emit_gate = request.emit_gate.take().or_else(|| call.emit_gate().cloned());
                (call.deadline(), call.priority(), call.tenant_name(), call.contexts())
            }
            Self::Sequence(run) => {
                sequences.push(run.clone());
                let tenant = run.params.tenant.as_ref().map(|tenant| &tenant.name);
                (run.params.deadline, run.params.priority, tenant, &run.params.context[..])
            }
        };
        match self {
            Self::Call(call) => request.tokens.insert(0, call.cancellation().clone()),
            Self::Sequence(run) => request.tokens.insert(0, run.params.token.get().clone()),
            Self::Map { .. } => {}
        }
        request.priority.get_or_insert(priority);
        request.tenant = request.tenant.take().or_else(|| tenant.cloned());
        if !context.is_empty() {
            request.context.splice(..0, context.iter().cloned());
        }
        request.deadline = request.deadline.into_iter().chain(deadline).min();
        request.id.get_or_insert(parent.params.id);
        if request.trace_context.is_none() {
            request.trace_context.clone_from(&parent.params.trace_context);
        }
        let depth = parent.lineage.as_ref().map_or(0, |lineage| lineage.depth) + 1;
        let members = match self {
            Self::Call(call) | Self::Map { call, .. } => call.members().len() as u64,
            Self::Sequence(_) => 1,
        };
        let callers = parent.lineage.as_ref().map_or(1, |it| it.callers).saturating_mul(members);
        Box::new(Lineage {
            parent,
            depth,
            callers,
            sequences,
            held,
            waits: Mutex::default(),
            shared_work,
        })
    }

    pub(super) fn mixes_tenants(&self) -> bool {
        matches!(self, Self::Call(call) | Self::Map { call, .. } if call.mixes_tenants())
    }

    pub(super) fn jitter(&self) -> u32 {
        match self {
            Self::Call(call) => call.params().jitter,
            // The factor is odd, so the items of maps inside maps differ too.
            Self::Map { call, item, .. } => call
                .params()
                .jitter
                .wrapping_mul(0x9e37_79b1)
                .wrapping_add(*item as u32)
                .wrapping_add(1),
            Self::Sequence(_) => 0,
        }
    }
}

/// The run's turns at `node` and at the nodes that wait for it. Later runs queue behind those until `node` has ended.
fn turns_from(run: &RunState, node: NodeId) -> Vec<Hold> {
    let Some(turns) = &run.turns else { return Vec::new() };
    let mut follows = vec![false; run.schedule().steps.len()];
    for later in run.schedule().needed().filter(|&later| later >= node) {
        follows[later] =
            later == node || run.plan.compiled.parents(run.schedule(), later).any(|it| follows[it]);
    }
    turns
        .resources()
        .filter(|&(node, _)| follows[node])
        .map(|(_, resource)| (resource.clone(), std::ptr::from_ref(run).addr()))
        .collect()
}

impl Lineage {
    pub(super) fn is_admitted_by(&self, plan: &PlanVersion) -> bool {
        let mut links = std::iter::successors(Some(self), |link| link.parent.lineage.as_deref());
        links.any(|link| Arc::ptr_eq(&link.parent.plan.shared.executor, &plan.shared.executor))
    }

    /// Its parent's tenant, if that is the one that `plan`'s executor would find under `name`.
    pub(super) fn tenant(&self, name: &Arc<str>, plan: &PlanVersion) -> Option<Arc<Tenant>> {
        let is_same_executor =
            Arc::ptr_eq(&self.parent.plan.shared.executor, &plan.shared.executor);
        self.parent.params.tenant.clone().filter(|tenant| is_same_executor && tenant.name == *name)
    }

    /// What has ended the sequence that this is a step of. Its token cannot tell that.
    pub(super) fn sequence_failure(&self) -> Option<Error> {
        self.sequences
            .iter()
            .find(|sequence| Arc::ptr_eq(sequence, &self.parent))?
            .lifecycle
            .failure()
    }

    /// The version of `plan` that its sequences keep to, if it has any. Those that have none yet get the same.
    pub(super) fn version_of(&self, plan: &Arc<PlanVersion>) -> Result<Option<VersionGuard>> {
        let find = |versions: &mut Vec<VersionGuard>| {
            versions.iter().find(|it| Arc::ptr_eq(&it.plan.shared, &plan.shared)).cloned()
        };
        let mut chosen =
            self.sequences.iter().find_map(|sequence| sequence.lifecycle.with_versions(find)?);
        for (index, sequence) in self.sequences.iter().enumerate() {
            let offer = chosen.map_or_else(|| plan.guard(), Ok)?;
            let keep = |versions: &mut _| {
                find(versions).unwrap_or_else(|| versions.push_mut(offer.clone()).clone())
            };
            chosen = sequence.lifecycle.with_versions(keep);
            // Not transient, so that their batch is divided.
            if index > 0 && chosen.as_ref().is_some_and(|own| !Arc::ptr_eq(&own.plan, &offer.plan))
            {
                let graph = plan.compiled.graph.name();
                return Err(error!(
                    KernelFailed,
                    "the members of a batch keep to different versions of graph {graph:?}"
                ));
            }
        }
        Ok(chosen)
    }

    pub(super) fn outdated_versions(&self) -> Vec<usize> {
        let mut outdated = Vec::new();
        for sequence in &self.sequences {
            sequence.lifecycle.with_versions(|versions| {
                let replaced =
                    versions.iter().map(|it| &it.plan).filter(|plan| plan.is_replaced.get());
                outdated.extend(replaced.map(|plan| Arc::as_ptr(plan).addr()));
            });
        }
        outdated.sort_unstable();
        outdated.dedup();
        outdated
    }

    /// A run that has failed waits for nothing.
    pub(super) fn end_waits(&self) {
        self.waits.lock().clear();
    }

    /// Refuses a run that could wait for something that a run around it holds, directly or through other runs.
    pub(super) fn check(
        &mut self,
        plan: &CompiledPlan,
        schedule: &Schedule,
        turns: Option<&RunTurns>,
    ) -> Result<()> {
        let graph = plan.graph.name();
        if self.depth > DEEPEST {
            return Err(error!(InvalidGraph, "runs are nested over {DEEPEST} deep, in {graph:?}"));
        }
        if self.held.is_empty() {
            return Ok(());
        }
        let slots = schedule
            .needed()
            .flat_map(|node| &plan.bindings[node])
            .filter_map(|it| it.device.slots());
        let turns = turns.into_iter().flat_map(RunTurns::resources).map(|(_, resource)| resource);
        let mut needed = Vec::new();
        add_new(&mut needed, slots.chain(turns).cloned());

        let deadlock = |why| {
            Err(error!(
                InvalidGraph,
                "a nested run of graph {graph:?} could deadlock: it needs {why}"
            ))
        };
        for hold @ (held, _) in &self.held {
            if needed.iter().any(|it| Arc::ptr_eq(it, held)) {
                return deadlock(format!("{}, and a run that waits for it holds one", held.name));
            }
            if let Some(blocked) = self
                .waits
                .get_mut()
                .push_mut(NestedWait::new(hold.clone(), needed.clone()))
                .circle()
            {
                return deadlock(format!(
                    "{}, whose holders wait for {}, which is held around it",
                    blocked.name, held.name
                ));
            }
        }
        Ok(())
    }
}
