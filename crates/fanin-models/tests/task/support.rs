use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use fanin::{Device, Executor};
use fanin_models::test::{TinyDecoder, TinyModel};
use fanin_models::{Embedder, Pretrained};
use fanin_onnx::Embedded;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;

pub static REFERENCES: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_str(include_str!("data/references.json")).unwrap());

pub fn reference<T: DeserializeOwned>(pointer: &str) -> T {
    T::deserialize(REFERENCES.pointer(pointer).unwrap()).unwrap()
}

pub fn executor() -> Executor {
    executor_with(Embedded::new().threads(2))
}

pub fn executor_with(device: impl Device) -> Executor {
    // A paused clock waits for those threads.
    Executor::builder().use_spawn_blocking(true).device("cpu", device).build().unwrap()
}

/// A repository in a folder that is removed with it.
pub struct Repository {
    _parent: TempDir,
    pub path: PathBuf,
}

impl Repository {
    pub fn empty() -> Self {
        let parent = TempDir::new().unwrap();
        Self { path: parent.path().join("tiny"), _parent: parent }
    }

    pub fn of(model: TinyModel) -> Self {
        let repository = Self::empty();
        model.write(&repository.path).unwrap();
        repository
    }

    pub fn of_decoder(model: TinyDecoder) -> Self {
        let repository = Self::empty();
        model.write(&repository.path).unwrap();
        repository
    }

    pub fn bert() -> Self {
        Self::of(TinyModel::new("BertModel"))
    }

    pub fn with(self, file: &str, contents: impl AsRef<[u8]>) -> Self {
        let path = self.path.join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
        self
    }

    pub fn with_json(self, file: &str, value: Value) -> Self {
        self.with(file, value.to_string())
    }

    pub fn without(self, file: &str) -> Self {
        std::fs::remove_file(self.path.join(file)).unwrap();
        self
    }

    /// Sets one key of `config.json`.
    pub fn configured(self, key: &str, value: impl Into<Value>) -> Self {
        let mut config: Value = serde_json::from_slice(&self.read("config.json")).unwrap();
        config[key] = value.into();
        self.with_json("config.json", config)
    }

    pub fn read(&self, file: impl AsRef<Path>) -> Vec<u8> {
        std::fs::read(self.path.join(file)).unwrap()
    }

    pub fn model(&self) -> Pretrained {
        Pretrained::new(&self.path)
    }

    pub async fn embedder(&self) -> Embedder {
        Embedder::load(&executor(), &self.path).await.unwrap()
    }
}

#[track_caller]
pub fn assert_close(ours: &[f32], theirs: &[f32], tolerance: f32) {
    let is_close = ours.iter().zip(theirs).all(|(a, b)| (a - b).abs() <= tolerance);
    assert!(is_close && ours.len() == theirs.len(), "{ours:?} against {theirs:?}");
}

#[track_caller]
pub fn assert_says<T: Debug>(result: Result<T, impl Into<anyhow::Error>>, part: &str) {
    let message = format!("{:#}", result.map_err(Into::into).unwrap_err());
    assert!(message.contains(part), "{message}");
}

#[track_caller]
pub fn assert_invalid<T: Debug>(result: fanin::Result<T>, part: &str) {
    assert_eq!(result.as_ref().unwrap_err().kind(), fanin::ErrorKind::InvalidInput, "{result:?}");
    assert_says(result, part);
}
