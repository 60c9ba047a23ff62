//! The model or pipeline file that a command works on.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use fanin::{Executor, ExecutorBuilder, Graph, Plan};
use fanin_onnx::Model;
use fanin_pipeline::{Engine, Pipeline};

use crate::output;
use crate::placing::{self, Placing};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// An ONNX model, or a pipeline file, whose name ends in .toml. A model may be `hf:OWNER/REPO[@REVISION]/FILE`.
    #[arg(value_hint = clap::ValueHint::FilePath, help_heading = None)]
    pub target: PathBuf,

    #[command(flatten, next_help_heading = "Placing")]
    placing: Placing,
}

impl Args {
    pub async fn read(&self) -> anyhow::Result<Target> {
        Target::read(&self.target, &self.placing).await
    }
}

/// Read and checked, but on no device yet.
pub enum Target {
    Model(Graph, Vec<Engine>),
    Pipeline(Box<Pipeline>),
}

impl Target {
    pub async fn read(path: &Path, placing: &Placing) -> anyhow::Result<Self> {
        if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("toml")) {
            let (graph, engines) = placing.graph(&read_model(path).await?)?;
            return Ok(Self::Model(graph, engines));
        }
        ensure!(
            !placing.cuts(),
            "a pipeline file has its own parts: give it one --device at most, and no cuts"
        );
        let pipeline = match placing.devices.first() {
            Some(&engine) => Pipeline::read(path).await?.with_engine(engine),
            None => Pipeline::read_with_fallback(path).await?,
        };
        for (node, reason) in pipeline.fallbacks() {
            output::note(format_args!("{reason}; ONNX Runtime runs node {node:?}"));
        }
        Ok(Self::Pipeline(pipeline.into()))
    }

    pub fn graph(&self) -> &Graph {
        match self {
            Self::Model(graph, _) => graph,
            Self::Pipeline(pipeline) => pipeline.graph(),
        }
    }

    /// Whether `file` is one of its models, their weights, or another file that a pipeline names.
    pub fn reads(&self, file: &Path) -> bool {
        let named = if let Self::Pipeline(pipeline) = self { pipeline.files() } else { Vec::new() };
        let is_file = |own: &PathBuf| {
            own.canonicalize().is_ok_and(|own| file.canonicalize().is_ok_and(|it| it == own))
        };
        let nodes = self.graph().outline().nodes;
        named.iter().any(is_file)
            || nodes.iter().filter_map(|it| Model::of(&it.program)).any(|it| it.reads(file))
    }

    /// Each one's name, and its engine if it is one.
    pub fn devices(&self) -> Vec<(String, Option<Engine>)> {
        match self {
            Self::Model(_, engines) => {
                engines.iter().map(|&it| (it.to_string(), Some(it))).collect()
            }
            Self::Pipeline(pipeline) => {
                pipeline.devices().map(|(name, it)| (name.into(), it)).collect()
            }
        }
    }

    pub async fn load(&self, builder: ExecutorBuilder) -> anyhow::Result<(Executor, Plan)> {
        let start = std::time::Instant::now();
        let loaded = match self {
            Self::Model(graph, engines) => placing::load(builder, graph, engines).await?,
            Self::Pipeline(pipeline) => pipeline.load_with(builder).await?,
        };
        tracing::info!("loaded {:?} in {:.1?}", self.graph().name(), start.elapsed());
        Ok(loaded)
    }
}

/// Reads a model, and says which of its outputs will be missing.
pub async fn read_model(path: &Path) -> anyhow::Result<Model> {
    let model = Model::read(fanin_pipeline::locate(path).await?)?;
    for name in model.omitted_outputs() {
        output::note(format_args!("output {name:?} is left out, as it is not a tensor"));
    }
    Ok(model)
}
