//! Sentence embeddings with all-MiniLM-L6-v2.

use std::path::{Path, PathBuf};

use anyhow::Context;
use fanin::graph::NodeBuilder;
use fanin::{Graph, Spec};
use fanin_pipeline::tokenizer::Tokenizer;
use fanin_pipeline::{hub, steps};

const REPOSITORY: &str = "Xenova/all-MiniLM-L6-v2";
/// Where sentence-transformers cuts this model's texts. The ONNX export lacks the file that says so.
const MOST_TOKENS: usize = 256;

/// The model's two files.
#[derive(Debug)]
pub struct MiniLm {
    /// The encoder.
    pub model: PathBuf,
    /// Its `tokenizer.json`.
    pub tokenizer: PathBuf,
}

impl MiniLm {
    /// The f32 model in `folder` if one is given, and otherwise from the Hugging Face cache, after
    /// downloading it if it is not there.
    pub async fn find(folder: Option<&Path>) -> anyhow::Result<Self> {
        Self::find_file(folder, "model.onnx").await
    }

    /// As [`MiniLm::find`], for the int8 model.
    pub async fn find_int8(folder: Option<&Path>) -> anyhow::Result<Self> {
        Self::find_file(folder, "model_quantized.onnx").await
    }

    async fn find_file(folder: Option<&Path>, name: &str) -> anyhow::Result<Self> {
        let nested = format!("onnx/{name}");
        let Some(folder) = folder else {
            let fetch = async |file| {
                hub::fetch(REPOSITORY, file).await.context("no model; --model DIR names a copy")
            };
            let tokenizer = fetch("tokenizer.json").await?;
            return Ok(Self { model: fetch(&nested).await?, tokenizer });
        };
        let model = [&nested, name].map(|it| folder.join(it)).into_iter().find(|it| it.exists());
        let model = model
            .with_context(|| format!("{} has neither {nested} nor {name}", folder.display()))?;
        Ok(Self { model, tokenizer: folder.join("tokenizer.json") })
    }

    /// Tokenise → encode → pool → normalise, from `text` to `embedding`, with the encoder on the
    /// device called `onnx`.
    pub fn graph(&self) -> anyhow::Result<Graph> {
        self.graph_with(|encoder| encoder)
    }

    /// As [`MiniLm::graph`], with more options for the encoder's node.
    pub fn graph_with(
        &self,
        options: impl FnOnce(NodeBuilder<'_>) -> NodeBuilder<'_>,
    ) -> anyhow::Result<Graph> {
        let tokenizer = Tokenizer::builder(&self.tokenizer)?.max_length(MOST_TOKENS).build()?;
        let mut graph = Graph::builder("embed");
        let text = graph.input("text", Spec::bytes().dim("batch"));
        let [ids, mask, types] = graph.node("tokenize", tokenizer.program()).input(text).outputs([
            "input_ids",
            "attention_mask",
            "token_type_ids",
        ]);
        let [hidden] = options(graph.node("encode", fanin_onnx::file(&self.model)).on("onnx"))
            .named_input("input_ids", ids)
            .named_input("attention_mask", mask)
            .named_input("token_type_ids", types)
            .outputs(["last_hidden_state"]);
        let mean = graph.node("pool", steps::mean_pool()).inputs([hidden, mask]).output();
        let unit = graph.node("normalize", steps::normalize()).input(mean).output();
        graph.output("embedding", unit);
        Ok(graph.build()?)
    }
}
