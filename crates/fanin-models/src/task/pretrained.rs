//! Which model to read, and the options that override its files.

use std::path::{Path, PathBuf};

use super::call::{Aggregation, CallOptions, Prompt};
use super::kind::TaskKind;
use crate::{GenerationOptions, Pooling, Precision};

/// A published model, named as `hf:OWNER/REPO`, as `hf:OWNER/REPO@REVISION` or by its folder, with any options.
///
/// A name converts into one. What is not set here comes from the repository's own files.
///
/// ```no_run
/// # use fanin_models::{Embedder, Pretrained};
/// # async fn load(executor: &fanin::Executor) -> anyhow::Result<()> {
/// let e5 = Pretrained::new("hf:intfloat/e5-small-v2").prefix("query: ").max_length(128);
/// let embedder = Embedder::load(executor, e5).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Pretrained {
    pub(super) source: PathBuf,
    pub(super) name: Option<String>,
    pub(super) kind: Option<TaskKind>,
    pub(super) devices: Vec<String>,
    pub(super) onnx_file: Option<String>,
    pub(super) precision: Precision,
    pub(super) max_length: Option<usize>,
    pub(super) batch_tokens: Option<usize>,
    pub(super) pooling: Option<Pooling>,
    pub(super) labels: Option<Vec<String>>,
    pub(super) max_pixels: Option<u64>,
    pub(super) generation: GenerationOptions,
    pub(super) cache_bytes: Option<u64>,
    pub(super) chats: Option<bool>,
    pub(super) is_lenient: bool,
    pub(super) calls: CallOptions,
}

impl Pretrained {
    /// The model with no option set.
    pub fn new(source: impl Into<PathBuf>) -> Self {
        Self { source: source.into(), ..Self::default() }
    }

    /// What servers and metrics call it. By default that is `OWNER/REPO`, or its folder's name.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Its task, in place of the one that its files show.
    pub fn task(self, kind: TaskKind) -> Self {
        Self { kind: Some(kind), ..self }
    }

    /// The ONNX device that runs it. Repeat this for replicas. By default it is the executor's only device, or else the
    /// one called `onnx`.
    pub fn on(mut self, device: impl Into<String>) -> Self {
        self.devices.push(device.into());
        self
    }

    /// Runs this ONNX file of the repository, such as `onnx/model_quantized.onnx`, even if it has safetensors too.
    ///
    /// An export of a text encoder may have 32-bit ids, a fixed length, `position_ids`, or a
    /// key-value cache, which is left empty.
    pub fn onnx_file(self, file: impl Into<String>) -> Self {
        Self { onnx_file: Some(file.into()), ..self }
    }

    /// The arithmetic of a model that is built from safetensors.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// The most tokens of a text that are read, the special ones included. For a generator, the most of a prompt and its
    /// reply together.
    pub fn max_length(self, tokens: usize) -> Self {
        Self { max_length: Some(tokens), ..self }
    }

    /// Whether a longer text is cut, as it is by default, or refused as `InvalidInput`.
    pub fn truncate(mut self, truncates: bool) -> Self {
        self.calls.truncates = Some(truncates);
        self
    }

    /// The most tokens in a batch of several texts. The default of 512 suits a CPU, and a GPU wants thousands.
    ///
    /// For a generator, the most in a step. The default is 128, and half as many sequences are active at once.
    pub fn batch_tokens(self, tokens: usize) -> Self {
        Self { batch_tokens: Some(tokens), ..self }
    }

    /// For embedding: how the vectors of a text's tokens become one.
    pub fn pooling(self, pooling: Pooling) -> Self {
        Self { pooling: Some(pooling), ..self }
    }

    /// For embedding: whether vectors are scaled to a length of 1.
    pub fn normalize(mut self, normalizes: bool) -> Self {
        self.calls.normalizes = Some(normalizes);
        self
    }

    /// For embedding: keeps only the first numbers of a vector, before it is normalised.
    pub fn dimensions(mut self, dimensions: usize) -> Self {
        self.calls.dimensions = Some(dimensions);
        self
    }

    /// For embedding: puts the repository's prompt of this name before each text.
    pub fn prompt_name(mut self, name: impl Into<String>) -> Self {
        self.calls.prompt = Some(Prompt::Named(name.into()));
        self
    }

    /// For embedding: puts this before each text, in place of any prompt.
    pub fn prefix(mut self, text: impl Into<String>) -> Self {
        self.calls.prompt = Some(Prompt::Text(text.into()));
        self
    }

    /// For classifiers and entities: the name of each of the model's outputs, in order.
    pub fn labels(self, labels: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { labels: Some(labels.into_iter().map(Into::into).collect()), ..self }
    }

    /// For classifiers: how many of the best labels to give. By default a text gets all, and an image five. For a
    /// generator, as [`GenerationOptions::top_k`].
    pub fn top_k(mut self, labels: usize) -> Self {
        self.calls.top_k = Some(labels);
        self
    }

    /// For entities: how the labels of tokens become spans.
    pub fn aggregation(mut self, aggregation: Aggregation) -> Self {
        self.calls.aggregation = Some(aggregation);
        self
    }

    /// For images: a file with more pixels is `InvalidInput` before it is decoded. The default is 100 million.
    pub fn max_pixels(self, pixels: u64) -> Self {
        Self { max_pixels: Some(pixels), ..self }
    }

    /// For generation: the options for calls that do not set their own.
    pub fn generation(self, generation: GenerationOptions) -> Self {
        Self { generation, ..self }
    }

    /// For generation: the size of the cache of keys and values, which is held in the executor's memory budget.
    ///
    /// By default it is 1 GiB, or what one sequence of `max_length` needs if that is more. The
    /// default is capped at a quarter of the free budget, and at what `batch_tokens` sequences of
    /// `max_length` need.
    pub fn cache_bytes(self, bytes: u64) -> Self {
        Self { cache_bytes: Some(bytes), ..self }
    }

    /// For generation: whether to use the repository's chat template, as it does by default if there is one. The input
    /// `prompt` of its graph is then a user's message, and otherwise a text to continue.
    pub fn chat(self, chats: bool) -> Self {
        Self { chats: Some(chats), ..self }
    }

    /// Whether to ignore the options that its task does not take, as when several models get the same ones. By default
    /// such an option is an error.
    pub fn lenient(self, is_lenient: bool) -> Self {
        Self { is_lenient, ..self }
    }
}

macro_rules! from_names {
    ($($name:ty),*) => {$(
        impl From<$name> for Pretrained {
            fn from(source: $name) -> Self {
                Self::new(source)
            }
        }
    )*};
}

from_names!(&str, String, &String, &Path, PathBuf, &PathBuf);
