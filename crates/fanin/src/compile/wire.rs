//! Matches a node's wiring to its kernel's signature.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use smallvec::SmallVec;

use super::guard::{Guard, Role};
use crate::base::{ValueId, error, listing};
use crate::graph::{Node, NodeInput, NodeOutputs};
use crate::{Port, Result, Signature, Spec, Type};

/// The value, if any, at each of a kernel's ports.
type ByPort = SmallVec<[Option<ValueId>; 1]>;

/// A node's values in its kernel's order.
pub(crate) struct Wiring {
    /// The kernel's wired inputs, and then any values that only the guard reads.
    pub(crate) inputs: SmallVec<[ValueId; 2]>,
    /// Values that it only waits for, and that are never absent.
    pub(crate) after: Vec<ValueId>,
    /// `None` if the inputs go to the kernel as they come.
    pub(crate) guard: Option<Box<Guard>>,
    /// Whether a run may succeed without its work.
    pub(crate) may_skip: bool,
    /// `None` for an output that the graph does not use.
    pub(crate) outputs: ByPort,
    pub(crate) done: Option<ValueId>,
}

impl Wiring {
    /// The values that the node gives.
    pub(crate) fn results(&self) -> impl Iterator<Item = ValueId> {
        self.outputs.iter().flatten().chain(&self.done).copied()
    }

    /// The value at each of the kernel's inputs.
    pub(crate) fn by_port(&self) -> impl Iterator<Item = Option<ValueId>> {
        let mut values =
            ByPort::from_elem(None, self.guard.as_ref().map_or(self.inputs.len(), |it| it.ports));
        for (index, &value) in self.inputs.iter().enumerate() {
            match self.guard.as_ref().map(|guard| guard.roles[index]) {
                None => values[index] = Some(value),
                Some(Role::Input { port, .. }) => values[port] = Some(value),
                Some(Role::Condition(_) | Role::Order) => {}
            }
        }
        values.into_iter()
    }
}

/// Also marks in `ports` which of the node's outputs may be absent.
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
            node.inputs.iter().map(|input| Some(input.value)).collect(),
            node.outputs.values().iter().copied().map(Some).collect(),
        ),
    };
    let done = if let NodeOutputs::Done(value) = node.outputs { Some(value) } else { None };
    let is_optional = |port: usize| match signature {
        Some(signature) => signature.inputs()[port].is_optional,
        None => node.inputs[port].is_optional,
    };

    let wired = inputs.iter().enumerate().filter_map(|(port, value)| {
        Some(((*value)?, Role::Input { port, is_optional: is_optional(port) }))
    });
    let (guarded, after): (Vec<_>, _) = node.after.iter().partition(|&&id| ports[id].is_optional);
    let conditions = node.conditions.iter().map(|&(id, expected)| (id, Role::Condition(expected)));
    let edges: Vec<_> =
        wired.chain(conditions).chain(guarded.into_iter().map(|id| (id, Role::Order))).collect();
    node.conditions.iter().try_for_each(|&(value, _)| check_condition(&ports[value]))?;

    let may_be_absent = |&(value, _): &(ValueId, Role)| ports[value].is_optional;
    let is_required =
        |(_, role): &&(_, Role)| !matches!(role, Role::Input { is_optional: true, .. });
    let may_skip =
        !node.conditions.is_empty() || edges.iter().filter(is_required).any(may_be_absent);
    let needs_guard = may_skip || inputs.contains(&None) || edges.iter().any(may_be_absent);
    let (needs_guard, may_skip) = (needs_guard && !node.is_race(), may_skip || node.is_optional);
    if may_skip || node.is_merge() && edges.iter().all(may_be_absent) {
        outputs.iter().flatten().chain(&done).for_each(|&value| ports[value].is_optional = true);
    }

    let (values, roles) = edges.into_iter().unzip();
    let guard = needs_guard.then(|| Box::new(Guard { roles, ports: inputs.len() }));
    Ok(Wiring { inputs: values, after, guard, may_skip, outputs, done })
}

fn check_condition(Port { name, ty, .. }: &Port) -> Result<()> {
    if *ty == Type::of::<bool>() || ty.overlaps(&Spec::bool().into()) {
        return Ok(());
    }
    Err(error!(InvalidGraph, "condition {name:?}: expected one bool, but it is {ty}"))
}

fn check_names(side: &str, ports: &[Port]) -> Result<()> {
    let mut seen = HashSet::new();
    match ports.iter().map(Port::name).find(|name| name.is_empty() || !seen.insert(*name)) {
        Some("") => Err(error!(InvalidGraph, "the kernel has an {side} with an empty name")),
        Some(name) => Err(error!(InvalidGraph, "the kernel has two {side}s named {name:?}")),
        None => Ok(()),
    }
}

fn wire_inputs(node: &Node, declared: &[Port], ports: &[Port]) -> Result<ByPort> {
    let left_out = declared.get(node.inputs.len()..);
    let wired: ByPort = if node.inputs.iter().any(|input| input.port.is_some()) {
        let named =
            node.inputs.iter().filter_map(|input| Some((input.port.as_ref()?, input.value)));
        match_names("input", named, declared)?
    } else if left_out.is_some_and(|ports| ports.iter().all(Port::is_optional)) {
        check_order(node, declared, ports)?;
        (0..declared.len()).map(|index| Some(node.inputs.get(index)?.value)).collect()
    } else {
        let (expected, got, names) = (declared.len(), node.inputs.len(), names(declared));
        return Err(error!(InvalidGraph, "expected {expected} inputs ({names}), got {got}"));
    };
    let is_insisted_on =
        |(input, port): &(&NodeInput, &Port)| input.is_optional && !port.is_optional;
    if let Some((_, port)) = node.inputs.iter().zip(declared).find(is_insisted_on) {
        let name = &port.name;
        return Err(error!(
            InvalidGraph,
            "input {name:?} is wired as optional, but the kernel needs it"
        ));
    }

    let check = |(port, value): (&Port, Option<ValueId>)| {
        let value = match value {
            Some(value) => value,
            None if port.is_optional => return Ok(None),
            None => return Err(error!(InvalidGraph, "input {:?} is not wired", port.name)),
        };
        let given = &ports[value];
        if !port.overlaps(given) {
            return Err(error!(
                InvalidGraph,
                "input {:?}: expected {}, but {:?} is {}", port.name, port.ty, given.name, given.ty
            ));
        }
        Ok(Some(value))
    };
    declared.iter().zip(wired).map(check).collect()
}

/// Refuses wiring by position in which values that are named like ports have changed places, as nothing else would
/// show that. One value alone may well have the name of another port.
fn check_order(node: &Node, declared: &[Port], ports: &[Port]) -> Result<()> {
    let positions: HashMap<&str, usize> = declared.iter().map(Port::name).zip(0..).collect();
    let value = |index: usize| Some(ports[node.inputs.get(index)?.value].name());
    // A node's output is called `node.output`, and a port's own name may have dots too.
    let named_like = |index: usize| {
        let name = value(index)?;
        let mut endings =
            [name].into_iter().chain(name.match_indices('.').map(|(at, _)| &name[at + 1..]));
        endings.find_map(|ending| positions.get(ending).copied()).filter(|&port| port != index)
    };
    let mut visited_from = vec![None; declared.len()];
    for start in 0..declared.len() {
        let mut index = Some(start);
        while let Some(at) = index.filter(|&at| visited_from[at].is_none()) {
            (visited_from[at], index) = (Some(start), named_like(at));
        }
        if let Some(first) = index.filter(|&at| visited_from[at] == Some(start)) {
            let second = named_like(first).expect("it is in a circle");
            let wired = |index| {
                format!("{:?} to {:?}", value(index).unwrap_or_default(), declared[index].name)
            };
            return Err(error!(
                InvalidGraph,
                "its inputs look swapped: by position it wires {}, and {}; wire them by name, with `named_input` \
                 or, in a pipeline file, with a table as `inputs`",
                wired(first),
                wired(second)
            ));
        }
    }
    Ok(())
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
        let own = &mut ports[*value];
        if !own.overlaps(port) {
            let (Port { name, ty: returned, .. }, ty) = (port, &own.ty);
            return Err(error!(
                InvalidGraph,
                "output {name:?}: expected {ty}, but the kernel returns {returned}"
            ));
        }
        *own = port.named(own.name.clone());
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
