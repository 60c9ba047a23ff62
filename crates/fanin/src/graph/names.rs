use std::collections::HashMap;
use std::sync::Arc;

use super::{Selector, ValueId};
use crate::error::{error, listing};
use crate::{Error, Result};

/// What a graph's values are called. Outputs keep this, and not the graph with its constants.
#[derive(Debug)]
pub(crate) struct Names {
    /// Tells this graph's handles from another's.
    pub(super) graph_id: u64,
    pub(super) graph: Arc<str>,
    /// Each value's own name.
    pub(super) values: Vec<Arc<str>>,
    /// Those, and the names of the outputs.
    pub(super) ids: HashMap<Arc<str>, ValueId>,
    pub(super) inputs: Vec<ValueId>,
    pub(super) outputs: Vec<(Arc<str>, ValueId)>,
}

impl Names {
    pub(crate) fn of(&self, value: ValueId) -> &str {
        &self.values[value]
    }

    /// `role` describes a handle that turns out to be another graph's, as it has no name here.
    #[inline]
    pub(crate) fn resolve(
        &self,
        selector: &Selector<'_>,
        role: impl FnOnce() -> String,
    ) -> Result<ValueId> {
        match selector {
            Selector::Handle { graph, value } if *graph == self.graph_id => Ok(*value),
            Selector::Name(name) => {
                self.ids.get(&**name).copied().ok_or_else(|| self.unknown(name))
            }
            Selector::Handle { .. } => Err(error!(
                InvalidInput,
                "{} is a value of another graph than {:?}",
                role(),
                self.graph
            )),
        }
    }

    #[cold]
    fn unknown(&self, name: &str) -> Error {
        error!(
            InvalidInput,
            "graph {:?} has no value {name:?} (inputs: {}; outputs: {})",
            self.graph,
            listing(self.inputs.iter().map(|&input| self.of(input))),
            listing(self.outputs.iter().map(|(name, _)| &**name)),
        )
    }
}
