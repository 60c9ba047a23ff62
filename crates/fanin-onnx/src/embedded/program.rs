//! A compiled graph, and the loop that runs it.

use anyhow::{Context as _, ensure};

use super::context::Context;
use super::error::in_operator;
use super::value::{Inputs, Kernel, Value};

/// Its values live in numbered slots, of which the inputs take the first.
pub(super) struct Program {
    pub(super) input_count: usize,
    pub(super) slot_count: usize,
    pub(super) steps: Vec<Step>,
    pub(super) outputs: Vec<Operand>,
}

pub(super) struct Step {
    /// The operator, for messages.
    pub(super) label: String,
    pub(super) kernel: Kernel,
    pub(super) inputs: Vec<Operand>,
    /// The slot for each output that something reads.
    pub(super) outputs: Vec<Option<usize>>,
}

pub(super) enum Operand {
    Absent,
    Constant(Value),
    /// A slot that is read again later.
    Shared(usize),
    /// A slot's last reader empties it, and so can work in place.
    Last(usize),
}

impl Operand {
    fn read(&self, slots: &mut [Option<Value>]) -> Option<Value> {
        match *self {
            Self::Absent => None,
            Self::Constant(ref value) => Some(value.clone()),
            Self::Shared(slot) => slots[slot].clone(),
            Self::Last(slot) => slots[slot].take(),
        }
    }
}

impl Program {
    pub(super) fn run(
        &self,
        cx: Context<'_>,
        inputs: impl IntoIterator<Item = Value>,
    ) -> anyhow::Result<Vec<Value>> {
        let mut slots = Vec::with_capacity(self.slot_count);
        slots.extend(inputs.into_iter().map(Some));
        ensure!(slots.len() == self.input_count, "its graph takes another number of inputs");
        slots.resize_with(self.slot_count, || None);

        let mut arguments = Vec::new();
        for step in &self.steps {
            cx.check_cancelled()?;
            arguments.extend(step.inputs.iter().map(|operand| operand.read(&mut slots)));
            let results = (step.kernel.compute)(cx, Inputs(&mut arguments));
            arguments.clear();
            let results = results.map_err(|error| in_operator(&step.label, error))?;
            for (slot, result) in step.outputs.iter().zip(results) {
                if let Some(slot) = *slot {
                    slots[slot] = Some(result);
                }
            }
        }
        self.outputs
            .iter()
            .map(|output| output.read(&mut slots).context("an output is missing"))
            .collect()
    }
}
