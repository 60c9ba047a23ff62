//! Which replicas a node's attempts have gone to, and which of them is to blame.

use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::Call;

/// Shared by a call and all that layers derive from it. One attempt can be several calls, if it is split.
#[derive(Default)]
pub(super) struct AttemptHistory {
    queued_at: Option<usize>,
    unanswered: SmallVec<[usize; 2]>,
    first_error: Option<usize>,
    failed: SmallVec<[usize; 4]>,
}

/// One call in a replica's kernel, for the history of each call that it serves.
pub(crate) struct Attempt {
    histories: SmallVec<[Arc<Mutex<AttemptHistory>>; 1]>,
    replica: usize,
}

impl Attempt {
    pub(crate) fn end(self, has_succeeded: bool) {
        for mut history in self.histories.iter().map(|history| history.lock()) {
            if let Some(at) = history.unanswered.iter().position(|&it| it == self.replica) {
                history.unanswered.remove(at);
            }
            if !has_succeeded {
                history.first_error.get_or_insert(self.replica);
            }
        }
    }
}

impl Call {
    /// Makes later attempts prefer other devices to the one that has last failed this call or a fork of
    /// it, or has left it unanswered.
    pub fn avoid_last_device(&self) {
        if let Some(mut history) = self.history().map(|history| history.lock()) {
            let AttemptHistory { queued_at, unanswered, first_error, failed } =
                std::mem::take(&mut *history);
            history.failed = failed;
            history.failed.extend(first_error.or(unanswered.first().copied()).or(queued_at));
        }
    }

    pub(crate) fn note_queued_at(&self, replica: usize) {
        if let Some(history) = self.history() {
            history.lock().queued_at = Some(replica);
        }
    }

    pub(crate) fn attempt_at(&self, replica: usize) -> Attempt {
        let histories: SmallVec<_> =
            self.members().iter().filter_map(Self::history).cloned().collect();
        histories.iter().for_each(|history: &Arc<Mutex<AttemptHistory>>| {
            history.lock().unanswered.push(replica)
        });
        Attempt { histories, replica }
    }

    pub(crate) fn failures_at(&self, replica: usize) -> usize {
        let count =
            |history: &AttemptHistory| history.failed.iter().filter(|&&at| at == replica).count();
        self.history().map_or(0, |history| count(&history.lock()))
    }

    fn history(&self) -> Option<&Arc<Mutex<AttemptHistory>>> {
        self.claim.layered.as_ref().map(|layered| &layered.history)
    }
}
