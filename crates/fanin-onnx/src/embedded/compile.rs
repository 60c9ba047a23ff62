//! From a model's graph to a program: constants are folded, layers fused, and values given slots.

use std::collections::{HashMap, HashSet};

use anyhow::Context as _;
use smallvec::SmallVec;

use super::context::Context;
use super::error::{in_operator, unsupported};
use super::ops::{self, Node};
use super::program::{Operand, Program, Step};
use super::scope::Scope;
use super::value::{Inputs, Kernel, Value};
use super::{control, fuse};
use crate::analysis::Facts;
use crate::proto::{Attribute, Graph, Operator};

/// A later version of the standard may give an operator another meaning.
const LATEST_OPSET: i64 = 29;

/// What every graph of one model is compiled with.
#[derive(Clone, Copy)]
pub(super) struct Compiler<'a> {
    /// The memory that the model keeps.
    pub(super) cx: Context<'a>,
    /// Without its weights a model cannot run, but shows quickly whether it could.
    pub(super) reads_weights: bool,
}

impl Compiler<'_> {
    /// A program from the values named `inputs` to the graph's outputs. The operators must be in order.
    pub(super) fn graph(
        self,
        graph: &Graph,
        inputs: &[&str],
        facts: &Facts<'_>,
        outer: &Scope<'_>,
    ) -> anyhow::Result<Program> {
        if !graph.sparse_weights.is_empty() {
            unsupported!("with sparse weights");
        }
        let mut scope = Scope::inside(outer);
        graph
            .definitions()
            .chain(inputs.iter().copied())
            .for_each(|name| scope.define_variable(name));
        let weights = graph.weights.iter().filter(|weight| !inputs.contains(&&*weight.name));
        weights.for_each(|weight| scope.define_weight(&weight.name, weight.clone()));

        let mut operators = needed(graph.operators.clone(), graph);
        if self.reads_weights {
            operators.retain(|operator| self.fold(operator, facts, &mut scope).is_none());
            fuse::fuse(&mut operators, graph, &scope, self.cx, facts.opset);
            operators = needed(operators, graph);
        }

        let mut slots =
            Slots { numbers: inputs.iter().copied().zip(0..).collect(), count: inputs.len() };
        let mut steps = Vec::with_capacity(operators.len());
        for operator in &operators {
            let step = self.step(operator, facts, &scope, &mut slots);
            steps.push(step.map_err(|error| in_operator(operator, error))?);
        }
        let outputs = graph.outputs.iter().map(|output| self.operand(&output.name, &scope, &slots));
        let outputs = outputs.collect::<anyhow::Result<_>>()?;
        let mut program =
            Program { input_count: inputs.len(), slot_count: slots.count, steps, outputs };
        mark_last_reads(&mut program);
        Ok(program)
    }

    /// The operator's kernel, and the names of the values to give it. An empty name is an input that it does without.
    pub(super) fn kernel<'o>(
        self,
        operator: &'o Operator,
        facts: &Facts<'_>,
        scope: &Scope<'_>,
    ) -> anyhow::Result<(Kernel, Vec<&'o str>)> {
        if facts.opset > LATEST_OPSET && !operator.standard().is_empty() {
            unsupported!("in opset {}, as it knows those up to {LATEST_OPSET}", facts.opset);
        }
        let (node, mut inputs): (_, Vec<_>) = (
            Node::new(operator, facts, scope, self.cx),
            operator.inputs.iter().map(String::as_str).collect(),
        );
        let kernel = if operator.subgraphs().next().is_some() {
            let mut seen = HashSet::new();
            let captured = operator
                .captures()
                .into_iter()
                .filter(|name| scope.constant(name).is_none() && seen.insert(*name));
            inputs.extend(captured);
            control::build(&node, &|graph| {
                let own = graph.inputs.iter().map(|input| input.name.as_str());
                // A name that this subgraph gives to a value of its own still takes its place among the inputs.
                let own_names: HashSet<_> = graph.definitions().collect();
                let captured = inputs[operator.inputs.len()..]
                    .iter()
                    .map(|&name| if own_names.contains(name) { "" } else { name });
                self.graph(
                    graph,
                    &own.chain(captured).collect::<Vec<_>>(),
                    &facts.through(graph),
                    scope,
                )
            })?
        } else {
            ops::build(&node)?
        };
        node.finish(&kernel)?.into_iter().for_each(|prepared| inputs[prepared] = "");
        Ok((kernel, inputs))
    }

    fn step<'o>(
        self,
        operator: &'o Operator,
        facts: &Facts<'_>,
        scope: &Scope<'_>,
        slots: &mut Slots<'o>,
    ) -> anyhow::Result<Step> {
        let (kernel, inputs) = self.kernel(operator, facts, scope)?;
        let inputs = inputs
            .into_iter()
            .map(|name| self.operand(name, scope, slots))
            .collect::<anyhow::Result<_>>()?;
        let outputs = operator
            .outputs
            .iter()
            .map(|name| (!name.is_empty()).then(|| slots.assign(name)))
            .collect();
        let has_subgraphs = operator.subgraphs().next().is_some();
        Ok(Step { label: operator.to_string(), kernel, has_subgraphs, inputs, outputs })
    }

    fn operand(self, name: &str, scope: &Scope<'_>, slots: &Slots<'_>) -> anyhow::Result<Operand> {
        Ok(match scope.constant(name) {
            _ if name.is_empty() || !self.reads_weights => Operand::Absent,
            Some(constant) => Operand::Constant(constant.array(self.cx)?.into()),
            None => Operand::Shared(
                *slots
                    .numbers
                    .get(name)
                    .with_context(|| format!("nothing computes {name:?} before it is read"))?,
            ),
        })
    }

    /// Computes the operator now if it reads only constants. One that fails is left for the calls, which may never reach it.
    fn fold(self, operator: &Operator, facts: &Facts<'_>, scope: &mut Scope<'_>) -> Option<()> {
        let kind = operator.standard();
        if ops::is_random(kind) || operator.subgraphs().next().is_some() {
            return None;
        }
        let is_constant = |name: &String| name.is_empty() || scope.constant(name).is_some();
        operator.inputs.iter().all(is_constant).then_some(())?;
        if let ("Constant", Some(Attribute { tensor: Some(weight), .. })) =
            (kind, operator.attribute("value"))
        {
            scope.define_weight(operator.results().next()?, weight.clone());
            return Some(());
        }
        if kind == "Identity" {
            let same = scope.constant(operator.input(0))?.clone();
            scope.define_alias(operator.results().next()?, same);
            return Some(());
        }
        let (kernel, inputs) = self.kernel(operator, facts, scope).ok()?;
        let read = |name| {
            scope
                .constant(name)
                .map(|constant| constant.read(self.cx).map(Value::Tensor))
                .transpose()
        };
        let mut arguments =
            inputs.into_iter().map(read).collect::<anyhow::Result<Vec<_>>>().ok()?;
        let results = (kernel.compute)(self.cx, Inputs(&mut arguments)).ok()?;
        let arrays = results
            .into_iter()
            .map(Value::into_array)
            .collect::<anyhow::Result<SmallVec<[_; 1]>>>()
            .ok()?;
        for (name, array) in
            operator.outputs.iter().zip(arrays).filter(|(name, _)| !name.is_empty())
        {
            scope.define_array(name, array);
        }
        Some(())
    }
}

/// The slot of each value that is computed at run time.
struct Slots<'a> {
    numbers: HashMap<&'a str, usize>,
    count: usize,
}

impl<'a> Slots<'a> {
    fn assign(&mut self, name: &'a str) -> usize {
        self.numbers.insert(name, self.count);
        self.count += 1;
        self.count - 1
    }
}

/// The operators that the graph's outputs need, with the outputs that nothing reads left out.
pub(super) fn needed(mut operators: Vec<Operator>, graph: &Graph) -> Vec<Operator> {
    let mut read: HashSet<_> = graph.outputs.iter().map(|output| output.name.clone()).collect();
    for operator in operators.iter_mut().rev() {
        operator.outputs.iter_mut().filter(|name| !read.contains(*name)).for_each(String::clear);
        if operator.results().next().is_some() {
            read.extend(operator.reads().into_iter().map(String::from));
        }
    }
    operators.retain(|operator| operator.results().next().is_some());
    operators
}

fn mark_last_reads(program: &mut Program) {
    let mut is_read_later = vec![false; program.slot_count];
    let operands =
        program.steps.iter_mut().flat_map(|step| &mut step.inputs).chain(&mut program.outputs);
    for operand in operands.rev() {
        if let Operand::Shared(slot) = *operand
            && !std::mem::replace(&mut is_read_later[slot], true)
        {
            *operand = Operand::Last(slot);
        }
    }
}
