//! The phases of a run, and who gets to answer its caller.
//!
//! ```text
//! phase      Queued ──► Running        outcome    Pending ──► Failed
//!               └─────► Sequence                     └──────► Answered
//! ```
//!
//! A run that has failed changes its phase no more. Exactly one transition leaves `Pending`, and whoever makes it gets
//! the means to answer. `tests/loom` checks this file, which is why it is generic.

use std::mem;

use super::sync::Mutex;
use super::sync::atomic::AtomicBool;
use super::sync::atomic::Ordering::{Acquire, Release};

pub(super) struct Lifecycle<Answer, Error, Versions> {
    /// Every node reads this, so it is outside the lock.
    has_failed: AtomicBool,
    state: Mutex<(Phase<Versions>, Outcome<Answer, Error>)>,
}

enum Phase<Versions> {
    /// It is accepted, and has no execution state.
    Queued,
    Running,
    /// It runs nothing itself, and holds a place at admission and these versions of plans for its steps.
    Sequence(Versions),
}

enum Outcome<Answer, Error> {
    Pending(Answer),
    Failed(Error),
    /// Its outputs have been taken for the caller.
    Answered,
}

impl<Answer, Error: Clone, Versions> Lifecycle<Answer, Error, Versions> {
    pub(super) fn new(answer: Answer) -> Self {
        Self {
            has_failed: AtomicBool::new(false),
            state: Mutex::new((Phase::Queued, Outcome::Pending(answer))),
        }
    }

    /// Returns `false` if the run has failed in the queue, and must not start.
    pub(super) fn transition_to_running(&self) -> bool {
        self.leave_queue(Phase::Running)
    }

    /// As `transition_to_running`.
    pub(super) fn transition_to_sequence(&self, versions: Versions) -> bool {
        self.leave_queue(Phase::Sequence(versions))
    }

    /// Keeps further nodes from starting. Returns the answer if this is the first outcome.
    pub(super) fn transition_to_failed(&self, error: &Error) -> Option<Answer> {
        let answer = self.leave_pending(|| Outcome::Failed(error.clone()));
        // Release: whoever sees the flag finds the outcome set, and so cannot hide the cause with an error of its own.
        self.has_failed.store(true, Release);
        answer
    }

    /// Returns the answer if this is the first outcome.
    pub(super) fn transition_to_answered(&self) -> Option<Answer> {
        self.leave_pending(|| Outcome::Answered)
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.has_failed.load(Acquire)
    }

    pub(super) fn failure(&self) -> Option<Error> {
        match &self.state.lock().1 {
            Outcome::Failed(error) => Some(error.clone()),
            Outcome::Pending(_) | Outcome::Answered => None,
        }
    }

    /// `None` unless it is a sequence.
    pub(super) fn with_versions<R>(&self, visit: impl FnOnce(&mut Versions) -> R) -> Option<R> {
        match &mut self.state.lock().0 {
            Phase::Sequence(versions) => Some(visit(versions)),
            Phase::Queued | Phase::Running => None,
        }
    }

    fn leave_queue(&self, next: Phase<Versions>) -> bool {
        let mut state = self.state.lock();
        let can_leave = matches!(*state, (Phase::Queued, Outcome::Pending(_)));
        if can_leave {
            state.0 = next;
        }
        can_leave
    }

    fn leave_pending(&self, next: impl FnOnce() -> Outcome<Answer, Error>) -> Option<Answer> {
        let outcome = &mut self.state.lock().1;
        match mem::replace(outcome, Outcome::Answered) {
            Outcome::Pending(answer) => {
                *outcome = next();
                Some(answer)
            }
            decided => {
                *outcome = decided;
                None
            }
        }
    }
}
