//! Makes a run's source nodes take a batch each, or none of them one.

use tokio::sync::watch;

/// Opens for good once all of its nodes wait at the same time. Unlike at Tokio's barrier, a node can leave again.
pub(crate) struct Barrier {
    missing: watch::Sender<usize>,
}

impl Barrier {
    pub(crate) fn new(nodes: usize) -> Self {
        Self { missing: watch::Sender::new(nodes) }
    }

    pub(crate) fn arrive(&self) {
        self.missing.send_modify(|missing| *missing = missing.saturating_sub(1));
    }

    pub(crate) async fn opened(&self) {
        _ = self.missing.subscribe().wait_for(|&missing| missing == 0).await;
    }

    /// Takes back an arrival. It is too late for that once the barrier is open.
    pub(crate) fn try_leave(&self) -> bool {
        self.missing.send_if_modified(|missing| {
            let is_closed = *missing > 0;
            *missing += usize::from(is_closed);
            is_closed
        })
    }
}
