use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{Error, ErrorKind};

/// How a device tells its executor that it is lost, from
/// [`LoadContext::health`](crate::LoadContext::health). Clones are the same device's.
#[derive(Clone, Debug)]
pub struct Health(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    device: Arc<str>,
    /// Mirrors `fault`, so that a healthy device's calls take no lock here.
    is_lost: AtomicBool,
    fault: Mutex<Option<Error>>,
    lost: Notify,
}

impl Health {
    pub(super) fn new(device: Arc<str>) -> Self {
        let (fault, lost) = Default::default();
        Self(Arc::new(Inner { device, is_lost: false.into(), fault, lost }))
    }

    /// Reports a fault that no call can survive, from any thread, and returns the
    /// [`DeviceLost`](ErrorKind::DeviceLost) error for it. The first cause stays.
    ///
    /// The device gets no more calls. Those that it has fail at once, and those that wait for it go
    /// to another replica if there is one. It must still drop each `Call` once nothing touches that
    /// call's memory, or shutdown waits for it.
    pub fn fail(&self, cause: impl Into<anyhow::Error>) -> Error {
        let first = self.withdraw(cause);
        self.0.lost.notify_waiters();
        first
    }

    /// As [`Health::fail`], but the calls that the device has may finish, as on a server that drains.
    pub fn withdraw(&self, cause: impl Into<anyhow::Error>) -> Error {
        let message = format!("device {:?} is lost", self.0.device);
        let error = Error::caused_by(ErrorKind::DeviceLost, message, cause.into());
        let mut fault = self.0.fault.lock();
        self.0.is_lost.store(true, Release);
        fault.get_or_insert_with(|| error.clone()).clone()
    }

    /// Puts the device back in the rotation, for one that can come back, such as a server.
    pub fn recover(&self) {
        let mut fault = self.0.fault.lock();
        self.0.is_lost.store(false, Release);
        let _forgotten = fault.take();
        drop(fault);
    }

    /// Why the device is lost, if it is.
    #[inline]
    pub fn fault(&self) -> Option<Error> {
        self.0.is_lost.load(Acquire).then(|| self.0.fault.lock().clone())?
    }

    /// Resolves when the device is lost.
    pub(crate) async fn lost(&self) -> Error {
        loop {
            let notified = self.0.lost.notified();
            if let Some(fault) = self.fault() {
                return fault;
            }
            notified.await;
        }
    }
}
