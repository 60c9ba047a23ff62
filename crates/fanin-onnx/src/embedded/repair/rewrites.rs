//! Exact replacements, in operators that rten gets right.

use std::collections::HashSet;

use super::emit::Emitter;
use super::{suppression, window_axes};
use crate::analysis::Facts;
use crate::embedded::support::advise;
use crate::proto::element::{BOOL, F32, I8, I32, I64, U8};
use crate::proto::{Attribute, Graph, Operator};

/// Emits operators whose last has the result of `operator`, or returns `None` if it is right as it is.
pub(super) fn rewrite(
    operator: &Operator,
    is_rounded: bool,
    facts: &Facts<'_>,
    emit: &mut Emitter<'_>,
) -> Option<String> {
    let (x, fact) = (operator.input(0), facts.input(operator, 0));
    let rank = |index| facts.input(operator, index).shape.as_ref().map(Vec::len);
    let may_be_one = |index| {
        let mut extents = facts.input(operator, index).shape.iter().flatten();
        extents.all(|extent| extent.known().is_none_or(|extent| extent == 1))
    };
    Some(match operator.standard() {
        "ArgMax" | "ArgMin" => arg_extreme(operator, emit),
        "Cast" if operator.int("to") == Some(BOOL.into()) && fact.element != Some(BOOL) => {
            is_nonzero(x, emit)
        }
        "CastLike" if facts.input(operator, 1).element == Some(BOOL) => is_nonzero(x, emit),
        "AveragePool" | "Conv" | "ConvInteger" | "ConvTranspose" | "MaxPool"
            if pads_lower(operator) =>
        {
            mirrored(operator, window_axes(operator, facts).unwrap_or(2), emit)
        }
        "Div" if is_rounded && !matches!(fact.element, Some(I32 | I64)) && may_be_one(1) => {
            exact_quotient(x, operator.input(1), emit)
        }
        "LogSoftmax" | "Softmax" if facts.opset < 13 => old_softmax(operator, rank(0), emit),
        "MatMul" | "MatMulInteger"
            if rank(0) == Some(1) || rank(1).is_none_or(|rank| rank == 1) =>
        {
            vector_product(operator, emit)
        }
        "NonMaxSuppression" => suppression::emit(operator, emit),
        "QuantizeLinear" if rank(1) == Some(0) && fact.element == Some(F32) => {
            let mut operator = operator.clone();
            operator.inputs[0] = exact_quotient(x, operator.input(1), emit);
            operator.inputs[1] = emit.float(1.0);
            emit.add(operator)
        }
        // Of no elements, it gives the least or the greatest integer.
        "ReduceMax" | "ReduceMin" if fact.element == Some(BOOL) => {
            let (reduced, zero) = (emit.add(operator.clone()), emit.int(0));
            emit.op("Greater", &[&reduced, &zero])
        }
        "Sign" => {
            let (is_nonzero, sign) = (is_nonzero(x, emit), emit.add(operator.clone()));
            emit.op("Where", &[&is_nonzero, &sign, x])
        }
        // rten takes the axes to be all, however few the bounds are.
        "Slice"
            if facts.opset >= 10 && operator.input(3).is_empty() && operator.inputs.len() >= 3 =>
        {
            let (zero, one) = (emit.int(0), emit.int(1));
            let count = emit.op("Size", &[operator.input(1)]);
            let mut operator = operator.clone();
            operator.inputs.resize(operator.inputs.len().max(4), String::new());
            operator.inputs[3] = emit.op("Range", &[&zero, &count, &one]);
            emit.add(operator)
        }
        _ => return None,
    })
}

/// rten ignores a recurrent layer's `sequence_lens`. They are often all the full length, so this fails
/// only the call in which one is not.
pub(super) fn guard_lengths(operator: &mut Operator, emit: &mut Emitter<'_>) {
    if !matches!(operator.standard(), "GRU" | "LSTM") || operator.input(4).is_empty() {
        return;
    }
    let (shape, axis) = (emit.op("Shape", &[operator.input(0)]), operator.int("layout"));
    let (axis, nothing) = (emit.int(axis.unwrap_or(0)), emit.ints(&[0]));
    let full = emit.op("Gather", &[&shape, &axis]);
    let shortest = emit.op_with("ReduceMin", &[operator.input(4)], "keepdims", 0);
    let missing = emit.op("Sub", &[&full, &shortest]);
    let name = advise(&format!("{} of sequences of unequal lengths", operator.op_type));
    let zero = emit.add(Operator { name, ..Operator::new("Gather", &[&nothing, &missing], "") });
    let zero = emit.cast(&zero, F32);
    operator.inputs[0] = emit.op("Add", &[operator.input(0), &zero]);
}

/// The values that are rounded as they are, here or perhaps in another part of the model.
pub(super) fn rounded_values(graph: &Graph) -> HashSet<String> {
    const MOVERS: [&str; 12] = [
        "Cast",
        "Concat",
        "Expand",
        "Flatten",
        "Gather",
        "Identity",
        "Reshape",
        "Slice",
        "Split",
        "Squeeze",
        "Transpose",
        "Unsqueeze",
    ];
    let mut rounded: HashSet<_> = graph.outputs.iter().map(|output| output.name.clone()).collect();
    for operator in graph.operators.iter().rev() {
        let passes_on = MOVERS.contains(&operator.standard())
            && operator.results().any(|name| rounded.contains(name));
        if passes_on || rounds(operator) {
            rounded.extend(operator.inputs.iter().cloned());
        }
    }
    rounded
}

/// Whether the last bit of its input can change its output by a whole number.
fn rounds(operator: &Operator) -> bool {
    let is_to_integer =
        operator.int("to").is_some_and(|to| [I8, I32, I64, U8].map(i64::from).contains(&to));
    matches!(operator.standard(), "Ceil" | "Floor" | "Round") || is_to_integer
}

/// rten divides by one number through its reciprocal, so that 41 / 41 is below 1. It does not by two.
fn exact_quotient(x: &str, divisor: &str, emit: &mut Emitter<'_>) -> String {
    let (rough, two, first) = (emit.op("Div", &[x, divisor]), emit.ints(&[2]), emit.int(0));
    let shape = emit.op("Shape", &[&rough]);
    let doubled = emit.concat(&[&two, &shape], 0);
    let divisors = emit.op("Expand", &[divisor, &doubled]);
    let quotients = emit.op("Div", &[x, &divisors]);
    emit.op("Gather", &[&quotients, &first])
}

/// Whether it may have to put an odd element of padding first, which rten puts last.
fn pads_lower(operator: &Operator) -> bool {
    let all = |name, holds: fn(&i64) -> bool| {
        operator.ints(name).is_some_and(|own| own.iter().all(holds))
    };
    let is_even =
        all("strides", |&stride| stride == 1) && all("kernel_shape", |extent| extent % 2 == 1);
    operator.text("auto_pad") == Some("SAME_LOWER") && !is_even
}

/// The same window with its padding last, on the mirror image of the input and the kernel.
fn mirrored(operator: &Operator, axes: usize, emit: &mut Emitter<'_>) -> String {
    let axes: Vec<_> = (2..).take(axes).collect();
    let mut upper = operator.clone().with(Attribute::text("auto_pad", "SAME_UPPER"));
    upper.inputs.iter_mut().take(2).for_each(|input| *input = emit.reverse(input, &axes));
    let output = emit.add(upper);
    emit.reverse(&output, &axes)
}

/// rten casts to bool as to an integer, so 0.5 is false and 2 is neither.
fn is_nonzero(x: &str, emit: &mut Emitter<'_>) -> String {
    let (float, zero) = (emit.cast(x, F32), emit.float(0.0));
    let is_zero = emit.op("Equal", &[&float, &zero]);
    emit.op("Not", &[&is_zero])
}

/// Of equal elements rten picks the last, so for the first it looks at them in reverse.
pub(super) fn arg_extreme(operator: &Operator, emit: &mut Emitter<'_>) -> String {
    let mut last = operator.clone();
    last.attributes.retain(|attribute| attribute.name != "select_last_index");
    if operator.int("select_last_index").unwrap_or(0) != 0 {
        return emit.add(last);
    }
    let (x, axis) = (operator.input(0), operator.int("axis").unwrap_or(0));
    last.inputs = vec![emit.reverse(x, &[axis])];
    let from_end = emit.add(last);
    let (shape, axis, one) = (emit.op("Shape", &[x]), emit.int(axis), emit.int(1));
    let extent = emit.op("Gather", &[&shape, &axis]);
    let greatest = emit.op("Sub", &[&extent, &one]);
    emit.op("Sub", &[&greatest, &from_end])
}

/// Before opset 13 it ran over all axes from `axis` on, and that was 1 by default.
fn old_softmax(operator: &Operator, rank: Option<usize>, emit: &mut Emitter<'_>) -> String {
    let (x, axis) = (operator.input(0), operator.int("axis").unwrap_or(1));
    let mut over_last = operator.clone().with(Attribute::int("axis", -1));
    if axis == -1 || rank.is_some_and(|rank| axis == rank as i64 - 1) {
        return emit.add(over_last);
    }
    over_last.inputs =
        vec![emit.add(Operator::new("Flatten", &[x], "").with(Attribute::int("axis", axis)))];
    let (flat, shape) = (emit.add(over_last), emit.op("Shape", &[x]));
    emit.reshape(&flat, &shape)
}

/// rten may keep the axis that it adds to a vector. The elements are right, so this sets the shape.
fn vector_product(operator: &Operator, emit: &mut Emitter<'_>) -> String {
    let product = emit.add(operator.clone());
    let [a, b, got] =
        [operator.input(0), operator.input(1), &product].map(|x| emit.op("Shape", &[x]));
    let one = emit.int(1);
    let [a_is_vector, b_is_vector] = [&a, &b].map(|shape| {
        let rank = emit.op("Size", &[shape]);
        emit.op("Equal", &[&rank, &one])
    });
    let not_b = emit.op("Not", &[&b_is_vector]);
    let only_a = emit.op("And", &[&a_is_vector, &not_b]);
    let neither = emit.op("Xor", &[&not_b, &only_a]);
    // Each piece of a shape is cut to nothing unless its case applies.
    let pieces = [
        (&b_is_vector, &a, 0, -1),
        (&only_a, &b, 0, -2),
        (&only_a, &b, -1, i64::MAX),
        (&neither, &got, 0, i64::MAX),
    ];
    let pieces = pieces.map(|(applies, shape, from, to)| {
        let [from, to, nothing] = [from, to, 0].map(|bound| emit.ints(&[bound]));
        let to = emit.op("Where", &[applies, &to, &nothing]);
        emit.op("Slice", &[shape, &from, &to])
    });
    let shape = emit.concat(&pieces.each_ref().map(String::as_str), 0);
    emit.reshape(&product, &shape)
}
