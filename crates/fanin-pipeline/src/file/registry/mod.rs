//! The steps and the kinds of device that a file can name.

#[cfg(feature = "tasks")]
mod task;
#[cfg(feature = "tokenizers")]
mod tokenize;

use std::fmt;
use std::sync::Arc;

use fanin::{Device, Program};
use fanin_onnx::Model;
use indexmap::IndexMap;

#[cfg(feature = "tokenizers")]
use self::tokenize::step as tokenize;
use super::Settings;
use super::source::unknown;
use crate::engine::{Engine, Options};
use crate::steps;

/// The steps that merge branches, which need no program.
const MERGES: [&str; 2] = ["first-present", RACE];
pub(super) const RACE: &str = "first-ok";

type Makers<T> = IndexMap<String, Maker<T>>;
type Maker<T> = Arc<dyn Fn(&mut Settings<'_>) -> anyhow::Result<T> + Send + Sync>;

/// The steps and the kinds of device that a pipeline file can name: the built-in ones, and your own.
///
/// Your steps and devices read their keys from [`Settings`]. Those keys share a table with fanin's
/// keys. To avoid a clash, fanin adds a key to every node or device only in a new `format`.
///
/// ```no_run
/// use fanin::{Call, Program};
/// use fanin_pipeline::Registry;
///
/// # async fn serve() -> anyhow::Result<()> {
/// let registry = Registry::new().step("scale", |settings| {
///     let factor: f32 = settings.require("factor")?;
///     Ok(Program::blocking(move |call: &mut Call| {
///         let mut x = call.take_input(0)?.into_mut()?;
///         x.as_mut_slice::<f32>()?.iter_mut().for_each(|x| *x *= factor);
///         Ok(x)
///     }))
/// });
/// let (executor, plan) = registry.read("pipeline.toml").await?.load().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct Registry {
    steps: Makers<Step>,
    /// The steps that work along the last axis.
    shaped: Vec<&'static str>,
    kinds: Makers<Vec<Arc<dyn Device>>>,
}

/// What a node runs.
pub(super) struct Step {
    pub(super) program: Program,
    /// For a step whose outputs are `[batch, length]` with a length of its own choice.
    pub(super) with_length: Option<WithLength>,
    pub(super) inner_model: Option<InnerModel>,
}

/// The ONNX model inside a step that is a graph. The node's devices are for that model, and not for the step.
pub(super) struct InnerModel {
    pub(super) model: Model,
    pub(super) on: OnDevices,
}

/// Makes a step's program again, with its model on these devices.
type OnDevices = Box<dyn Fn(Vec<String>) -> fanin::Result<Program>>;

/// Makes a step's program again, for a reader that takes rows of only this length.
pub(super) type WithLength = Box<dyn Fn(usize) -> anyhow::Result<Program>>;

impl From<Program> for Step {
    fn from(program: Program) -> Self {
        Self { program, with_length: None, inner_model: None }
    }
}

/// How a step's outputs follow its input, which a signature cannot say for every rank.
#[derive(Clone, Copy)]
pub(super) enum Shaping {
    Same,
    LastAxis(usize),
}

/// A device of a file. An engine is made only at load, so that a file can be read where it is missing.
pub(super) enum Planned {
    Engine(Engine, Options),
    Replicas(Vec<Arc<dyn Device>>),
}

impl Registry {
    /// The built-in ones.
    pub fn new() -> Self {
        let registry = Self { steps: IndexMap::new(), shaped: Vec::new(), kinds: IndexMap::new() };
        #[cfg(feature = "remote")]
        let registry = registry
            .step("remote", super::remote::program)
            .replicas("remote", super::remote::devices);
        #[cfg(feature = "tasks")]
        let registry = fanin_models::TaskKind::ALL.iter().fold(registry, |registry, &kind| {
            registry.insert(kind.to_string(), Arc::new(move |node| task::step(kind, node)))
        });
        let registry = registry
            .insert("tokenize".into(), Arc::new(tokenize))
            .step("mean-pool", |_| Ok(steps::mean_pool()))
            .step("normalize", |_| Ok(steps::normalize()))
            .step("softmax", |_| Ok(steps::softmax()))
            .step("top-k", |settings| {
                settings.count("k")?.map(steps::top_k).ok_or_else(|| settings.missing(&["k"]))
            });
        Self { shaped: vec!["normalize", "softmax", "top-k"], ..registry }
    }

    /// Lets a node say `step = NAME`, in place of any other step of that name. `make` may block.
    ///
    /// If its program has no signature, the node must give its inputs as a list. If such a program
    /// has several outputs, the node must name them in `outputs = [..]`.
    pub fn step(
        self,
        name: impl Into<String>,
        make: impl Fn(&mut Settings<'_>) -> anyhow::Result<Program> + Send + Sync + 'static,
    ) -> Self {
        self.insert(name.into(), Arc::new(move |settings| make(settings).map(Step::from)))
    }

    fn insert(mut self, name: String, make: Maker<Step>) -> Self {
        self.shaped.retain(|own| *own != name);
        self.steps.insert(name, make);
        self
    }

    /// Lets a device say `kind = KIND`, in place of any other of that kind. `make` may block.
    pub fn device<D: Device>(
        self,
        kind: impl Into<String>,
        make: impl Fn(&mut Settings<'_>) -> anyhow::Result<D> + Send + Sync + 'static,
    ) -> Self {
        self.replicas(kind, move |settings| Ok(vec![Arc::new(make(settings)?)]))
    }

    /// As [`Registry::device`], for a kind that stands for several replicas.
    pub fn replicas(
        mut self,
        kind: impl Into<String>,
        make: impl Fn(&mut Settings<'_>) -> anyhow::Result<Vec<Arc<dyn Device>>> + Send + Sync + 'static,
    ) -> Self {
        self.kinds.insert(kind.into(), Arc::new(make));
        self
    }

    /// `None` for a merge.
    pub(super) fn make_step(&self, node: &mut Settings<'_>) -> anyhow::Result<Option<Step>> {
        let name: String = node.require("step")?;
        match self.steps.get(&name) {
            Some(make) => make(node).map(Some).map_err(|cause| node.locate(cause)),
            None if MERGES.contains(&name.as_str()) => Ok(None),
            None => {
                let known = self.steps.keys().map(String::as_str).chain(MERGES);
                Err(node.error_at("step", unknown("step", &name, known)))
            }
        }
    }

    pub(super) fn shaping(&self, node: &mut Settings<'_>) -> anyhow::Result<Option<Shaping>> {
        Ok(match node.get::<String>("step")?.as_deref().filter(|step| self.shaped.contains(step)) {
            Some("top-k") => node.count("k")?.map(Shaping::LastAxis),
            step => step.map(|_| Shaping::Same),
        })
    }

    pub(super) fn plan(&self, device: &mut Settings<'_>) -> anyhow::Result<Planned> {
        let kind: String = device.require("kind")?;
        let planned = match (self.kinds.get(&kind), kind.parse()) {
            (Some(make), _) => {
                Planned::Replicas(make(device).map_err(|cause| device.locate(cause))?)
            }
            (None, Ok(engine)) => Planned::Engine(engine, options(engine, device)?),
            (None, Err(_)) => {
                let engines: Vec<_> = Engine::ALL.iter().map(Engine::to_string).collect();
                let known = engines.iter().chain(self.kinds.keys()).map(String::as_str);
                return Err(device.error_at("kind", unknown("kind", &kind, known)));
            }
        };
        device.finish().map(|()| planned)
    }
}

fn options(engine: Engine, device: &mut Settings<'_>) -> anyhow::Result<Options> {
    let mut options = Options {
        slots: thread_count(device, "slots")?,
        memory: device.size("memory")?,
        ..Options::default()
    };
    if engine != Engine::Cuda {
        options.threads = thread_count(device, "threads")?;
    }
    if engine.is_ort() {
        options.library = device.has("library").then(|| device.file("library")).transpose()?;
        options.flush_to_zero = device.get("flush_to_zero")?;
    }
    Ok(options)
}

fn thread_count(device: &mut Settings<'_>, key: &str) -> anyhow::Result<Option<usize>> {
    const MOST: usize = 1024;
    match device.count(key)? {
        Some(count) if count > MOST => {
            Err(device.error_at(key, format_args!("`{key}` must be at most {MOST}")))
        }
        count => Ok(count),
    }
}

#[cfg(not(feature = "tokenizers"))]
fn tokenize(_: &mut Settings<'_>) -> anyhow::Result<Step> {
    anyhow::bail!("this program was built without the feature `tokenizers`")
}

impl Default for Registry {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (steps, kinds) = (self.steps.keys(), self.kinds.keys());
        f.debug_struct("Registry").field("steps", &steps).field("kinds", &kinds).finish()
    }
}
