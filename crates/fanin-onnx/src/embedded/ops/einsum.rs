//! `Einsum`, as sums and matrix products.

use anyhow::{Context as _, ensure};

use super::matmul::matmul;
use super::node::Node;
use super::reduce::sum;
use crate::embedded::array::{Array, Shape, broadcast_shapes};
use crate::embedded::context::Context;
use crate::embedded::value::Kernel;

/// Names an axis: by its letter, or within the ellipsis by how far it is from the end of that.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Hidden(isize),
    Letter(char),
}

pub(super) fn build(kind: &str, node: &Node<'_>) -> anyhow::Result<Option<Kernel>> {
    if kind != "Einsum" {
        return Ok(None);
    }
    let equation: String =
        node.text("equation").context("it has no equation")?.split_whitespace().collect();
    Ok(Some(Kernel::new(move |cx, mut inputs| einsum(cx, &equation, inputs.all()?))))
}

/// `hidden` is how many axes an ellipsis stands for.
fn labels(term: &str, hidden: usize) -> Vec<Label> {
    let (before, after, hidden) =
        term.split_once("...").map_or((term, "", 0), |(before, after)| (before, after, hidden));
    let hidden = (-(hidden as isize)..0).map(Label::Hidden);
    before
        .chars()
        .map(Label::Letter)
        .chain(hidden)
        .chain(after.chars().map(Label::Letter))
        .collect()
}

fn einsum(cx: Context<'_>, equation: &str, operands: Vec<Array>) -> anyhow::Result<Array> {
    let (terms, result) =
        equation.split_once("->").map_or((equation, None), |(terms, result)| (terms, Some(result)));
    ensure!(
        terms.split(',').count() == operands.len(),
        "{equation:?} is not for {} inputs",
        operands.len()
    );
    let mut labelled = Vec::new();
    for (term, x) in terms.split(',').zip(operands) {
        let labels = labels(term, x.rank().saturating_sub(labels(term, 0).len()));
        ensure!(labels.len() == x.rank(), "{term:?} does not fit {x}");
        labelled.push((labels, x));
    }
    let mut all: Vec<_> = labelled.iter().flat_map(|(labels, _)| labels).copied().collect();
    all.sort_unstable();
    let is_hidden = |label: &Label| matches!(label, Label::Hidden(_));
    let unique: Vec<_> = all
        .chunk_by(Label::eq)
        .filter(|same| same.len() == 1 || is_hidden(&same[0]))
        .map(|same| same[0])
        .collect();
    all.dedup();
    let result = result.map_or(unique, |result| {
        labels(result, all.iter().filter(|label| is_hidden(label)).count())
    });

    // From here on every operand has all the axes: the result's, and then those that are summed.
    let order: Vec<_> =
        result.iter().chain(all.iter().filter(|label| !result.contains(label))).copied().collect();
    ensure!(
        order.len() == all.len(),
        "the result of {equation:?} has a letter twice, or one that no input has"
    );
    let aligned = labelled
        .into_iter()
        .map(|(labels, x)| align(x, labels, &order))
        .collect::<anyhow::Result<Vec<_>>>()?;
    let summed_after = |index: usize| -> Shape {
        (result.len()..order.len())
            .filter(|&axis| aligned[index + 1..].iter().all(|later| later.shape()[axis] == 1))
            .collect()
    };
    let mut product = sum(cx, aligned[0].clone(), &summed_after(0))?;
    for (index, next) in aligned.iter().enumerate().skip(1) {
        product = contract(cx, product, next.clone(), &summed_after(index))?;
    }
    Ok((result.len()..order.len()).rev().fold(product, Array::squeezed))
}

/// Gives `x` an axis for each label of `order`. A label that it has twice means the diagonal.
fn align(mut x: Array, mut labels: Vec<Label>, order: &[Label]) -> anyhow::Result<Array> {
    for (axis, wanted) in order.iter().enumerate() {
        let Some(first) = labels.iter().position(|label| label == wanted) else {
            labels.insert(axis, *wanted);
            x = x.unsqueezed(axis);
            continue;
        };
        while let Some(again) =
            labels.iter().rposition(|label| label == wanted).filter(|&again| again != first)
        {
            ensure!(
                x.shape()[first] == x.shape()[again],
                "{x} has no diagonal along axes {first} and {again}"
            );
            labels.remove(again);
            x = x.diagonal(first, again);
        }
        labels[axis..=first].rotate_right(1);
        x = x.moved(first, axis);
    }
    Ok(x)
}

/// The product of two arrays of equal rank, summed over `summed`, as one batch of matrix products.
fn contract(cx: Context<'_>, a: Array, b: Array, summed: &[usize]) -> anyhow::Result<Array> {
    let only_in = |other: &Array| {
        summed.iter().copied().filter(|&axis| other.shape()[axis] == 1).collect::<Shape>()
    };
    let (of_a, of_b) = (only_in(&b), only_in(&a));
    let (a, b) = (sum(cx, a, &of_a)?, sum(cx, b, &of_b)?);
    let shape = broadcast_shapes(a.shape(), b.shape())?;
    let [mut batch, mut rows, mut depth, mut columns] = [(); 4].map(|()| Shape::new());
    for axis in 0..shape.len() {
        let group = match (a.shape()[axis], b.shape()[axis]) {
            _ if summed.contains(&axis) => &mut depth,
            (_, 1) => &mut rows,
            (1, _) => &mut columns,
            _ => &mut batch,
        };
        group.push(axis);
    }
    let size = |axes: &[usize]| axes.iter().map(|&axis| shape[axis]).product();
    let matrices = |x: Array, [outer, down, across, absent]: [&[usize]; 4]| {
        x.permuted(&[outer, down, across, absent].concat())
            .reshaped(cx, &[size(outer), size(down), size(across)])
    };
    let product = matmul(
        cx,
        matrices(a, [&batch, &rows, &depth, &columns])?,
        matrices(b, [&batch, &depth, &columns, &rows])?,
    )?;

    let order = [&batch[..], &rows, &columns, &depth].concat();
    let extents: Shape =
        order.iter().map(|axis| if depth.contains(axis) { 1 } else { shape[*axis] }).collect();
    let mut inverse: Shape = (0..order.len()).collect();
    inverse.sort_unstable_by_key(|&at| order[at]);
    Ok(product.reshaped(cx, &extents)?.permuted(&inverse))
}
