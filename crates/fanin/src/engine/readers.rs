//! Who depends on each node, for devices that order their own work.

use super::wire::Wiring;
use crate::Graph;
use crate::graph::{Origin, ValueId};

#[derive(Clone, Copy, Default)]
pub(crate) struct Readers {
    /// Nodes, and the caller.
    pub(crate) count: u32,
    /// Whether something counts on the node's work having ended without reading its result.
    pub(crate) awaits_end: bool,
}

pub(super) fn note_readers(graph: &Graph, wiring: &mut [Wiring]) {
    let producers = |values: &mut dyn Iterator<Item = ValueId>| {
        let producer = |value| match graph.value(value).origin {
            Origin::Node(node) => Some(node),
            Origin::Input | Origin::Constant(_) => None,
        };
        let mut nodes: smallvec::SmallVec<[_; 4]> = values.filter_map(producer).collect();
        nodes.sort_unstable();
        nodes.dedup();
        nodes
    };
    for (id, node) in graph.nodes().iter().enumerate() {
        wiring[id].readers.awaits_end = wiring[id].done.is_some() || node.program.is_in_order();
        for parent in producers(&mut node.inputs.iter().map(|input| input.value)) {
            wiring[parent].readers.count += 1;
            // A merge passes its value on unread, perhaps to a node that only waits for it.
            wiring[parent].readers.awaits_end |= node.is_merge();
        }
        for parent in producers(&mut node.after.iter().copied()) {
            wiring[parent].readers.awaits_end = true;
        }
    }
    for parent in producers(&mut graph.output_ids()) {
        wiring[parent].readers.count += 1;
    }
}
