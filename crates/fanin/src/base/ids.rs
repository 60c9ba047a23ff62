use std::fmt;

/// An index into a graph's nodes, which stand in dependency order.
pub(crate) type NodeId = usize;
/// An index into a graph's values.
pub(crate) type ValueId = usize;

/// A label for a run, carried by its span, its calls, its outputs and its error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RunId(u64);

impl From<u64> for RunId {
    fn from(id: u64) -> Self {
        Self(id)
    }
}

impl From<RunId> for u64 {
    fn from(id: RunId) -> Self {
        id.0
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
