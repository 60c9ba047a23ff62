//! Which model a request is for.

use fanin_models::{LoadedTask, TaskKind};
use fanin_oip::{Refusal, RefusalKind, Server};

#[derive(Debug)]
pub(crate) struct Models {
    pub(crate) server: Server,
}

impl Models {
    pub(crate) fn all(&self) -> Vec<LoadedTask> {
        self.server.attachments()
    }

    /// The model of this name, or without one the only model, that has one of these tasks.
    pub(crate) fn find(
        &self,
        name: Option<&str>,
        kinds: &[TaskKind],
    ) -> Result<LoadedTask, Refusal> {
        let all = self.all();
        let suited: Vec<_> =
            all.iter().filter(|model| kinds.contains(&model.task().kind())).collect();
        let names = || suited.iter().map(|model| model.task().name()).collect::<Vec<_>>();
        let tasks =
            || kinds.iter().map(|kind| format!("`{kind}`")).collect::<Vec<_>>().join(" or ");
        let (kind, message) = match (name.filter(|name| !name.is_empty()), &suited[..]) {
            (None, &[only]) => return Ok(only.clone()),
            (None, []) => (
                RefusalKind::NotFound,
                format!("this server has no model for the task {}", tasks()),
            ),
            (None, _) => (
                RefusalKind::InvalidInput,
                format!(
                    "choose one of the models {:?}: name it as `model` in the body, or add `?model=NAME` to the URL",
                    names()
                ),
            ),
            (Some(name), _) => match all.iter().find(|model| model.task().name() == name) {
                Some(model) if kinds.contains(&model.task().kind()) => return Ok(model.clone()),
                Some(model) => {
                    let own = model.task().kind();
                    (
                        RefusalKind::InvalidInput,
                        format!(
                            "the task of model {name:?} is `{own}`, and this route is for {}",
                            tasks()
                        ),
                    )
                }
                None => {
                    let name = &name[..name.floor_char_boundary(200)];
                    (
                        RefusalKind::NotFound,
                        format!("there is no model {name:?}; this route has {:?}", names()),
                    )
                }
            },
        };
        Err(Refusal::new(kind, message))
    }
}
