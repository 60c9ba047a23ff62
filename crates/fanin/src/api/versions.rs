//! Loading a plan, replacing its graph, and unloading it.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use arc_swap::ArcSwap;
use futures::FutureExt;
use parking_lot::Mutex;

use super::Plan;
use crate::base::error;
use crate::compile::CompiledPlan;
use crate::device::InnerPlan;
use crate::run::{Closed, PlanShared, PlanVersion};
use crate::{Dim, Error, Graph, Port, Result, Type};

pub(super) struct Versions {
    pub(super) current: ArcSwap<PlanVersion>,
    /// Those that may still have runs. `None` once the plan is unloaded.
    open: Mutex<Option<Vec<Weak<PlanVersion>>>>,
    replacing: tokio::sync::Mutex<()>,
}

impl Plan {
    pub(super) async fn load(shared: Arc<PlanShared>, graph: &Graph) -> Result<Self> {
        let version = shared.load(graph, None).await?;
        Ok(Self(Arc::new(Versions {
            open: Mutex::new(Some(vec![Arc::downgrade(&version)])),
            current: ArcSwap::new(version),
            replacing: Default::default(),
        })))
    }

    /// Loads `graph`, and then gives it all new runs of this plan and its clones. Runs and sequences
    /// that were accepted earlier finish on the old version, whose kernels are then dropped. Until then
    /// both are loaded, and need memory.
    ///
    /// The plan keeps its limits. [`Value`](crate::Value) handles of its first graph, and of the last 16,
    /// stand for the values of the same names.
    ///
    /// # Errors
    /// As [`Executor::load`](crate::Executor::load), or if `graph` would break callers: it lacks an
    /// input, output or channel, gives one a type that admits none of its old values, narrows an input, or needs
    /// another. The old version stays.
    ///
    /// # Cancel safety
    /// If the future is dropped, the old version stays.
    pub async fn replace(&self, graph: &Graph) -> Result<Retired> {
        let _one_at_a_time = self.0.replacing.lock().await;
        let old = self.current();
        old.check_open()?;
        let new = old.shared.load(graph, Some(&old)).await?;
        check_interface(&old.compiled, &new.compiled)?;
        if new.reaches(Arc::as_ptr(&self.0).addr()) {
            return Err(error!(
                InvalidGraph,
                "graph {:?} maps the plan that it would replace",
                graph.name()
            ));
        }

        let mut open = self.0.open.lock();
        let open = open.as_mut().ok_or_else(|| Closed::Unloaded.error(&old.compiled.graph))?;
        open.retain(|version| version.strong_count() > 0);
        open.push(Arc::downgrade(&new));
        old.is_replaced.set();
        self.0.current.store(new);
        // The old pool stays open for a run that has just chosen it, and goes with its last run.
        let tracker = old.tracker.clone();
        Ok(Retired(Box::pin(async move { tracker.wait().await })))
    }

    /// 1 when loaded, and one more with each [`Plan::replace`].
    pub fn version(&self) -> u64 {
        self.current().compiled.version
    }

    /// Refuses new runs, waits for all work of the accepted ones, joins the plan's tasks and drops its
    /// kernels. Constants and closures belong to the graph, and go when it and the plan are dropped.
    /// Awaiting this inside one of the plan's runs never returns.
    ///
    /// # Cancel safety
    /// From its first poll the plan stays closed, and finishes unloading by itself.
    pub async fn unload(&self) {
        let versions = self.0.open.lock().take();
        for version in versions.iter().flatten().filter_map(|version| version.upgrade()) {
            version.close(Closed::Unloaded);
        }
        let shared = self.current().shared.clone();
        shared.unloaded().await;
    }

    pub(crate) fn current(&self) -> Arc<PlanVersion> {
        self.0.current.load_full()
    }
}

impl InnerPlan for Versions {
    fn fault(&self) -> Option<Error> {
        let current = self.current.load_full();
        current.check_loaded().err().or_else(|| current.fault())
    }

    fn reaches(&self, plan: usize) -> bool {
        std::ptr::from_ref(self).addr() == plan || self.current.load().reaches(plan)
    }
}

fn check_interface(old: &CompiledPlan, new: &CompiledPlan) -> Result<()> {
    let problem = |problem: fmt::Arguments<'_>| {
        let (old, new) = (old.graph.name(), new.graph.name());
        Err(error!(InvalidGraph, "graph {new:?} cannot replace {old:?}: {problem}"))
    };
    let inputs = |plan: &CompiledPlan| -> Vec<Port> { plan.graph.inputs().cloned().collect() };
    let (old_inputs, new_inputs) = (inputs(old), inputs(new));
    let channels = |plan: &CompiledPlan| -> Vec<Port> { plan.graph.channels().cloned().collect() };
    let sides = [
        ("input", &old_inputs, &new_inputs),
        ("output", &old.outputs(), &new.outputs()),
        ("channel", &channels(old), &channels(new)),
    ];
    for (side, old, new) in sides {
        for old @ Port { name, ty, .. } in old {
            match new.iter().find(|port| port.name == *name) {
                None => return problem(format_args!("it has no {side} {name:?}")),
                Some(port) if port.overlaps(old) && !(side == "input" && narrows(port, ty)) => {}
                Some(port) => {
                    return problem(format_args!("{side} {name:?} is {}, not {ty}", port.ty));
                }
            }
        }
    }
    let was_needed = |name| old_inputs.iter().any(|old| old.name() == name && !old.is_optional);
    match new_inputs.iter().find(|port| !port.is_optional && !was_needed(port.name())) {
        Some(port) => problem(format_args!("it also needs input {:?}", port.name)),
        None => Ok(()),
    }
}

/// Whether `new` fixes an element type, a rank or an extent that `old` left open.
fn narrows(new: &Port, old: &Type) -> bool {
    let Some((new, old)) = new.ty.spec().zip(old.spec()) else { return false };
    let fixes = |(new, old): (&Dim, &Dim)| matches!(new, Dim::Fixed(_)) && new != old;
    let fixes_any = |new: &[Dim]| old.dims().is_none_or(|old| new.iter().zip(old).any(fixes));
    new.dtype().is_some() && old.dtype().is_none() || new.dims().is_some_and(fixes_any)
}

/// A version that [`Plan::replace`] has taken out of service. Await it to know that its last run has
/// ended and its kernels are dropped, which happens either way.
pub struct Retired(Pin<Box<dyn Future<Output = ()> + Send + Sync>>);

impl Future for Retired {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.0.poll_unpin(cx)
    }
}

impl fmt::Debug for Retired {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Retired").finish_non_exhaustive()
    }
}
