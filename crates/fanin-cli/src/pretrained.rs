//! The options that override a repository's files.

use std::path::{Path, PathBuf};

use anyhow::Context;
use bytesize::ByteSize;
use fanin_models::{Aggregation, GenerationOptions, Pooling, Precision, Pretrained, TaskKind};

#[derive(Clone, Default, PartialEq, clap::Args)]
pub struct Options {
    /// embed, rerank, classify, entities, classify-image or generate [default: what its files show].
    #[arg(long)]
    task: Option<TaskKind>,

    /// The arithmetic of a model that is built from safetensors: f32 or int8 [default: f32].
    #[arg(long)]
    precision: Option<Precision>,

    /// Run this ONNX file of the repository, such as onnx/model_quantized.onnx.
    #[arg(long, value_name = "FILE")]
    onnx_file: Option<String>,

    /// Read no more of a text than this. For generation, the most of a prompt and its reply together.
    #[arg(long, value_name = "TOKENS")]
    max_length: Option<usize>,

    /// With false, refuse a longer text in place of cutting it.
    #[arg(long, value_name = "BOOL")]
    truncate: Option<bool>,

    /// The most tokens in a batch [default: 512, or 128 in a step of generation].
    #[arg(long, value_name = "TOKENS")]
    batch_tokens: Option<usize>,

    /// For embedding: mean, cls or last-token.
    #[arg(long)]
    pooling: Option<Pooling>,

    /// For embedding: whether vectors have a length of 1.
    #[arg(long, value_name = "BOOL")]
    normalize: Option<bool>,

    /// For embedding: keep only the first N numbers of a vector.
    #[arg(long, value_name = "N")]
    dimensions: Option<usize>,

    /// For embedding: put the repository's prompt of this name before each text.
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,

    /// For embedding: put this before each text.
    #[arg(long, value_name = "TEXT", conflicts_with = "prompt_name")]
    prefix: Option<String>,

    /// The names of a classifier's classes, in order, with commas between them.
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    labels: Option<Vec<String>>,

    /// How many labels a classifier gives [default: all for a text, 5 for an image], or how many of the likeliest
    /// tokens a generator chooses among.
    #[arg(long, value_name = "N")]
    top_k: Option<usize>,

    /// For entities: simple, or first to label whole words [default: simple].
    #[arg(long)]
    aggregation: Option<Aggregation>,

    /// Refuse an image with more pixels [default: 100000000].
    #[arg(long, value_name = "N")]
    max_pixels: Option<u64>,

    /// For generation: the most tokens to add [default: until the model ends the text].
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,

    /// For generation: 0 takes the likeliest token, and more is more random [default: the repository's, or 0].
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,

    /// For generation: choose among the likeliest tokens that have this probability together.
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,

    /// For generation: above 1, makes tokens less likely to come again.
    #[arg(long, value_name = "FACTOR")]
    repetition_penalty: Option<f32>,

    /// For generation: sample, and repeatably.
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// For generation: end the text before this string. It can be repeated.
    #[arg(long, value_name = "TEXT")]
    stop: Option<Vec<String>>,

    /// For generation: allow only JSON that fits the schema in this file.
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,

    /// For generation: with false, continue the prompt in place of replying to it [default: true with a chat template].
    #[arg(long, value_name = "BOOL")]
    chat: Option<bool>,

    /// For generation: the size of the cache of keys and values [default: 1GiB, or one sequence of the greatest length].
    #[arg(long, value_name = "SIZE")]
    cache_bytes: Option<ByteSize>,
}

impl Options {
    /// Exits if any is set, since the command has no repository to apply it to.
    pub fn refuse(&self) {
        if *self != Self::default() {
            crate::usage(
                "the options under \"Models by name\" are for hf:OWNER/REPO or a model's folder",
            );
        }
    }

    pub fn apply(&self, source: &Path) -> anyhow::Result<Pretrained> {
        let (model, options) = (Pretrained::new(source), self.clone());
        let model = options.task.into_iter().fold(model, Pretrained::task);
        let model = options.precision.into_iter().fold(model, Pretrained::precision);
        let model = options.onnx_file.into_iter().fold(model, Pretrained::onnx_file);
        let model = options.max_length.into_iter().fold(model, Pretrained::max_length);
        let model = options.truncate.into_iter().fold(model, Pretrained::truncate);
        let model = options.batch_tokens.into_iter().fold(model, Pretrained::batch_tokens);
        let model = options.pooling.into_iter().fold(model, Pretrained::pooling);
        let model = options.normalize.into_iter().fold(model, Pretrained::normalize);
        let model = options.dimensions.into_iter().fold(model, Pretrained::dimensions);
        let model = options.prompt_name.into_iter().fold(model, Pretrained::prompt_name);
        let model = options.prefix.into_iter().fold(model, Pretrained::prefix);
        let model = options.labels.into_iter().fold(model, Pretrained::labels);
        let model = options.top_k.into_iter().fold(model, Pretrained::top_k);
        let model = options.aggregation.into_iter().fold(model, Pretrained::aggregation);
        let model = options.max_pixels.into_iter().fold(model, Pretrained::max_pixels);
        let model = options.chat.into_iter().fold(model, Pretrained::chat);
        let model =
            options.cache_bytes.iter().map(ByteSize::as_u64).fold(model, Pretrained::cache_bytes);
        Ok(model.generation(self.generation()?))
    }

    fn generation(&self) -> anyhow::Result<GenerationOptions> {
        let read = |path: &PathBuf| {
            std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let (all, schema) =
            (GenerationOptions::new(), self.json_schema.as_ref().map(read).transpose()?);
        let all = self.max_tokens.into_iter().fold(all, GenerationOptions::max_tokens);
        let all = self.temperature.into_iter().fold(all, GenerationOptions::temperature);
        let all = self.top_p.into_iter().fold(all, GenerationOptions::top_p);
        let all =
            self.repetition_penalty.into_iter().fold(all, GenerationOptions::repetition_penalty);
        let all = self.seed.into_iter().fold(all, GenerationOptions::seed);
        let all = self.stop.iter().fold(all, GenerationOptions::stop);
        Ok(schema.into_iter().fold(all, GenerationOptions::json_schema))
    }
}
