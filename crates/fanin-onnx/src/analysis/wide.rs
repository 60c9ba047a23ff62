//! Which `i64` values may lie beyond 32 bits because a constant does.

use super::{Fact, Facts};
use crate::proto::{Operator, Weight, element};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Wide {
    above: bool,
    below: bool,
}

impl Wide {
    pub(crate) fn is_any(self) -> bool {
        self.above || self.below
    }

    fn of(numbers: impl Iterator<Item = i64>) -> Self {
        numbers.fold(Self::default(), |wide, number| Self {
            above: wide.above || number > i32::MAX.into(),
            below: wide.below || number < i32::MIN.into(),
        })
    }

    /// A weight that cannot be read fails the load later.
    pub(super) fn of_weight(weight: &Weight) -> Self {
        match weight.stored.as_ref().filter(|_| weight.element_type == element::I64) {
            Some(stored) => {
                let bytes = stored.read().unwrap_or_default();
                Self::of(bytes.as_chunks().0.iter().copied().map(i64::from_le_bytes))
            }
            None => Self::of(weight.int64s().into_iter().flatten()),
        }
    }

    pub(super) fn of_output(operator: &Operator, output: &Fact, facts: &Facts<'_>) -> Self {
        if let Some(numbers) = &output.numbers {
            return Self::of(numbers.iter().filter_map(|number| number.known()));
        }
        let inputs = || operator.inputs.iter().map(|name| facts.get(name).wide);
        let (above, below) = (inputs().any(|it| it.above), inputs().any(|it| it.below));
        match operator.standard() {
            _ if output.element != Some(element::I64) => Self::default(),
            "ArgMax" | "ArgMin" | "Loop" | "NonMaxSuppression" | "Shape" | "Size" => {
                Self::default()
            }
            "Clip" | "Slice" => facts.input(operator, 0).wide,
            "Min" => Self { above: inputs().all(|it| it.above), below },
            "Max" => Self { above, below: inputs().all(|it| it.below) },
            _ => Self { above, below },
        }
    }
}
