//! Turns one model into a graph of smaller ones.

mod assemble;
mod cuts;
mod layout;
mod strategy;

use std::collections::HashMap;

use anyhow::ensure;
use fanin::{Graph, GraphBuilder, Value};
pub use strategy::Strategy;

use crate::Model;
use layout::Layout;

/// A model's parts, from [`Model::partition`]. A part reads the model's inputs and earlier parts'
/// outputs, under the names that they have in the model.
#[derive(Clone, Debug)]
pub struct Partition {
    whole: Model,
    parts: Vec<Part>,
}

/// One part of a [`Partition`]. Its cost and traffic are estimates, which take a free first axis to be
/// 1 and any other to be 128.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Part {
    /// The name of its node.
    pub name: String,
    /// The part as a model of its own.
    pub model: Model,
    /// The devices that it is placed on, any of which may run a call.
    pub devices: Vec<String>,
    /// How many operators it has.
    pub operators: usize,
    /// Floating-point operations in one run.
    pub cost: u64,
    /// Bytes that it hands to later parts in one run.
    pub traffic: u64,
}

impl Model {
    /// Cuts the model into parts. It prefers cuts that little data crosses and that spare the engines'
    /// fusions, and never cuts at a value whose element type is unknown. Weights and constants are
    /// copied to each part that reads them, and local functions are inlined. This computes, so for a
    /// large model call it off the async threads.
    ///
    /// External weights stay external, and fields of the file that fanin does not know are kept.
    /// Costs and traffic are estimates, which take a dynamic first axis to be 1 and any other
    /// dynamic axis to be 128.
    ///
    /// # Errors
    /// If the model cannot be cut as `strategy` says. The error names the file and the cause.
    pub fn partition(&self, strategy: &Strategy<'_>) -> anyhow::Result<Partition> {
        let partition = || {
            let proto = self.flattened()?;
            let devices = strategy.devices(&proto)?;
            let layout = Layout::new(&proto, &devices)?;
            let pieces = cuts::choose(&layout, strategy, &devices)?;
            let parts = assemble::parts(self, &layout, pieces)?;
            let limit = strategy.memory_limit.unwrap_or(u64::MAX);
            for Part { name, model, .. } in &parts {
                let bytes = model.weight_bytes();
                ensure!(
                    bytes <= limit,
                    "{name} has {bytes} bytes of weights, over the limit of {limit}"
                );
            }
            Ok(parts)
        };
        let parts = partition().map_err(|cause| self.error(&cause))?;
        Ok(Partition { whole: self.clone(), parts })
    }
}

impl Partition {
    pub(crate) fn whole(model: &Model, device: &str) -> Self {
        let (name, devices) = (model.name(), vec![device.into()]);
        let part = Part { name, model: model.clone(), devices, operators: 0, cost: 0, traffic: 0 };
        Self { whole: model.clone(), parts: vec![part] }
    }

    /// The model that was cut.
    pub fn model(&self) -> &Model {
        &self.whole
    }

    /// The parts, each after those that it reads.
    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// Deals the parts over `devices` in turn.
    #[must_use]
    pub fn on(self, devices: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.place(devices, |_, _| 1)
    }

    /// As [`Partition::on`], and copies the parts over spare devices, as many whole sets as there are.
    /// With [static assignment](fanin::ExecutorBuilder::static_assignment) a run stays on one set.
    #[must_use]
    pub fn saturate(self, devices: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.place(devices, |devices, parts| (devices / parts).max(1))
    }

    fn place(
        mut self,
        devices: impl IntoIterator<Item = impl Into<String>>,
        sets: fn(usize, usize) -> usize,
    ) -> Self {
        let devices: Vec<String> = devices.into_iter().map(Into::into).collect();
        let count = self.parts.len();
        for (index, part) in self.parts.iter_mut().enumerate() {
            let dealt = devices.iter().cycle().skip(index).step_by(count);
            part.devices = dealt.take(sets(devices.len(), count)).cloned().collect();
        }
        self
    }

    /// A graph with a node for each part, and the model's inputs and outputs.
    ///
    /// # Errors
    /// If the parts are not placed on devices.
    pub fn graph(&self) -> anyhow::Result<Graph> {
        let (mut graph, signature) = (Graph::builder(self.whole.name()), self.whole.signature());
        let inputs: Vec<_> = signature.inputs().iter().map(|port| graph.input_for(port)).collect();
        let outputs = self.add_to(&mut graph, "", &inputs)?;
        signature
            .outputs()
            .iter()
            .zip(outputs)
            .for_each(|(port, value)| graph.output(port.name(), value));
        graph.build().map_err(|cause| self.whole.error(&cause.into()))
    }

    /// Adds the parts to a larger graph, with `prefix` before their names. It takes the model's inputs
    /// and returns its outputs, both in the model's order.
    ///
    /// # Errors
    /// If the parts are not placed on devices, or the number of inputs is wrong.
    pub fn add_to(
        &self,
        graph: &mut GraphBuilder,
        prefix: &str,
        inputs: &[Value],
    ) -> anyhow::Result<Vec<Value>> {
        let (label, signature) = (self.whole.label(), self.whole.signature());
        let (expected, got) = (signature.inputs().len(), inputs.len());
        ensure!(expected == got, "{label}: expected {expected} inputs, got {got}");
        let mut values: HashMap<_, _> =
            signature.inputs().iter().map(|own| own.name()).zip(inputs.iter().copied()).collect();
        for Part { name, model, devices, .. } in &self.parts {
            ensure!(
                !devices.is_empty(),
                "{label}: its parts are on no device; place them with `on`"
            );
            let inputs = model.signature().inputs().iter().map(|port| values[port.name()]);
            let names = || model.signature().outputs().iter().map(|port| port.name());
            let node = graph.node(format!("{prefix}{name}"), model.program());
            let outputs =
                node.on_any(devices.iter().map(String::as_str)).inputs(inputs).output_list(names());
            // In ONNX one name is one value, so an output named like an input is that input.
            names().zip(outputs).for_each(|(name, value)| _ = values.entry(name).or_insert(value));
        }
        Ok(signature.outputs().iter().map(|port| values[port.name()]).collect())
    }
}

impl Model {
    /// A graph of one node, on `device`, with the model's inputs and outputs.
    ///
    /// # Errors
    /// If `device` is empty.
    pub fn graph(&self, device: &str) -> anyhow::Result<Graph> {
        Partition::whole(self, device).graph()
    }
}
