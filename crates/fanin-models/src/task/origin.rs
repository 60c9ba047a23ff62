//! Where a model's arithmetic comes from.

use std::path::PathBuf;

use anyhow::{Context, anyhow, ensure};

use super::files::Files;
use super::kind::TaskKind;
use super::pretrained::Pretrained;
use crate::Precision;

/// The usual places of an export. Only a decoder has one of the last two.
const EXPORTS: [&str; 4] = [
    "onnx/model.onnx",
    "model.onnx",
    "onnx/decoder_model_merged.onnx",
    "decoder_model_merged.onnx",
];

pub(super) enum Origin<Config> {
    Safetensors(Config, Vec<PathBuf>),
    Export(PathBuf),
}

impl<Config> Origin<Config> {
    /// `config` is what fanin would build the model in `folder` by, or why it cannot.
    pub(super) async fn find(
        options: &Pretrained,
        kind: TaskKind,
        files: &mut Files,
        folder: &str,
        config: anyhow::Result<Config>,
    ) -> anyhow::Result<Self> {
        let reason = match (&options.onnx_file, config) {
            (Some(_), _) => anyhow!("an ONNX file is asked for"),
            (None, Ok(config)) => match files.weights(folder).await? {
                paths if paths.is_empty() => {
                    anyhow!("it has no safetensors, and fanin reads no pickle")
                }
                paths => return Ok(Self::Safetensors(config, paths)),
            },
            (None, Err(reason)) => reason,
        };
        let precision = options.precision;
        ensure!(
            precision == Precision::F32,
            "{reason}, and {precision} is only for a model that fanin builds"
        );
        if let Some(file) = &options.onnx_file {
            return Ok(Self::Export(files.require(file).await?));
        }
        let places = if kind == TaskKind::Generate { &EXPORTS[..] } else { &EXPORTS[..2] };
        files.find_any(folder, places).await?.map(Self::Export).with_context(|| {
            let source = options.source.to_string_lossy();
            let model = if source.starts_with(crate::HUB_PREFIX) { &files.name } else { &*source };
            let task = match kind {
                TaskKind::Embed => "feature-extraction",
                TaskKind::Rerank | TaskKind::Classify => "text-classification",
                TaskKind::Entities => "token-classification",
                TaskKind::ClassifyImage => "image-classification",
                TaskKind::Generate => "text-generation-with-past",
            };
            // An export's folder lacks the modules of sentence-transformers.
            let then = if kind == TaskKind::Embed { "put it in a copy of the repository" } else { "use DIR" };
            format!(
                "{reason}, and the repository has no onnx/model.onnx or model.onnx. Export one with \
                 `optimum-cli export onnx --model {model} --task {task} DIR`, and {then}"
            )
        })
    }
}
