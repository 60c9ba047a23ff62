//! Keeps products of 8-bit integers from saturating.
//!
//! On x86 processors without VNNI, ONNX Runtime's fastest kernel for `u8` times `i8` overflows. Its
//! precise mode avoids that by making the weights unsigned, but fails on a weight or a zero point that
//! two operators share.

use std::collections::{HashMap, HashSet};

use crate::proto::{Graph, element};

pub(super) fn fails_on_shared_weights(error: &anyhow::Error) -> bool {
    error.to_string().contains("Attempt to replace the existing tensor")
}

/// Gives each reader of an `i8` weight a copy of its own.
pub(super) fn unshare_weights(graph: &mut Graph) {
    let signed = graph.weights.iter().filter(|weight| weight.element_type == element::I8);
    let signed: HashMap<_, _> = signed.map(|weight| (weight.name.as_str(), weight)).collect();
    let (mut read, mut copies) = (HashSet::new(), Vec::new());
    for operator in &mut graph.operators {
        for input in &mut operator.inputs {
            if let Some(&weight) = signed.get(input.as_str())
                && !read.insert(input.clone())
            {
                *input = format!("{input}/fanin:copy{}", copies.len());
                copies.push_mut(weight.clone()).name.clone_from(input);
            }
        }
        operator.subgraphs_mut().for_each(unshare_weights);
    }
    graph.weights.extend(copies);
}
