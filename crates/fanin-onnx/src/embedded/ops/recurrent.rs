//! Recurrent layers. rten's own ignore the sequences' lengths, and saturate when they are quantised.

use std::sync::Arc;

use anyhow::{Context as _, ensure};

use super::binary::{Comparison, add, add_optional, comparison, mul, select, sub};
use super::join::stack;
use super::matmul::{Factor, Packed};
use super::matmul_int::{PackedInts, Quantized, by_rows};
use super::node::Node;
use super::quantize::{Scale, quantize_dynamically};
use super::quantized::rescale;
use super::unary::{Function, clip_to, function};
use crate::embedded::array::{Array, Type};
use crate::embedded::context::Context;
use crate::embedded::error::{invalid_input, unsupported};
use crate::embedded::scope::Constant;
use crate::embedded::value::{Inputs, Kernel, Outputs, Sequence, outputs};

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    let (cell, defaults): (_, &[_]) = match kind {
        "RNN" => (Cell::Plain, &["Tanh"]),
        "GRU" => (
            Cell::Gru { resets_product: node.flag("linear_before_reset", false) },
            &["Sigmoid", "Tanh"],
        ),
        "LSTM" | "com.microsoft.DynamicQuantizeLSTM" => (
            Cell::Lstm { couples_gates: node.flag("input_forget", false) },
            &["Sigmoid", "Tanh", "Tanh"],
        ),
        _ => return Ok(None),
    };
    node.require_f32(0)?;
    let directions =
        [("forward", &[false][..]), ("reverse", &[true]), ("bidirectional", &[false, true])];
    let (backwards, is_quantized) =
        (node.choice("direction", &directions)?, kind.ends_with("QuantizeLSTM"));
    let layer = Layer {
        cell,
        backwards,
        hidden: node.count("hidden_size")?,
        is_batch_first: node.flag("layout", false),
        limit: node.float("clip").filter(|&limit| limit > 0.0),
        activations: activations(node, &defaults.repeat(backwards.len()))?,
        weights: [
            Weights::read(node, 1, is_quantized.then_some(8))?,
            Weights::read(node, 2, is_quantized.then_some(10))?,
        ],
    };
    Ok(Some(Kernel::with_outputs(1 + cell.states(), move |cx, inputs| layer.apply(cx, inputs))))
}

/// Those that have parameters take the next of each list.
const ACTIVATIONS: [&str; 11] = [
    "Affine",
    "Elu",
    "HardSigmoid",
    "LeakyRelu",
    "Relu",
    "ScaledTanh",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Tanh",
    "ThresholdedRelu",
];

fn activations(node: &Node<'_>, defaults: &[&str]) -> anyhow::Result<Vec<Function>> {
    let listed = node.attribute("activations").map_or(&[][..], |own| &own.strings);
    let listed: Vec<_> =
        listed.iter().map(|name| str::from_utf8(name)).collect::<Result<_, _>>()?;
    let kinds = if listed.is_empty() { defaults } else { &listed };
    ensure!(
        kinds.len() >= defaults.len(),
        "expected {} activations, got {kinds:?}",
        defaults.len()
    );
    let mut parameters = ["alpha", "beta"]
        .map(|name| node.floats(&format!("activation_{name}")).unwrap_or_default().into_iter());
    // ONNX Runtime takes them in any case.
    let spelled =
        |kind: &str| ACTIVATIONS.into_iter().find(|known| known.eq_ignore_ascii_case(kind));
    let activation = |kind: &&str| match function(spelled(kind).unwrap_or(kind), &mut |name| {
        parameters[usize::from(name != "alpha")].next()
    }) {
        Some(known) => Ok(known),
        None => unsupported!("with the activation {kind:?}"),
    };
    kinds[..defaults.len()].iter().map(activation).collect()
}

#[derive(Clone, Copy)]
enum Cell {
    Plain,
    Gru { resets_product: bool },
    Lstm { couples_gates: bool },
}

impl Cell {
    fn gates(self) -> usize {
        match self {
            Self::Plain => 1,
            Self::Gru { .. } => 3,
            Self::Lstm { .. } => 4,
        }
    }

    fn states(self) -> usize {
        if matches!(self, Self::Lstm { .. }) { 2 } else { 1 }
    }
}

/// One direction's weights for the inputs, or for the state.
enum Projection {
    Floats(Packed),
    /// With the step of each column. What it multiplies is quantised first.
    Integers(Box<PackedInts>, Array),
}

impl Projection {
    fn of_each_direction(
        cx: Context<'_>,
        weights: Array,
        scale: Option<Scale>,
    ) -> anyhow::Result<Vec<Self>> {
        let [directions, ..] = weights.dims::<3>()?;
        ensure!(!weights.is_empty(), "the weights {weights} are empty");
        let of = |direction| match &scale {
            None => Ok(Self::Floats(Packed::new(cx, weights.at(0, direction).transposed())?)),
            Some(Scale { step, zero }) => {
                let own = |term: &Array| {
                    if term.shape().first() == Some(&directions) {
                        term.at(0, direction)
                    } else {
                        term.clone()
                    }
                };
                let packed = PackedInts::new(
                    cx,
                    Quantized::new(cx, weights.at(0, direction), Some(own(zero)))?,
                )?;
                Ok(Self::Integers(packed.into(), own(step)))
            }
        };
        (0..directions).map(of).collect()
    }

    fn apply(&self, cx: Context<'_>, x: Array, bias: Option<Array>) -> anyhow::Result<Array> {
        match self {
            Self::Floats(packed) => Factor::Packed(packed).apply(cx, x, 1.0, bias),
            Self::Integers(packed, step) => {
                let (values, scale) = quantize_dynamically(cx, x)?;
                let x = Quantized { values, zero: scale.zero };
                let sums = by_rows(cx, x, &packed.shape(), |_, x, zeros, out| {
                    packed.multiply(cx, x, zeros, out)
                })?;
                add_optional(cx, rescale(cx, sums, mul(cx, scale.step, step.clone())?)?, bias)
            }
        }
    }
}

/// The input that has a projection for each direction, and the one that has its scale if it is quantised.
enum Weights {
    Prepared(Arc<Vec<Projection>>),
    Inputs(usize, Option<usize>),
}

impl Weights {
    fn read(node: &Node<'_>, index: usize, scale: Option<usize>) -> anyhow::Result<Self> {
        let terms = scale.map(|scale| node.constant(scale).zip(node.constant(scale + 1)));
        if node.constant(index).is_none() || matches!(terms, Some(None)) {
            return Ok(Self::Inputs(index, scale));
        }
        let (cx, terms) = (node.cx, terms.flatten());
        let form = format!(
            "directions, scale: {:?}",
            terms.map(|(step, zero)| [step, zero].map(Constant::id))
        );
        let scale = terms
            .map(|(step, zero)| anyhow::Ok(Scale { step: step.array(cx)?, zero: zero.array(cx)? }))
            .transpose()?;
        node.prepare(index, form, |weights| Projection::of_each_direction(cx, weights, scale))
            .map(Self::Prepared)
    }

    fn get(
        &self,
        cx: Context<'_>,
        inputs: &mut Inputs<'_>,
    ) -> anyhow::Result<Arc<Vec<Projection>>> {
        match *self {
            Self::Prepared(ref prepared) => Ok(prepared.clone()),
            Self::Inputs(index, scale) => {
                let weights = inputs.array(index)?;
                let scale =
                    scale.map(|scale| Scale::read(cx, inputs, scale, weights.ty())).transpose()?;
                Projection::of_each_direction(cx, weights, scale).map(Arc::new)
            }
        }
    }
}

struct Layer {
    cell: Cell,
    /// For each direction, whether it starts at the end.
    backwards: &'static [bool],
    hidden: usize,
    is_batch_first: bool,
    /// Bounds the input of each gate's activation.
    limit: Option<f32>,
    /// Those of each direction in turn.
    activations: Vec<Function>,
    /// For the inputs, and for the state.
    weights: [Weights; 2],
}

/// What one direction computes each step with.
struct Pass<'a> {
    layer: &'a Layer,
    activations: &'a [Function],
    recurrence: &'a Projection,
    bias: Option<Array>,
    peepholes: Option<Array>,
}

impl Layer {
    /// The outputs are the hidden state after each step, and then the last of each kind of state.
    fn apply(&self, cx: Context<'_>, mut inputs: Inputs<'_>) -> anyhow::Result<Outputs> {
        let time_first =
            |x: Array| x.dims::<3>().map(|_| if self.is_batch_first { x.moved(1, 0) } else { x });
        let x = time_first(inputs.array(0)?)?;
        let ([steps, batch, _], directions, width) =
            (x.dims()?, self.backwards.len(), self.cell.gates() * self.hidden);
        let (for_inputs, for_state) =
            (self.weights[0].get(cx, &mut inputs)?, self.weights[1].get(cx, &mut inputs)?);
        ensure!(
            [for_inputs.len(), for_state.len()] == [directions; 2],
            "its weights are not for {directions} directions"
        );
        let mut shaped = |index, shape: &[usize]| {
            inputs.optional(index)?.map(|own| own.reshaped(cx, shape)).transpose()
        };
        let (biases, peepholes) =
            (shaped(3, &[directions, 2, width])?, shaped(7, &[directions, 3 * self.hidden])?);
        let lengths = shaped(4, &[batch, 1])?
            .map(|lengths| short_lengths(cx, lengths, steps))
            .transpose()?
            .flatten();
        let zeros = Array::full(cx, x.ty(), &[directions, batch, self.hidden], 0.0)?;
        let initial = (5..5 + self.cell.states()).map(|index| match inputs.optional(index)? {
            Some(state) => time_first(state)?.broadcast(zeros.shape()),
            None => Ok(zeros.clone()),
        });
        let initial = initial.collect::<anyhow::Result<Vec<_>>>()?;

        let run = |direction: usize| {
            let (bias, each) = (
                |half| biases.as_ref().map(|all| all.at(0, direction).at(0, half)),
                self.activations.len() / directions,
            );
            let projected = for_inputs[direction]
                .apply(cx, x.clone(), bias(0))?
                .broadcast(&[steps, batch, width])?;
            let pass = Pass {
                layer: self,
                activations: &self.activations[direction * each..],
                recurrence: &for_state[direction],
                bias: bias(1),
                peepholes: peepholes.as_ref().map(|all| all.at(0, direction)),
            };
            pass.run(
                cx,
                &projected,
                initial.iter().map(|all| all.at(0, direction)).collect(),
                lengths.as_ref(),
                self.backwards[direction],
            )
        };
        let (first, second) = rayon::join(|| run(0), || (directions == 2).then(|| run(1)));
        let passes = [first].into_iter().chain(second).collect::<anyhow::Result<Vec<_>>>()?;
        let joined = (0..=self.cell.states()).map(|output| {
            let joined =
                stack(cx, &passes.iter().map(|pass| pass[output].clone()).collect::<Vec<_>>(), -3)?
                    .converted_to(cx, x.ty())?;
            let batch_axis = joined.rank() - 2;
            Ok(if self.is_batch_first { joined.moved(batch_axis, 0) } else { joined })
        });
        Ok(outputs(joined.collect::<anyhow::Result<Vec<_>>>()?))
    }
}

/// The lengths as `i64`s, unless every sequence has all the steps.
fn short_lengths(cx: Context<'_>, lengths: Array, steps: usize) -> anyhow::Result<Option<Array>> {
    let lengths = lengths.converted_to(cx, Type::I64)?.contiguous(cx)?;
    let each = lengths.elements::<i64>()?;
    if let Some(length) = each.iter().find(|length| !(0..=steps as i64).contains(length)) {
        return Err(invalid_input(format!(
            "the length {length} is out of range for {steps} steps"
        )));
    }
    Ok(each.iter().any(|&length| length < steps as i64).then_some(lengths))
}

impl Pass<'_> {
    /// Past a sequence's length its state stays as it is, and its output is zero.
    fn run(
        &self,
        cx: Context<'_>,
        projected: &Array,
        mut states: Vec<Array>,
        lengths: Option<&Array>,
        is_backwards: bool,
    ) -> anyhow::Result<Vec<Array>> {
        let (steps, zero, mut history) =
            (projected.shape()[0], Array::scalar(cx, Type::F32, 0.0)?, Sequence::new(cx)?);
        for step in (0..steps).map(|step| if is_backwards { steps - 1 - step } else { step }) {
            cx.check_cancelled()?;
            let next = self.step(cx, projected.at(0, step), &states)?;
            let Some(lengths) = lengths else {
                states = next;
                history.push(states[0].clone())?;
                continue;
            };
            let is_within = comparison(
                cx,
                Comparison::Less,
                Array::from_slice(cx, &[], &[step as i64])?,
                lengths.clone(),
            )?;
            history.push(select(cx, is_within.clone(), next[0].clone(), zero.clone())?)?;
            states = next
                .into_iter()
                .zip(states)
                .map(|(next, last)| select(cx, is_within.clone(), next, last))
                .collect::<Result<_, _>>()?;
        }
        let history = match history.items() {
            [] => states[0].clone().unsqueezed(0).narrowed(0, 0, 0),
            items => stack(cx, items, 0)?,
        };
        states.insert(0, if is_backwards { history.reversed(0) } else { history });
        Ok(states)
    }

    /// The states after one step, whose input is projected already.
    fn step(&self, cx: Context<'_>, input: Array, states: &[Array]) -> anyhow::Result<Vec<Array>> {
        let (hidden, state) = (self.layer.hidden, states[0].clone());
        let gate = |gates: &Array, index: usize| {
            gates.clone().narrowed(gates.rank() - 1, index * hidden, hidden)
        };
        let recur = |state: Array| {
            self.recurrence.apply(cx, state, self.bias.clone())?.broadcast(input.shape())
        };
        let (one, recurrent) = (|| Array::scalar(cx, Type::F32, 1.0), recur(state.clone())?);
        let gates = add(cx, input.clone(), recurrent.clone())?;
        match self.layer.cell {
            Cell::Plain => Ok(vec![self.activate(cx, 0, gates)?]),
            Cell::Gru { resets_product } => {
                let (update, reset) = (
                    self.activate(cx, 0, gate(&gates, 0))?,
                    self.activate(cx, 0, gate(&gates, 1))?,
                );
                let kept = if resets_product {
                    mul(cx, reset, gate(&recurrent, 2))?
                } else {
                    gate(&recur(mul(cx, reset, state.clone())?)?, 2)
                };
                let candidate = self.activate(cx, 1, add(cx, kept, gate(&input, 2))?)?;
                Ok(vec![add(
                    cx,
                    mul(cx, sub(cx, one()?, update.clone())?, candidate)?,
                    mul(cx, update, state)?,
                )?])
            }
            Cell::Lstm { couples_gates } => {
                let opening = |index: usize, cell: &Array| {
                    let seen = self
                        .peepholes
                        .as_ref()
                        .map(|all| mul(cx, gate(all, index), cell.clone()))
                        .transpose()?;
                    self.activate(cx, 0, add_optional(cx, gate(&gates, index), seen)?)
                };
                let cell = states.get(1).context("an LSTM has two states")?;
                let admit = opening(0, cell)?;
                let keep =
                    if couples_gates { sub(cx, one()?, admit.clone())? } else { opening(2, cell)? };
                let cell = add(
                    cx,
                    mul(cx, keep, cell.clone())?,
                    mul(cx, admit, self.activate(cx, 1, gate(&gates, 3))?)?,
                )?;
                Ok(vec![mul(cx, opening(1, &cell)?, self.activations[2](cx, cell.clone())?)?, cell])
            }
        }
    }

    fn activate(&self, cx: Context<'_>, activation: usize, mut x: Array) -> anyhow::Result<Array> {
        if let Some(limit) = self.layer.limit {
            x = clip_to(cx, x, [-limit, limit])?;
        }
        self.activations[activation](cx, x)
    }
}
