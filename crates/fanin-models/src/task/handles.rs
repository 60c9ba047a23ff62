//! A typed handle for each task.

use anyhow::{bail, ensure};
use fanin::{Executor, Plan, Request, Tensor};

use super::classify::{Label, TEXT_PAIR};
use super::description::{Steps, Task};
use super::entities::Entity;
use super::generate::{Message, PendingCompletion, Prompt};
use super::kind::TaskKind;
use super::pending::{Input, Pending};
use super::pretrained::Pretrained;
use super::rerank::{QUERY, Ranked};
use super::text::TEXT;
use crate::tokenizer::Tokens;

/// Any task on an executor, from [`Task::load`]. Cheap to clone.
///
/// Each typed handle converts into one, and back with `try_from`.
#[derive(Clone, Debug)]
pub struct LoadedTask {
    task: Task,
    plan: Plan,
}

impl Task {
    /// Loads its graph, with the model on the [device](Pretrained::on) that was chosen. From then on it needs its
    /// files no more.
    ///
    /// # Errors
    /// As [`Executor::load`], or if no device was chosen and the executor has no obvious one.
    ///
    /// # Cancel safety
    /// As [`Executor::load`].
    pub async fn load(&self, executor: &Executor) -> anyhow::Result<LoadedTask> {
        let graph = match &self.0.devices[..] {
            [] => self.graph([default_device(executor)?]),
            chosen => self.graph(chosen),
        };
        Ok(LoadedTask { task: self.clone(), plan: executor.load(&graph?).await? })
    }
}

fn default_device(executor: &Executor) -> anyhow::Result<String> {
    let devices = executor.devices();
    // Replicas are listed as `name:N`.
    let mut names: Vec<_> =
        devices.iter().map(|it| it.name.split(':').next().unwrap_or_default()).collect();
    names.dedup();
    match names[..] {
        [] => bail!(
            "the executor has no device: add one, as with `.device(\"onnx\", fanin_onnx::Embedded::new())`"
        ),
        [_] if devices.len() == 1 => Ok(devices[0].name.clone()),
        [only] => Ok(only.into()),
        _ if names.contains(&"onnx") => Ok("onnx".into()),
        _ => bail!("the executor has the devices {names:?}: choose one with `Pretrained::on`"),
    }
}

impl LoadedTask {
    /// What was read from the model's files.
    pub fn task(&self) -> &Task {
        &self.task
    }

    /// The plan that runs it, with the inputs and outputs of [`Task::graph`].
    ///
    /// To switch to another model, load a new handle and drop this one. [`Plan::replace`] would leave this handle with
    /// the old model's [`Task`].
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The tokens of each whole text, with their offsets, however long the model lets a text be. Over 1,048,576 in all
    /// are `InvalidInput`, as is any text for a model of images or a generator.
    pub fn tokenize(&self, texts: impl IntoIterator<Item = impl Into<String>>) -> Pending<Tokens> {
        Pending::new(&self.plan, Request::new().input(TEXT, strings(texts)), Input::TextsToSplit)
    }

    fn on_texts<T: Clone + Send + Sync + 'static>(
        &self,
        texts: impl IntoIterator<Item = impl Into<String>>,
    ) -> Pending<T> {
        Pending::new(&self.plan, Request::new().input(TEXT, strings(texts)), Input::Texts)
    }
}

fn strings(texts: impl IntoIterator<Item = impl Into<String>>) -> Tensor {
    texts.into_iter().map(Into::into).collect::<Vec<String>>().into()
}

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident: $kind:ident;)*) => {$(
        $(#[$doc])*
        ///
        /// It is cheap to clone, and the calls of all clones share batches. The model is unloaded with the last one.
        #[derive(Clone, Debug)]
        pub struct $name(LoadedTask);

        impl $name {
            /// [Reads](Pretrained::read) `model` for this task, and [loads](Task::load) it.
            ///
            /// # Errors
            /// As those, or if the model is for another task.
            ///
            /// # Cancel safety
            /// As those.
            pub async fn load(executor: &Executor, model: impl Into<Pretrained>) -> anyhow::Result<Self> {
                let task = model.into().read().await?;
                check_kind(&task, TaskKind::$kind)?;
                task.load(executor).await.map(Self)
            }
        }

        impl std::ops::Deref for $name {
            type Target = LoadedTask;

            fn deref(&self) -> &LoadedTask {
                &self.0
            }
        }

        impl From<$name> for LoadedTask {
            fn from(handle: $name) -> Self {
                handle.0
            }
        }

        impl TryFrom<LoadedTask> for $name {
            type Error = anyhow::Error;

            fn try_from(loaded: LoadedTask) -> anyhow::Result<Self> {
                check_kind(&loaded.task, TaskKind::$kind).map(|()| Self(loaded))
            }
        }
    )*};
}

fn check_kind(task: &Task, expected: TaskKind) -> anyhow::Result<()> {
    let (name, kind) = (task.name(), task.kind());
    ensure!(kind == expected, "the task of model {name:?} is `{kind}`, and not `{expected}`");
    Ok(())
}

handles! {
    /// Turns texts into vectors.
    ///
    /// The embedder follows the repository's `modules.json`: the encoder, its pooling, any `Dense`
    /// layers, and `Normalize`. Any other module or kind of pooling fails the load. A prompt is an
    /// error for a model that leaves prompts out of its pooling.
    ///
    /// Without `modules.json`, vectors are not normalised by default. The vector is then an ONNX
    /// file's own `sentence_embedding` output, or the last token of a `ForCausalLM` model, or else
    /// the mean of the tokens.
    ///
    /// The tests require vectors to match those of sentence-transformers within 5e-4.
    Embedder: Embed;
    /// Ranks texts by how well they answer a query, with a cross-encoder.
    ///
    /// A score is the sigmoid of the logit, whatever activation the repository names for
    /// sentence-transformers. If a query and a text are too long together, the longer is truncated
    /// first.
    ///
    /// The tests require logits to match those of the Python libraries within 2e-3.
    Reranker: Rerank;
    /// Labels texts.
    ///
    /// Scores are a softmax of the logits. They are sigmoids if `problem_type` in `config.json` is
    /// `multi_label_classification` or the model has one class, and the raw logits if
    /// `problem_type` is `regression`.
    Classifier: Classify;
    /// Finds the names of people, places and the like in texts.
    ///
    /// An [`Entity`] has its words as the text spells them, and its position in bytes and in code
    /// points.
    ///
    /// A text over the model's token limit is read in windows that overlap by a third, so nothing
    /// is dropped. The later window labels most of an overlap, so the spans can differ from those
    /// that transformers finds with a `stride`. With `truncate` set to `false`, such a text is
    /// rejected instead.
    EntityRecognizer: Entities;
    /// Labels JPEG and PNG images. It needs the feature `images`.
    ///
    /// An image is rotated as its EXIF data says. Grey, palette, 16-bit and CMYK images are
    /// converted to RGB, and alpha is dropped. The image is then resized, cropped and normalised as
    /// `preprocessor_config.json` says. The processors of ViT, DeiT, BEiT, ConvNeXt, MobileNet,
    /// BiT, CLIP and SigLIP are supported.
    ///
    /// A pixel can differ from Pillow's by one step of rounding, and 16-bit grey is scaled where
    /// Pillow clips it.
    ImageClassifier: ClassifyImage;
    /// Generates text with a language model.
    ///
    /// ```no_run
    /// # use futures::TryStreamExt;
    /// # async fn talk(executor: &fanin::Executor) -> anyhow::Result<()> {
    /// let generator = fanin_models::Generator::load(executor, "hf:HuggingFaceTB/SmolLM2-135M-Instruct").await?;
    /// let mut reply = generator.chat(["Name three rivers."]).max_tokens(100).stream();
    /// while let Some(piece) = reply.try_next().await? {
    ///     print!("{piece}");
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Models that fanin builds
    /// Llama, Qwen2 and Qwen3 are built from safetensors, with the rotary scalings `linear`,
    /// `llama3` and `yarn`. A `dynamic` scaling has no effect: it starts only past the model's last
    /// position, which is the length limit here.
    ///
    /// The embedded device and ONNX Runtime's CPU provider both run these models with fanin's
    /// kernels for dense layers and attention. Weights stored as `bf16` stay `bf16` in memory,
    /// which gives the same results as `f32` and halves the memory traffic.
    ///
    /// # ONNX exports
    /// A step calls an export once for each chunk of a prompt, and once for each group of sequences
    /// of similar length. Some exports batch less well:
    ///
    /// - If the export has no `position_ids` or uses `GroupQueryAttention`, only sequences of equal
    ///   length share a call.
    /// - A dynamically quantised export runs one sequence per call.
    /// - A merged export, which has the input `use_cache_branch`, reads each prompt whole and gets
    ///   no prefix caching.
    Generator: Generate;
}

impl Embedder {
    /// A vector for each text, in order.
    pub fn embed(&self, texts: impl IntoIterator<Item = impl Into<String>>) -> Pending<Vec<f32>> {
        self.on_texts(texts)
    }

    /// As [`Embedder::embed`], for rows of token ids. They get no prompt and no special tokens.
    pub fn embed_ids(&self, rows: impl IntoIterator<Item = Vec<u32>>) -> Pending<Vec<f32>> {
        let Steps::Embed(embedding) = &self.task.0.steps else {
            unreachable!("its kind has been checked")
        };
        Pending::new(
            &self.plan,
            Request::new(),
            Input::Ids(embedding.clone(), rows.into_iter().collect()),
        )
    }
}

impl Reranker {
    /// All of `texts`, the best answer to `query` first.
    pub fn rerank(
        &self,
        query: impl Into<String>,
        texts: impl IntoIterator<Item = impl Into<String>>,
    ) -> Pending<Ranked> {
        self.on_texts(texts).with(|request| request.input(QUERY, strings([query])))
    }
}

impl Classifier {
    /// The labels of each text, the best first.
    pub fn classify(
        &self,
        texts: impl IntoIterator<Item = impl Into<String>>,
    ) -> Pending<Vec<Label>> {
        self.on_texts(texts)
    }

    /// As [`Classifier::classify`], for pairs such as a premise and a hypothesis.
    pub fn classify_pairs(
        &self,
        pairs: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Pending<Vec<Label>> {
        let (firsts, seconds): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
        self.on_texts(firsts).with(|request| request.input(TEXT_PAIR, strings(seconds)))
    }
}

impl EntityRecognizer {
    /// The entities of each text, in order. A text that is longer than the model's limit is read in windows.
    pub fn recognize(
        &self,
        texts: impl IntoIterator<Item = impl Into<String>>,
    ) -> Pending<Vec<Entity>> {
        self.on_texts(texts)
    }
}

impl ImageClassifier {
    /// The labels of each image, the best first. An image is the contents of its file.
    pub fn classify(
        &self,
        files: impl IntoIterator<Item = impl Into<Vec<u8>>>,
    ) -> Pending<Vec<Label>> {
        let files: Vec<Vec<u8>> = files.into_iter().map(Into::into).collect();
        Pending::new(&self.plan, Request::new().input("image", files), Input::Images)
    }
}

impl Generator {
    /// The model's reply to a conversation, through its chat template. It needs the feature `chat`.
    ///
    /// The template comes from `chat_template.jinja`, or else from `tokenizer_config.json`. If a
    /// message spells a special token, or a marker that the template writes, the model gets those
    /// characters and not the token.
    pub fn chat(
        &self,
        messages: impl IntoIterator<Item = impl Into<Message>>,
    ) -> PendingCompletion {
        PendingCompletion::new(
            &self.plan,
            Prompt::Chat(messages.into_iter().map(Into::into).collect()),
        )
    }

    /// How `text` goes on. A special token that it spells counts as that token, so give a user's text to
    /// [`Generator::chat`].
    pub fn complete(&self, text: impl Into<String>) -> PendingCompletion {
        PendingCompletion::new(&self.plan, Prompt::Text(text.into()))
    }

    /// As [`Generator::complete`], for token ids. They get no special tokens.
    pub fn complete_ids(&self, ids: impl Into<Vec<u32>>) -> PendingCompletion {
        PendingCompletion::new(&self.plan, Prompt::Ids(ids.into()))
    }
}
