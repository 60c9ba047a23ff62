//! A run's place among those that its executor and its plan let run.

use std::sync::Arc;

use super::turn::RunTurns;
use super::{Closed, PlanVersion, RunState};
use crate::base::error;
use crate::kernel::InsideKernel;
use crate::limit::{OnGrant, Permit, Refusal, Status};
use crate::{IfBusy, Request, Result};

#[inline]
pub(super) fn acquire(
    plan: &PlanVersion,
    request: &Request,
    turns: Option<&Arc<RunTurns>>,
) -> Result<Permit> {
    match plan.executor().admission.try_acquire(&plan.shared.quota) {
        Some(permit) => Ok(permit),
        None => enqueue(plan, request, turns.cloned()),
    }
}

#[cold]
fn enqueue(plan: &PlanVersion, request: &Request, turns: Option<Arc<RunTurns>>) -> Result<Permit> {
    plan.check_open()?;
    let (executor, quota, if_busy) =
        (plan.executor(), &plan.shared.quota, request.if_busy.unwrap_or_default());
    // A kernel that starts a run and waits for it must not queue behind its own.
    let permit = if if_busy != IfBusy::Refuse && InsideKernel::is_of(&executor.resources) {
        executor.admission.force_acquire(quota)
    } else {
        // Turns are taken at admission, since admitted runs' tasks wake in any order.
        let on_grant = turns.map(|turns| Box::new(move || turns.enqueue()) as OnGrant);
        executor
            .admission
            .enqueue(quota, request.priority.unwrap_or_default(), if_busy, on_grant)
            .map(Permit::Queued)
    };
    let (graph, name) = (&plan.compiled.graph, plan.compiled.graph.name());
    permit.map_err(|refusal| match refusal {
        Refusal::Closed => Closed::ShuttingDown.error(graph),
        Refusal::Busy => {
            error!(Overloaded, "graph {name:?} has no room for a run, and this one does not wait")
        }
        Refusal::QueueFull => {
            error!(Overloaded, "graph {name:?} has no room for a run, and the queue is full")
        }
    })
}

impl RunState {
    /// Resolves when the run has left the queue, and fails it if it has lost its place there.
    pub(super) async fn admitted(&self) {
        let Some(Permit::Queued(ticket)) = &self.permit else { return };
        let status = ticket.decided().await;
        if let Some(probe) = &self.params.probe {
            probe.left_queue();
        }
        if status == Status::Displaced {
            self.fail(error!(
                Overloaded,
                "the queue is full, and a run of graph {:?} lost its place to one of higher priority or of a less \
                 busy plan",
                self.plan.compiled.graph.name()
            ));
        }
    }

    /// Whether it waits for admission, or has failed there.
    pub(crate) fn is_queued(&self) -> bool {
        matches!(&self.permit, Some(Permit::Queued(ticket)) if ticket.status() != Status::Admitted)
    }
}
