//! Run inference graphs inside a Tokio service.
//!
//! Describe a [`Graph`], load it on an [`Executor`] to get a [`Plan`], and await [`Plan::run`]
//! from as many tasks as you like. Each node is a Tokio task that awaits its parents; blocking
//! work goes to compute threads or to a [`Device`].
//!
//! ```
//! use fanin::{Executor, Graph, Request, Spec, Tensor};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> anyhow::Result<()> {
//! let mut graph = Graph::builder("total");
//! let prices = graph.input("prices", Spec::f32().dim("items"));
//! let total = graph.blocking("total", prices, |prices: Tensor, _| {
//!     Ok(prices.as_slice::<f32>()?.iter().sum::<f32>())
//! });
//! graph.output("total", total);
//!
//! let executor = Executor::builder().build()?;
//! let plan = executor.load(&graph.build()?).await?;
//! let outputs = plan.run(Request::new().input(prices, [1.5_f32, 2.0])).await?;
//! assert_eq!(outputs.get(total)?, &3.5);
//! executor.shutdown().await;
//! # Ok(()) }
//! ```
//!
//! # Features
//! `cache` adds `NodeBuilder::cache`. `test-util` adds the module `fanin::test`, with a mock device, a simulated accelerator and a
//! conformance suite for devices. `tower` makes a [`Plan`] a `tower::Service`. `metrics`
//! reports to the recorder of the crate of that name.

#![forbid(unsafe_code)]

// Each module depends only on those before it. `docs/architecture.md` says what each is for.
mod base;

mod memory;

mod limit;

mod observe;

mod kernel;

mod device;

pub mod layer;

pub mod graph;

mod compile;

mod run;

mod api;

pub mod outline;
pub mod queue;

pub mod metrics;
#[cfg(feature = "test-util")]
pub mod test;

pub use async_trait::async_trait;
pub use fanin_pool as pool;
pub use fanin_tensor::{
    BufferPool, BufferStats, DType, DeviceBuffer, Dim, Download, Element, MemorySpace, Number,
    Spec, Tensor, TensorError, TensorErrorKind, TensorMut, bf16, f16, with_element,
};
pub use tokio_util::sync::CancellationToken;

pub use api::{
    DeviceStatus, Executor, ExecutorBuilder, Gauges, IntoRequest, MapBody, MapBuilder, Plan,
    Retired, RunStream, Runs, Sequence, Stuck, StuckRun,
};
pub use base::{Data, Error, ErrorKind, Port, Reply, Result, RunId, RustType, Signature, Type};
pub use device::{Device, DeviceInfo, Health, Host, LoadContext, Program, Workers};
#[doc(inline)]
pub use graph::{Graph, GraphBuilder, Inputs, Value};
pub use graph::{outputs::Outputs, request::Request};
pub use kernel::{Call, Emitter, Kernel, KernelInfo};
#[cfg(feature = "cache")]
#[doc(inline)]
pub use layer::Cache;
#[doc(inline)]
pub use layer::{Batching, Hedge, Retry};
pub use limit::{IfBusy, Limits, Priority, TenantLimits};
pub use memory::{MemoryBudget, MemoryReservation};
pub use observe::trace;
pub use run::Run;
