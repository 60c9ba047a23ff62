//! What the server does, whichever protocol asks.

use std::time::Duration;

use fanin::{MemoryBudget, MemoryReservation, Plan, Priority, Request, Tensor};
use http::HeaderMap;
use tokio::time::Instant;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::Server;
use super::refusal::Refusal;
use crate::wire::messages::{ModelMetadata, ServerMetadata};
use crate::wire::{LONGEST_TENANT, MOST_FAILURES, TENANT, clip, to_metadata};

/// Triton's parameters of a tensor that would change the answer, and name memory that is not the client's.
const UNSUPPORTED: [&str; 2] = ["classification", "shared_memory_region"];

pub(super) struct Model {
    pub(super) name: String,
    pub(super) plan: Plan,
}

pub(super) struct Inference {
    pub(super) inputs: Vec<(String, Tensor)>,
    /// Empty for all.
    pub(super) outputs: Vec<String>,
    /// Triton's parameters, in which zero is the default.
    pub(super) priority: u64,
    pub(super) timeout_micros: u64,
    pub(super) deadline: Option<Instant>,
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

pub(super) fn check_parameters(has: impl Fn(&str) -> bool) -> Result<(), Refusal> {
    let found = UNSUPPORTED.into_iter().find(|name| has(name));
    found.map_or(Ok(()), |name| {
        Err(Refusal::unsupported(format_args!("the parameter {name:?} is not supported")))
    })
}

pub(super) fn tenant(headers: &HeaderMap) -> Result<Option<&str>, Refusal> {
    let mut given =
        headers.get_all(TENANT).iter().map(|value| std::str::from_utf8(value.as_bytes()));
    match (given.next(), given.next()) {
        (None, _) => Ok(None),
        (Some(Ok(name)), None) if (1..=LONGEST_TENANT).contains(&name.len()) => Ok(Some(name)),
        _ => Err(Refusal::invalid(format_args!(
            "the header {TENANT} must be given once, as 1 to {LONGEST_TENANT} bytes of UTF-8"
        ))),
    }
}

pub(super) fn server_metadata() -> ServerMetadata {
    let extensions = ["binary_tensor_data", "schedule_policy"].map(String::from).into();
    ServerMetadata { name: "fanin".into(), version: env!("CARGO_PKG_VERSION").into(), extensions }
}

impl Server {
    pub(super) fn model(&self, name: &str, version: &str) -> Result<&Model, Refusal> {
        let model = self.0.models.iter().find(|model| model.name == name);
        let model = model.ok_or_else(|| {
            Refusal::not_found(format_args!("there is no model {:?}", clip(name)))
        })?;
        if !version.is_empty() && version != model.plan.version().to_string() {
            return Err(Refusal::not_found(format_args!(
                "model {name:?} has no version {:?}",
                clip(version)
            )));
        }
        Ok(model)
    }

    pub(super) fn are_ready<'a>(&self, models: impl IntoIterator<Item = &'a Model>) -> bool {
        !self.0.inferences.is_closed()
            && models.into_iter().all(|model| model.plan.check_ready().is_ok())
    }

    /// A drain waits for the token.
    pub(super) fn count_inference(&self) -> Result<TaskTrackerToken, Refusal> {
        // Counted before the check, so that a drain either refuses it or waits for it.
        let counted = self.0.inferences.token();
        match self.0.inferences.is_closed() {
            true => Err(Refusal::unavailable("the server is shutting down")),
            false => Ok(counted),
        }
    }

    pub(super) async fn infer(
        &self,
        model: &Model,
        inference: Inference,
        tenant: Option<&str>,
    ) -> Result<Answer, Refusal> {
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
        let request = tenant.into_iter().fold(request, Request::tenant);
        let timeout = (timeout_micros > 0).then(|| Duration::from_micros(timeout_micros));
        let results = model.plan.run(timeout.into_iter().fold(request, Request::timeout)).await?;

        if outputs.is_empty() {
            outputs.extend(graph.output_names().map(String::from));
        }
        let present = outputs
            .into_iter()
            .filter_map(|name| Some((results.tensor(&*name).ok()?.clone(), name)));
        let outputs = present.map(|(tensor, name)| (name, tensor)).collect();
        let memory = model.plan.executor().memory().clone();
        let failures: Vec<_> =
            results.failures().iter().take(MOST_FAILURES).map(ToString::to_string).collect();
        let failures = (!failures.is_empty()).then(|| failures.join("\n"));
        Ok(Answer { version: results.version().to_string(), outputs, failures, memory })
    }

    pub(super) fn prometheus(&self) -> String {
        let models = &self.0.models;
        // An executor is labelled by the first model on it.
        let is_first = |&(index, model): &(usize, &Model)| {
            models[..index].iter().all(|earlier| earlier.plan.executor() != model.plan.executor())
        };
        let firsts = models.iter().enumerate().filter(is_first);
        let snapshots =
            firsts.map(|(_, model)| model.plan.executor().metrics().labelled(&model.name));
        fanin::metrics::prometheus(&snapshots.collect::<Vec<_>>())
    }
}

impl Model {
    pub(super) fn metadata(&self) -> ModelMetadata {
        let outline = self.plan.outline();
        let tensors = |ports: &[fanin::Port]| {
            ports.iter().filter(|it| it.ty().spec().is_some()).map(to_metadata).collect()
        };
        ModelMetadata {
            name: self.name.clone(),
            versions: vec![self.plan.version().to_string()],
            platform: "fanin".into(),
            inputs: tensors(&outline.inputs),
            outputs: tensors(&outline.outputs),
        }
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
