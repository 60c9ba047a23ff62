//! Running one operator as a model of its own in rten, which offers most of its operators no other way.

use std::panic::{AssertUnwindSafe, catch_unwind};

use fanin::Spec;
use prost::Message;
use rten::{ModelOptions, NodeId, RunOptions, Value, ValueOrView, ValueView};
use rten_tensor::{Layout, TensorView};

use super::node::Node;
use crate::embedded::array::{Array, Stored, Type};
use crate::embedded::context::Context;
use crate::embedded::error::unsupported;
use crate::proto::{self, Operator, Opset, ValueInfo};

pub(super) struct Delegate {
    model: rten::Model,
    /// One for each of the operator's inputs, unless rten is not given it.
    inputs: Vec<Option<NodeId>>,
    outputs: Vec<NodeId>,
}

impl Delegate {
    /// The node's operator with its first `outputs` outputs, and without the inputs and attributes that the
    /// caller sees to.
    pub(super) fn load(
        node: &Node<'_>,
        outputs: usize,
        own_inputs: &[usize],
        own_attributes: &[&str],
    ) -> anyhow::Result<Self> {
        let is_given = |index| node.has_input(index) && !own_inputs.contains(&index);
        let name = |index| if is_given(index) { format!("input {index}") } else { String::new() };
        let count = (0..node.operator.inputs.len())
            .rfind(|&index| is_given(index))
            .map_or(0, |last| last + 1);
        let mut operator = Operator {
            inputs: (0..count).map(name).collect(),
            outputs: (0..outputs).map(|index| format!("output {index}")).collect(),
            ..node.operator.clone()
        };
        // rten refuses any that it does not know.
        operator.attributes.retain(|own| {
            node.attribute(&own.name).is_some() && !own_attributes.contains(&&*own.name)
        });

        let declare = |names: &[String]| {
            names
                .iter()
                .filter(|name| !name.is_empty())
                .map(|name| ValueInfo::new(name, &Spec::any()))
                .collect()
        };
        let opset = |domain: &str, version| Opset {
            domain: Some(domain.into()),
            version,
            ..Opset::default()
        };
        let graph = proto::Graph {
            inputs: declare(&operator.inputs),
            outputs: declare(&operator.outputs),
            operators: vec![operator.clone()],
            ..Default::default()
        };
        let opsets = vec![opset("", node.opset()), opset("com.microsoft", 1)];
        let file = proto::Model { ir_version: 8, graph: Some(graph), opsets, ..Default::default() }
            .encode_to_vec();
        let model =
            by_rten(|| Ok(ModelOptions::with_all_ops().enable_optimization(false).load(file)?))?;
        let inputs = operator
            .inputs
            .iter()
            .map(|name| model.find_node(name).filter(|_| !name.is_empty()))
            .collect();
        Ok(Self { outputs: model.output_ids().to_vec(), model, inputs })
    }

    /// `floats` bounds how many elements rten allocates. Its floats come back as the type of the first input.
    pub(super) fn run(
        &self,
        cx: Context<'_>,
        inputs: &[Option<Array>],
        floats: f64,
    ) -> anyhow::Result<Vec<Array>> {
        let mut given = Vec::new();
        for (&id, input) in self.inputs.iter().zip(inputs) {
            if let (Some(id), Some(input)) = (id, input) {
                given.push((id, narrowed(cx, input.clone())?));
            }
        }
        let ty = given.first().map_or(Type::F32, |(_, first)| first.ty());
        let views = given
            .iter()
            .map(|(id, input)| Ok((*id, value_view(input)?)))
            .collect::<anyhow::Result<_>>()?;
        let charge = cx.arena.charge((floats * size_of::<f32>() as f64) as u64)?;
        let options = RunOptions::default().with_thread_pool(Some(cx.threads.clone()));
        let results = by_rten(|| Ok(self.model.run(views, &self.outputs, Some(options))?))?;
        drop(charge);
        let adopt = |result| match result {
            Value::FloatTensor(tensor) => {
                let shape = tensor.shape().to_vec();
                Array::from_vec(cx, &shape, tensor.into_data())?.converted_to(cx, ty)
            }
            other => unsupported!("with a result of type {}", other.dtype()),
        };
        results.into_iter().map(adopt).collect()
    }
}

/// Any failure of rten is taken for a form that it lacks, as it does not tell those from bad input.
pub(super) fn by_rten<T>(work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(result)) => Ok(result),
        Ok(Err(cause)) => unsupported!("in this form ({cause})"),
        Err(_) => unsupported!("in this form"),
    }
}

/// `x` must be contiguous.
pub(super) fn view<T: Stored>(x: &Array) -> anyhow::Result<TensorView<'_, T>> {
    Ok(TensorView::from_data(x.shape(), x.elements()?))
}

/// Contiguous, and with indices and flags as the `i32`s that rten takes.
fn narrowed(cx: Context<'_>, x: Array) -> anyhow::Result<Array> {
    let x = x.contiguous(cx)?;
    if x.ty() == Type::I64 && x.elements::<i64>()?.iter().any(|&wide| i32::try_from(wide).is_err())
    {
        unsupported!("with integers beyond 32 bits");
    }
    if matches!(x.ty(), Type::I64 | Type::Bool) { x.converted_to(cx, Type::I32) } else { Ok(x) }
}

fn value_view(x: &Array) -> anyhow::Result<ValueOrView<'_>> {
    let view = match x.ty() {
        Type::I32 => ValueView::Int32Tensor(view(x)?),
        Type::I8 => ValueView::Int8Tensor(view(x)?),
        Type::U8 => ValueView::UInt8Tensor(view(x)?),
        _ => ValueView::FloatTensor(view(x)?),
    };
    Ok(view.into())
}
