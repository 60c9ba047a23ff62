//! The models that a server has now, and how their loads have gone.

use std::any::Any;
use std::fmt::Display;
use std::sync::Arc;

use fanin::Plan;

use super::Server;
use super::model::Model;
use super::refusal::Refusal;
use crate::wire::clip;
use crate::wire::extensions::{IndexEntry, Statistics};
use crate::wire::messages::ServerMetadata;

/// A name that has had a model, or has failed to get one.
#[derive(Default)]
pub(super) struct Entry {
    name: String,
    model: Option<Arc<Model>>,
    loads: u64,
    failed_loads: u64,
    /// Why the latest load has failed, if it has.
    error: String,
    /// The last version of a name that has been removed, so that no client gets another model under the same number.
    removed_version: u64,
}

impl Entry {
    fn last_version(&self) -> u64 {
        self.model.as_ref().map_or(self.removed_version, |model| model.version())
    }

    fn is_listed(&self) -> bool {
        self.loads + self.failed_loads > 0
    }
}

impl Server {
    /// Serves `plan` as the model `name` from now on. If there is such a model, this one takes its place with the next
    /// version, whatever its inputs and outputs. Requests that have been accepted finish on the old plan.
    ///
    /// # Errors
    /// If the name is empty or has other slashes than `OWNER/REPO` has, or the plan takes or gives a Rust value.
    pub fn insert(&self, name: impl Into<String>, plan: Plan) -> anyhow::Result<()> {
        self.insert_with(name, plan, ())
    }

    /// As [`Server::insert`], with a value that routes of your own find in [`Server::attachments`] while it is served.
    ///
    /// # Errors
    /// As that.
    pub fn insert_with(
        &self,
        name: impl Into<String>,
        plan: Plan,
        attachment: impl Any + Send + Sync,
    ) -> anyhow::Result<()> {
        let mut model = Model::new(name.into(), plan, attachment)?;
        let _old = self.update(&model.name.clone(), |entry| {
            model.earlier_versions = entry.last_version();
            (entry.loads, entry.error) = (entry.loads + 1, String::new());
            entry.model.replace(model.into())
        });
        Ok(())
    }

    /// Counts a load of `name` that has failed in `/metrics`, and shows its cause in the repository's index. A model of
    /// that name stays as it is.
    pub fn note_failed_load(&self, name: &str, cause: impl Display) {
        let error = format!("{cause:#}");
        self.update(name, |entry| {
            (entry.failed_loads, entry.error) = (entry.failed_loads + 1, error)
        });
    }

    /// Stops serving `name`, and forgets its loads. Requests that have been accepted finish.
    pub fn remove(&self, name: &str) {
        let _old =
            self.0.entries.write().iter_mut().find(|entry| entry.name == name).map(|entry| {
                let removed = Entry {
                    name: name.into(),
                    removed_version: entry.last_version(),
                    ..Entry::default()
                };
                std::mem::replace(entry, removed)
            });
    }

    /// The names of its models, in the order in which they came.
    pub fn model_names(&self) -> Vec<String> {
        self.models().iter().map(|model| model.name.clone()).collect()
    }

    /// The [attachments](Server::insert_with) of its models that are `T`s.
    pub fn attachments<T: Any + Clone>(&self) -> Vec<T> {
        self.models().iter().filter_map(|model| model.attachment.downcast_ref().cloned()).collect()
    }

    /// What `change` returns is dropped outside the lock.
    fn update<T>(&self, name: &str, change: impl FnOnce(&mut Entry) -> T) -> T {
        let mut entries = self.0.entries.write();
        change(match entries.iter().position(|entry| entry.name == name) {
            Some(index) => &mut entries[index],
            None => entries.push_mut(Entry { name: name.into(), ..Entry::default() }),
        })
    }

    pub(super) fn models(&self) -> Vec<Arc<Model>> {
        self.0.entries.read().iter().filter_map(|entry| entry.model.clone()).collect()
    }

    pub(super) fn model(&self, name: &str, version: &str) -> Result<Arc<Model>, Refusal> {
        let model =
            self.0.entries.read().iter().find(|it| it.name == name).and_then(|it| it.model.clone());
        let model = model.ok_or_else(|| {
            Refusal::not_found(format_args!("there is no model {:?}", clip(name)))
        })?;
        if !version.is_empty() && version != model.version().to_string() {
            return Err(Refusal::not_found(format_args!(
                "model {name:?} has no version {:?}",
                clip(version)
            )));
        }
        Ok(model)
    }

    pub(super) fn is_model_ready(&self, model: &Model) -> bool {
        !self.0.draining.is_cancelled() && model.plan.check_ready().is_ok()
    }

    pub(super) fn metadata(&self) -> ServerMetadata {
        let always =
            ["binary_tensor_data", "model_configuration", "model_repository", "schedule_policy"];
        let is_measured = self.models().iter().all(|model| model.plan.metrics().is_some());
        let extensions = always
            .into_iter()
            .chain(is_measured.then_some("statistics"))
            .map(String::from)
            .collect();
        ServerMetadata {
            name: "fanin".into(),
            version: env!("CARGO_PKG_VERSION").into(),
            extensions,
        }
    }

    /// Of all models, if `name` is empty.
    pub(super) fn statistics(&self, name: &str, version: &str) -> Result<Statistics, Refusal> {
        let models = if name.is_empty() { self.models() } else { vec![self.model(name, version)?] };
        Ok(Statistics {
            model_stats: models.iter().map(|model| model.statistics()).collect::<Result<_, _>>()?,
        })
    }

    /// Its models, those that have failed to load, and then the `others` that it could load.
    pub(super) fn index(&self, others: Vec<String>, only_ready: bool) -> Vec<IndexEntry> {
        let describe = |name: &str, model: Option<&Model>, reason: &str| {
            let is_ready = model.is_some_and(|model| self.is_model_ready(model));
            let fault = model.and_then(|model| model.plan.check_ready().err());
            (is_ready || !only_ready).then(|| IndexEntry {
                name: name.into(),
                version: model.map(|model| model.version().to_string()).unwrap_or_default(),
                state: if is_ready { "READY" } else { "UNAVAILABLE" }.into(),
                reason: fault.map_or(reason.into(), |fault| fault.to_string()),
            })
        };
        let entries = self.0.entries.read();
        let entries = entries.iter().filter(|it| it.is_listed());
        let own = entries.clone().map(|it| describe(&it.name, it.model.as_deref(), &it.error));
        let others = others.iter().filter(|name| entries.clone().all(|it| it.name != **name));
        own.chain(others.map(|name| describe(name, None, "unloaded"))).flatten().collect()
    }

    pub(super) fn prometheus(&self) -> String {
        let models = self.models();
        // An executor is labelled by the first model on it.
        let is_first = |&(index, model): &(usize, &Arc<Model>)| {
            models[..index].iter().all(|earlier| earlier.plan.executor() != model.plan.executor())
        };
        let firsts = models.iter().enumerate().filter(is_first);
        let snapshots =
            firsts.map(|(_, model)| model.plan.executor().metrics().labelled(&model.name));
        let mut text = fanin::metrics::prometheus(&snapshots.collect::<Vec<_>>());

        const LOADS: &str = "fanin_model_loads_total";
        text += &format!(
            "# HELP {LOADS} Loads of a model, the first included.\n# TYPE {LOADS} counter\n"
        );
        for Entry { name, loads, failed_loads, .. } in
            self.0.entries.read().iter().filter(|it| it.is_listed())
        {
            let name = name.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            for (outcome, count) in [("ok", loads), ("failed", failed_loads)] {
                text += &format!("{LOADS}{{model=\"{name}\",outcome=\"{outcome}\"}} {count}\n");
            }
        }
        text
    }
}
