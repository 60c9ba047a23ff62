use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use fanin::{MemoryBudget, Plan};

use super::{Gate, Repository, Server, Shared};
use crate::wire::MAX_MESSAGE_BYTES;

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) message_bytes: usize,
    pub(super) buffered_bytes: usize,
    pub(super) connections: usize,
    pub(super) patience: Duration,
    pub(super) drain: Duration,
}

impl Limits {
    /// The defaults beside a memory budget of this size. Messages are outside the budget, so they
    /// get half of the fifth of the process's memory that it leaves over.
    fn beside(budget: u64) -> Self {
        let buffered_bytes = (budget / 8).clamp(16 << 20, 1 << 30) as usize;
        Self {
            message_bytes: MAX_MESSAGE_BYTES.min(buffered_bytes),
            buffered_bytes,
            connections: 1000,
            patience: Duration::from_secs(30),
            drain: Duration::from_secs(25),
        }
    }
}

/// Options for a [`Server`].
#[must_use]
pub struct ServerBuilder {
    models: Vec<(String, Plan)>,
    repository: Option<Box<dyn Repository>>,
    allows_control: bool,
    token: Option<String>,
    limits: Limits,
}

impl ServerBuilder {
    pub(super) fn new() -> Self {
        let limits = Limits::beside(MemoryBudget::default_limit());
        Self { models: Vec::new(), repository: None, allows_control: false, token: None, limits }
    }

    /// Serves `plan` as the model `name`. Its version is the plan's.
    pub fn model(mut self, name: impl Into<String>, plan: Plan) -> Self {
        self.models.push((name.into(), plan));
        self
    }

    /// Lists the models of `repository` in the index, beside those that are served.
    pub fn repository(mut self, repository: impl Repository) -> Self {
        self.repository = Some(Box::new(repository));
        self
    }

    /// Lets clients load and unload the models of its [repository](ServerBuilder::repository). The default is `false`.
    pub fn allow_model_control(mut self, allow: bool) -> Self {
        self.allows_control = allow;
        self
    }

    /// Requires `authorization: Bearer TOKEN` for everything but the server's liveness and readiness.
    pub fn bearer_token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(token.into());
        self
    }

    /// The largest request, on the wire and as tensors in memory. The default is 256 MiB, or the default of
    /// [`ServerBuilder::max_buffered_bytes`] if that is less.
    pub fn max_message_bytes(mut self, bytes: usize) -> Self {
        self.limits.message_bytes = bytes;
        self
    }

    /// How many bytes unanswered requests and unread answers may have together, but at least one largest message. The
    /// default is a tenth of the memory that the process may still use, from 16 MiB to 1 GiB.
    pub fn max_buffered_bytes(mut self, bytes: usize) -> Self {
        self.limits.buffered_bytes = bytes;
        self
    }

    /// How many connections [`Server::serve`] keeps open. It closes further ones at once. The default is 1,000.
    pub fn max_connections(mut self, connections: usize) -> Self {
        self.limits.connections = connections;
        self
    }

    /// How long a request may take to arrive, plus a second for every 64 KiB, and how long a connection may
    /// be idle. The default is 30 seconds.
    pub fn client_timeout(mut self, timeout: Duration) -> Self {
        self.limits.patience = timeout;
        self
    }

    /// How long [`Server::serve`] drains before it drops what is left. The default is 25 seconds.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.limits.drain = timeout;
        self
    }

    /// Builds the server.
    ///
    /// # Errors
    /// If a name is empty or repeated, or has other slashes than `OWNER/REPO` has, a plan takes or gives a Rust value, the token is not
    /// printable ASCII, or a limit is zero.
    pub fn build(self) -> anyhow::Result<Server> {
        let Self { models, repository, allows_control, token, mut limits } = self;
        let is_printable =
            |token: &String| !token.is_empty() && token.bytes().all(|it| it.is_ascii_graphic());
        ensure!(token.iter().all(is_printable), "a token must be printable ASCII without spaces");
        ensure!(
            limits.message_bytes.min(limits.connections) > 0 && !limits.patience.is_zero(),
            "a limit is zero"
        );
        // Longer ones could overflow the clock.
        limits.patience = limits.patience.min(Duration::from_secs(1 << 30));
        let gate = Gate::new(token, limits);
        let (entries, inferences, draining) = Default::default();
        let server = Server(Arc::new(Shared {
            entries,
            repository,
            allows_control,
            limits,
            gate,
            inferences,
            draining,
        }));
        for (name, plan) in models {
            ensure!(server.model(&name, "").is_err(), "two models are named {name:?}");
            server.insert(name, plan)?;
        }
        Ok(server)
    }
}

impl fmt::Debug for ServerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerBuilder").field("limits", &self.limits).finish_non_exhaustive()
    }
}

#[test]
fn messages_get_a_tenth_of_a_small_containers_memory() {
    let mebibytes = |budget| {
        let Limits { message_bytes, buffered_bytes, .. } = Limits::beside(budget);
        (message_bytes >> 20, buffered_bytes >> 20)
    };
    assert_eq!([0, 400 << 20, u64::MAX].map(mebibytes), [(16, 16), (50, 50), (256, 1024)]);
}
