//! Triton's extension for a repository of models.

use fanin::async_trait;

use super::Server;
use super::refusal::Refusal;
use crate::wire::clip;
use crate::wire::extensions::IndexEntry;

/// Where a server's models come from, for [`ServerBuilder::repository`](super::ServerBuilder::repository).
#[async_trait]
pub trait Repository: Send + Sync + 'static {
    /// Its models, whether or not `server` has them.
    async fn names(&self, server: &Server) -> anyhow::Result<Vec<String>>;

    /// Loads the model and [inserts](Server::insert) it, as a client has asked. `name` is one of [`Repository::names`].
    async fn load(&self, server: &Server, name: &str) -> anyhow::Result<()>;

    /// [Removes](Server::remove) the model, as a client has asked. `name` is one of [`Repository::names`].
    async fn unload(&self, server: &Server, name: &str) -> anyhow::Result<()> {
        server.remove(name);
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub(super) enum Control {
    Load,
    Unload,
}

impl Server {
    pub(super) async fn repository_index(
        &self,
        only_ready: bool,
    ) -> Result<Vec<IndexEntry>, Refusal> {
        Ok(self.index(self.repository_names().await?, only_ready))
    }

    pub(super) async fn control(
        &self,
        control: Control,
        name: &str,
        parameters: impl IntoIterator<Item = String>,
    ) -> Result<(), Refusal> {
        let repository = self.0.repository.as_ref().filter(|_| self.0.allows_control);
        let repository = repository.ok_or_else(|| {
            Refusal::unsupported("this server does not load or unload models by request")
        })?;
        // The others bring a configuration or files. No model here depends on another.
        if let Some(name) = parameters.into_iter().find(|name| name != "unload_dependents") {
            return Err(Refusal::unsupported_parameter(&name));
        }
        if self.repository_names().await?.iter().all(|own| own != name) {
            return Err(Refusal::not_found(format_args!(
                "the repository has no model {:?}",
                clip(name)
            )));
        }
        match control {
            Control::Load => repository.load(self, name).await.map_err(Refusal::invalid),
            Control::Unload => repository.unload(self, name).await.map_err(Refusal::invalid),
        }
    }

    async fn repository_names(&self) -> Result<Vec<String>, Refusal> {
        let Some(repository) = &self.0.repository else { return Ok(Vec::new()) };
        repository.names(self).await.map_err(Refusal::internal)
    }
}
