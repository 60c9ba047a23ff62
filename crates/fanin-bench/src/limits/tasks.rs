//! Requests for models by name. The models are tiny, so the time is that of the work around them.

use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use axum::body::Bytes;
use fanin::{Executor, Spec};
use fanin_api::{Api, Server};
use fanin_models::Pretrained;
use fanin_models::test::TinyModel;
use fanin_onnx::Embedded;
use fanin_onnx::test::ModelBuilder;
use serde_json::json;
use tokio::runtime::Runtime;

use super::{Attempt, post};

pub fn texts<'a>(runtime: &'a Runtime, path: &Path, texts: usize) -> anyhow::Result<Attempt<'a>> {
    let model = TinyModel::new("BertModel").write(path.with_extension("embed"))?;
    request(runtime, model, json!({ "inputs": vec!["a cat sleeps"; texts] }).to_string())
}

/// One text, which is read in windows.
pub fn entities<'a>(
    runtime: &'a Runtime,
    path: &Path,
    words: usize,
) -> anyhow::Result<Attempt<'a>> {
    let model = TinyModel::new("BertForTokenClassification").labels(["O", "B-X", "I-X"]);
    let body = json!({ "inputs": "cat ".repeat(words) }).to_string();
    request(runtime, model.write(path.with_extension("entities"))?, body)
}

pub fn image<'a>(runtime: &'a Runtime, path: &Path, pixels: usize) -> anyhow::Result<Attempt<'a>> {
    let (folder, side) = (path.with_extension("image"), pixels.isqrt() as u32);
    let model = ModelBuilder::new().input("x", Spec::f32()).operator("Flatten", ["x"], "logits");
    let config = json!({ "model_type": "vit", "architectures": ["ViTForImageClassification"], "num_labels": 3 });
    fs::create_dir(&folder)?;
    fs::write(folder.join("model.onnx"), model.output("logits", Spec::f32()).to_bytes())?;
    fs::write(folder.join("config.json"), config.to_string())?;
    fs::write(folder.join("preprocessor_config.json"), r#"{"size": 1}"#)?;

    let mut file = Cursor::new(Vec::new());
    image::RgbImage::from_fn(side, side, |x, y| [x as u8, y as u8, (x ^ y) as u8].into())
        .write_to(&mut file, image::ImageFormat::Png)?;
    request(runtime, folder, file.into_inner())
}

fn request(
    runtime: &Runtime,
    model: PathBuf,
    body: impl Into<Bytes>,
) -> anyhow::Result<Attempt<'_>> {
    let executor = Executor::builder().device("onnx", Embedded::new()).build()?;
    let model =
        runtime.block_on(async { Pretrained::new(model).read().await?.load(&executor).await })?;
    let (router, body) = (Api::new(Server::builder(), [model])?.router(), body.into());
    Ok(Box::new(move || runtime.block_on(post(router.clone(), "/", body.clone()))))
}
