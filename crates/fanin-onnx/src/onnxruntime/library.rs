//! The shared library and its environment, of which ONNX Runtime allows a process one each.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{anyhow, ensure};
use ort::environment::{Environment, GlobalThreadPoolOptions};
use ort::logging::LogLevel;
use parking_lot::Mutex;

use super::Ort;
use super::blocks::BlockPool;

#[derive(Clone)]
pub(super) struct Library {
    pub(super) environment: Environment,
    /// The size of the shared pool. `None` in the application's environment, where it is unknown.
    pub(super) shared_threads: Option<usize>,
    pub(super) blocks: Arc<BlockPool>,
}

impl Library {
    /// The environment, unless it is the application's, whose sessions are not all ours.
    pub(super) fn own_environment(&self) -> Option<&Environment> {
        self.shared_threads.is_some().then_some(&self.environment)
    }
}

/// Never dropped, as ort cannot make a second environment.
static LOADED: Mutex<Option<(PathBuf, Library)>> = Mutex::new(None);

pub(super) fn open(options: &Ort, threads: usize) -> anyhow::Result<Library> {
    if let Some(environment) = options.environment.clone() {
        return Ok(Library { environment, shared_threads: None, blocks: Arc::default() });
    }
    let mut loaded = LOADED.lock();
    if let Some((first, library)) = &*loaded {
        let asked = options.library.as_deref().map_or_else(|| first.clone(), resolve);
        ensure!(
            asked == *first,
            "cannot load ONNX Runtime from {}: this process has loaded it from {}",
            asked.display(),
            first.display()
        );
        return Ok(library.clone());
    }

    let named = std::env::var_os("ORT_DYLIB_PATH").filter(|path| !path.is_empty());
    let given = options.library.clone().or(named.map(PathBuf::from));
    let path = given
        .as_deref()
        .map_or_else(|| format!("{DLL_PREFIX}onnxruntime{DLL_SUFFIX}").into(), resolve);
    #[cfg(windows)]
    disable_telemetry();
    // Any other call into ort would panic if the library is missing.
    let builder = ort::init_from(&path).map_err(|cause| {
        let cause = match &cause {
            ort::LoadDynamicError::Dlopen { error, .. } => {
                error.source().unwrap_or(error).to_string()
            }
            other => other.to_string(),
        };
        let advice = if given.is_some() { "" } else { "; set ORT_DYLIB_PATH to the library" };
        anyhow!("cannot load ONNX Runtime from {}: {cause}{advice}", path.display())
    })?;
    let pool =
        GlobalThreadPoolOptions::default().with_inter_threads(1)?.with_intra_threads(threads)?;
    let environment = builder
        .with_name("fanin")
        .with_telemetry(false)
        .with_global_thread_pool(pool)
        .with_logger(Arc::new(log))
        .build()
        .map_err(|cause| {
            anyhow!("cannot start ONNX Runtime: {cause}; if this program has started it, see the feature `unstable-ort`")
        })?;
    environment.set_log_level(LogLevel::Warning);
    let library = Library { environment, shared_threads: Some(threads), blocks: Arc::default() };
    Ok(loaded.insert((path, library)).1.clone())
}

/// ONNX Runtime reads this variable before it reports anything. Only Windows lets a program that may
/// have other threads set one.
#[cfg(windows)]
#[expect(unsafe_code, reason = "setting a variable is unsafe on other systems")]
fn disable_telemetry() {
    // SAFETY: `set_var` is always sound on Windows.
    unsafe { std::env::set_var("ORT_DISABLE_TELEMETRY", "1") };
}

/// A file that exists is meant as it stands. ort would look beside the executable first.
fn resolve(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.into())
}

/// How it says that some operators run on the CPU, and that tensors are copied there and back.
const FALLBACKS: [&str; 2] =
    ["not assigned to the preferred execution providers", "Memcpy nodes are added"];

/// Errors also come back as results, so only a model that runs slower than was meant needs more than a debug event.
fn log(level: LogLevel, _category: &str, _id: &str, _location: &str, message: &str) {
    if FALLBACKS.iter().any(|words| message.contains(words)) {
        tracing::warn!("ONNX Runtime: {message}");
    } else {
        tracing::debug!(target: "onnxruntime", ?level, "{message}");
    }
}
