//! A model in the form that tract accepts.

use fanin::{DType, Signature, Spec};
use prost::Message;
use tract::prelude::{Model as Typed, *};

use super::convert::datum_type;
use crate::proto::{Attribute, Graph, Operator, ValueInfo, element};
use crate::{Model, hints, signature};

pub(super) fn translate(model: &Model) -> anyhow::Result<Typed> {
    model.check_standard()?;
    let signature = model.signature();
    for port in signature.inputs().iter().chain(signature.outputs()) {
        datum_type(port)?;
    }
    let mut proto = model.flattened()?;
    let graph = proto.main_mut();
    signature::forget_placeholders(graph);
    rename_free_extents(graph);
    // tract refuses a model unless it can prove what is declared.
    hints::forget(graph);
    evaluate_formulas(graph, signature)?;
    proto.weights_mut().into_iter().try_for_each(|weight| weight.inline())?;
    let options = OnnxOptions { ignore_value_info: true, ..OnnxOptions::default() };
    tract::onnx()?.load_buffer_with_options(&proto.encode_to_vec(), options)?.into_model()
}

/// tract parses names as arithmetic, and needs one for every free extent. Those without one are
/// independent.
fn rename_free_extents(graph: &mut Graph) {
    let shapes = graph.inputs.iter_mut().filter_map(|value| value.shape_mut()?.as_mut());
    let mut names = Vec::new();
    for dim in shapes.flat_map(|shape| &mut shape.dims) {
        dim.extent.take_if(|extent| *extent < 0);
        let name = dim.name.take();
        if dim.extent.is_none() {
            let known = names.iter().position(|earlier| name.is_some() && *earlier == name);
            dim.name = Some(format!("n{}", known.unwrap_or(names.len())));
            names.push(name);
        }
    }
}

/// An `i64` output that comes from a shape stays a formula until it is cast to another type.
fn evaluate_formulas(graph: &mut Graph, signature: &Signature) -> anyhow::Result<()> {
    for (value, port) in graph.outputs.iter_mut().zip(signature.outputs()) {
        if datum_type(port)? == DatumType::I64 {
            let name = format!("{}/fanin:evaluated", value.name);
            let cast = Operator::new("Cast", &[&value.name], &name);
            let to = element::number(Some(DType::U64));
            graph.operators.push(cast.with(Attribute::int("to", to.into())));
            *value = ValueInfo::new(&name, &Spec::of(DType::U64));
        }
    }
    Ok(())
}
