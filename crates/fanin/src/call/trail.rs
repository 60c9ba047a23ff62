//! Which replicas a node's attempts have gone to, and which of them is to blame.

use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::Call;

/// Shared by a call and all that layers derive from it. One attempt can be several calls, if it is split.
#[derive(Default)]
pub(super) struct Trail {
    queued_at: Option<usize>,
    unanswered: SmallVec<[usize; 2]>,
    first_error: Option<usize>,
    failed: SmallVec<[usize; 4]>,
}

/// One call in a replica's kernel, for the trail of each call that it serves.
pub(crate) struct Attempt {
    trails: Vec<Arc<Mutex<Trail>>>,
    replica: usize,
}

impl Attempt {
    pub(crate) fn end(self, has_succeeded: bool) {
        for mut trail in self.trails.iter().map(|trail| trail.lock()) {
            if let Some(at) = trail.unanswered.iter().position(|&it| it == self.replica) {
                trail.unanswered.remove(at);
            }
            if !has_succeeded {
                trail.first_error.get_or_insert(self.replica);
            }
        }
    }
}

impl Call {
    /// Makes later attempts prefer other devices to the one that has last failed this call or a fork of
    /// it, or has left it unanswered.
    pub fn avoid_last_device(&self) {
        if let Some(mut trail) = self.trail().map(|trail| trail.lock()) {
            let Trail { queued_at, unanswered, first_error, failed } = std::mem::take(&mut *trail);
            trail.failed = failed;
            trail.failed.extend(first_error.or(unanswered.first().copied()).or(queued_at));
        }
    }

    pub(crate) fn note_queued_at(&self, replica: usize) {
        self.trail().into_iter().for_each(|trail| trail.lock().queued_at = Some(replica));
    }

    pub(crate) fn attempt_at(&self, replica: usize) -> Attempt {
        let trails: Vec<_> = self.members().iter().filter_map(Self::trail).cloned().collect();
        trails.iter().for_each(|trail| trail.lock().unanswered.push(replica));
        Attempt { trails, replica }
    }

    pub(crate) fn failures_at(&self, replica: usize) -> usize {
        let count = |trail: &Trail| trail.failed.iter().filter(|&&at| at == replica).count();
        self.trail().map_or(0, |trail| count(&trail.lock()))
    }

    fn trail(&self) -> Option<&Arc<Mutex<Trail>>> {
        self.claim.layered.as_ref().map(|layered| &layered.trail)
    }
}
