//! For testing graphs and the services around them: a mock device, a simulated [`Accelerator`], and a
//! [`Conformance`] suite for devices of your own.
//!
//! Register a [`MockDevice`] under the name of a real one. It takes any program, and is scripted
//! by node name. It uses no threads, so it works under `start_paused`.
//!
//! ```
//! use fanin::test::MockDevice;
//! use fanin::{Executor, Graph, Program, Request, Spec};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> anyhow::Result<()> {
//! let mut graph = Graph::builder("classify");
//! let image = graph.input("image", Spec::f32());
//! let scores = graph.node("model", Program::new("resnet", ())).on("gpu").input(image).output();
//! graph.output("scores", scores);
//!
//! let gpu = MockDevice::new();
//! let executor = Executor::builder().device("gpu", gpu.clone()).build()?;
//! let plan = executor.load(&graph.build()?).await?;
//!
//! let gate = gpu.node("model").fail_next("out of memory").gate();
//! let run = plan.run(Request::new().input("image", [0.5_f32]));
//! gate.reached(1).await;
//! gate.open();
//! assert_eq!(run.await.unwrap_err().to_string(), r#"node "model": out of memory"#);
//! assert_eq!(gpu.calls().len(), 1);
//! # Ok(()) }
//! ```

mod accelerator;
mod conformance;
mod gate;
mod mock;
mod record;
mod script;
mod uploads;

pub use accelerator::{Accelerator, AcceleratorStats};
pub use conformance::Conformance;
pub use gate::Gate;
pub use mock::MockDevice;
pub use record::{CallState, RecordedCall};
pub use script::MockNode;
pub use uploads::MockUploads;
