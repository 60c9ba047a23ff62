//! Run ONNX models as nodes of a fanin graph.
//!
//! ```no_run
//! use fanin::{Executor, Graph, Request, Spec};
//!
//! # async fn classify(pixels: fanin::Tensor) -> anyhow::Result<()> {
//! let mut graph = Graph::builder("classify");
//! let image = graph.input("image", Spec::f32());
//! let scores = graph.node("model", fanin_onnx::file("model.onnx")).on("onnx").input(image).output();
//! graph.output("scores", scores);
//!
//! let executor = Executor::builder().device("onnx", fanin_onnx::Embedded::new()).build()?;
//! let plan = executor.load(&graph.build()?).await?;
//! let outputs = plan.run(Request::new().input(image, pixels)).await?;
//! # Ok(()) }
//! ```
//!
//! # Features
//! `ort` adds the device `Ort`, which loads ONNX Runtime at run time. `tract` adds the device `Tract`,
//! for NVIDIA GPUs. `test-util` adds the module `fanin_onnx::test`, which builds small models.
//!
//! `unstable-ort` adds `Ort::provider`, `Ort::environment` and the crate `ort` that they need. That crate has no
//! stable release, so they may change with any version.

mod analysis;
pub mod build;
mod coupling;
#[doc(hidden)]
pub mod decoder;
mod diagnosis;
mod embedded;
mod external;
#[cfg(any(feature = "ort", feature = "tract"))]
mod gpu;
#[cfg(any(feature = "ort", feature = "tract"))]
mod hints;
mod identity;
mod kernel;
mod model;
#[cfg(feature = "ort")]
mod onnxruntime;
mod packed_attention;
mod partition;
mod proto;
mod signature;
mod storage;
mod support;
#[cfg(feature = "test-util")]
pub mod test;
#[cfg(feature = "tract")]
mod tract;
mod weights;

#[cfg(feature = "tract")]
pub use self::tract::Tract;
#[doc(hidden)]
pub use diagnosis::Precision;
pub use embedded::Embedded;
pub use external::external_files;
pub use model::{Model, file};
#[cfg(feature = "ort")]
pub use onnxruntime::Ort;
#[cfg(feature = "unstable-ort")]
pub use ort;
pub use partition::{Part, Partition, Strategy};
pub use support::Support;
