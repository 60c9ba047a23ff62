//! A run's place among those that its executor and its plan let run.

use std::sync::Arc;

use super::turn::RunTurns;
use super::{Closed, PlanVersion, RunState};
use crate::base::{ValueId, error};
use crate::kernel::{InsideKernel, RunParams};
use crate::limit::{Applicant, OnGrant, Permit, Refusal, Status};
use crate::{Data, IfBusy, Request, Result, Tensor};

#[inline]
pub(super) fn acquire(
    plan: &PlanVersion,
    (request, params): (&Request, &RunParams),
    (inputs, input_bytes): (&[(ValueId, Data)], Option<u64>),
    turns: Option<&Arc<RunTurns>>,
) -> Result<Permit> {
    let (quota, tenant) = (&plan.shared.quota, params.tenant.as_ref());
    let applicant =
        Applicant { quota, tenant, share: params.share(), priority: params.priority, input_bytes };
    match plan.executor().admission.try_acquire(&applicant) {
        Some(permit) => Ok(permit),
        None => {
            enqueue(plan, &applicant, request.if_busy.unwrap_or_default(), inputs, turns.cloned())
        }
    }
}

#[cold]
fn enqueue(
    plan: &PlanVersion,
    applicant: &Applicant<'_>,
    if_busy: IfBusy,
    inputs: &[(ValueId, Data)],
    turns: Option<Arc<RunTurns>>,
) -> Result<Permit> {
    plan.check_open()?;
    let executor = plan.executor();
    // A kernel that starts a run and waits for it must not queue behind its own.
    let permit = if if_busy != IfBusy::Refuse && InsideKernel::is_of(&executor.resources) {
        executor.admission.force_acquire(applicant)
    } else {
        // Turns are taken at admission, since admitted runs' tasks wake in any order.
        let on_grant = turns.map(|turns| Box::new(move || turns.enqueue()) as OnGrant);
        // Refusing the run would not free a tensor that others hold too.
        let own = inputs.iter().filter(|(_, data)| !data.get().is_some_and(Tensor::is_shared));
        let own_bytes = own.map(|(value, data)| plan.compiled.weigh(*value, data)).sum();
        executor.admission.enqueue(applicant, if_busy, own_bytes, on_grant).map(Permit::Queued)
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
        Refusal::TenantQueueFull => {
            let tenant = applicant.tenant.map_or("", |tenant| &tenant.name);
            error!(
                Overloaded,
                "graph {name:?} has no room for a run, and the queue of tenant {tenant:?} is full"
            )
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
                 busy plan or tenant",
                self.plan.compiled.graph.name()
            ));
        }
    }

    /// Whether it waits for admission, or has failed there.
    pub(crate) fn is_queued(&self) -> bool {
        matches!(&self.permit, Some(Permit::Queued(ticket)) if !ticket.is_admitted())
    }

    /// Whether it is admitted by itself, and not with a run around it.
    pub(crate) fn has_permit(&self) -> bool {
        self.permit.is_some()
    }
}
