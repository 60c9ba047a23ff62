//! The folders of models, as clients see them.

use std::collections::BTreeSet;

use anyhow::Context;
use fanin::async_trait;
use fanin_oip::Server;
use tokio::sync::{mpsc, oneshot};

use super::sources::Folder;

/// A client's request, for the one task that loads models.
pub struct Command {
    pub name: String,
    pub is_load: bool,
    pub done: oneshot::Sender<anyhow::Result<()>>,
}

pub struct Repository {
    pub folders: Vec<Folder>,
    /// The names of the other targets.
    pub singles: Vec<String>,
    pub commands: mpsc::Sender<Command>,
}

impl Repository {
    async fn send(&self, name: &str, is_load: bool) -> anyhow::Result<()> {
        let (done, result) = oneshot::channel();
        _ = self.commands.send(Command { name: name.into(), is_load, done }).await;
        result.await.context("the server is shutting down")?
    }
}

#[async_trait]
impl fanin_oip::Repository for Repository {
    async fn names(&self, server: &Server) -> anyhow::Result<Vec<String>> {
        let folders = self.folders.clone();
        let list = move || folders.iter().map(Folder::list).collect::<anyhow::Result<Vec<_>>>();
        let sources = tokio::task::spawn_blocking(list).await??;
        // One whose files have been deleted can still be unloaded.
        let served = server.model_names().into_iter().filter(|name| !self.singles.contains(name));
        let names: BTreeSet<_> =
            sources.into_iter().flatten().map(|source| source.name).chain(served).collect();
        Ok(names.into_iter().collect())
    }

    async fn load(&self, _: &Server, name: &str) -> anyhow::Result<()> {
        self.send(name, true).await
    }

    async fn unload(&self, _: &Server, name: &str) -> anyhow::Result<()> {
        self.send(name, false).await
    }
}
