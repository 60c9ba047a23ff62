//! Sentence embeddings with all-MiniLM-L6-v2.

use std::path::{Path, PathBuf};

use anyhow::Context;
use fanin::{Graph, Spec};
use fanin_pipeline::{hub, steps};

const REPOSITORY: &str = "Xenova/all-MiniLM-L6-v2";

/// The model's two files.
#[derive(Debug)]
pub struct MiniLm {
    /// The encoder.
    pub model: PathBuf,
    /// Its `tokenizer.json`.
    pub tokenizer: PathBuf,
}

impl MiniLm {
    /// Finds the files in the Hugging Face cache, after downloading them if they are not there.
    pub async fn download() -> anyhow::Result<Self> {
        Ok(Self {
            tokenizer: hub::fetch(REPOSITORY, "tokenizer.json").await?,
            model: hub::fetch(REPOSITORY, "onnx/model.onnx").await?,
        })
    }

    /// Finds `tokenizer.json`, and `onnx/model.onnx` or `model.onnx`, in `folder`.
    pub fn in_folder(folder: &Path) -> anyhow::Result<Self> {
        let mut candidates =
            ["onnx/model.onnx", "model.onnx"].into_iter().map(|name| folder.join(name));
        let model = candidates.find(|path| path.exists()).with_context(|| {
            format!("{} has neither onnx/model.onnx nor model.onnx", folder.display())
        })?;
        Ok(Self { model, tokenizer: folder.join("tokenizer.json") })
    }

    /// The copy in `folder` if there is one, and otherwise the download.
    pub async fn find(folder: Option<&Path>) -> anyhow::Result<Self> {
        match folder {
            Some(folder) => Self::in_folder(folder),
            None => Self::download().await.context("no model; --model DIR names a copy"),
        }
    }

    /// Tokenise → encode → pool → normalise, from `text` to `embedding`, with the encoder on the
    /// device called `onnx`.
    pub fn graph(&self) -> anyhow::Result<Graph> {
        let mut graph = Graph::builder("embed");
        let text = graph.input("text", Spec::bytes().dim("batch"));
        let [ids, mask, types] = graph
            .node("tokenize", steps::tokenize(&self.tokenizer)?)
            .input(text)
            .outputs(["input_ids", "attention_mask", "token_type_ids"]);
        let [hidden] = graph
            .node("encode", fanin_onnx::file(&self.model))
            .on("onnx")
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
