//! The operators that run a subgraph. Every pass of a loop can be cancelled.
//!
//! Each is given its own inputs, and after them the values that its subgraphs read from outside.

use anyhow::{Context as _, ensure};

use super::array::{Array, Shape, Type};
use super::context::{Context, TimeSlice};
use super::error::unsupported;
use super::ops::{Node, stack};
use super::program::Program;
use super::value::{Inputs, Kernel, Outputs, Sequence, Value};
use crate::proto::Graph;

/// `compile` makes a program whose inputs are the subgraph's, and then the values from outside.
pub(super) fn build(
    node: &Node<'_>,
    compile: &dyn Fn(&Graph) -> anyhow::Result<Program>,
) -> anyhow::Result<Kernel> {
    let graph = |name| {
        node.attribute(name)
            .and_then(|own| own.graph.as_ref())
            .with_context(|| format!("it has no {name}"))
    };
    let (own, count) = (node.operator.inputs.len(), node.operator.outputs.len());
    match node.operator.standard() {
        "If" => {
            let branches = [compile(graph("else_branch")?)?, compile(graph("then_branch")?)?];
            Ok(Kernel::with_outputs(
                branches[0].outputs.len().min(branches[1].outputs.len()),
                move |cx, mut inputs| {
                    let branch = &branches[usize::from(inputs.array(0)?.to_int()? != 0)];
                    Ok(branch.run(cx, inputs.values(own..inputs.len())?)?.into())
                },
            ))
        }
        "Loop" => {
            let body = Body::new(node, graph("body")?, compile, [1, own.saturating_sub(2)])?;
            Ok(Kernel::with_outputs(body.states + body.collected.len(), move |cx, inputs| {
                body.repeat(cx, inputs, own)
            }))
        }
        "Scan" if node.opset() >= 9 => {
            let scanned = node.count("num_scan_inputs")?;
            let body = Body::new(
                node,
                graph("body")?,
                compile,
                [0, own.checked_sub(scanned).context("it has too few inputs")?],
            )?;
            let [inputs, outputs] = ["input", "output"].map(|side| Directions {
                axes: node.ints(&format!("scan_{side}_axes")).unwrap_or_default(),
                are_reversed: node.ints(&format!("scan_{side}_directions")).unwrap_or_default(),
            });
            Ok(Kernel::with_outputs(body.states + body.collected.len(), move |cx, given| {
                body.scan(cx, given, own, [&inputs, &outputs])
            }))
        }
        "SequenceMap" => {
            let body = Body::new(node, graph("body")?, compile, [0, 0])?;
            Ok(Kernel::with_outputs(body.collected.len().min(count), move |cx, inputs| {
                body.map(cx, inputs, own)
            }))
        }
        _ => unsupported!("at all"),
    }
}

/// The subgraph of a loop. It returns the states for the next pass, and then values that are collected from every pass.
struct Body {
    program: Program,
    states: usize,
    /// The type and shape that the model gives each collected value, for when there is no pass.
    collected: Vec<(Type, Shape)>,
    has_inner_loop: bool,
}

impl Body {
    /// The graph returns `flags` values before its `states`.
    fn new(
        node: &Node<'_>,
        graph: &Graph,
        compile: &dyn Fn(&Graph) -> anyhow::Result<Program>,
        [flags, states]: [usize; 2],
    ) -> anyhow::Result<Self> {
        let facts = node.facts.through(graph);
        let collected = graph
            .outputs
            .get(flags + states..)
            .context("its body has too few outputs")?
            .iter()
            .map(|output| {
                let (fact, declared) = (facts.get(&output.name), output.tensor());
                let element = fact.element.or(declared.map(|own| own.element_type));
                let ty = element
                    .and_then(|element| Type::from_onnx(element.into()).ok())
                    .unwrap_or(Type::F32);
                let extents: Vec<_> = match declared.and_then(|own| own.shape.as_ref()) {
                    Some(shape) => shape.dims.iter().map(|dim| dim.extent).collect(),
                    None => fact.shape.iter().flatten().map(|extent| extent.known()).collect(),
                };
                (
                    ty,
                    extents.into_iter().map(|extent| extent.unwrap_or(0).max(0) as usize).collect(),
                )
            });
        Ok(Self {
            program: compile(graph)?,
            states,
            collected: collected.collect(),
            has_inner_loop: has_loop(graph),
        })
    }

    /// Calls `pass` with each number below `count`, until it returns `false`.
    fn for_each_pass(
        &self,
        cx: Context<'_>,
        count: usize,
        mut pass: impl FnMut(usize) -> anyhow::Result<bool> + Send,
    ) -> anyhow::Result<()> {
        let mut numbers = 0..count;
        let mut next =
            || numbers.next().map_or(Ok(false), |it| cx.check_cancelled().and_then(|()| pass(it)));
        // Many short passes share a time slice. One that has a loop of its own may be of any length.
        if self.has_inner_loop {
            while next()? {}
            return Ok(());
        }
        let mut passes = |slice: TimeSlice| {
            while next()? {
                if slice.is_over() {
                    return Ok(true);
                }
            }
            anyhow::Ok(false)
        };
        while cx.time_slice(&mut passes)? {}
        Ok(())
    }

    fn repeat(
        &self,
        cx: Context<'_>,
        mut inputs: Inputs<'_>,
        own: usize,
    ) -> anyhow::Result<Outputs> {
        ensure!(own >= 2, "it has too few inputs");
        let passes = inputs.optional(0)?.map_or(Ok(i64::MAX), |passes| passes.to_int())?;
        let mut goes_on =
            inputs.optional(1)?.map_or_else(|| Array::scalar(cx, Type::Bool, 1.0), Ok)?;
        let (mut states, outer, mut collected) = (
            inputs.values(2..own)?,
            inputs.values(own..inputs.len())?,
            lists(cx, self.collected.len())?,
        );
        self.for_each_pass(cx, passes.try_into().unwrap_or(0), |pass| {
            if goes_on.to_int()? == 0 {
                return Ok(false);
            }
            let first = [Array::from_slice(cx, &[], &[pass as i64])?, goes_on.clone()];
            let inputs = first.map(Value::Tensor).into_iter().chain(std::mem::take(&mut states));
            states = self.program.run(cx, inputs.chain(outer.iter().cloned()))?;
            goes_on = states.remove(0).into_array()?;
            collect(cx, &mut collected, states.drain(self.states..)).map(|()| true)
        })?;
        self.finish(cx, states, &collected, &Directions::default())
    }

    fn scan(
        &self,
        cx: Context<'_>,
        mut inputs: Inputs<'_>,
        own: usize,
        [reading, writing]: [&Directions; 2],
    ) -> anyhow::Result<Outputs> {
        let (mut states, outer, mut collected) = (
            inputs.values(0..self.states)?,
            inputs.values(own..inputs.len())?,
            lists(cx, self.collected.len())?,
        );
        let mut scanned = Vec::new();
        for (index, input) in (self.states..own).enumerate() {
            let x = inputs.array(input)?;
            let axis = reading.axis(index, &x)?;
            scanned.push(reading.oriented(index, x.moved(axis, 0)));
        }
        let passes = scanned[0].shape()[0];
        ensure!(
            scanned.iter().all(|x| x.shape()[0] == passes),
            "the inputs that it scans differ in length"
        );
        self.for_each_pass(cx, passes, |pass| {
            let slices = scanned.iter().map(|x| Value::Tensor(x.at(0, pass)));
            let inputs = std::mem::take(&mut states).into_iter().chain(slices);
            states = self.program.run(cx, inputs.chain(outer.iter().cloned()))?;
            collect(cx, &mut collected, states.drain(self.states..)).map(|()| true)
        })?;
        self.finish(cx, states, &collected, writing)
    }

    /// Runs on the items at each position of the sequences among its inputs.
    fn map(&self, cx: Context<'_>, mut inputs: Inputs<'_>, own: usize) -> anyhow::Result<Outputs> {
        let (values, mut results) =
            (inputs.values(0..inputs.len())?, lists(cx, self.collected.len())?);
        let Some(Value::Sequence(first)) = values.first() else {
            anyhow::bail!("its first input is not a sequence")
        };
        self.for_each_pass(cx, first.items().len(), |at| {
            let arguments = values.iter().enumerate().map(|(index, value)| match value {
                Value::Sequence(list) if index < own => {
                    list.items().get(at).cloned().map(Value::Tensor)
                }
                whole => Some(whole.clone()),
            });
            let arguments =
                arguments.collect::<Option<Vec<_>>>().context("its sequences differ in length")?;
            collect(cx, &mut results, self.program.run(cx, arguments)?).map(|()| true)
        })?;
        Ok(results.into_iter().map(Value::from).collect())
    }

    /// The last states, and then the values of all passes along a new axis.
    fn finish(
        &self,
        cx: Context<'_>,
        states: Vec<Value>,
        collected: &[Sequence],
        writing: &Directions,
    ) -> anyhow::Result<Outputs> {
        let mut outputs = Outputs::from(states);
        for (index, (values, (ty, shape))) in collected.iter().zip(&self.collected).enumerate() {
            let stacked = match values.items() {
                [] => Array::new(cx, *ty, &[&[0], &shape[..]].concat())?,
                values => cx.threads.run(|| stack(cx, values, 0))?,
            };
            let axis = writing.axis(index, &stacked)?;
            outputs.push(writing.oriented(index, stacked).moved(0, axis).into());
        }
        Ok(outputs)
    }
}

/// Along which axis, and which way, a `Scan` goes through each of its inputs or outputs.
#[derive(Default)]
struct Directions {
    axes: Vec<i64>,
    are_reversed: Vec<i64>,
}

impl Directions {
    fn axis(&self, index: usize, x: &Array) -> anyhow::Result<usize> {
        x.axis(self.axes.get(index).copied().unwrap_or(0))
    }

    /// The first axis of `x` is the one that is scanned.
    fn oriented(&self, index: usize, x: Array) -> Array {
        if self.are_reversed.get(index).is_some_and(|&flag| flag != 0) { x.reversed(0) } else { x }
    }
}

fn has_loop(graph: &Graph) -> bool {
    graph.operators.iter().any(|operator| {
        operator.subgraphs().any(|inner| operator.standard() != "If" || has_loop(inner))
    })
}

fn lists(cx: Context<'_>, count: usize) -> anyhow::Result<Vec<Sequence>> {
    (0..count).map(|_| Sequence::new(cx)).collect()
}

fn collect(
    cx: Context<'_>,
    lists: &mut [Sequence],
    values: impl IntoIterator<Item = Value>,
) -> anyhow::Result<()> {
    let mut pairs = lists.iter_mut().zip(values);
    pairs.try_for_each(|(list, value)| list.push(value.into_array()?.compacted(cx)?))
}
