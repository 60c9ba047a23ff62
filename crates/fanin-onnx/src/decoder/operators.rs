//! A model's decoder operators, prepared outside its engine.
//!
//! An engine would widen or copy their weights. So those are taken out of the model before the engine sees it, and each
//! operator is left with the number under which the engine calls it here.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use fanin::MemoryBudget;

use super::attention::{Attention, Inputs};
use super::matrix::Matrix;
use super::{AttentionShape, Batch, Threads};
use crate::packed_attention::DOMAIN;
use crate::proto::{self, Attribute, Weight};

pub(crate) const LINEAR: &str = "Linear";
pub(crate) const LOOKUP: &str = "Lookup";
pub(crate) const ATTENTION: &str = "PagedAttention";
/// The only attribute that an engine sees.
pub(crate) const NUMBER: &str = "number";

#[derive(Default)]
pub(crate) struct Operators(Vec<Operator>);

pub(crate) enum Operator {
    Linear(Arc<Matrix>),
    Lookup(Arc<Matrix>),
    Attention(Attention),
}

/// The elements of an operator's input.
#[derive(Clone, Copy)]
pub(crate) enum Input<'a> {
    Floats(&'a [f32]),
    Ids(&'a [i64]),
}

pub(crate) fn is_decoders(operator: &proto::Operator) -> bool {
    operator.domain == DOMAIN && [LINEAR, LOOKUP, ATTENTION].contains(&&*operator.op_type)
}

impl Operators {
    /// Their weights are held in `budget`.
    pub(crate) fn take_from(
        graph: &mut proto::Graph,
        budget: &MemoryBudget,
    ) -> anyhow::Result<Self> {
        let weights: HashMap<_, _> = graph.weights.iter().map(|it| (&*it.name, it)).collect();
        let (mut all, mut matrices) = (Vec::new(), HashMap::new());
        for operator in graph.operators.iter_mut().filter(|it| is_decoders(it)) {
            let prepared = match &*operator.op_type {
                ATTENTION => attention(operator).map(Operator::Attention),
                LOOKUP => matrix(operator, &weights, &mut matrices, budget).map(Operator::Lookup),
                _ => matrix(operator, &weights, &mut matrices, budget).map(Operator::Linear),
            };
            operator.attributes = vec![Attribute::int(NUMBER, all.len() as i64)];
            all.push(prepared?);
        }
        if !all.is_empty() {
            graph.drop_unread_weights();
        }
        Ok(Self(all))
    }

    pub(crate) fn get(&self, number: Option<i64>) -> anyhow::Result<&Operator> {
        number.and_then(|it| self.0.get(usize::try_from(it).ok()?)).context("it was not prepared")
    }
}

fn attention(operator: &proto::Operator) -> anyhow::Result<Attention> {
    let count = |name| operator.int(name).and_then(|it| u16::try_from(it).ok()).map(usize::from);
    let [Some(layer), Some(heads @ 1..), Some(key_heads @ 1..), Some(head_width @ 1..)] =
        ["layer", "heads", "key_heads", "head_width"].map(count)
    else {
        bail!("{operator} lacks its layer or its heads")
    };
    let shape = AttentionShape { heads, key_heads, head_width };
    ensure!(heads % key_heads == 0 && head_width % 2 == 0, "{operator} cannot have {shape:?}");
    let epsilon = operator.attribute("epsilon").and_then(|it| it.float).unwrap_or(0.0);
    Ok(Attention { shape, layer, epsilon })
}

/// Takes the weights from the operator's inputs. Operators with the same ones, such as tied embeddings, share a matrix.
fn matrix(
    operator: &mut proto::Operator,
    weights: &HashMap<&str, &Weight>,
    known: &mut HashMap<(Vec<String>, bool), Arc<Matrix>>,
    budget: &MemoryBudget,
) -> anyhow::Result<Arc<Matrix>> {
    let names = operator.inputs.split_off(operator.inputs.len().min(1));
    let key @ (_, is_quantized) = (names, operator.int("quantized") == Some(1));
    if let Some(matrix) = known.get(&key) {
        return Ok(matrix.clone());
    }
    let parts: Option<Vec<_>> = key.0.iter().map(|name| weights.get(&**name).copied()).collect();
    let parts = parts.with_context(|| format!("the weights of {operator} are not constants"))?;
    let matrix = Arc::new(Matrix::read(&parts, is_quantized, budget)?);
    known.insert(key, matrix.clone());
    Ok(matrix)
}

impl Operator {
    /// Its output has this many columns, and a row for each row of its first input.
    pub(crate) fn width(&self) -> usize {
        match self {
            Self::Linear(matrix) => matrix.outputs,
            Self::Lookup(matrix) => matrix.inputs,
            Self::Attention(Attention { shape, .. }) => shape.heads * shape.head_width,
        }
    }

    pub(crate) fn compute(
        &self,
        inputs: &[Input<'_>],
        batch: Option<&Batch>,
        out: &mut [f32],
        threads: &impl Threads,
    ) -> anyhow::Result<()> {
        use Input::{Floats, Ids};
        match (self, inputs) {
            (Self::Linear(matrix), [Floats(x)]) => matrix.multiply(x, out, threads),
            (Self::Lookup(matrix), [Ids(ids)]) => matrix.look_up(ids, out),
            (Self::Attention(attention), [Floats(projections), Floats(rotations), rest @ ..]) => {
                let norms = if let &[Floats(norms)] = rest { Some(norms) } else { None };
                let batch = batch.context("the request has no `Batch` as its context")?;
                attention.compute(Inputs { projections, rotations, norms }, batch, out, threads)
            }
            _ => bail!("its inputs are of the wrong number or type"),
        }
    }
}
