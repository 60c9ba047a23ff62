use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::Gate;
use crate::{Call, Reply};

type Respond = dyn Fn(&mut Call) -> anyhow::Result<Reply> + Send + Sync;

/// The script for one node of a [`MockDevice`](super::MockDevice). Changes apply to later calls.
///
/// A call waits at the gate, then for the delay, then meets the next fault or else replies.
#[derive(Clone, Default)]
pub struct MockNode(Arc<Mutex<Script>>);

#[derive(Default)]
struct Script {
    gate: Option<Gate>,
    delay: Duration,
    faults: VecDeque<Fault>,
    respond: Option<Arc<Respond>>,
    load_error: Option<String>,
}

enum Fault {
    Error(String),
    Panic(String),
}

impl MockNode {
    /// Computes the node's reply with `respond`.
    pub fn reply<R: Into<Reply>>(
        &self,
        respond: impl Fn(&mut Call) -> anyhow::Result<R> + Send + Sync + 'static,
    ) -> &Self {
        self.0.lock().respond = Some(Arc::new(move |call| respond(call).map(Into::into)));
        self
    }

    /// Makes each call take this long on Tokio's clock.
    pub fn delay(&self, delay: Duration) -> &Self {
        self.0.lock().delay = delay;
        self
    }

    /// Holds calls at a new, shut gate.
    pub fn gate(&self) -> Gate {
        self.0.lock().gate.insert(Gate::new()).clone()
    }

    /// Fails one call, after those that earlier faults claim.
    pub fn fail_next(&self, message: impl Into<String>) -> &Self {
        self.0.lock().faults.push_back(Fault::Error(message.into()));
        self
    }

    /// Panics in one call, after those that earlier faults claim.
    pub fn panic_next(&self, message: impl Into<String>) -> &Self {
        self.0.lock().faults.push_back(Fault::Panic(message.into()));
        self
    }

    /// Fails the node's next load.
    pub fn fail_next_load(&self, message: impl Into<String>) -> &Self {
        self.0.lock().load_error = Some(message.into());
        self
    }

    pub(super) fn take_load_error(&self) -> Option<String> {
        self.0.lock().load_error.take()
    }

    /// Claims the script as it stands for one call.
    pub(super) fn next_call(&self) -> Act {
        let mut script = self.0.lock();
        Act {
            gate: script.gate.clone(),
            delay: script.delay,
            fault: script.faults.pop_front(),
            respond: script.respond.clone(),
        }
    }
}

impl fmt::Debug for MockNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MockNode").finish_non_exhaustive()
    }
}

/// What one call does.
pub(super) struct Act {
    gate: Option<Gate>,
    delay: Duration,
    fault: Option<Fault>,
    respond: Option<Arc<Respond>>,
}

impl Act {
    /// `None` if the script leaves the reply to the device.
    pub(super) async fn perform(self, call: &mut Call) -> anyhow::Result<Option<Reply>> {
        if let Some(gate) = self.gate {
            gate.pass().await;
        }
        if !self.delay.is_zero() {
            tokio::time::sleep(self.delay).await;
        }
        match self.fault {
            Some(Fault::Error(message)) => Err(anyhow::Error::msg(message)),
            // Skips the panic hook, to keep the test's output clean.
            Some(Fault::Panic(message)) => std::panic::resume_unwind(Box::new(message)),
            None => self.respond.map(|respond| respond(call)).transpose(),
        }
    }
}
