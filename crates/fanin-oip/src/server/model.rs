//! One served model, and what the server says about it.

use std::any::Any;

use anyhow::ensure;
use fanin::{Plan, Port, Tensor, Type};

use super::refusal::Refusal;
use crate::wire::extensions::{
    DynamicBatching, InferStatistics, InputConfig, ModelConfig, ModelStatistics, OutputConfig,
    Total, TransactionPolicy, data_type,
};
use crate::wire::messages::{ModelMetadata, TensorMetadata};
use crate::wire::{LOWEST_PRIORITY, to_metadata};

const PLATFORM: &str = "fanin";

pub(super) struct Model {
    pub(super) name: String,
    pub(super) plan: Plan,
    pub(super) attachment: Box<dyn Any + Send + Sync>,
    /// How many versions the plans had that were served under this name before.
    pub(super) earlier_versions: u64,
}

/// A channel of a model's graph whose items can be sent.
pub(super) struct Channel {
    pub(super) name: String,
    /// Whether its items are `String`s, and not `Tensor`s.
    pub(super) is_text: bool,
}

impl Model {
    pub(super) fn new(
        name: String,
        plan: Plan,
        attachment: impl Any + Send + Sync,
    ) -> anyhow::Result<Self> {
        let parts: Vec<_> = name.split('/').collect();
        ensure!(parts.len() <= 2 && !parts.contains(&""), "a model cannot be named {name:?}");
        let outline = plan.outline();
        for port in outline.inputs.iter().filter(|it| !it.is_optional()).chain(&outline.outputs) {
            let (value, ty) = (port.name(), port.ty());
            ensure!(ty.spec().is_some(), "model {name:?}: {value:?} is {ty}, which cannot be sent");
        }
        Ok(Self { name, plan, attachment: Box::new(attachment), earlier_versions: 0 })
    }

    pub(super) fn version(&self) -> u64 {
        self.earlier_versions + self.plan.version()
    }

    pub(super) fn channels(&self) -> Vec<Channel> {
        let sendable = |port: &Port| {
            let is_text = *port.ty() == Type::channel::<String>();
            (is_text || *port.ty() == Type::channel::<Tensor>())
                .then(|| Channel { name: port.name().into(), is_text })
        };
        self.plan.graph().channels().filter_map(sendable).collect()
    }

    pub(super) fn metadata(&self) -> ModelMetadata {
        let outline = self.plan.outline();
        ModelMetadata {
            name: self.name.clone(),
            versions: vec![self.version().to_string()],
            platform: PLATFORM.into(),
            inputs: tensors(&outline.inputs).map(to_metadata).collect(),
            outputs: tensors(&outline.outputs).map(to_metadata).collect(),
        }
    }

    pub(super) fn config(&self) -> ModelConfig {
        let (outline, channels) = (self.plan.outline(), self.channels());
        let input = |port: &Port| {
            let TensorMetadata { name, datatype, shape } = to_metadata(port);
            InputConfig {
                name,
                data_type: data_type(&datatype),
                dims: shape,
                optional: port.is_optional(),
            }
        };
        let output = |port: &Port| {
            let TensorMetadata { name, datatype, shape } = to_metadata(port);
            OutputConfig { name, data_type: data_type(&datatype), dims: shape }
        };
        ModelConfig {
            name: self.name.clone(),
            platform: PLATFORM.into(),
            max_batch_size: 0,
            input: tensors(&outline.inputs).map(input).collect(),
            output: tensors(&outline.outputs).map(output).collect(),
            dynamic_batching: Some(DynamicBatching {
                priority_levels: LOWEST_PRIORITY,
                default_priority_level: 2,
            }),
            model_transaction_policy: Some(TransactionPolicy { decoupled: !channels.is_empty() }),
        }
    }

    pub(super) fn statistics(&self) -> Result<ModelStatistics, Refusal> {
        let metrics = self.plan.metrics().ok_or_else(|| {
            Refusal::unsupported(format_args!(
                "model {:?} has no statistics, as its executor does not measure",
                self.name
            ))
        })?;
        let of_successes =
            |seconds: f64| Total { count: metrics.succeeded, ns: (seconds * 1e9) as u64 };
        let waiting: f64 = metrics.nodes.iter().map(|node| node.waiting.sum()).sum();
        // Nodes may wait side by side, and in runs that fail.
        let waiting = (metrics.admission.sum() + waiting).min(metrics.time.sum());
        let busiest =
            metrics.nodes.iter().max_by(|a, b| a.computing.sum().total_cmp(&b.computing.sum()));
        Ok(ModelStatistics {
            name: self.name.clone(),
            version: self.version().to_string(),
            inference_count: metrics.succeeded,
            execution_count: busiest.map_or(0, |node| node.computing.count()),
            inference_stats: InferStatistics {
                success: of_successes(metrics.time.sum()),
                fail: Total { count: metrics.failed.iter().map(|(_, count)| count).sum(), ns: 0 },
                queue: of_successes(waiting),
                compute_input: of_successes(0.0),
                compute_infer: of_successes(metrics.time.sum() - waiting),
                compute_output: of_successes(0.0),
                ..InferStatistics::default()
            },
        })
    }
}

fn tensors(ports: &[Port]) -> impl Iterator<Item = &Port> {
    ports.iter().filter(|port| port.ty().spec().is_some())
}
