//! The Open Inference Protocol (KServe v2), which Triton, KServe and MLServer speak, in both directions.
//!
//! ```no_run
//! use fanin::{Executor, Graph, Retry, Spec};
//! use fanin_oip::{Endpoints, Server};
//!
//! # async fn relay() -> anyhow::Result<()> {
//! // A node on either of two servers.
//! let mut graph = Graph::builder("classify");
//! let image = graph.input("image", Spec::f32());
//! let model = graph.node("model", fanin_oip::model("resnet")).on("triton").retry(Retry::new(3));
//! let scores = model.input(image).output();
//! graph.output("scores", scores);
//! let triton = Endpoints::new(["http://10.0.0.1:8001", "http://10.0.0.2:8001"]);
//! let executor = triton.add_to(Executor::builder(), "triton")?.build()?;
//! let plan = executor.load(&graph.build()?).await?;
//!
//! // The graph, as a model for others.
//! let server = Server::builder().model("classify", plan).build()?;
//! let app: axum::Router = axum::Router::new().merge(server.router());
//! # Ok(()) }
//! ```
//!
//! # Features
//! `remote` is the device, `server` is the server, and `tls` gives both TLS. These are on by default. `opentelemetry`
//! joins the spans that `tracing-opentelemetry` exports with those of clients and servers.

#![forbid(unsafe_code)]
#![cfg_attr(
    not(all(feature = "remote", feature = "server")),
    allow(dead_code, unused_imports, reason = "each side uses half of `wire`")
)]

#[cfg(target_endian = "big")]
compile_error!("raw tensors are little-endian, and are sent as they are in memory");

#[cfg(feature = "remote")]
mod remote;
#[cfg(feature = "server")]
mod server;
mod wire;

#[cfg(feature = "remote")]
pub use remote::{Endpoints, Remote, model, model_version};
#[cfg(all(feature = "server", feature = "tls"))]
pub use server::Tls;
#[cfg(feature = "server")]
pub use server::{
    Accepted, GrpcService, Listeners, Refusal, RefusalKind, Repository, Server, ServerBuilder,
};
