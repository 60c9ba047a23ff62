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
//! `test-util` adds the module `fanin::test`, with a mock device, a simulated accelerator and a
//! conformance suite for devices. `tower` makes a [`Plan`] a `tower::Service`. `metrics`
//! reports to the recorder of the crate of that name.

#![forbid(unsafe_code)]

mod admission;
mod call;
mod data;
mod device;
mod engine;
mod error;
mod executor;
pub mod graph;
mod input_list;
pub mod layer;
mod memory;
pub mod metrics;
pub mod outline;
mod outputs;
mod plan;
mod program;
pub mod queue;
mod reply;
mod request;
mod run;
mod sequence;
mod signature;
mod stream;
#[cfg(feature = "test-util")]
pub mod test;
pub mod trace;
mod ty;

pub use async_trait::async_trait;
pub use fanin_pool as pool;
pub use fanin_tensor::{
    BufferPool, BufferStats, DType, DeviceBuffer, Dim, Download, Element, MemorySpace, Number,
    Spec, Tensor, TensorError, TensorErrorKind, TensorMut, bf16, f16, with_element,
};
pub use tokio_util::sync::CancellationToken;

pub use admission::{IfBusy, Limits, Priority};
pub use call::Call;
pub use data::Data;
pub use device::{Device, DeviceInfo, Health, Host, Kernel, KernelInfo, LoadContext, Workers};
pub use error::{Error, ErrorKind, Result};
pub use executor::{DeviceStatus, Executor, ExecutorBuilder, Gauges, Stuck, StuckRun};
#[doc(inline)]
pub use graph::{Graph, GraphBuilder, Inputs, Value};
#[doc(inline)]
pub use layer::{Batching, Retry};
pub use memory::{MemoryBudget, MemoryReservation};
pub use outputs::Outputs;
pub use plan::{Plan, Retired};
pub use program::Program;
pub use reply::Reply;
pub use request::Request;
pub use run::{Run, RunId};
pub use sequence::Sequence;
pub use signature::{Port, Signature};
pub use stream::{IntoRequest, Runs};
pub use ty::{RustType, Type};
