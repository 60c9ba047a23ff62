use std::sync::Arc;

use tokio::sync::{Semaphore, watch};

/// Holds calls until a test lets them through, to order events without sleeping. Clones are the
/// same gate.
#[derive(Clone, Debug)]
pub struct Gate {
    /// Closed when the gate is open for good.
    passes: Arc<Semaphore>,
    arrivals: watch::Sender<usize>,
}

impl Gate {
    /// A shut gate, for use in your own async closures.
    pub fn new() -> Self {
        Self { passes: Arc::new(Semaphore::new(0)), arrivals: watch::Sender::new(0) }
    }

    /// Arrives at the gate, and waits to be let through.
    ///
    /// # Cancel safety
    /// If the future is dropped, its arrival still counts, and it uses up no pass.
    pub async fn pass(&self) {
        self.arrivals.send_modify(|arrivals| *arrivals += 1);
        if let Ok(pass) = self.passes.acquire().await {
            pass.forget();
        }
    }

    /// Waits until `calls` calls in all have arrived.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn reached(&self, calls: usize) {
        _ = self.arrivals.subscribe().wait_for(|&arrivals| arrivals >= calls).await;
    }

    /// Lets one call through: the first that waits, or else the next to arrive.
    pub fn release_one(&self) {
        self.passes.add_permits(1);
    }

    /// Lets every call through, now and later.
    pub fn open(&self) {
        self.passes.close();
    }
}

impl Default for Gate {
    fn default() -> Self {
        Self::new()
    }
}
