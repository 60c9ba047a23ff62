//! Replaces calls of a model's local functions with their bodies.

use std::collections::HashMap;

use anyhow::{Context, ensure};

use super::{Flow, FreshNames};
use crate::proto::{Attribute, Function, Graph, Model, Operator};

/// Of calls and subgraphs together. A function that calls itself ends here.
const DEEPEST: usize = 64;
/// Functions that each call the next twice double the size at every level.
const MOST_OPERATORS: usize = 1 << 20;

/// Also puts the operators in the order of their [`Flow`], and drops those that no output needs.
pub(crate) fn inline_functions(model: &mut Model) -> anyhow::Result<()> {
    let functions = std::mem::take(&mut model.functions);
    for opset in functions.iter().flat_map(|function| &function.opsets) {
        if model.opsets.iter().all(|known| known.domain() != opset.domain()) {
            model.opsets.push(opset.clone());
        }
    }
    let graph = model.main_mut();
    if !functions.is_empty() {
        let by_name = functions.iter().map(|own| ([&*own.domain, &own.name, &own.overload], own));
        let mut inliner =
            Inliner { functions: by_name.collect(), names: FreshNames::new(graph), count: 0 };
        graph.operators = inliner.expand(std::mem::take(&mut graph.operators), 0)?;
    }
    let order = Flow::new(graph)?.order;
    reorder(graph, order)
}

/// Subgraphs get the order of their own flow.
fn reorder(graph: &mut Graph, order: Vec<usize>) -> anyhow::Result<()> {
    graph.operators =
        order.into_iter().map(|index| std::mem::take(&mut graph.operators[index])).collect();
    for subgraph in graph.operators.iter_mut().flat_map(Operator::subgraphs_mut) {
        let order = Flow::of_subgraph(subgraph)?.order;
        reorder(subgraph, order)?;
    }
    Ok(())
}

struct Inliner<'a> {
    functions: HashMap<[&'a str; 3], &'a Function>,
    names: FreshNames,
    count: usize,
}

impl Inliner<'_> {
    fn expand(&mut self, operators: Vec<Operator>, depth: usize) -> anyhow::Result<Vec<Operator>> {
        ensure!(
            depth <= DEEPEST,
            "its local functions call themselves, or nest over {DEEPEST} deep"
        );
        let mut expanded = Vec::new();
        for mut operator in operators {
            self.count += 1;
            ensure!(
                self.count <= MOST_OPERATORS,
                "its local functions expand to over {MOST_OPERATORS} operators"
            );
            let key = [&*operator.domain, &operator.op_type, &operator.overload];
            if let Some(&function) = self.functions.get(&key) {
                let body = self.instantiate(function, &operator)?;
                expanded.extend(self.expand(body, depth + 1)?);
                continue;
            }
            for graph in operator.subgraphs_mut() {
                graph.operators = self.expand(std::mem::take(&mut graph.operators), depth + 1)?;
            }
            expanded.push(operator);
        }
        Ok(expanded)
    }

    fn instantiate(
        &mut self,
        function: &Function,
        call: &Operator,
    ) -> anyhow::Result<Vec<Operator>> {
        let arguments = function.inputs.iter().enumerate();
        let mut renamed: HashMap<_, _> =
            arguments.map(|(index, name)| (name.clone(), call.input(index).to_owned())).collect();
        renamed.insert(String::new(), String::new());
        // An output that is an input, or an earlier output, needs a copy.
        let mut copies = Vec::new();
        for (index, result) in call.outputs.iter().enumerate().filter(|(_, name)| !name.is_empty())
        {
            let own = function.outputs.get(index);
            let own = own.with_context(|| format!("{call} has more outputs than its function"))?;
            match renamed.get(own) {
                Some(source) => copies.push(Operator::new("Identity", &[source], result)),
                None => _ = renamed.insert(own.clone(), result.clone()),
            }
        }
        let mut body = function.operators.clone();
        let mut scope = Scope { function, call, renamed, names: &mut self.names };
        body.iter_mut().for_each(|operator| scope.adapt(operator));
        body.extend(copies);
        Ok(body)
    }
}

/// One call's view of a function's names and attributes.
struct Scope<'a> {
    function: &'a Function,
    call: &'a Operator,
    renamed: HashMap<String, String>,
    names: &'a mut FreshNames,
}

impl Scope<'_> {
    fn adapt(&mut self, operator: &mut Operator) {
        operator.name.clear();
        operator.inputs.iter_mut().chain(&mut operator.outputs).for_each(|name| self.rename(name));
        // Before the references are filled in, as a graph from the caller uses the caller's names.
        operator.subgraphs_mut().for_each(|graph| self.adapt_graph(graph));
        let attributes = std::mem::take(&mut operator.attributes).into_iter();
        operator.attributes = attributes.filter_map(|attribute| self.resolve(attribute)).collect();
    }

    fn adapt_graph(&mut self, graph: &mut Graph) {
        let values =
            graph.inputs.iter_mut().chain(&mut graph.outputs).chain(&mut graph.intermediates);
        values.for_each(|value| self.rename(&mut value.name));
        let sparse = graph.sparse_weights.iter_mut().filter_map(|weight| weight.values.as_mut());
        graph.weights.iter_mut().chain(sparse).for_each(|weight| self.rename(&mut weight.name));
        graph.operators.iter_mut().for_each(|operator| self.adapt(operator));
    }

    fn rename(&mut self, name: &mut String) {
        let fresh = |own: &String| self.names.like(&format!("{}/{own}", self.function.name));
        *name = self.renamed.entry(std::mem::take(name)).or_insert_with_key(fresh).clone();
    }

    /// `None` for a reference to an attribute that has no value, which leaves it unset.
    fn resolve(&self, attribute: Attribute) -> Option<Attribute> {
        if attribute.reference.is_empty() {
            return Some(attribute);
        }
        let mut known = self.call.attributes.iter().chain(&self.function.defaults);
        let value = known.find(|known| known.name == attribute.reference)?;
        Some(Attribute { name: attribute.name, ..value.clone() })
    }
}
