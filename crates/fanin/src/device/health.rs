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
    /// Mirrors `state`, so that a healthy device's calls take no lock here.
    is_lost: AtomicBool,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Clone, Debug, Default)]
enum State {
    #[default]
    Healthy,
    /// It gets no more calls.
    Withdrawn(Error),
    /// The calls that it has fail too.
    Failed(Error),
}

impl Health {
    pub(super) fn new(device: Arc<str>) -> Self {
        let (state, changed) = Default::default();
        Self(Arc::new(Inner { device, is_lost: false.into(), state, changed }))
    }

    /// Reports a fault that no call can survive, from any thread, and returns the
    /// [`DeviceLost`](ErrorKind::DeviceLost) error for it. The first cause stays.
    ///
    /// The device gets no more calls. Those that it has fail at once, and those that wait for it go
    /// to another replica if there is one. It must still drop each `Call` once nothing touches that
    /// call's memory, or shutdown waits for it.
    pub fn fail(&self, cause: impl Into<anyhow::Error>) -> Error {
        self.lose(cause.into(), State::Failed)
    }

    /// As [`Health::fail`], but the calls that the device has may finish, as on a server that drains.
    pub fn withdraw(&self, cause: impl Into<anyhow::Error>) -> Error {
        self.lose(cause.into(), State::Withdrawn)
    }

    /// Returns the device to service, as when a server is reachable again.
    ///
    /// If the device was lost when a graph was loaded, a node's next call starts loading that node
    /// on it in the background. The call waits for the load only if no other replica is usable. A
    /// failed load is logged as a warning, and the replica then counts as lost for 5 s. That
    /// backoff doubles with each failure, up to 5 minutes.
    pub fn recover(&self) {
        let mut state = self.0.state.lock();
        self.0.is_lost.store(false, Release);
        let _forgotten = std::mem::take(&mut *state);
        drop(state);
    }

    /// Why the device is lost, if it is.
    #[inline]
    pub fn fault(&self) -> Option<Error> {
        match self.state() {
            State::Healthy => None,
            State::Withdrawn(fault) | State::Failed(fault) => Some(fault),
        }
    }

    /// Resolves when the calls that wait for the device must go elsewhere.
    pub(super) async fn withdrawn(&self) -> Error {
        self.until(Self::fault).await
    }

    /// Resolves when the calls in the device must fail.
    pub(super) async fn failed(&self) -> Error {
        self.until(
            |health| if let State::Failed(fault) = health.state() { Some(fault) } else { None },
        )
        .await
    }

    #[inline]
    fn state(&self) -> State {
        if self.0.is_lost.load(Acquire) { self.0.state.lock().clone() } else { State::Healthy }
    }

    fn lose(&self, cause: anyhow::Error, next: fn(Error) -> State) -> Error {
        let message = format!("device {:?} is lost", self.0.device);
        let error = Error::caused_by(ErrorKind::DeviceLost, message, cause);
        let mut state = self.0.state.lock();
        let first = match &*state {
            State::Healthy => error.clone(),
            State::Withdrawn(first) => first.clone(),
            State::Failed(first) => return first.clone(),
        };
        *state = next(first.clone());
        self.0.is_lost.store(true, Release);
        drop(state);
        self.0.changed.notify_waiters();
        first
    }

    async fn until(&self, fault: fn(&Self) -> Option<Error>) -> Error {
        loop {
            let changed = self.0.changed.notified();
            if let Some(fault) = fault(self) {
                return fault;
            }
            changed.await;
        }
    }
}
