//! One inference, whichever protocol asks for it.

use std::sync::Arc;
use std::time::Duration;

use fanin::{MemoryBudget, MemoryReservation, Outputs, Priority, Request, Tensor};
use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::Server;
use super::caller::Caller;
use super::model::Model;
use super::refusal::Refusal;
use crate::wire::{MOST_FAILURES, clip};

pub(super) struct Inference {
    pub(super) inputs: Vec<(String, Tensor)>,
    /// Empty for all.
    pub(super) outputs: Vec<String>,
    /// Triton's parameters, in which zero is the default.
    pub(super) priority: u64,
    pub(super) timeout_micros: u64,
    pub(super) deadline: Option<Instant>,
}

/// An inference that has been checked. A drain waits until it is dropped.
pub(super) struct Admitted {
    model: Arc<Model>,
    outputs: Vec<String>,
    _counted: TaskTrackerToken,
}

pub(super) struct Answer {
    pub(super) version: String,
    /// Without those that were skipped.
    pub(super) outputs: Vec<(String, Tensor)>,
    /// The first few of the run's, each on a line.
    pub(super) failures: Option<String>,
    memory: MemoryBudget,
}

impl Answer {
    /// Holds the `bytes` that encoding it takes, as a request can make an answer of any size.
    pub(super) fn hold(&self, bytes: usize) -> Result<Option<MemoryReservation>, Refusal> {
        const SMALLEST_COUNTED: usize = 1 << 20;
        let held = (bytes >= SMALLEST_COUNTED).then(|| self.memory.hold_buffer(bytes as u64));
        Ok(held.transpose().map_err(|cause| {
            fanin::Error::caused_by(cause.kind(), "the answer cannot be encoded", cause)
        })?)
    }
}

impl Admitted {
    pub(super) fn answer(&self, results: &Outputs) -> Answer {
        let present = |name: &String| Some((name.clone(), results.tensor(name).ok()?.clone()));
        let failures: Vec<_> =
            results.failures().iter().take(MOST_FAILURES).map(ToString::to_string).collect();
        Answer {
            version: (self.model.earlier_versions + results.version()).to_string(),
            failures: (!failures.is_empty()).then(|| failures.join("\n")),
            ..self.partial_answer(self.outputs.iter().filter_map(present).collect())
        }
    }

    /// For what its run emits.
    pub(super) fn partial_answer(&self, outputs: Vec<(String, Tensor)>) -> Answer {
        let memory = self.model.plan.executor().memory().clone();
        Answer { version: self.model.version().to_string(), outputs, failures: None, memory }
    }
}

impl Server {
    /// A drain waits for the token.
    pub(super) fn count_inference(&self) -> Result<TaskTrackerToken, Refusal> {
        // Counted before the check, so that a drain either refuses it or waits for it.
        let counted = self.0.inferences.token();
        match self.0.inferences.is_closed() {
            true => Err(Refusal::draining()),
            false => Ok(counted),
        }
    }

    pub(super) async fn infer(
        &self,
        model: &Arc<Model>,
        inference: Inference,
        caller: &Caller,
    ) -> Result<Answer, Refusal> {
        let (request, admitted) = self.admit(model, inference, caller)?;
        Ok(admitted.answer(&model.plan.run(request).await?))
    }

    pub(super) fn admit(
        &self,
        model: &Arc<Model>,
        inference: Inference,
        caller: &Caller,
    ) -> Result<(Request, Admitted), Refusal> {
        tracing::Span::current().record("model", &model.name);
        let _counted = self.count_inference()?;
        let Inference { inputs, mut outputs, priority, timeout_micros, deadline } = inference;
        // A request may supply or ask for any value of a graph, and a client may not.
        let graph = model.plan.graph();
        check_names(
            "input",
            inputs.iter().map(|it| &*it.0),
            graph.inputs().map(|it| it.name()).collect(),
        )?;
        check_names("output", outputs.iter().map(|it| &**it), graph.output_names().collect())?;

        let request = inputs
            .into_iter()
            .fold(Request::new(), |all, (name, tensor)| all.input(&*name, tensor));
        let request = outputs.iter().fold(request, |all, name| all.output(&**name));
        let request =
            deadline.into_iter().fold(request, Request::deadline).priority(match priority {
                1 => Priority::High,
                0 | 2 => Priority::Normal,
                _ => Priority::Low,
            });
        let timeout = (timeout_micros > 0).then(|| Duration::from_micros(timeout_micros));
        let request = timeout.into_iter().fold(caller.apply(request), Request::timeout);
        if outputs.is_empty() {
            outputs.extend(graph.output_names().map(String::from));
        }
        Ok((request, Admitted { model: model.clone(), outputs, _counted }))
    }
}

fn check_names<'a>(
    side: &str,
    given: impl Iterator<Item = &'a str>,
    known: Vec<&str>,
) -> Result<(), Refusal> {
    let mut is_seen = vec![false; known.len()];
    for name in given {
        let Some(index) = known.iter().position(|own| *own == name) else {
            return Err(Refusal::invalid(format_args!(
                "there is no {side} {:?}; there are {known:?}",
                clip(name)
            )));
        };
        if std::mem::replace(&mut is_seen[index], true) {
            return Err(Refusal::invalid(format_args!("{side} {name:?} is named twice")));
        }
    }
    Ok(())
}
