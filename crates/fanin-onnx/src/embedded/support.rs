//! Which operators the embedded device runs.

use std::collections::HashSet;
use std::sync::Arc;

use rten::ThreadPool;

use super::Embedded;
use super::arena::Arena;
use super::compile::Compiler;
use super::context::Context;
use super::error::in_operator;
use super::scope::Scope;
use crate::analysis::Facts;
use crate::proto::Operator;
use crate::support::Sealed;
use crate::{Model, Support};

/// An operator is refused if its kernel cannot be built.
impl Sealed for Embedded {}

impl Support for Embedded {
    fn refusals(&self, model: &Model) -> Vec<Option<String>> {
        let (graph, facts) = (model.proto().main(), Facts::of(model.proto()));
        let returned = graph.outputs.iter().map(|output| output.name.as_str());
        let read: HashSet<_> =
            graph.operators.iter().flat_map(Operator::reads).chain(returned).collect();
        let (arena, threads) = (Arena::default(), Arc::new(ThreadPool::with_num_threads(1)));
        let compiler = Compiler {
            cx: Context {
                arena: &arena,
                threads: &threads,
                is_cancelled: &|| false,
                seeded_draws: &0.into(),
                decoder: None,
            },
            reads_weights: false,
        };
        let refusal = |operator: &Operator| {
            let mut operator = operator.clone();
            operator
                .outputs
                .iter_mut()
                .filter(|name| !read.contains(name.as_str()))
                .for_each(String::clear);
            let error = compiler.kernel(&operator, &facts, &Scope::default()).err()?;
            Some(in_operator(&operator, error).to_string())
        };
        threads.run(|| graph.operators.iter().map(refusal).collect())
    }
}
