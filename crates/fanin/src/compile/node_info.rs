//! What calls are told about their node's place in the graph.

use smallvec::SmallVec;

use super::wire::Wiring;
use crate::Graph;
use crate::base::{NodeId, ValueId};
use crate::graph::{Node, Origin};
use crate::kernel::NodeInfo;

/// If calls are timed for refusal, the end of every one is awaited.
pub(super) fn describe_nodes(
    graph: &Graph,
    wiring: &[Wiring],
    refuses_early: bool,
) -> Vec<NodeInfo> {
    let describe = |(node, wiring): (&Node, &Wiring)| {
        let is_constant = |value| matches!(graph.value(value).origin, Origin::Constant(_));
        NodeInfo {
            name: node.name.clone(),
            constant_inputs: wiring
                .by_port()
                .enumerate()
                .filter(|(_, value)| value.is_some_and(is_constant))
                .map(|(port, _)| port)
                .collect(),
            reader_count: 0,
            end_is_awaited: refuses_early
                || wiring.done.is_some()
                || node.is_optional
                || node.program.is_in_order(),
        }
    };
    let mut infos: Vec<_> = graph.nodes().iter().zip(wiring).map(describe).collect();
    for node in graph.nodes() {
        for parent in producers(graph, node.inputs.iter().map(|input| input.value)) {
            infos[parent].reader_count += 1;
            // A merge passes its value on unread, perhaps to a node that only waits for it.
            infos[parent].end_is_awaited |= node.is_merge();
        }
        for parent in producers(graph, node.after.iter().copied()) {
            infos[parent].end_is_awaited = true;
        }
    }
    for parent in producers(graph, graph.output_ids()) {
        infos[parent].reader_count += 1;
    }
    infos
}

fn producers(graph: &Graph, values: impl Iterator<Item = ValueId>) -> SmallVec<[NodeId; 4]> {
    let producer =
        |value| if let Origin::Node(node) = graph.value(value).origin { Some(node) } else { None };
    let mut nodes: SmallVec<_> = values.filter_map(producer).collect();
    nodes.sort_unstable();
    nodes.dedup();
    nodes
}
