//! Stopping a call inside the engine.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use ort::session::RunOptions;

/// One call's options, through which any thread can stop it after the operator that it is in.
pub(super) struct Stop {
    pub(super) options: RunOptions,
    /// Tells a call that nobody wants from one that was stopped to be started again.
    is_abandoned: AtomicBool,
}

impl Stop {
    pub(super) fn new() -> anyhow::Result<(Arc<Self>, StopOnDrop)> {
        let stop = Arc::new(Self { options: RunOptions::new()?, is_abandoned: false.into() });
        Ok((stop.clone(), StopOnDrop(stop)))
    }

    pub(super) fn interrupt(&self) {
        _ = self.options.terminate();
    }

    /// Lets the call start again, and says whether anybody still wants it to. The flag is read last and
    /// written first, so this never undoes the stop of an abandoned call unnoticed.
    pub(super) fn resume(&self) -> bool {
        self.options.unterminate().is_ok() && !self.is_abandoned.load(SeqCst)
    }
}

/// The kernel's future is dropped when its run ends, which is the moment to stop the engine.
pub(super) struct StopOnDrop(Arc<Stop>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.is_abandoned.store(true, SeqCst);
        self.0.interrupt();
    }
}
