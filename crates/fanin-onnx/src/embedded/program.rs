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
    pub(super) has_subgraphs: bool,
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
        inputs: impl IntoIterator<Item = Value> + Send,
    ) -> anyhow::Result<Vec<Value>> {
        self.run_between(cx, || Ok(inputs), Ok)
    }

    /// Runs the steps in [time slices](Context::time_slice). The first slice also makes the `inputs`, and the last
    /// gives the outputs to `finish`.
    pub(super) fn run_between<I: IntoIterator<Item = Value>, T: Send>(
        &self,
        cx: Context<'_>,
        inputs: impl FnOnce() -> anyhow::Result<I> + Send,
        finish: impl Fn(Vec<Value>) -> anyhow::Result<T> + Sync,
    ) -> anyhow::Result<T> {
        let (mut inputs, mut steps) = (Some(inputs), self.steps.iter().peekable());
        let (mut slots, mut arguments) = (Vec::with_capacity(self.slot_count), Vec::new());
        loop {
            let finished = cx.time_slice(|slice| {
                if let Some(inputs) = inputs.take() {
                    slots.extend(inputs()?.into_iter().map(Some));
                    ensure!(
                        slots.len() == self.input_count,
                        "its graph takes another number of inputs"
                    );
                    slots.resize_with(self.slot_count, || None);
                }
                while let Some(step) = steps.next_if(|step| !step.has_subgraphs) {
                    step.run(cx, &mut slots, &mut arguments)?;
                    if slice.is_over() {
                        break;
                    }
                }
                if steps.peek().is_some() {
                    return Ok(None);
                }
                let read =
                    |output: &Operand| output.read(&mut slots).context("an output is missing");
                finish(self.outputs.iter().map(read).collect::<anyhow::Result<_>>()?).map(Some)
            })?;
            if let Some(finished) = finished {
                return Ok(finished);
            }
            // Its subgraphs take slices of their own.
            if let Some(step) = steps.next_if(|step| step.has_subgraphs) {
                step.run(cx, &mut slots, &mut arguments)?;
            }
        }
    }
}

impl Step {
    /// `arguments` is empty before and after, and only saves an allocation.
    fn run(
        &self,
        cx: Context<'_>,
        slots: &mut [Option<Value>],
        arguments: &mut Vec<Option<Value>>,
    ) -> anyhow::Result<()> {
        cx.check_cancelled()?;
        arguments.extend(self.inputs.iter().map(|operand| operand.read(slots)));
        let results = (self.kernel.compute)(cx, Inputs(arguments));
        arguments.clear();
        let results = results.map_err(|error| in_operator(&self.label, error))?;
        for (slot, result) in self.outputs.iter().zip(results) {
            if let Some(slot) = *slot {
                slots[slot] = Some(result);
            }
        }
        Ok(())
    }
}
