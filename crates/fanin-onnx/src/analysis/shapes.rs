//! The shapes of the common operators' outputs, and the small integer tensors that they come from.

use super::Facts;
use super::elements::{ARITHMETIC, COMPARISONS, UNARY};
use super::facts::Number;
use crate::proto::{Operator, element};

type Shape = Vec<Number>;

const ONE: Number = Number { value: 1, is_certain: true };

/// `None` unless the rank is certain.
pub(super) fn of_output(operator: &Operator, index: usize, facts: &Facts<'_>) -> Option<Shape> {
    let rules = Rules { operator, facts };
    match (operator.standard(), index) {
        ("DynamicQuantizeLinear", 1..) => Some(Vec::new()),
        ("Split", _) => rules.split(index),
        ("GRU" | "LSTM" | "RNN", _) => rules.recurrent(index),
        (_, 0) => rules.first_output(),
        _ => None,
    }
}

/// The elements of the output, if it is a short tensor of integers that follow from shapes.
pub(super) fn numbers(operator: &Operator, facts: &Facts<'_>) -> Option<Vec<Number>> {
    let rules = Rules { operator, facts };
    let pairwise = |combine: fn(i64, i64) -> Option<i64>| {
        let (a, b) = (rules.vector(0)?, rules.vector(1)?);
        let len = if a.len() == 1 { b.len() } else { a.len() };
        let at =
            |own: &[Number], index: usize| own.get(index.min(own.len().checked_sub(1)?)).copied();
        (0..len).map(|index| Some(at(a, index)?.with(at(b, index)?, combine))).collect()
    };
    match operator.standard() {
        "Shape" => rules.reported_shape(),
        "Identity" | "Reshape" | "Squeeze" | "Unsqueeze" => {
            facts.input(operator, 0).numbers.clone()
        }
        "Cast" if operator.int("to")? == i64::from(element::I64) => {
            facts.input(operator, 0).numbers.clone()
        }
        "Concat" => {
            let pieces = (0..operator.inputs.len()).map(|index| rules.vector(index));
            Some(pieces.collect::<Option<Vec<_>>>()?.concat())
        }
        "Gather" => {
            let data = rules.vector(0)?;
            rules.certain(1)?.into_iter().map(|at| Some(data[position(at, data.len())?])).collect()
        }
        "Slice" => {
            let data = rules.vector(0)?;
            let [(0, range)] = rules.slices(&[Number::certain(data.len() as i64)])?[..] else {
                return None;
            };
            let (start, end) = range?;
            Some(data.get(start.known()? as usize..end.known()? as usize)?.to_vec())
        }
        "Add" => pairwise(i64::checked_add),
        "Sub" => pairwise(i64::checked_sub),
        "Mul" => pairwise(i64::checked_mul),
        "Div" => pairwise(i64::checked_div),
        // With these three PyTorch writes the shape of an `Expand`.
        "Equal" => pairwise(|a, b| Some((a == b).into())),
        "ConstantOfShape" => {
            let value = *operator.attribute("value")?.tensor.as_ref()?.int64s()?.first()?;
            let [length @ 0..=64] = rules.certain(0)?[..] else { return None };
            Some(vec![Number::certain(value); length as usize])
        }
        "Where" => {
            let (conditions, a, b) = (rules.vector(0)?, rules.vector(1)?, rules.vector(2)?);
            let choose = |(condition, (a, b)): (&Number, (&Number, &Number))| {
                (if condition.value != 0 { a } else { b })
                    .with(*condition, |chosen, _| Some(chosen))
            };
            let is_alike = a.len() == conditions.len() && b.len() == conditions.len();
            is_alike.then(|| conditions.iter().zip(a.iter().zip(b)).map(choose).collect())
        }
        _ => None,
    }
}

/// An index that may count from the end.
fn position(index: i64, len: usize) -> Option<usize> {
    let index = if index < 0 { index.checked_add(len as i64)? } else { index };
    usize::try_from(index).ok().filter(|&index| index < len)
}

fn positions(indices: &[i64], len: usize) -> Option<Vec<usize>> {
    indices.iter().map(|&index| position(index, len)).collect()
}

fn product(extents: &[Number]) -> Number {
    extents.iter().fold(ONE, |product, &extent| product.with(extent, i64::checked_mul))
}

fn guesses(shape: &[Number]) -> Shape {
    shape.iter().map(|extent| Number::guess(extent.value)).collect()
}

fn broadcast(a: &[Number], b: &[Number]) -> Shape {
    let from_end =
        |shape: &[Number], back: usize| shape.len().checked_sub(back).map_or(ONE, |at| shape[at]);
    let extent = |back| match (from_end(a, back), from_end(b, back)) {
        (one, other) | (other, one) if one.known() == Some(1) => other,
        (certain, _) | (_, certain) if certain.is_certain => certain,
        (a, b) => Number::guess(a.value.max(b.value)),
    };
    (1..=a.len().max(b.len())).rev().map(extent).collect()
}

/// An axis, and its start and end if those are known and the step is one.
type Slice = (usize, Option<(Number, Number)>);

struct Rules<'a> {
    operator: &'a Operator,
    facts: &'a Facts<'a>,
}

impl<'a> Rules<'a> {
    fn first_output(&self) -> Option<Shape> {
        let (operator, kind) = (self.operator, self.operator.standard());
        match kind {
            "BatchNormalization"
            | "Cast"
            | "CastLike"
            | "DequantizeLinear"
            | "Dropout"
            | "DynamicQuantizeLinear"
            | "IsInf"
            | "IsNaN"
            | "LayerNormalization"
            | "QuantizeLinear"
            | "RMSNormalization" => Some(self.shape(0)?.to_vec()),
            "DepthToSpace" | "Pad" | "Resize" | "SpaceToDepth" | "Tile" | "TopK" | "Upsample" => {
                Some(guesses(self.shape(0)?))
            }
            "GatherElements" => Some(self.shape(1)?.to_vec()),
            "Size" => Some(Vec::new()),
            "Shape" => Some(vec![
                self.reported_shape()
                    .map_or(Number::guess(4), |own| Number::certain(own.len() as i64)),
            ]),
            "Range" => {
                let limit = self.vector(1).and_then(<[_]>::first);
                Some(vec![Number::guess(limit.map_or(128, |limit| limit.value))])
            }
            "ConstantOfShape" => self.as_shape(0),
            "Expand" => Some(broadcast(self.shape(0)?, &self.as_shape(1)?)),
            "MatMul" | "MatMulInteger" => self.mat_mul(),
            "Gemm" => {
                let is_transposed = |name| usize::from(operator.int(name).unwrap_or(0) != 0);
                let rows =
                    self.shape(0).filter(|own| own.len() == 2)?.get(is_transposed("transA"))?;
                Some(vec![*rows, *self.shape(1)?.get(1 - is_transposed("transB"))?])
            }
            "Conv" | "ConvInteger" => self.windows(*self.shape(1)?.first()?),
            "AveragePool" | "LpPool" | "MaxPool" => self.windows(*self.shape(0)?.get(1)?),
            "GlobalAveragePool" | "GlobalLpPool" | "GlobalMaxPool" => {
                let extents = self.shape(0)?.iter().enumerate();
                Some(extents.map(|(axis, &extent)| if axis < 2 { extent } else { ONE }).collect())
            }
            "Gather" => {
                let (data, axis) = (self.shape(0)?, self.axis(0)?);
                Some([&data[..axis], self.shape(1)?, &data[axis + 1..]].concat())
            }
            "Concat" => self.concat(),
            "Flatten" => {
                let (shape, axis) = (self.shape(0)?, operator.int("axis").unwrap_or(1));
                let axis = if axis == shape.len() as i64 {
                    shape.len()
                } else {
                    position(axis, shape.len())?
                };
                Some(vec![product(&shape[..axis]), product(&shape[axis..])])
            }
            "Transpose" => {
                let Some(shape) = self.shape(0) else {
                    return Some(self.of_rank(operator.ints("perm")?.len()));
                };
                match operator.ints("perm") {
                    Some(order) => Some(
                        positions(order, shape.len())?
                            .into_iter()
                            .map(|axis| shape[axis])
                            .collect(),
                    ),
                    None => Some(shape.iter().rev().copied().collect()),
                }
            }
            "Reshape" => self.reshape(),
            "Slice" => self.slice(),
            "Squeeze" => {
                let shape = self.shape(0)?;
                self.drop_axes(
                    &positions(&self.axes()?.filter(|own| !own.is_empty())?, shape.len())?,
                    false,
                )
            }
            "Unsqueeze" => {
                let (shape, axes) = (self.shape(0)?, self.axes()??);
                let (rank, mut rest) = (shape.len() + axes.len(), shape.iter().copied());
                let axes = positions(&axes, rank)?;
                (0..rank)
                    .map(|axis| if axes.contains(&axis) { Some(ONE) } else { rest.next() })
                    .collect()
            }
            "ArgMax" | "ArgMin" => self.drop_axes(&[self.axis(0)?], self.keeps_axes()),
            _ if kind.starts_with("Reduce") => self.reduce(),
            _ if UNARY.contains(&kind) => Some(self.shape(0)?.to_vec()),
            // Before opset 7 broadcasting had other rules.
            _ if self.facts.opset < 7 => None,
            _ if kind == "Where" || ARITHMETIC.contains(&kind) || COMPARISONS.contains(&kind) => (0
                ..operator.inputs.len())
                .try_fold(Vec::new(), |all, index| Some(broadcast(&all, self.shape(index)?))),
            _ => None,
        }
    }

    /// As many elements as the first input has, along the first of `rank` axes.
    fn of_rank(&self, rank: usize) -> Shape {
        let len = self.facts.input(self.operator, 0).len as i64;
        (0..rank).map(|axis| Number::guess(if axis == 0 { len } else { 1 })).collect()
    }

    fn mat_mul(&self) -> Option<Shape> {
        let (a, b) = (self.shape(0)?, self.shape(1)?);
        let batch = |shape: &'a [Number]| &shape[..shape.len().saturating_sub(2)];
        let rows = a.len().checked_sub(2).map(|at| a[at]);
        let columns = b.last().copied().filter(|_| b.len() > 1);
        Some(broadcast(batch(a), batch(b)).into_iter().chain(rows).chain(columns).collect())
    }

    fn windows(&self, channels: Number) -> Option<Shape> {
        let [batch, _, spatial @ ..] = self.shape(0)? else { return None };
        let strides = self.operator.ints("strides").unwrap_or_default();
        let stride = |axis| strides.get(axis).copied().unwrap_or(1).max(1);
        let spatial = spatial
            .iter()
            .zip(0..)
            .map(|(own, axis)| Number::guess((own.value / stride(axis)).max(1)));
        Some([*batch, channels].into_iter().chain(spatial).collect())
    }

    /// The first output has the states of all steps, and the others those of the last.
    fn recurrent(&self, index: usize) -> Option<Shape> {
        let (&[first, second, _], &[directions, _, hidden]) = (self.shape(0)?, self.shape(2)?)
        else {
            return None;
        };
        Some(match (self.operator.int("layout").unwrap_or(0), index) {
            (0, 0) => vec![first, directions, second, hidden],
            (0, _) => vec![directions, second, hidden],
            (_, 0) => vec![first, second, directions, hidden],
            _ => vec![first, directions, hidden],
        })
    }

    fn concat(&self) -> Option<Shape> {
        let (mut shape, axis) = (self.shape(0)?.to_vec(), self.axis(0)?);
        for index in 1..self.operator.inputs.len() {
            let more = self.shape(index).and_then(|other| other.get(axis).copied());
            shape[axis] = shape[axis].with(more.unwrap_or(Number::guess(1)), i64::checked_add);
        }
        Some(shape)
    }

    fn split(&self, index: usize) -> Option<Shape> {
        let (mut shape, axis) = (self.shape(0)?.to_vec(), self.axis(0)?);
        let given = self.operator.ints("split").map(<[_]>::to_vec).or_else(|| self.certain(1));
        let even = Number::guess(shape[axis].value / self.operator.outputs.len() as i64);
        shape[axis] =
            given.and_then(|sizes| sizes.get(index).copied()).map_or(even, Number::certain);
        Some(shape)
    }

    fn reshape(&self) -> Option<Shape> {
        let mut shape = self.as_shape(1)?;
        let (before, len) = (self.shape(0), self.facts.input(self.operator, 0).len);
        let copies_zeros = self.operator.int("allowzero").unwrap_or(0) == 0;
        for (axis, extent) in
            shape.iter_mut().enumerate().filter(|(_, own)| own.value == 0 && copies_zeros)
        {
            let copied =
                before.and_then(|before| before.get(axis).copied()).unwrap_or(Number::guess(1));
            *extent = extent.with(copied, |_, copied| Some(copied));
        }
        // The rest of the elements go to the axis of -1, or to one whose extent is unknown.
        let is_open = |extent: &Number| extent.value < 0;
        let open = shape.iter().position(is_open).or_else(|| self.vector(1).is_none().then_some(0));
        let rest: f64 = shape.iter().map(|extent| extent.value.max(1) as f64).product();
        let is_plain = |extent: &Number| extent.known().is_some_and(|own| own != 0);
        let is_certain = before.is_some_and(|it| it.iter().all(is_plain)) && len < 1e15;
        let is_certain = is_certain && shape.iter().all(is_plain);
        if let Some(extent) = open.and_then(|axis| shape.get_mut(axis)) {
            *extent = Number { value: (len / rest).max(1.0) as i64, is_certain };
        }
        Some(shape)
    }

    fn slice(&self) -> Option<Shape> {
        let mut shape = self.shape(0)?.to_vec();
        let Some(slices) = self.slices(&shape) else { return Some(guesses(&shape)) };
        for (axis, range) in slices {
            let length = |(start, end): (Number, Number)| {
                end.with(start, |end, start| Some((end - start).max(0)))
            };
            shape[axis] = range.map_or(Number::guess(shape[axis].value), length);
        }
        Some(shape)
    }

    /// `None` if even the axes are unknown.
    fn slices(&self, shape: &[Number]) -> Option<Vec<Slice>> {
        let listed = |name, index| match self.operator.ints(name) {
            Some(given) => Some(given.iter().copied().map(Number::certain).collect()),
            None => self.vector(index).map(<[_]>::to_vec),
        };
        let (starts, ends): (Option<Shape>, _) = (listed("starts", 1), listed("ends", 2));
        let axes = match self.operator.ints("axes") {
            Some(axes) => axes.to_vec(),
            None if self.operator.input(3).is_empty() => {
                (0..starts.as_ref()?.len() as i64).collect()
            }
            None => self.certain(3)?,
        };
        let has_unit_steps = self.operator.input(4).is_empty()
            || self.certain(4).is_some_and(|steps| steps.iter().all(|&step| step == 1));
        let slice = |(at, axis): (usize, usize)| {
            let clamp = |bound: &Option<Shape>| {
                let within = |bound: i64, len: i64| {
                    Some((if bound < 0 { bound.checked_add(len)? } else { bound }).min(len).max(0))
                };
                Some(bound.as_ref()?.get(at)?.with(shape[axis], within))
            };
            (axis, clamp(&starts).zip(clamp(&ends)).filter(|_| has_unit_steps))
        };
        Some(positions(&axes, shape.len())?.into_iter().enumerate().map(slice).collect())
    }

    fn reduce(&self) -> Option<Shape> {
        let shape = self.shape(0)?;
        let axes = match self.axes() {
            None => return self.keeps_axes().then(|| guesses(shape)),
            Some(Some(axes)) if !axes.is_empty() => positions(&axes, shape.len())?,
            Some(_) if self.operator.int("noop_with_empty_axes").unwrap_or(0) != 0 => Vec::new(),
            Some(_) => (0..shape.len()).collect(),
        };
        self.drop_axes(&axes, self.keeps_axes())
    }

    fn drop_axes(&self, axes: &[usize], keeps_ones: bool) -> Option<Shape> {
        let extent =
            |(axis, &own)| if axes.contains(&axis) { keeps_ones.then_some(ONE) } else { Some(own) };
        Some(self.shape(0)?.iter().enumerate().filter_map(extent).collect())
    }

    /// What a `Shape` operator returns.
    fn reported_shape(&self) -> Option<Shape> {
        let shape = self.shape(0)?;
        let rank = shape.len() as i64;
        let bound = |name, default| {
            let bound = self.operator.int(name).unwrap_or(default);
            (if bound < 0 { bound.saturating_add(rank) } else { bound }).clamp(0, rank) as usize
        };
        Some(shape.get(bound("start", 0)..bound("end", rank)).unwrap_or_default().to_vec())
    }

    fn shape(&self, index: usize) -> Option<&'a [Number]> {
        self.facts.input(self.operator, index).shape.as_deref()
    }

    /// The elements of an input of rank zero or one.
    fn vector(&self, index: usize) -> Option<&'a [Number]> {
        self.shape(index).filter(|shape| shape.len() <= 1)?;
        self.facts.input(self.operator, index).numbers.as_deref()
    }

    fn certain(&self, index: usize) -> Option<Vec<i64>> {
        self.vector(index)?.iter().map(|number| number.known()).collect()
    }

    /// An input that is a shape, of which only the length may be known.
    fn as_shape(&self, index: usize) -> Option<Shape> {
        let [length] = self.shape(index)? else { return None };
        let unknown =
            vec![Number::guess(1); usize::try_from(length.known()?).ok().filter(|&own| own <= 64)?];
        Some(self.vector(index).map_or(unknown, <[_]>::to_vec))
    }

    fn axis(&self, default: i64) -> Option<usize> {
        position(self.operator.int("axis").unwrap_or(default), self.shape(0)?.len())
    }

    /// From the attribute or the second input. `None` if unknown, and `Some(None)` if left out.
    fn axes(&self) -> Option<Option<Vec<i64>>> {
        match self.operator.ints("axes") {
            Some(axes) => Some(Some(axes.to_vec())),
            None if self.operator.input(1).is_empty() => Some(None),
            None => self.certain(1).map(Some),
        }
    }

    fn keeps_axes(&self) -> bool {
        self.operator.int("keepdims").unwrap_or(1) != 0
    }
}
