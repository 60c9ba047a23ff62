//! From a repository's files and the options to a task.

use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use fanin_onnx::Model;
use futures::future::try_join;
use serde_json::Value;

use super::call::{CallOptions, Prompt};
use super::classify::Classes;
use super::description::{Description, Steps, Task};
use super::embed::Embedding;
use super::files::{Files, blocking};
use super::generate;
use super::kind::TaskKind;
use super::origin::Origin;
use super::pretrained::Pretrained;
use super::sentence::Modules;
use super::text::TextModel;
use crate::names::{MODEL_CONFIG, VOCABULARY};
use crate::network::{self, EncoderConfig, Head, Weights};
use crate::tokenizer::{Side, Tokenizer};
use crate::{GenerationOptions, Pooling};

const BATCH_TOKENS: usize = 512;

impl Pretrained {
    /// Reads the model's files, after downloading any that the cache lacks. Its weights stay on disk until it is loaded.
    ///
    /// # Errors
    /// If a file is missing or malformed, fanin cannot run the model, or an option does not suit it.
    ///
    /// # Panics
    /// Outside a Tokio runtime. A download also needs its timers and I/O.
    ///
    /// # Cancel safety
    /// Dropping the future stops a download, and leaves no broken file in the cache.
    pub async fn read(&self) -> anyhow::Result<Task> {
        // One message, so that the cause shows wherever the name does.
        read(self).await.map_err(|cause| anyhow!("{}: {cause:#}", self.source.display()))
    }

    /// An option that another task would use is a mistake, and not ignored.
    fn check(&self, kind: TaskKind) -> anyhow::Result<()> {
        use TaskKind::{Classify, ClassifyImage, Embed, Entities, Generate, Rerank};
        let (calls, on_text) = (&self.calls, &[Embed, Rerank, Classify, Entities][..]);
        let with_tokens = &[Embed, Rerank, Classify, Entities, Generate][..];
        let options = [
            ("max_length", self.max_length.is_some(), with_tokens),
            ("truncate", calls.truncates.is_some(), on_text),
            ("batch_tokens", self.batch_tokens.is_some(), with_tokens),
            ("pooling", self.pooling.is_some(), &[Embed]),
            ("normalize", calls.normalizes.is_some(), &[Embed]),
            ("dimensions", calls.dimensions.is_some(), &[Embed]),
            ("prompt` or `prefix", calls.prompt.is_some(), &[Embed]),
            ("labels", self.labels.is_some(), &[Classify, Entities, ClassifyImage]),
            ("top_k", calls.top_k.is_some(), &[Classify, ClassifyImage, Generate]),
            ("aggregation", calls.aggregation.is_some(), &[Entities]),
            ("max_pixels", self.max_pixels.is_some(), &[ClassifyImage]),
            ("generation", self.generation != GenerationOptions::new(), &[Generate]),
            ("cache_bytes", self.cache_bytes.is_some(), &[Generate]),
            ("chat", self.chats.is_some(), &[Generate]),
        ];
        for (name, is_set, kinds) in options {
            ensure!(
                !is_set || kinds.contains(&kind) || self.is_lenient,
                "its task is `{kind}`, which takes no `{name}`"
            );
        }
        ensure!(self.batch_tokens != Some(0), "`batch_tokens` must be at least 1");
        ensure!(calls.top_k != Some(0) || kind == Generate, "`top_k` must be at least 1");
        ensure!(self.name.as_deref() != Some(""), "its name is empty");
        Ok(())
    }
}

async fn read(options: &Pretrained) -> anyhow::Result<Task> {
    let mut files = Files::open(&options.source).await?;
    let modules = Modules::read(&mut files).await?;
    let folder = modules.encoder_folder();
    let config = files.require_json(&format!("{folder}{MODEL_CONFIG}")).await?;
    let own_classes = Classes::new(&config, None);
    let kind = match options.kind {
        Some(kind) => kind,
        None if modules.embed() => TaskKind::Embed,
        None => TaskKind::of(&config, own_classes.as_ref().map_or(0, |it| it.names.len()))?,
    };
    options.check(kind)?;

    let mut reader = Reader { options, files: &mut files, folder, config: &config, kind };
    let steps = match kind {
        TaskKind::Embed => reader.embedding(&modules).await?,
        TaskKind::Rerank => reader.classifier(own_classes?).await?,
        TaskKind::Generate => {
            Steps::Generate(generate::read(options, reader.files, &config).await?.into())
        }
        _ => reader.classifier(Classes::new(&config, options.labels.as_deref())?).await?,
    };
    Ok(Task(Arc::new(Description {
        name: options.name.clone().unwrap_or_else(|| files.name.clone()),
        commit: files.commit(),
        files: files.found,
        architecture: config["model_type"].as_str().unwrap_or("unknown").into(),
        precision: options.precision,
        devices: options.devices.clone(),
        steps,
    })))
}

struct Reader<'a> {
    options: &'a Pretrained,
    files: &'a mut Files,
    /// That of the encoder's own files.
    folder: &'a str,
    config: &'a Value,
    kind: TaskKind,
}

impl Reader<'_> {
    fn class(&self) -> Option<&str> {
        self.config["architectures"][0].as_str()
    }

    async fn embedding(&mut self, modules: &Modules) -> anyhow::Result<Steps> {
        let is_guessed = self.options.pooling.is_none() && !modules.embed();
        // As in sentence-transformers. Only the last token of a decoder has seen the whole text.
        let is_causal = self.class().is_some_and(|it| it.ends_with("ForCausalLM"))
            && self.config["is_causal"] != false;
        let pooling =
            self.options.pooling.or((is_guessed && is_causal).then_some(Pooling::LastToken));
        let (recipe, given) = (modules.recipe(self.files, pooling).await?, &self.options.calls);
        let defaults = CallOptions {
            normalizes: given.normalizes.or(Some(recipe.normalizes)),
            dimensions: given.dimensions.or(recipe.dimensions),
            prompt: given.prompt.clone().or(recipe.default_prompt.map(Prompt::Named)),
            ..given.clone()
        };
        let (pooling, dense_layers) = (recipe.pooling, recipe.dense.len());
        let model = self
            .text_model(Head::Embedding { pooling, is_guessed, dense: recipe.dense }, defaults)
            .await?;
        let vocabulary_size =
            self.config["vocab_size"].as_u64().map_or(usize::MAX, |it| it as usize);
        let embedding =
            Embedding { model, pooling, dense_layers, prompts: recipe.prompts, vocabulary_size };
        embedding
            .dimensions(&embedding.model.defaults)
            .and(embedding.prefix(&embedding.model.defaults))?;
        Ok(Steps::Embed(embedding.into()))
    }

    async fn classifier(&mut self, classes: Classes) -> anyhow::Result<Steps> {
        let (labels, defaults) = (classes.names.len(), self.options.calls.clone());
        ensure!(labels > 0, "config.json gives it no classes");
        let class = self.class().unwrap_or("Classification");
        ensure!(class.contains("Classification"), "it is a {class}, which cannot `{}`", self.kind);
        Ok(match self.kind {
            TaskKind::Rerank => {
                ensure!(labels == 1, "it has {labels} classes, and a reranker has one");
                Steps::Rerank(self.text_model(Head::Sequence { labels }, defaults).await?)
            }
            TaskKind::Entities => {
                Steps::Entities(self.text_model(Head::Tokens { labels }, defaults).await?, classes)
            }
            TaskKind::ClassifyImage => self.image_model(classes).await?,
            _ => Steps::Classify(
                self.text_model(Head::Sequence { labels }, defaults).await?,
                classes,
            ),
        })
    }

    async fn text_model(
        &mut self,
        head: Head,
        defaults: CallOptions,
    ) -> anyhow::Result<Arc<TextModel>> {
        let origin = self.origin().await?;
        let tokenizer = self.files.find_any(self.folder, &["tokenizer.json", VOCABULARY]).await?;
        let tokenizer = tokenizer.context(
            "it has neither a tokenizer.json nor a vocab.txt; `save_pretrained` of transformers' tokenizer writes the first",
        )?;
        let most_tokens = EncoderConfig::new(self.config).ok().map(|it| it.most_tokens());
        let (config, precision) = (self.config.clone(), self.options.precision);
        let network = blocking(move || match origin {
            Origin::Safetensors(config, paths) => {
                network::build(&paths[0], &config, Weights::read(&paths)?, &head, precision)
            }
            Origin::Export(path) => network::adapt(&Model::read(&path)?, &config, &head)
                .with_context(|| path.display().to_string()),
        });
        let (network, builder) =
            try_join(network, blocking(move || Tokenizer::builder(tokenizer))).await?;

        let builder = match self.kind {
            TaskKind::Entities => builder.offsets(true).truncate_side(Side::Right),
            _ => builder,
        };
        // A model with another kind of positions may reach beyond the number that it gives.
        let has_table = self.config["position_embedding_type"] == "absolute"
            && self.config["auto_map"].is_null();
        let positions = self.config["max_position_embeddings"]
            .as_u64()
            .filter(|_| has_table)
            .map(|it| it as usize);
        let most_tokens = most_tokens.or(positions).into_iter().chain(network.fixed_length).min();
        let max_length = match (self.options.max_length, most_tokens) {
            (Some(given), Some(most)) if given > most => {
                bail!("`max_length` is {given}, but the model takes {most} tokens")
            }
            (Some(given), _) => Some(given),
            (None, most) => builder.clone().build()?.max_length().into_iter().chain(most).min(),
        };
        let tokenizer =
            max_length.into_iter().fold(builder, |it, tokens| it.max_length(tokens)).build()?;
        let batch_tokens = self.options.batch_tokens.unwrap_or(BATCH_TOKENS);
        Ok(Arc::new(TextModel { tokenizer, network, batch_tokens, defaults }))
    }

    #[cfg(feature = "images")]
    async fn image_model(&mut self, classes: Classes) -> anyhow::Result<Steps> {
        use super::image::{ImageModel, Preparation};
        const CONFIG: &str = "preprocessor_config.json";

        let (config, options) = (self.files.require_json(CONFIG).await?, self.options);
        let preparation =
            Preparation::new(&config, self.config["model_type"].as_str().unwrap_or_default());
        let preparation = preparation.context(CONFIG)?;
        let Origin::Export(path) = self.origin().await? else { bail!("it is a model of text") };
        let (size, labels) = (preparation.size, classes.names.len());
        let adapt = move || {
            network::adapt_for_images(&Model::read(&path)?, size, labels)
                .with_context(|| path.display().to_string())
        };
        let (model, takes_one_row) = blocking(adapt).await?;
        let defaults =
            CallOptions { top_k: options.calls.top_k.or(Some(5)), ..CallOptions::default() };
        let max_pixels = options.max_pixels.unwrap_or(100_000_000);
        Ok(Steps::ClassifyImage(
            ImageModel { model, takes_one_row, preparation, max_pixels, classes, defaults }.into(),
        ))
    }

    #[cfg(not(feature = "images"))]
    async fn image_model(&mut self, _: Classes) -> anyhow::Result<Steps> {
        bail!("it needs the feature `images`, which this program was built without")
    }

    async fn origin(&mut self) -> anyhow::Result<Origin<EncoderConfig>> {
        let config = EncoderConfig::new(self.config);
        Origin::find(self.options, self.kind, self.files, self.folder, config).await
    }
}
