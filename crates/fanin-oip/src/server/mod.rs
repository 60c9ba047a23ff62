//! Plans as models, over gRPC and REST.

mod accepted;
mod activity;
mod builder;
mod caller;
mod compression;
mod connections;
mod gate;
mod grpc;
mod inference;
mod model;
mod parameters;
mod refusal;
mod registry;
mod repository;
mod rest;
#[cfg(feature = "tls")]
mod tls;

use std::fmt;
use std::sync::Arc;

pub use accepted::Accepted;
pub use builder::ServerBuilder;
pub use connections::Listeners;
pub use grpc::GrpcService;
use parking_lot::RwLock;
pub use refusal::{Refusal, RefusalKind};
pub use repository::Repository;
#[cfg(feature = "tls")]
pub use tls::Tls;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::builder::Limits;
use self::gate::Gate;
use self::registry::Entry;

/// Serves plans as models. Cheap to clone.
///
/// Let it [listen](Server::serve) by itself, or mount its [router](Server::router) and its
/// [gRPC service](Server::grpc) in an application. A client can name only a graph's inputs and outputs, and
/// one that leaves cancels its run.
///
/// An application that mounts the server must limit connections and call [`Server::drain`] itself.
/// Its own routes can get the same token check, limits and draining from [`Server::accept`].
///
/// A model's name may contain one slash, as `OWNER/REPO` does. In a model's metadata, a tensor of
/// any rank has the shape `[-1]`, and a tensor of any type has an empty datatype.
#[derive(Clone)]
pub struct Server(Arc<Shared>);

struct Shared {
    entries: RwLock<Vec<Entry>>,
    repository: Option<Box<dyn Repository>>,
    allows_control: bool,
    limits: Limits,
    gate: Gate,
    /// Closed once the server drains.
    inferences: TaskTracker,
    draining: CancellationToken,
}

impl Server {
    /// Starts from no models and the default limits.
    pub fn builder() -> ServerBuilder {
        ServerBuilder::new()
    }

    /// The routes under `/v2`.
    pub fn router<S: Clone + Send + Sync + 'static>(&self) -> axum::Router<S> {
        rest::router().with_state(self.clone())
    }

    /// The route `/metrics`. It is apart, as many applications have their own.
    pub fn metrics_router<S: Clone + Send + Sync + 'static>(&self) -> axum::Router<S> {
        rest::metrics_router().with_state(self.clone())
    }

    /// The gRPC service, for tonic's `add_service`.
    pub fn grpc(&self) -> GrpcService {
        GrpcService(self.clone())
    }

    /// Whether it takes inferences, and all its models can run.
    pub fn is_ready(&self) -> bool {
        !self.0.draining.is_cancelled()
            && self.models().iter().all(|model| self.is_model_ready(model))
    }

    /// From now on is not ready and refuses inferences. The future waits for those that it has accepted.
    ///
    /// # Cancel safety
    /// The server drains from this call on, whether or not the future is polled.
    pub fn drain(&self) -> impl Future<Output = ()> + use<> {
        let inferences = self.0.inferences.clone();
        inferences.close();
        self.0.draining.cancel();
        async move { inferences.wait().await }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.model_names()).finish()
    }
}
