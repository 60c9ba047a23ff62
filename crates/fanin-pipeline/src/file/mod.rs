//! Pipeline files: devices, inputs, nodes, wiring and outputs in TOML.

mod limits;
mod map;
mod node;
mod options;
mod read;
mod registry;
#[cfg(feature = "remote")]
mod remote;
mod resolve;
mod settings;
mod source;
mod types;
mod write;

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};

use fanin::{Executor, ExecutorBuilder, Graph, Limits, Plan};
use read::Unplaced;
use registry::Planned;
pub use registry::Registry;
pub use settings::Settings;
use source::Source;
use tokio::sync::mpsc;
pub use write::write_partition;

use crate::Engine;

/// The latest version of the format. Every earlier one is read too.
const VERSION: i64 = 2;

/// Reads the pipeline file at `path`, and loads it on an executor of its own.
///
/// ```no_run
/// # async fn serve() -> anyhow::Result<()> {
/// let (executor, plan) = fanin_pipeline::load("embed.toml").await?;
/// # Ok(()) }
/// ```
///
/// # Errors
/// As [`Pipeline::read`] and [`Pipeline::load`].
///
/// # Cancel safety
/// As those.
pub async fn load(path: impl AsRef<Path>) -> anyhow::Result<(Executor, Plan)> {
    Pipeline::read(path).await?.load().await
}

/// A pipeline file that has been read and checked. The manual's page "Pipeline files" describes the format.
pub struct Pipeline {
    source: Source,
    graph: Graph,
    /// With the offset of each one's table.
    devices: Vec<(String, usize, Planned)>,
    places: Places,
    limits: Limits,
    tenants: limits::Tenants,
    static_assignment: Option<bool>,
    refuse_early: Option<bool>,
    memory_limit: Option<u64>,
    /// The nodes that went to ONNX Runtime though the file does not say so, and why.
    fallbacks: Vec<(String, String)>,
}

/// The offset of each node's table.
struct Places(HashMap<String, usize>);

impl Places {
    fn locate(&self, source: &Source, error: fanin::Error) -> anyhow::Error {
        match error.node().and_then(|node| self.0.get(node)) {
            Some(&offset) => source.error_at(offset, &error),
            None => source.whole_error(&error),
        }
    }
}

impl Registry {
    /// As [`Pipeline::read`], with these steps and kinds of device.
    ///
    /// # Errors
    /// As that.
    ///
    /// # Cancel safety
    /// As that.
    pub async fn read(&self, path: impl AsRef<Path>) -> anyhow::Result<Pipeline> {
        self.read_placing(path.as_ref(), Unplaced::Embedded).await
    }

    async fn read_placing(&self, path: &Path, unplaced: Unplaced) -> anyhow::Result<Pipeline> {
        let (registry, path) = (self.clone(), path.to_owned());
        let (downloads, mut wanted) = mpsc::unbounded_channel();
        let reading = tokio::task::spawn_blocking(move || {
            read::pipeline(Source::read(&path)?, &registry, &downloads, unplaced)
        });
        while let Some(download) = wanted.recv().await {
            download.await;
        }
        reading.await?
    }
}

impl Pipeline {
    /// Reads the file at `path`, and the models and tokenizers that it names.
    ///
    /// # Errors
    /// If any of them cannot be read or they do not fit together. The error names the file and line.
    ///
    /// # Panics
    /// Outside a Tokio runtime. A download also needs its timers and I/O.
    ///
    /// # Cancel safety
    /// Dropping the future stops a download.
    pub async fn read(path: impl AsRef<Path>) -> anyhow::Result<Self> {
        Registry::new().read(path).await
    }

    /// As [`Pipeline::read`], but if the file has no devices, a model with operators that the embedded
    /// device refuses goes to ONNX Runtime, provided that its library is there.
    ///
    /// # Errors
    /// As that.
    ///
    /// # Cancel safety
    /// As that.
    pub async fn read_with_fallback(path: impl AsRef<Path>) -> anyhow::Result<Self> {
        Registry::new().read_placing(path.as_ref(), Unplaced::EmbeddedOrOrt).await
    }

    /// The name of each node that [fell back](Pipeline::read_with_fallback) to ONNX Runtime, and why.
    pub fn fallbacks(&self) -> impl Iterator<Item = (&str, &str)> {
        self.fallbacks.iter().map(|(node, reason)| (node.as_str(), reason.as_str()))
    }

    /// The graph that it describes.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The files that it names, such as models and tokenizers.
    pub fn files(&self) -> Vec<PathBuf> {
        self.source.files.lock().clone()
    }

    /// The limits that it sets on its plan.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// The name of each device, and its engine if it is one.
    pub fn devices(&self) -> impl Iterator<Item = (&str, Option<Engine>)> {
        self.devices.iter().map(|(name, _, planned)| match planned {
            Planned::Engine(engine, _) => (name.as_str(), Some(*engine)),
            Planned::Replicas(_) => (name.as_str(), None),
        })
    }

    /// Puts `engine` in the place of every engine that the file names.
    #[must_use]
    pub fn with_engine(mut self, engine: Engine) -> Self {
        for (.., planned) in &mut self.devices {
            if let Planned::Engine(own, _) = planned {
                *own = engine;
            }
        }
        self
    }

    /// Ignores the file's `memory_limit`, so that the executor's builder decides.
    #[must_use]
    #[doc(hidden)]
    pub fn without_memory_limit(self) -> Self {
        Self { memory_limit: None, ..self }
    }

    /// Adds its devices and options to an executor that has others too.
    ///
    /// # Errors
    /// If an engine is not built in to this program.
    pub fn add_devices(&self, builder: ExecutorBuilder) -> anyhow::Result<ExecutorBuilder> {
        let builder =
            self.static_assignment.into_iter().fold(builder, ExecutorBuilder::static_assignment);
        let builder = self.refuse_early.into_iter().fold(builder, ExecutorBuilder::refuse_early);
        let builder = self.tenants.add_to(builder);
        let builder = match self.memory_limit {
            Some(bytes) => builder.memory(bytes),
            None => builder,
        };
        self.devices.iter().try_fold(builder, |builder, (name, offset, planned)| match planned {
            Planned::Replicas(all) => {
                Ok(all.iter().fold(builder, |it, one| it.device(&**name, one.clone())))
            }
            Planned::Engine(engine, options) => {
                (engine.add_with(builder, name, options)).map_err(|cause| {
                    self.source.error_at(*offset, format_args!("device {name:?}: {cause}"))
                })
            }
        })
    }

    /// Builds an executor with its devices, and loads its graph there.
    ///
    /// # Errors
    /// As [`Pipeline::add_devices`], or if a device cannot load its node.
    ///
    /// # Cancel safety
    /// Dropping the future drops what was loaded so far.
    pub async fn load(&self) -> anyhow::Result<(Executor, Plan)> {
        self.load_with(Executor::builder()).await
    }

    /// As [`Pipeline::load`], with more options for the executor.
    ///
    /// # Errors
    /// As that.
    ///
    /// # Cancel safety
    /// As that.
    pub async fn load_with(&self, builder: ExecutorBuilder) -> anyhow::Result<(Executor, Plan)> {
        let locate = |error| self.places.locate(&self.source, error);
        let executor = self.add_devices(builder)?.build().map_err(locate)?;
        let plan = executor.load_with(&self.graph, self.limits).await.map_err(locate)?;
        Ok((executor, plan))
    }
}

impl fmt::Debug for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pipeline").field(&self.source.path).finish()
    }
}
