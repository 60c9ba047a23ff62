//! Matches a node's wiring to its kernel's signature.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use smallvec::SmallVec;

use crate::error::{error, listing};
use crate::graph::{Node, NodeOutputs, ValueId};
use crate::{Port, Result, Signature};

/// The value, if any, at each of a kernel's ports.
type ByPort = SmallVec<[Option<ValueId>; 1]>;

/// A node's values in its kernel's order.
pub(super) struct Wiring {
    pub(super) inputs: SmallVec<[ValueId; 2]>,
    /// `None` for an output that the graph does not use.
    pub(super) outputs: ByPort,
    pub(super) done: Option<ValueId>,
}

pub(super) fn wire(
    node: &Node,
    signature: Option<&Signature>,
    ports: &mut [Port],
) -> Result<Wiring> {
    if let Some(signature) = signature {
        check_names("input", signature.inputs())?;
        check_names("output", signature.outputs())?;
    }
    let (inputs, outputs) = match signature {
        Some(signature) => (
            wire_inputs(node, signature.inputs(), ports)?,
            wire_outputs(node, signature.outputs(), ports)?,
        ),
        None if node.inputs.iter().any(|input| input.port.is_some()) => {
            return Err(error!(
                InvalidGraph,
                "inputs are wired by name, but the kernel has no signature"
            ));
        }
        None => (
            node.inputs.iter().map(|input| input.value).collect(),
            node.outputs.values().iter().copied().map(Some).collect(),
        ),
    };
    let done = if let NodeOutputs::Done(value) = node.outputs { Some(value) } else { None };
    Ok(Wiring { inputs, outputs, done })
}

fn check_names(side: &str, ports: &[Port]) -> Result<()> {
    let mut seen = HashSet::new();
    match ports.iter().map(Port::name).find(|name| name.is_empty() || !seen.insert(*name)) {
        Some("") => Err(error!(InvalidGraph, "the kernel has an {side} with an empty name")),
        Some(name) => Err(error!(InvalidGraph, "the kernel has two {side}s named {name:?}")),
        None => Ok(()),
    }
}

fn wire_inputs(node: &Node, declared: &[Port], ports: &[Port]) -> Result<SmallVec<[ValueId; 2]>> {
    let wired: ByPort = if node.inputs.iter().any(|input| input.port.is_some()) {
        let named =
            node.inputs.iter().filter_map(|input| Some((input.port.as_ref()?, input.value)));
        match_names("input", named, declared)?
    } else if node.inputs.len() == declared.len() {
        node.inputs.iter().map(|input| Some(input.value)).collect()
    } else {
        let (expected, got, names) = (declared.len(), node.inputs.len(), names(declared));
        return Err(error!(InvalidGraph, "expected {expected} inputs ({names}), got {got}"));
    };

    let check = |(port, value): (&Port, Option<ValueId>)| {
        let value =
            value.ok_or_else(|| error!(InvalidGraph, "input {:?} is not wired", port.name))?;
        let given = &ports[value];
        if !port.ty.overlaps(&given.ty) {
            return Err(error!(
                InvalidGraph,
                "input {:?}: expected {}, but {:?} is {}", port.name, port.ty, given.name, given.ty
            ));
        }
        Ok(value)
    };
    declared.iter().zip(wired).map(check).collect()
}

fn wire_outputs(node: &Node, declared: &[Port], ports: &mut [Port]) -> Result<ByPort> {
    let wired = match &node.outputs {
        NodeOutputs::Only(value) if declared.len() == 1 => SmallVec::from([Some(*value)]),
        NodeOutputs::Only(_) => {
            let (count, names) = (declared.len(), names(declared));
            return Err(error!(
                InvalidGraph,
                "expected a kernel with 1 output, got one with {count} ({names}); choose with `outputs`"
            ));
        }
        NodeOutputs::Named { ports, values } => {
            match_names("output", ports.iter().zip(values.iter().copied()), declared)?
        }
        NodeOutputs::Done(_) => SmallVec::from_elem(None, declared.len()),
    };

    for (port, value) in declared.iter().zip(&wired) {
        let Some(value) = value else { continue };
        let ty = &mut ports[*value].ty;
        if !ty.overlaps(&port.ty) {
            let Port { name, ty: returned } = port;
            return Err(error!(
                InvalidGraph,
                "output {name:?}: expected {ty}, but the kernel returns {returned}"
            ));
        }
        *ty = port.ty.clone();
    }
    Ok(wired)
}

/// Puts each named value at the position of its port.
fn match_names<'a>(
    side: &str,
    named: impl Iterator<Item = (&'a Arc<str>, ValueId)>,
    declared: &[Port],
) -> Result<ByPort> {
    let positions: HashMap<&str, usize> = declared.iter().map(Port::name).zip(0..).collect();
    let mut wired = ByPort::from_elem(None, declared.len());
    for (name, value) in named {
        let position = *positions.get(&**name).ok_or_else(|| {
            error!(InvalidGraph, "the kernel has no {side} {name:?} ({side}s: {})", names(declared))
        })?;
        if wired[position].replace(value).is_some() {
            return Err(error!(InvalidGraph, "{side} {name:?} is wired twice"));
        }
    }
    Ok(wired)
}

fn names(ports: &[Port]) -> String {
    listing(ports.iter().map(Port::name))
}
