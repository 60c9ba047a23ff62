//! The readers of files.

use std::path::{Path, PathBuf};

use fanin::Executor;
use fanin_models::test::{TinyDecoder, TinyModel};
use fanin_models::{
    Classifier, Embedder, EntityRecognizer, Generator, ImageClassifier, Pretrained, Reranker,
    TaskKind,
};
use fanin_onnx::{Embedded, Model, Strategy};
use fanin_pipeline::Pipeline;

use crate::driver::{describe, fuzz, runtime};
use crate::samples;

#[test]
fn pipeline_files() {
    let (folder, runtime) = (tempfile::tempdir().unwrap(), runtime());
    let path = folder.path().join("p.toml");
    std::fs::write(folder.path().join("m.onnx"), samples::dense().to_bytes()).unwrap();
    fuzz(3000, samples::PIPELINES.map(Vec::from).into(), |case| {
        // A download would leave the machine.
        let case: Vec<_> =
            case.iter().map(|&byte| if b":\\".contains(&byte) { b'_' } else { byte }).collect();
        std::fs::write(&path, case).unwrap();
        describe(
            runtime
                .block_on(Pipeline::read(&path))
                .map(|pipeline| pipeline.graph().outline().svg()),
        )
    });
}

#[test]
fn onnx_files() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("m.onnx");
    std::fs::write(folder.path().join("w.data"), [0; 2048]).unwrap();
    fuzz(3000, samples::models(), |case| {
        std::fs::write(&path, case).unwrap();
        describe(Model::read(&path).and_then(|model| {
            model.with_intermediates()?;
            model.partition(&Strategy::parts(2))?.on(["cpu"]).graph()
        }))
    });
}

/// A case is the name of one file of a model, a line break, and that file's text. Of safetensors it has the header.
#[test]
fn model_folders() {
    let (root, runtime) = (tempfile::tempdir().unwrap(), runtime());
    let folder = |name| root.path().join(name);
    let tagger = TinyModel::new("RobertaForTokenClassification").labels(["O", "B-X", "I-X"]);
    let folders = [
        samples::sentence_model(folder("embed")),
        samples::image_model(folder("image")),
        samples::with_generation_config(TinyDecoder::new("Qwen3").write(folder("write")).unwrap()),
        tagger.write(folder("tag")).unwrap(),
        TinyModel::new("DistilBertForSequenceClassification")
            .stored_as(fanin::DType::F16, 2)
            .write(folder("rank"))
            .unwrap(),
    ];
    let files: Vec<_> =
        folders.iter().flat_map(|folder| ModelFile::all_in(folder, root.path())).collect();
    let executor = Executor::builder()
        .device("onnx", Embedded::new().threads(1))
        .memory(256 << 20)
        .build()
        .unwrap();
    let whole = files.iter().map(|file| [&file.name[..], &file.text].concat());
    for folder in &folders {
        runtime.block_on(load_and_call(&executor, folder)).unwrap();
    }
    fuzz(400, whole.collect(), |case| {
        let named = files.iter().find_map(|file| Some((file, case.strip_prefix(&file.name[..])?)));
        let Some((file, text)) = named else { return "no such file".into() };
        file.write(text);
        let outcome = describe(runtime.block_on(load_and_call(&executor, &file.model)));
        file.write(&file.text);
        outcome.replace(&*root.path().to_string_lossy(), "")
    });
}

struct ModelFile {
    model: PathBuf,
    path: PathBuf,
    /// The first line of its cases.
    name: Vec<u8>,
    text: Vec<u8>,
    /// What follows the header of a safetensors file.
    weights: Option<Vec<u8>>,
}

impl ModelFile {
    fn all_in(model: &Path, root: &Path) -> Vec<Self> {
        let entries = walkdir::WalkDir::new(model).sort_by_file_name().into_iter();
        let paths = entries.map(|entry| entry.unwrap().into_path()).filter(|path| path.is_file());
        let read = |path: PathBuf| {
            let (mut text, mut weights) = (std::fs::read(&path).unwrap(), None);
            if path.extension().is_some_and(|it| it == "safetensors") {
                let length = u64::from_le_bytes(*text.first_chunk().unwrap());
                weights = Some(text.split_off(8 + length as usize));
                text.drain(..8);
            }
            let name = format!("{}\n", path.strip_prefix(root).unwrap().display()).into();
            Self { model: model.into(), path, name, text, weights }
        };
        paths.map(read).collect()
    }

    fn write(&self, text: &[u8]) {
        let contents = match &self.weights {
            Some(weights) => [&(text.len() as u64).to_le_bytes(), text, weights].concat(),
            None => text.into(),
        };
        std::fs::write(&self.path, contents).unwrap();
    }
}

async fn load_and_call(executor: &Executor, folder: &Path) -> anyhow::Result<()> {
    let model = Pretrained::new(folder).read().await?.load(executor).await?;
    let texts = ["a cat", "", "é!"];
    match model.task().kind() {
        TaskKind::Embed => drop(Embedder::try_from(model)?.embed(texts).await?),
        TaskKind::Rerank => drop(Reranker::try_from(model)?.rerank("a", texts).await?),
        TaskKind::Classify => drop(Classifier::try_from(model)?.classify(texts).await?),
        TaskKind::Entities => drop(EntityRecognizer::try_from(model)?.recognize(texts).await?),
        TaskKind::Generate => drop(Generator::try_from(model)?.chat(["a"]).max_tokens(3).await?),
        _ => drop(ImageClassifier::try_from(model)?.classify([samples::PICTURE]).await?),
    }
    Ok(())
}
