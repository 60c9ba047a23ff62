//! From one model's files to its place in the server.

use anyhow::ensure;
use fanin::{Executor, MemoryBudget};
use fanin_api::Api;

use super::sources::Source;
use super::stamps::{Stamps, Watch};
use crate::memory::Memory;
use crate::placing::Placing;
use crate::pretrained;
use crate::target::Target;

pub struct Loader {
    pub api: Api,
    pub placing: Placing,
    pub memory: Memory,
    pub pretrained: pretrained::Options,
    /// Memory that one model uses is not there for the others, so they share this.
    pub budget: MemoryBudget,
    /// Whether a model by name takes only the options that suit its task.
    pub is_lenient: bool,
}

impl Loader {
    /// Serves `source`, unless its files are as they were for the version that is `served`. Gives them if it has done so.
    /// `before` is what some of them were like before this call.
    pub async fn load(
        &self,
        source: &Source,
        served: Option<&Stamps>,
        before: &Stamps,
    ) -> anyhow::Result<Option<Watch>> {
        let target = match source.is_by_name {
            true => {
                let model = self.pretrained.apply(&source.target)?.lenient(self.is_lenient);
                Target::read_task(&model.name(&source.name), &self.placing).await?
            }
            false => self.memory.overrule(Target::read(&source.target, &self.placing).await?),
        };
        let (mut files, folder) =
            (target.files(), source.is_by_name.then(|| source.target.clone()));
        files.extend(folder.is_none().then(|| source.target.clone()));
        let watch = Watch::with_folder(files, folder);
        if served == Some(&watch.used) {
            return Ok(None);
        }
        // A mixture of two versions might load, and give wrong answers.
        let check_unchanged = || {
            let is_mixed = before.contradicts(&watch.used) || watch.now() != watch.used;
            ensure!(!is_mixed, "its files have changed while they were read");
            Ok(())
        };
        // An executor for each, so that every model can use all cores while the others are idle.
        let executor = Executor::builder().share_memory(&self.budget).measure(true);
        if let Target::Task(task, _, engine) = &target {
            let loaded = task.load(&engine.add_to(executor, &engine.to_string())?.build()?).await?;
            check_unchanged()?;
            self.api.insert(loaded)?;
        } else {
            let (_, plan) = target.load(executor).await?;
            check_unchanged()?;
            self.api.server().insert(&source.name, plan)?;
        }
        Ok(Some(watch))
    }
}
