//! The shapes that a body's values would have, for a map that has no items to learn them from.

use std::collections::HashMap;

use crate::base::ValueId;
use crate::run::VersionGuard;
use crate::{Dim, Port};

/// Some values' dimensions, which are fixed where they are known.
pub(super) type Shapes = HashMap<ValueId, Vec<Dim>>;

/// Follows the shapes of the body's inputs through the names in its kernels' signatures.
pub(super) fn infer(body: &VersionGuard, mut shapes: Shapes) -> Shapes {
    for (node, wiring) in body.plan.compiled.wiring.iter().enumerate() {
        let Some(signature) = body.signature(node) else { continue };
        let inputs = signature.inputs().iter().zip(wiring.by_port());
        let named: Vec<_> = inputs
            .filter_map(|(port, value)| {
                Some(port.dims().unwrap_or_default().iter().zip(shapes.get(&value?)?.clone()))
            })
            .flatten()
            .filter(|pair| matches!(pair, (Dim::Named(_), Dim::Fixed(_))))
            .collect();
        let resolve =
            |dim| named.iter().find(|(name, _)| *name == dim).map_or(dim, |(_, it)| it).clone();
        for (port, value) in signature.outputs().iter().zip(&wiring.outputs) {
            shapes.extend(value.map(|value| {
                (value, port.dims().unwrap_or_default().iter().map(resolve).collect())
            }));
        }
    }
    shapes
}

/// `port`, with the extents after the first that are in `shape`.
pub(super) fn narrow(port: &Port, shape: Option<&Vec<Dim>>) -> Port {
    match port.ty().spec().zip(shape.filter(|shape| !shape.is_empty())) {
        Some((spec, shape)) => Port::new(port.name(), spec.clone().shape(shape.clone())).of_rows(),
        None => port.clone(),
    }
}
