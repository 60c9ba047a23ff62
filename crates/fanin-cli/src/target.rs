//! The model or pipeline file that a command works on.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use fanin::outline::NodeOutline;
use fanin::{Executor, ExecutorBuilder, Graph, Plan};
use fanin_models::{HUB_PREFIX, Precision, Pretrained, Task, TaskKind, is_repository};
use fanin_onnx::Model;
use fanin_pipeline::{Engine, Pipeline};

use crate::inputs::{Inputs, Named};
use crate::placing::{self, Placing};
use crate::{output, pretrained};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// A model by name, as `hf:OWNER/REPO[@REVISION]` or a folder; an ONNX file, as a path or
    /// `hf:OWNER/REPO[@REVISION]/FILE`; or a pipeline file, whose name ends in .toml.
    #[arg(value_hint = clap::ValueHint::AnyPath, help_heading = None)]
    pub target: PathBuf,

    #[command(flatten, next_help_heading = "Placing")]
    placing: Placing,

    #[command(flatten, next_help_heading = "Models by name")]
    pretrained: pretrained::Options,
}

impl Args {
    pub async fn read(&self) -> anyhow::Result<Target> {
        if is_repository(&self.target) {
            return Target::read_task(&self.pretrained.apply(&self.target)?, &self.placing).await;
        }
        self.pretrained.refuse();
        Target::read(&self.target, &self.placing).await
    }
}

/// Read and checked, but on no device yet.
pub enum Target {
    Model(Graph, Vec<Engine>),
    Pipeline(Box<Pipeline>),
    Task(Task, Graph, Engine),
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

    /// Reads a model by name, and chooses its engine.
    pub async fn read_task(model: &Pretrained, placing: &Placing) -> anyhow::Result<Self> {
        ensure!(
            !placing.cuts(),
            "a model by name runs whole: give it one --device at most, and no cuts"
        );
        let task = model.read().await?;
        let engine = placing.clone().or_ort(task.model()).kinds()[0];
        // A generator gains by reading less memory, on any processor.
        let multiplies_integers =
            task.precision() == Precision::Int8 && task.kind() != TaskKind::Generate;
        if let Some(reason) = engine.lacks_for_int8().filter(|_| multiplies_integers) {
            output::note(format_args!("int8 is hardly faster than f32 here, if at all: {reason}"));
        }
        let graph = task.graph([engine.to_string()])?;
        Ok(Self::Task(task, graph, engine))
    }

    pub fn graph(&self) -> &Graph {
        match self {
            Self::Model(graph, _) | Self::Task(_, graph, _) => graph,
            Self::Pipeline(pipeline) => pipeline.graph(),
        }
    }

    pub fn kind(&self) -> Option<TaskKind> {
        if let Self::Task(task, ..) = self { Some(task.kind()) } else { None }
    }

    /// Reads what is `given` for its inputs.
    pub fn inputs(&self, given: &Inputs) -> anyhow::Result<Named> {
        ensure!(
            self.kind() != Some(TaskKind::ClassifyImage) || given.files().next().is_some(),
            "this model takes images: give it --image image=FILE"
        );
        given.read(self.graph())
    }

    /// Its models, their weights, and the other files that a pipeline names.
    pub fn files(&self) -> Vec<PathBuf> {
        let mut files = match self {
            Self::Model(..) => Vec::new(),
            Self::Pipeline(pipeline) => pipeline.files(),
            Self::Task(task, ..) => task.files().into(),
        };
        let nodes = self.graph().outline().nodes;
        files.extend(nodes.iter().flat_map(models).flat_map(|(model, _)| model.files()));
        // A model that is built from a folder has that as its path.
        files.retain(|file| !file.is_dir());
        files
    }

    /// Whether `file` is one of [those](Target::files).
    pub fn reads(&self, file: &Path) -> bool {
        let Ok(file) = file.canonicalize() else { return false };
        self.files().iter().any(|own| own.canonicalize().is_ok_and(|own| own == file))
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
            Self::Task(.., engine) => vec![(engine.to_string(), Some(*engine))],
        }
    }

    pub async fn load(&self, builder: ExecutorBuilder) -> anyhow::Result<(Executor, Plan)> {
        let start = std::time::Instant::now();
        let loaded = match self {
            Self::Model(graph, engines) => placing::load(builder, graph, engines).await?,
            Self::Pipeline(pipeline) => pipeline.load_with(builder).await?,
            Self::Task(_, graph, engine) => placing::load(builder, graph, &[*engine]).await?,
        };
        tracing::info!("loaded {:?} in {:.1?}", self.graph().name(), start.elapsed());
        Ok(loaded)
    }
}

/// The ONNX models that `node` runs, itself or in the graphs inside it, each with its devices.
pub fn models(node: &NodeOutline) -> Vec<(&Model, &[String])> {
    let inner = node.body.iter().flat_map(|body| &body.nodes).flat_map(models);
    Model::of(&node.program).map(|own| (own, &node.devices[..])).into_iter().chain(inner).collect()
}

/// Reads a model, and says which of its outputs will be missing.
pub async fn read_model(path: &Path) -> anyhow::Result<Model> {
    let name = path.display();
    ensure!(
        !is_repository(path),
        "{name} is a whole repository, and this command takes an ONNX file"
    );
    let lacks_prefix =
        is_repository(format!("{HUB_PREFIX}{name}").as_ref()) && path.components().count() == 2;
    ensure!(
        path.exists()
            || !lacks_prefix
            || path.extension().is_some_and(|it| it == "onnx")
            || path.starts_with("."),
        "there is no file or folder {name}; a model on the Hugging Face Hub is named {HUB_PREFIX}{name}"
    );
    let model = Model::read(fanin_pipeline::locate(path).await?)?;
    for name in model.omitted_outputs() {
        output::note(format_args!("output {name:?} is left out, as it is not a tensor"));
    }
    Ok(model)
}
