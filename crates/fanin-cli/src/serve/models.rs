//! Keeps the server's models in step with their files.

use std::collections::BTreeSet;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::FutureExt;
use indexmap::IndexMap;
use tokio::time::Instant;

use super::loader::Loader;
use super::sources::{Folder, Source};
use super::stamps::Watch;
use crate::output;

/// The first and the longest pause before a failed load is tried again though its files are the same. It may have
/// lacked another file, memory, or a remote server.
const PAUSES: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(300)];

pub struct Models {
    loader: Loader,
    /// The targets that are one model each.
    singles: Vec<Source>,
    folders: Vec<Folder>,
    all: IndexMap<String, Model>,
    /// What was wrong with the folders when they were last listed, so that it is said once.
    listing_errors: BTreeSet<String>,
}

struct Model {
    source: Source,
    watch: Watch,
    state: State,
    /// Whether the latest poll did not find it in its folder.
    was_missing: bool,
}

enum State {
    New,
    Served,
    /// An earlier version may be served.
    Failed {
        message: String,
        at: Instant,
        pause: Duration,
    },
    /// As a client has asked, so only a client loads it again.
    Unloaded,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Trigger {
    Hangup,
    Poll,
}

impl Models {
    /// Fails unless all load.
    pub async fn start(
        loader: Loader,
        singles: Vec<Source>,
        folders: Vec<Folder>,
    ) -> anyhow::Result<Self> {
        let (all, listing_errors) = Default::default();
        let mut models = Self { loader, singles, folders, all, listing_errors };
        if let Some(error) = models.list().1.pop_first() {
            anyhow::bail!(error);
        }
        for model in models.all.values_mut() {
            model.load(&models.loader).await?;
        }
        Ok(models)
    }

    /// Loads what has changed or is new, and removes what has left its folder.
    pub async fn refresh(&mut self, trigger: Trigger) {
        let (listed, errors) = self.list();
        errors.difference(&self.listing_errors).for_each(output::error);
        self.listing_errors = errors;
        let (server, is_complete) = (self.loader.api.server(), self.listing_errors.is_empty());
        let had_models = !self.all.is_empty();
        self.all.retain(|name, model| {
            let is_missing = is_complete && !listed.contains(name) && !model.source.root.exists();
            let was_missing = std::mem::replace(&mut model.was_missing, is_missing);
            let has_gone = is_missing && (was_missing || trigger == Trigger::Hangup);
            if has_gone {
                server.remove(name);
                output::note(format_args!("removed {name:?}"));
            }
            !has_gone
        });
        if had_models && self.all.is_empty() {
            output::warning("no model is left to serve");
        }
        for model in self.all.values_mut().filter(|model| !model.was_missing) {
            let has_changed =
                if trigger == Trigger::Poll { model.watch.poll() } else { Some(true) };
            let is_due = match (&model.state, has_changed) {
                (State::Unloaded, _) | (_, None) => false,
                (State::New, _) | (_, Some(true)) => true,
                (State::Failed { at, pause, .. }, _) => at.elapsed() >= *pause,
                (State::Served, _) => false,
            };
            if is_due {
                _ = model.reload(&self.loader, has_changed == Some(false)).await;
            }
        }
    }

    /// Loads a model as a client asks, unless it is served and has not changed.
    pub async fn load(&mut self, name: &str) -> anyhow::Result<()> {
        self.find(name)?;
        self.all[name].reload(&self.loader, false).await
    }

    pub fn unload(&mut self, name: &str) -> anyhow::Result<()> {
        self.find(name)?;
        self.all[name].state = State::Unloaded;
        self.loader.api.server().remove(name);
        output::note(format_args!("unloaded {name:?}"));
        Ok(())
    }

    /// Makes sure that `all` has it.
    fn find(&mut self, name: &str) -> anyhow::Result<()> {
        self.list();
        let is_in_folder =
            self.all.contains_key(name) && self.singles.iter().all(|it| it.name != name);
        ensure!(is_in_folder, "no folder has a model {name:?} of its own");
        Ok(())
    }

    /// Takes in the models that the targets stand for now. Gives their names, and what is wrong.
    fn list(&mut self) -> (BTreeSet<String>, BTreeSet<String>) {
        let (mut names, mut errors, mut sources) =
            (BTreeSet::new(), BTreeSet::new(), self.singles.clone());
        for folder in &self.folders {
            match folder.list() {
                Ok(listed) => sources.extend(listed),
                Err(error) => _ = errors.insert(format!("{error:#}")),
            }
        }
        for source in sources {
            let name = source.name.clone();
            if !names.insert(name.clone()) {
                errors.insert(format!(
                    "two targets would be served as {name:?}; give one as NAME=TARGET"
                ));
            } else if self.all.get(&name).is_none_or(|model| model.source != source) {
                let is_unloaded =
                    self.all.get(&name).is_some_and(|it| matches!(it.state, State::Unloaded));
                let state = if is_unloaded { State::Unloaded } else { State::New };
                let watch = Watch::new(vec![source.root.clone()]);
                self.all.insert(name, Model { source, watch, state, was_missing: false });
            }
        }
        (names, errors)
    }
}

impl Model {
    /// Gives whether a new version is served.
    async fn load(&mut self, loader: &Loader) -> anyhow::Result<bool> {
        // If it fails, nobody knows which of the files in its folder it needs.
        let mut paths = self.watch.paths.clone();
        paths.extend((!paths.contains(&self.source.root)).then(|| self.source.root.clone()));
        let before = Watch::new(paths);
        let served = matches!(self.state, State::Served).then_some(&self.watch.used);
        let loading =
            AssertUnwindSafe(loader.load(&self.source, served, &before.used)).catch_unwind();
        match loading.await.unwrap_or_else(|panic| Err(fanin::Error::from_panic(&*panic).into())) {
            Ok(None) => Ok(false),
            Ok(Some(watch)) => {
                (self.watch, self.state) = (watch, State::Served);
                Ok(true)
            }
            Err(error) => {
                self.watch = before;
                Err(error)
            }
        }
    }

    /// As [`Model::load`], and says how it has gone. A retry that fails as before is not news.
    async fn reload(&mut self, loader: &Loader, is_retry: bool) -> anyhow::Result<()> {
        let name = self.source.name.clone();
        let error = match self.load(loader).await.with_context(|| format!("cannot load {name:?}")) {
            Ok(is_new) => {
                if is_new {
                    output::note(format_args!("loaded {name:?}"));
                }
                return Ok(());
            }
            Err(error) => error,
        };
        let (message, [first, longest], server) =
            (format!("{error:#}"), PAUSES, loader.api.server());
        let pause = match &self.state {
            State::Failed { message: earlier, pause, .. } if is_retry && *earlier == message => {
                longest.min(*pause * 2)
            }
            _ => {
                server.note_failed_load(&name, &message);
                let has_old = server.model_names().contains(&name);
                output::error(format_args!(
                    "{message}{}",
                    if has_old { "; the old version stays" } else { "" }
                ));
                first
            }
        };
        self.state = State::Failed { message, at: Instant::now(), pause };
        Err(error)
    }
}
