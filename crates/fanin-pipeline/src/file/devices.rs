use std::path::{Path, PathBuf};

use fanin::ExecutorBuilder;
use serde::{Deserialize, Serialize};

use crate::engine::{Engine, Options};

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Device {
    kind: String,
    threads: Option<usize>,
    slots: Option<usize>,
    memory: Option<u64>,
    library: Option<PathBuf>,
    flush_to_zero: Option<bool>,
}

impl Device {
    pub(super) fn new(engine: Engine) -> Self {
        let kind = engine.to_string();
        Self { kind, threads: None, slots: None, memory: None, library: None, flush_to_zero: None }
    }

    pub(super) fn set_engine(&mut self, engine: Engine) {
        self.kind = engine.to_string();
        self.threads.take_if(|_| engine == Engine::Cuda);
        if !engine.is_ort() {
            (self.library, self.flush_to_zero) = (None, None);
        }
    }

    pub(super) fn add_to(
        &self,
        builder: ExecutorBuilder,
        name: &str,
        folder: &Path,
    ) -> anyhow::Result<ExecutorBuilder> {
        let &Self { threads, slots, memory, flush_to_zero, .. } = self;
        let library = self.library.as_ref().map(|path| folder.join(path));
        let options = Options { threads, slots, memory, library, flush_to_zero };
        self.kind.parse::<Engine>()?.add_with(builder, name, &options)
    }
}
