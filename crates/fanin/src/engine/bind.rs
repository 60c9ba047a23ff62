//! Checks a request against its plan, before the run takes a state.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Loaded, Schedule};
use crate::error::{error, listing};
use crate::graph::{Origin, ValueId};
use crate::signature::Checker;
use crate::{Data, Error, Request, Result, Spec, TensorMut, Type};

pub(super) type Bindings = SmallVec<[(ValueId, Data); 2]>;
type Ids = SmallVec<[ValueId; 8]>;

pub(super) struct Bound {
    pub(super) schedule: Arc<Schedule>,
    /// With the constants, they cover the schedule's sources.
    pub(super) values: Bindings,
    pub(super) buffers: Vec<(ValueId, TensorMut)>,
}

/// Moves the bindings and buffers out of `request`.
pub(super) fn bind(plan: &Loaded, request: &mut Request) -> Result<Bound> {
    let names = &plan.names;
    let mut values = Bindings::with_capacity(request.bindings.len());
    for (selector, data) in request.bindings.drain(..) {
        let value =
            names.resolve(&selector, || format!("binding {} ({})", values.len(), data.ty()))?;
        values.push((value, data));
    }
    sort_unique(plan, &mut values, "is bound twice")?;
    let supplied = check_values(plan, &values)?;

    let mut buffers = Vec::new();
    for (selector, buffer) in request.buffers.drain(..) {
        let value =
            names.resolve(&selector, || format!("the output of buffer {}", buffers.len()))?;
        check_buffer(plan, value, &buffer)?;
        buffers.push((value, buffer));
    }
    sort_unique(plan, &mut buffers, "is given two buffers")?;

    let schedule = if request.outputs.is_empty() && buffers.is_empty() && supplied.is_empty() {
        plan.schedules.default.clone()
    } else {
        let mut outputs: Ids = match request.outputs.as_slice() {
            [] => plan.schedules.default.outputs().into(),
            chosen => chosen
                .iter()
                .zip(0_usize..)
                .map(|(key, n)| names.resolve(key, || format!("requested output {n}")))
                .collect::<Result<_>>()?,
        };
        outputs.extend(buffers.iter().map(|&(value, _)| value));
        outputs.sort_unstable();
        outputs.dedup();
        plan.schedules.get(&plan.graph, &plan.wiring, &outputs, &supplied)
    };

    let is_unbound = |source: &ValueId| {
        matches!(plan.graph.value(*source).origin, Origin::Input)
            && values.binary_search_by_key(source, |&(value, _)| value).is_err()
    };
    if schedule.sources.iter().any(is_unbound) {
        let unbound = schedule.sources.iter().copied().filter(is_unbound);
        let (absent, required): (Vec<_>, _) = unbound.partition(|&id| plan.ports[id].is_optional);
        if !required.is_empty() {
            return Err(missing(plan, required));
        }
        values.extend(absent.into_iter().map(|value| (value, Data::absent())));
    }
    Ok(Bound { schedule, values, buffers })
}

fn sort_unique<T>(plan: &Loaded, items: &mut [(ValueId, T)], problem: &str) -> Result<()> {
    items.sort_unstable_by_key(|&(value, _)| value);
    match items.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        Some(pair) => Err(error!(InvalidInput, "{:?} {problem}", plan.ports[pair[0].0].name)),
        None => Ok(()),
    }
}

/// Returns those of the values that a node would otherwise compute.
fn check_values(plan: &Loaded, values: &Bindings) -> Result<Ids> {
    let mut supplied = Ids::new();
    let mut graph_wide = Checker::default();
    for (value, data) in values {
        let port = &plan.ports[*value];
        match plan.graph.value(*value).origin {
            Origin::Input => {
                graph_wide
                    .check(port, data)
                    .map_err(|wrong| error!(InvalidInput, "input {wrong}"))?;
            }
            Origin::Node(_) => {
                let checked = Checker::default().check(port, data);
                checked.map_err(|wrong| error!(InvalidInput, "value {wrong}"))?;
                supplied.push(*value);
            }
            Origin::Constant(_) => {
                return Err(error!(InvalidInput, "{:?} is a constant, bound at load", port.name));
            }
        }
    }
    Ok(supplied)
}

fn check_buffer(plan: &Loaded, value: ValueId, buffer: &TensorMut) -> Result<()> {
    let (port, dtype) = (&plan.ports[value], buffer.dtype());
    if port.ty.overlaps(&Type::Tensor(Spec::of(dtype))) {
        return Ok(());
    }
    Err(error!(
        InvalidInput,
        "the buffer for {:?} holds {dtype}, but the value is {}", port.name, port.ty
    ))
}

#[cold]
fn missing(plan: &Loaded, inputs: Vec<ValueId>) -> Error {
    if let [only] = inputs[..] {
        let port = &plan.ports[only];
        return error!(InvalidInput, "input {:?} is missing: expected {}", port.name, port.ty);
    }
    let names = listing(inputs.iter().map(|&input| plan.ports[input].name()));
    error!(InvalidInput, "inputs {names} are missing")
}
