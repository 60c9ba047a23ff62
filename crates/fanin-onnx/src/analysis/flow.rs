//! Which operator needs which.

use std::collections::{HashMap, HashSet};

use anyhow::{bail, ensure};

use crate::proto::Graph;

pub(crate) struct Flow<'a> {
    /// The index of the operator that computes each value.
    pub(crate) producer: HashMap<&'a str, usize>,
    /// For each operator, its inputs and what its subgraphs capture.
    pub(crate) reads: Vec<Vec<&'a str>>,
    /// The operators that the outputs need, each just before its first reader, which keeps few values
    /// alive at once.
    pub(crate) order: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Visit {
    New,
    Open,
    Done,
}

impl<'a> Flow<'a> {
    /// # Errors
    /// For a cycle, or a value that is computed twice or never.
    pub(crate) fn new(graph: &'a Graph) -> anyhow::Result<Self> {
        Self::resolve(graph, false)
    }

    /// As [`Flow::new`], but a value that it does not compute is taken to come from outside.
    pub(crate) fn of_subgraph(graph: &'a Graph) -> anyhow::Result<Self> {
        Self::resolve(graph, true)
    }

    fn resolve(graph: &'a Graph, is_nested: bool) -> anyhow::Result<Self> {
        let mut producer = HashMap::new();
        let inputs = graph.inputs.iter().map(|input| input.name.as_str());
        let given: HashSet<_> = inputs.chain(graph.all_weights().map(|own| &*own.name)).collect();
        for (index, operator) in graph.operators.iter().enumerate() {
            for name in operator.results() {
                let is_new = producer.insert(name, index).is_none() && !given.contains(name);
                ensure!(is_new, "two values are named {name:?}");
            }
        }
        let reads = graph.operators.iter().map(|operator| operator.reads()).collect();
        let mut flow = Self { producer, reads, order: Vec::new() };

        let mut visits = vec![Visit::New; graph.operators.len()];
        // Values to resolve, each with the operator to finish once that is done. Not recursive, as a
        // chain can be as long as the model.
        let mut stack: Vec<_> =
            graph.outputs.iter().rev().map(|own| Step::Need(&own.name)).collect();
        while let Some(step) = stack.pop() {
            let name = match step {
                Step::Need(name) => name,
                Step::Finish(index) => {
                    visits[index] = Visit::Done;
                    flow.order.push(index);
                    continue;
                }
            };
            let Some(&index) = flow.producer.get(name) else {
                ensure!(is_nested || given.contains(name), "nothing computes the value {name:?}");
                continue;
            };
            match visits[index] {
                Visit::Done => {}
                Visit::Open => {
                    bail!("its operators form a cycle, through {}", graph.operators[index])
                }
                Visit::New => {
                    visits[index] = Visit::Open;
                    stack.push(Step::Finish(index));
                    stack.extend(flow.reads[index].iter().rev().map(|name| Step::Need(name)));
                }
            }
        }
        Ok(flow)
    }

    /// The operators that compute what `operator` reads.
    pub(crate) fn parents(&self, operator: usize) -> impl Iterator<Item = usize> {
        self.reads[operator].iter().filter_map(|name| self.producer.get(name).copied())
    }
}

enum Step<'a> {
    Need(&'a str),
    Finish(usize),
}
