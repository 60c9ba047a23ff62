//! Plans as models, over gRPC and REST.

mod accepted;
mod activity;
mod builder;
mod connections;
mod gate;
mod grpc;
mod models;
mod refusal;
mod rest;

use std::fmt;
use std::sync::Arc;

pub use accepted::Accepted;
pub use builder::ServerBuilder;
pub use connections::Listeners;
pub use grpc::GrpcService;
pub use refusal::{Refusal, RefusalKind};
use tokio_util::task::TaskTracker;

use self::builder::Limits;
use self::gate::Gate;
use self::models::Model;

/// Serves plans as models. Cheap to clone.
///
/// Let it [listen](Server::serve) by itself, or mount its [router](Server::router) and its
/// [gRPC service](Server::grpc) in an application. A client can name only a graph's inputs and outputs, and
/// one that leaves cancels its run.
#[derive(Clone)]
pub struct Server(Arc<Shared>);

struct Shared {
    models: Vec<Model>,
    limits: Limits,
    gate: Gate,
    /// Closed once the server drains.
    inferences: TaskTracker,
}

impl Server {
    /// Starts from no models and the default limits.
    pub fn builder() -> ServerBuilder {
        ServerBuilder::new()
    }

    /// The routes under `/v2`.
    pub fn router<S: Clone + Send + Sync + 'static>(&self) -> axum::Router<S> {
        rest::router(self).with_state(self.clone())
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
        self.are_ready(&self.0.models)
    }

    /// From now on is not ready and refuses inferences. The future waits for those that it has accepted.
    ///
    /// # Cancel safety
    /// The server drains from this call on, whether or not the future is polled.
    pub fn drain(&self) -> impl Future<Output = ()> + use<> {
        let inferences = self.0.inferences.clone();
        inferences.close();
        async move { inferences.wait().await }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.models.iter().map(|model| &model.name)).finish()
    }
}
