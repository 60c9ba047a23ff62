//! A run that is accepted but has no state: it waits for admission, or stands for a sequence.

use std::pin::pin;
use std::sync::{Arc, OnceLock};

use futures::future::{Either, select};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::bind::Bindings;
use super::load::Kernels;
use super::state::State;
use super::turn::Turns;
use super::{Lease, Loaded, Schedule, start, wait};
use crate::admission::{OnGrant, Pass, Refusal, Status};
use crate::error::error;
use crate::{CancellationToken, Error, Result};

/// What a lease has in place of a state.
pub(super) struct Lobby {
    /// Set on admission.
    pub(super) state: OnceLock<Box<State>>,
    pub(super) runtime: Handle,
    pub(super) token: CancellationToken,
    /// The run's own plan, and for a sequence every other that it has run since.
    pub(super) pins: Mutex<Vec<Pin>>,
    /// What ended a sequence. Its token cannot tell its steps that.
    pub(super) ending: OnceLock<Error>,
}

/// One version of a plan, which unloading waits for and cannot refuse any more.
#[derive(Clone)]
pub(super) struct Pin {
    pub(super) plan: Arc<Loaded>,
    pub(super) kernels: Arc<Kernels>,
}

impl Pin {
    pub(super) fn new(plan: &Arc<Loaded>) -> Result<Self> {
        Ok(Self { kernels: plan.states.kernels(&plan.graph)?, plan: plan.clone() })
    }
}

/// A queued run's places at the nodes that go in order, from the moment that it is admitted.
pub(super) type TurnCell = Arc<Mutex<Turns>>;

/// Takes the places at admission, since admitted runs' tasks wake in any order.
pub(super) fn take_turns(plan: &Arc<Loaded>, schedule: &Arc<Schedule>) -> (TurnCell, OnGrant) {
    let cell = TurnCell::default();
    let (plan, schedule, filled) = (plan.clone(), schedule.clone(), cell.clone());
    (cell, Box::new(move || *filled.lock() = plan.family.lines.join(&plan.graph, &schedule)))
}

/// The task of a queued run. It makes the deadline hold even if nobody polls the `Run`.
pub(super) async fn start_when_admitted(
    lease: Arc<Lease>,
    values: Bindings,
    turns: Option<TurnCell>,
) {
    let ending = wait::ending(lease.token(), lease.deadline);
    let is_admitted =
        matches!(select(pin!(lease.admitted()), pin!(ending)).await, Either::Left((true, _)));
    if !lease.has_ended() && is_admitted {
        lease.take_state();
        let turns = turns.map(|turns| std::mem::take(&mut *turns.lock()));
        start::launch(&lease, values, turns.unwrap_or_default());
    }
}

impl Lease {
    /// Waits in line. `false` means that the run has failed.
    pub(crate) async fn admitted(&self) -> bool {
        let Some(Pass::Ticket(ticket)) = &self.pass else { return true };
        let status = ticket.decided().await;
        if status == Status::Displaced {
            self.fail(error!(
                Overloaded,
                "the queue is full, and a run of graph {:?} lost its place to one of higher \
                 priority or of a less busy plan",
                self.plan.graph.name()
            ));
        }
        status == Status::Admitted
    }

    pub(crate) fn is_queued(&self) -> bool {
        matches!(&self.pass, Some(Pass::Ticket(ticket)) if ticket.status() != Status::Admitted)
    }

    fn take_state(&self) {
        let Some(lobby) = &self.lobby else { return };
        let kernels = lobby.pins.lock()[0].kernels.clone();
        let mut state = self.plan.states.find(&self.plan, &lobby.runtime, &kernels);
        state.token = lobby.token.clone();
        _ = lobby.state.set(state);
    }
}

#[cold]
pub(super) fn refused(plan: &Loaded, refusal: Refusal) -> Error {
    let graph = plan.graph.name();
    match refusal {
        Refusal::Closed => {
            let closed = plan.states.check_open(&plan.graph).err();
            closed.unwrap_or_else(|| super::Closed::ShuttingDown.error(&plan.graph))
        }
        Refusal::Busy => {
            error!(Overloaded, "graph {graph:?} has no room for a run, and this one does not wait")
        }
        Refusal::QueueFull => {
            error!(Overloaded, "graph {graph:?} has no room for a run, and the queue is full")
        }
    }
}
