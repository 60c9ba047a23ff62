//! A model that has been read, and is on no device yet.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use fanin::{Graph, Port, Program, Signature};
use fanin_onnx::Model;

use super::classify::{self, Classes};
use super::embed::Embedding;
use super::entities;
use super::generate::Generation;
use super::kind::TaskKind;
use super::rerank;
use super::text::TextModel;
use crate::tokenizer::Tokenizer;
use crate::{Pooling, Precision};

/// A model whose files have been read and checked, from [`Pretrained::read`](super::Pretrained::read). Cheap to clone.
///
/// [Load](Task::load) it for a handle, or make its [graph](Task::graph) a node of a larger one.
#[derive(Clone)]
pub struct Task(pub(super) Arc<Description>);

pub(super) struct Description {
    pub(super) name: String,
    pub(super) commit: Option<String>,
    pub(super) files: Vec<PathBuf>,
    pub(super) architecture: String,
    pub(super) precision: Precision,
    pub(super) devices: Vec<String>,
    pub(super) steps: Steps,
}

pub(super) enum Steps {
    Embed(Arc<Embedding>),
    Rerank(Arc<TextModel>),
    Classify(Arc<TextModel>, Classes),
    Entities(Arc<TextModel>, Classes),
    Generate(Arc<Generation>),
    #[cfg(feature = "images")]
    ClassifyImage(Arc<super::image::ImageModel>),
}

impl Task {
    /// Its graph, with the model on these ONNX devices, which are replicas if there are several.
    /// [`Pretrained::on`](super::Pretrained::on) applies only to [`Task::load`].
    ///
    /// | Task | Inputs | Outputs |
    /// |---|---|---|
    /// | `embed` | `text` | `embedding: f32[batch, dimensions]` |
    /// | `rerank` | `query`, which is one text or one for each, and `text` | `score` and `logit`, each `f32[batch]` |
    /// | `classify` | `text`, and optionally `text_pair` | `label: bytes[batch, k]` and `score: f32[batch, k]`, the best first |
    /// | `entities` | `text` | `row`, `label`, `word`, `score`, `start` and `end`, each with an element for each entity |
    /// | `classify-image` | `image`, with a file in each element | As for `classify` |
    /// | `generate` | `prompt: bytes[1]` | `text` and `finish_reason`, each `bytes[1]`, and the channel `pieces` of `String`s |
    ///
    /// Every other input is `bytes[batch]`. A device keeps one copy of the weights, however many graphs use them. Each
    /// loaded graph of a generator has a cache and steps of its own.
    ///
    /// # Errors
    /// If there is no device.
    pub fn graph(
        &self,
        devices: impl IntoIterator<Item = impl Into<String>>,
    ) -> fanin::Result<Graph> {
        let devices: Vec<_> = devices.into_iter().map(Into::into).collect();
        let mut builder = Graph::builder(self.name());
        let graph = &mut builder;
        match &self.0.steps {
            Steps::Embed(embedding) => embedding.add_to(graph, &devices),
            Steps::Rerank(model) => rerank::add_to(model, graph, &devices),
            Steps::Classify(model, classes) => classify::add_to(model, classes, graph, &devices),
            Steps::Entities(model, classes) => entities::add_to(model, classes, graph, &devices),
            Steps::Generate(generation) => generation.add_to(graph, self.name(), &devices),
            #[cfg(feature = "images")]
            Steps::ClassifyImage(images) => images.add_to(graph, &devices),
        }?;
        builder.build()
    }

    /// Its [graph](Task::graph) as a node of a larger one.
    ///
    /// # Errors
    /// As that.
    pub fn program(
        &self,
        devices: impl IntoIterator<Item = impl Into<String>>,
    ) -> fanin::Result<Program> {
        let (graph, label) = (self.graph(devices)?, format!("{} {}", self.kind(), self.name()));
        let input = |all: Signature, port: &Port| match port.is_optional() {
            true => all.optional_input(port.name(), port.ty().clone()),
            false => all.input(port.name(), port.ty().clone()),
        };
        let output = |all: Signature, port: &Port| all.output(port.name(), port.ty().clone());
        let signature = graph
            .outline()
            .outputs
            .iter()
            .fold(graph.inputs().chain(graph.channels()).fold(Signature::new(), input), output);
        Ok(Program::graph(&graph).with_label(label).with_signature(signature))
    }

    /// What servers and metrics call it.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// What it does.
    pub fn kind(&self) -> TaskKind {
        match self.0.steps {
            Steps::Embed(_) => TaskKind::Embed,
            Steps::Rerank(_) => TaskKind::Rerank,
            Steps::Classify(..) => TaskKind::Classify,
            Steps::Entities(..) => TaskKind::Entities,
            Steps::Generate(_) => TaskKind::Generate,
            #[cfg(feature = "images")]
            Steps::ClassifyImage(_) => TaskKind::ClassifyImage,
        }
    }

    /// The commit that its files are from, if they are from the Hub.
    pub fn commit(&self) -> Option<&str> {
        self.0.commit.as_deref()
    }

    /// The files that it was read from.
    pub fn files(&self) -> &[PathBuf] {
        &self.0.files
    }

    /// The ONNX model in its graph.
    pub fn model(&self) -> &Model {
        match &self.0.steps {
            Steps::Embed(embedding) => &embedding.model.network.model,
            Steps::Rerank(text) | Steps::Classify(text, _) | Steps::Entities(text, _) => {
                &text.network.model
            }
            Steps::Generate(generation) => &generation.model,
            #[cfg(feature = "images")]
            Steps::ClassifyImage(images) => &images.model,
        }
    }

    /// The arithmetic that was asked for.
    pub fn precision(&self) -> Precision {
        self.0.precision
    }

    /// Its tokenizer, which also knows its longest text, unless it takes images.
    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        match &self.0.steps {
            Steps::Generate(generation) => Some(&generation.prompts.tokenizer),
            _ => Some(&self.text_model()?.tokenizer),
        }
    }

    /// The most tokens in a batch of several texts, unless it takes images.
    pub fn batch_tokens(&self) -> Option<usize> {
        match &self.0.steps {
            Steps::Generate(generation) => Some(generation.step_tokens),
            _ => Some(self.text_model()?.batch_tokens),
        }
    }

    /// How it pools, if it embeds and its ONNX file does not pool by itself.
    pub fn pooling(&self) -> Option<Pooling> {
        let Steps::Embed(embedding) = &self.0.steps else { return None };
        (!embedding.model.network.has_own_pooling).then_some(embedding.pooling)
    }

    /// What the repository's prompt `name` puts before a text, if it embeds and has such a prompt.
    pub fn prompt(&self, name: &str) -> Option<&str> {
        let Steps::Embed(embedding) = &self.0.steps else { return None };
        embedding.prompts.by_name.get(name).map(String::as_str)
    }

    /// Whether a text that is too long is cut, unless a call says otherwise.
    pub fn truncates(&self) -> bool {
        self.text_model().is_some_and(|text| text.defaults.truncates != Some(false))
    }

    /// The name of each of its classes, in the model's order. An embedder and a reranker have none.
    pub fn labels(&self) -> &[Arc<str>] {
        self.classes().map_or(&[], |classes| &classes.names)
    }

    /// What was chosen from its files and options, as names and values for people to read.
    pub fn choices(&self) -> Vec<(&'static str, String)> {
        let Description { name, commit, architecture, precision, steps, .. } = &*self.0;
        let mut all = vec![("name", name.clone()), ("task", self.kind().to_string())];
        all.extend(commit.clone().map(|commit| ("commit", commit)));
        let is_built = match steps {
            Steps::Generate(generation) => generation.is_built(),
            _ => self.text_model().is_some_and(|text| text.network.is_packed),
        };
        let origin = match is_built {
            true => format!("built from safetensors, in {precision}"),
            false => {
                format!("from {}", self.model().path().file_name().unwrap_or_default().display())
            }
        };
        all.push(("architecture", format!("{architecture}, {origin}")));
        if let Some(TextModel { tokenizer, network, batch_tokens, defaults }) = self.text_model() {
            let longer = match self.kind() {
                _ if defaults.truncates == Some(false) => "refused",
                TaskKind::Entities => "read in windows",
                _ => "cut",
            };
            let limit = tokenizer
                .max_length()
                .map(|limit| format!("{limit} tokens, and a longer text is {longer}"));
            all.push(("max_length", limit.unwrap_or("none".into())));
            all.push((
                "batches",
                if network.takes_one_row {
                    "one text".into()
                } else {
                    format!("{batch_tokens} tokens")
                },
            ));
        }
        if let Steps::Generate(generation) = steps {
            all.extend(generation.choices());
        }
        if let Steps::Embed(embedding) = steps {
            let defaults = &embedding.model.defaults;
            all.extend([
                ("pooling", self.pooling().map_or("the file's own".into(), |it| it.to_string())),
                ("dense layers", embedding.dense_layers.to_string()),
                ("dimensions", embedding.dimensions(defaults).unwrap_or_default().to_string()),
                ("normalize", (defaults.normalizes == Some(true)).to_string()),
                ("prefix", format!("{:?}", embedding.prefix(defaults).unwrap_or_default())),
                ("prompts", listed(embedding.prompts.by_name.keys())),
            ]);
        }
        #[cfg(feature = "images")]
        if let Steps::ClassifyImage(images) = steps {
            all.extend([
                ("images", images.preparation.to_string()),
                ("max_pixels", images.max_pixels.to_string()),
            ]);
        }
        all.extend(self.classes().map(|classes| ("labels", listed(classes.names.iter()))));
        all.extend(match steps {
            Steps::Entities(text, _) => {
                Some(("aggregation", text.defaults.aggregation.unwrap_or_default().to_string()))
            }
            _ => self
                .classes()
                .map(|classes| ("scores", format!("{:?}", classes.scoring).to_lowercase())),
        });
        all
    }

    fn text_model(&self) -> Option<&TextModel> {
        match &self.0.steps {
            Steps::Embed(embedding) => Some(&embedding.model),
            Steps::Rerank(text) | Steps::Classify(text, _) | Steps::Entities(text, _) => Some(text),
            Steps::Generate(_) => None,
            #[cfg(feature = "images")]
            Steps::ClassifyImage(_) => None,
        }
    }

    fn classes(&self) -> Option<&Classes> {
        match &self.0.steps {
            Steps::Embed(_) | Steps::Rerank(_) | Steps::Generate(_) => None,
            Steps::Classify(_, classes) | Steps::Entities(_, classes) => Some(classes),
            #[cfg(feature = "images")]
            Steps::ClassifyImage(images) => Some(&images.classes),
        }
    }
}

fn listed(names: impl ExactSizeIterator<Item: fmt::Debug>) -> String {
    const SHOWN: usize = 10;
    let (count, first) = (names.len(), names.take(SHOWN).map(|name| format!("{name:?}")));
    match (count, first.collect::<Vec<_>>().join(", ")) {
        (0, _) => "none".into(),
        (..=SHOWN, all) => all,
        (_, first) => format!("{first} and {} more", count - SHOWN),
    }
}

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.choices()).finish()
    }
}
