//! Keeps declared shapes from the engines that would believe them.

use crate::proto;

/// Drops what `graph` declares about the shapes of the values that it computes, which an engine would
/// check or fold into constants.
pub(crate) fn forget(graph: &mut proto::Graph) {
    forget_shapes(&mut graph.outputs);
    forget_inner(graph);
}

/// Drops the names of the inputs' dimensions. Exports reuse one for unequal extents, and an optimiser that
/// takes those to be equal gives a tensor the buffer of a smaller one.
#[cfg(feature = "ort")]
pub(crate) fn forget_names(graph: &mut proto::Graph) {
    let shapes = graph.inputs.iter_mut().filter_map(|input| input.shape_mut()?.as_mut());
    shapes.flat_map(|shape| &mut shape.dims).for_each(|dim| dim.name = None);
}

fn forget_inner(graph: &mut proto::Graph) {
    forget_shapes(&mut graph.intermediates);
    for operator in &mut graph.operators {
        let (is_if, is_loop) = (operator.standard() == "If", operator.standard() == "Loop");
        for body in operator.subgraphs_mut() {
            if is_if {
                forget_shapes(&mut body.outputs);
            } else if is_loop && let [_turn, _condition, carried @ ..] = &mut body.inputs[..] {
                // The other shapes have a meaning: they give the ranks of the counter and the condition,
                // and the shapes of the scan outputs if there is no turn.
                forget_shapes(body.outputs.iter_mut().skip(1).take(carried.len()));
                forget_shapes(carried);
            }
            forget_inner(body);
        }
    }
}

fn forget_shapes<'a>(values: impl IntoIterator<Item = &'a mut proto::ValueInfo>) {
    values.into_iter().filter_map(proto::ValueInfo::shape_mut).for_each(|shape| *shape = None);
}
