//! Pipeline files: devices, inputs, nodes, wiring and outputs in TOML.

mod devices;
mod format;
mod resolve;
mod source;
mod write;

use std::path::Path;

use anyhow::Context;
use fanin::{Executor, ExecutorBuilder, Graph, Plan};
use source::Source;
pub use write::write_partition;

use crate::Engine;

/// A pipeline file that has been read and checked. `docs/pipelines.md` describes the format.
///
/// ```no_run
/// # async fn serve() -> anyhow::Result<()> {
/// let (executor, plan) = fanin_pipeline::Pipeline::read("parts/pipeline.toml")?.load().await?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Pipeline {
    source: Source,
    file: format::File,
    graph: Graph,
}

impl Pipeline {
    /// Reads the file at `path`, and the models that it names. This blocks.
    ///
    /// # Errors
    /// If any of them cannot be read or they do not fit together. The error names the file and line.
    pub fn read(path: impl AsRef<Path>) -> anyhow::Result<Self> {
        let source = Source::read(path.as_ref())?;
        let file = format::parse(&source)?;
        let graph = resolve::graph(&source, &file)?;
        Ok(Self { source, file, graph })
    }

    /// The graph that it describes.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Runs its models on `engine`, whatever the file says.
    #[must_use]
    pub fn with_engine(mut self, engine: Engine) -> Self {
        self.file.devices.values_mut().for_each(|device| device.get_mut().set_engine(engine));
        self
    }

    /// Adds its devices to an executor that has options or devices of its own.
    ///
    /// # Errors
    /// If a device's kind is not built in to this program, or has no such option.
    pub fn add_devices(&self, builder: ExecutorBuilder) -> anyhow::Result<ExecutorBuilder> {
        let builder = self
            .file
            .static_assignment
            .into_iter()
            .fold(builder, ExecutorBuilder::static_assignment);
        self.file.devices.iter().try_fold(builder, |builder, (name, device)| {
            let added = device.get_ref().add_to(builder, name, self.source.folder());
            added.map_err(|cause| {
                self.source.error(device, format_args!("device {name:?}: {cause}"))
            })
        })
    }

    /// Builds an executor with its devices, and loads its graph there.
    ///
    /// # Errors
    /// As [`Pipeline::add_devices`], or if a device cannot load its model.
    pub async fn load(&self) -> anyhow::Result<(Executor, Plan)> {
        let built = self.add_devices(Executor::builder())?.build();
        let executor = built.map_err(|cause| self.source.whole_error(cause))?;
        let plan = executor.load(&self.graph).await;
        let plan = plan.with_context(|| self.source.path.display().to_string())?;
        Ok((executor, plan))
    }
}
