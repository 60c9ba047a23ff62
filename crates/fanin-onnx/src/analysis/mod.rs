//! What can be worked out about a model without running it.

mod cost;
mod elements;
mod facts;
mod flow;
mod functions;
mod shapes;

use std::collections::HashSet;

pub(crate) use cost::{cost, is_heavy};
pub(crate) use facts::Facts;
pub(crate) use flow::Flow;
pub(crate) use functions::inline_functions;

use crate::proto::{Graph, Model, Operator};

/// Visits the operators of the graph, its subgraphs and the local functions.
pub(crate) fn for_each_operator(model: &mut Model, visit: &mut impl FnMut(&mut Operator)) {
    fn descend(operators: &mut [Operator], visit: &mut impl FnMut(&mut Operator)) {
        for operator in operators {
            visit(operator);
            operator.subgraphs_mut().for_each(|graph| descend(&mut graph.operators, visit));
        }
    }
    descend(&mut model.main_mut().operators, visit);
    model.functions.iter_mut().for_each(|function| descend(&mut function.operators, visit));
}

/// Makes names that nothing in a model has yet.
pub(crate) struct FreshNames(HashSet<String>);

impl FreshNames {
    pub(crate) fn new(graph: &Graph) -> Self {
        let (mut names, mut graphs) = (HashSet::new(), vec![graph]);
        while let Some(graph) = graphs.pop() {
            names.extend(graph.definitions().map(String::from));
            graphs.extend(graph.operators.iter().flat_map(Operator::subgraphs));
        }
        Self(names)
    }

    pub(crate) fn like(&mut self, stem: &str) -> String {
        let candidates = (self.0.len()..).map(|number| format!("{stem}_{number}"));
        let name = { candidates }
            .find(|name| !self.0.contains(name))
            .expect("there are more numbers than names");
        self.0.insert(name.clone());
        name
    }
}
