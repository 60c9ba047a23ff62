use std::collections::HashMap;
use std::sync::Arc;

use super::{Selector, ValueId};
use crate::base::{error, listing};
use crate::{Error, Result};

/// How many replaced graphs' handles a plan still understands, beside those of its first.
const REMEMBERED: usize = 16;

/// What a graph's values are called. Outputs keep this, and not the graph with its constants.
#[derive(Clone, Debug)]
pub(crate) struct Names {
    /// Tells this graph's handles from another's.
    pub(super) graph_id: u64,
    pub(crate) graph: Arc<str>,
    /// Each value's own name.
    pub(super) values: Vec<Arc<str>>,
    /// Those, and the names of the outputs.
    pub(super) ids: HashMap<Arc<str>, ValueId>,
    pub(super) inputs: Vec<ValueId>,
    pub(super) channels: Vec<ValueId>,
    pub(super) outputs: Vec<(Arc<str>, ValueId)>,
    /// The graphs that this one has replaced in a plan, oldest first.
    pub(super) earlier: Vec<Arc<Names>>,
}

impl Names {
    pub(crate) fn of(&self, value: ValueId) -> &str {
        &self.values[value]
    }

    /// The name that a value keeps when its graph is replaced: that of the output, if it is one.
    pub(crate) fn lasting_name(&self, value: ValueId) -> &str {
        let as_output = self.outputs.iter().find(|(_, output)| *output == value);
        as_output.filter(|_| !self.inputs.contains(&value)).map_or(self.of(value), |(name, _)| name)
    }

    pub(crate) fn handle(&self, value: ValueId) -> Selector<'static> {
        Selector::Handle { graph: self.graph_id, value }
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
            Selector::Handle { graph, value } => self.translate(*graph, *value, role),
        }
    }

    /// These names, for a plan that has had `previous` until now.
    pub(crate) fn succeeding(&self, previous: &Self) -> Self {
        let mut earlier = previous.earlier.clone();
        if earlier.len() > REMEMBERED {
            earlier.remove(1);
        }
        earlier.push(Arc::new(Self { earlier: Vec::new(), ..previous.clone() }));
        Self { earlier, ..self.clone() }
    }

    /// Finds a replaced graph's value by its name.
    #[cold]
    fn translate(
        &self,
        graph: u64,
        value: ValueId,
        role: impl FnOnce() -> String,
    ) -> Result<ValueId> {
        let Some(old) = self.earlier.iter().find(|old| old.graph_id == graph) else {
            let (role, graph) = (role(), &self.graph);
            return Err(error!(InvalidInput, "{role} is a value of another graph than {graph:?}"));
        };
        let name = old.lasting_name(value);
        self.ids.get(name).copied().ok_or_else(|| self.unknown(name))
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
