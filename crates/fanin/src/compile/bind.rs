//! Checks a request against its plan, before the run takes a state.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{CompiledPlan, Schedule};
use crate::base::{Checker, ValueId, error, listing};
use crate::graph::{Origin, Selector};
use crate::{Data, Error, Request, Result, Spec, TensorMut, Type};

pub(crate) type Bindings = SmallVec<[(ValueId, Data); 2]>;
type Ids = SmallVec<[ValueId; 8]>;

pub(crate) struct Bound {
    /// `None` for the plan's default one.
    pub(crate) own_schedule: Option<Arc<Schedule>>,
    /// With the constants, they cover the schedule's sources.
    pub(crate) values: Bindings,
    pub(crate) buffers: Vec<(ValueId, TensorMut)>,
}

/// Moves the bindings and buffers out of `request`.
pub(crate) fn bind(plan: &CompiledPlan, request: &mut Request) -> Result<Bound> {
    let names = &plan.names;
    let mut values = Bindings::with_capacity(request.bindings.len());
    let inputs = request.bindings.len();
    for (selector, data) in request.bindings.drain(..).chain(request.supplied.drain(..)) {
        let value =
            names.resolve(&selector, || format!("binding {} ({})", values.len(), data.ty()))?;
        if let Selector::Name(name) = &selector
            && values.len() < inputs
            && let Origin::Node(_) = plan.graph.value(value).origin
        {
            return Err(not_an_input(plan, name));
        }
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

    let own_schedule = if request.outputs.is_empty() && buffers.is_empty() && supplied.is_empty() {
        None
    } else {
        let mut outputs: Ids = match request.outputs.as_slice() {
            [] => plan.schedules.default.outputs.values[..].into(),
            chosen => chosen
                .iter()
                .zip(0_usize..)
                .map(|(key, n)| names.resolve(key, || format!("requested output {n}")))
                .collect::<Result<_>>()?,
        };
        outputs.extend(buffers.iter().map(|&(value, _)| value));
        outputs.sort_unstable();
        outputs.dedup();
        Some(plan.schedules.get(&plan.graph, &plan.wiring, &outputs, &supplied))
    };
    let schedule = own_schedule.as_ref().unwrap_or(&plan.schedules.default);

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
    Ok(Bound { own_schedule, values, buffers })
}

fn sort_unique<T>(plan: &CompiledPlan, items: &mut [(ValueId, T)], problem: &str) -> Result<()> {
    items.sort_unstable_by_key(|&(value, _)| value);
    match items.windows(2).find(|pair| pair[0].0 == pair[1].0) {
        Some(pair) => Err(error!(InvalidInput, "{:?} {problem}", plan.ports[pair[0].0].name)),
        None => Ok(()),
    }
}

/// Returns those of the values that a node would otherwise compute.
fn check_values(plan: &CompiledPlan, values: &Bindings) -> Result<Ids> {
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

fn check_buffer(plan: &CompiledPlan, value: ValueId, buffer: &TensorMut) -> Result<()> {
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
fn not_an_input(plan: &CompiledPlan, name: &str) -> Error {
    let (graph, inputs) = (plan.graph.name(), listing(plan.graph.inputs().map(|port| port.name())));
    error!(
        InvalidInput,
        "{name:?} is not an input of graph {graph:?} (inputs: {inputs}); a node computes it, and only \
         `Request::supply` or its handle can replace it"
    )
}

#[cold]
fn missing(plan: &CompiledPlan, inputs: Vec<ValueId>) -> Error {
    if let [only] = inputs[..] {
        let port = &plan.ports[only];
        return error!(InvalidInput, "input {:?} is missing: expected {}", port.name, port.ty);
    }
    let names = listing(inputs.iter().map(|&input| plan.ports[input].name()));
    error!(InvalidInput, "inputs {names} are missing")
}
