//! A model's operators in a line, and what a cut at each point would cost.

use std::collections::{HashMap, HashSet};

use super::strategy::Devices;
use crate::analysis::{Facts, Flow, cost, is_heavy};
use crate::proto::{self, Operator};

pub(super) struct Layout<'a> {
    pub(super) proto: &'a proto::Model,
    pub(super) flow: Flow<'a>,
    pub(super) facts: Facts<'a>,
    /// Operators that depend on no input. Each part gets its own copy of those that it needs.
    pub(super) is_copied: Vec<bool>,
    /// The other operators, in order. A cut at position `p` falls before `line[p]`.
    pub(super) line: Vec<usize>,
    /// One for each position, the ends included.
    pub(super) cuts: Vec<Cut>,
    weights: HashMap<&'a str, u64>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Cut {
    /// Of all operators before it.
    pub(super) cost_before: f64,
    pub(super) bytes: f64,
    /// How many values cross it.
    pub(super) values: i64,
    /// How many of those have no known type, which rules the cut out.
    pub(super) untyped: i64,
    /// How many of those an engine might have fused away.
    pub(super) fusable: i64,
}

impl<'a> Layout<'a> {
    /// The model's operators must be in order.
    pub(super) fn new(proto: &'a proto::Model, devices: &Devices) -> anyhow::Result<Self> {
        let graph = proto.main();
        let flow = Flow::new(graph)?;
        let weights: HashMap<_, _> =
            graph.all_weights().map(|own| (&*own.name, own.bytes())).collect();
        let mut is_copied = vec![false; graph.operators.len()];
        for (index, operator) in graph.operators.iter().enumerate() {
            let is_constant = |name| {
                flow.producer.get(name).map_or(weights.contains_key(name), |&own| is_copied[own])
            };
            is_copied[index] = is_repeatable(operator)
                && devices.all_run(index)
                && flow.reads[index].iter().all(is_constant);
        }
        let line = (0..graph.operators.len()).filter(|&index| !is_copied[index]).collect();
        let facts = Facts::of(proto);
        let mut layout = Self { proto, flow, facts, is_copied, line, cuts: Vec::new(), weights };
        layout.cuts = layout.survey();
        Ok(layout)
    }

    pub(super) fn operator(&self, index: usize) -> &'a Operator {
        &self.proto.main().operators[index]
    }

    /// Each value adds to the cuts from just after its producer to just before its last reader.
    fn survey(&self) -> Vec<Cut> {
        let mut readers: HashMap<&str, (usize, bool)> = HashMap::new();
        for (position, &index) in self.line.iter().enumerate() {
            for name in &self.flow.reads[index] {
                let (last, starts_a_block) = readers.entry(name).or_default();
                *last = position;
                *starts_a_block |= starts_block(self.operator(index));
            }
        }
        let mut changes = vec![Cut::default(); self.line.len() + 1];
        for (position, &index) in self.line.iter().enumerate() {
            let operator = self.operator(index);
            changes[position + 1].cost_before = cost(operator, &self.facts);
            for name in operator.results() {
                let Some(&(last, starts_a_block)) = readers.get(name) else { continue };
                for (at, sign) in [(position + 1, 1), (last + 1, -1)] {
                    changes[at].bytes += sign as f64 * self.facts.bytes(name);
                    changes[at].values += sign;
                    changes[at].untyped += sign * i64::from(self.facts.dtype(name).is_none());
                    changes[at].fusable +=
                        sign * i64::from(!starts_a_block || feeds_block(operator));
                }
            }
        }
        let add = |sum: &mut Cut, change: Cut| {
            sum.cost_before += change.cost_before;
            sum.bytes += change.bytes;
            sum.values += change.values;
            sum.untyped += change.untyped;
            sum.fusable += change.fusable;
            Some(*sum)
        };
        changes.into_iter().scan(Cut::default(), add).collect()
    }
}

/// Two copies of it must give the same result.
fn is_repeatable(operator: &Operator) -> bool {
    let kind = operator.standard();
    !matches!(kind, "" | "Bernoulli" | "Dropout" | "Multinomial")
        && !kind.starts_with("Random")
        && operator.subgraphs().all(|graph| graph.operators.iter().all(is_repeatable))
}

/// Engines fuse a heavy operator with the light ones after it, so its input is the place to cut.
fn starts_block(operator: &Operator) -> bool {
    is_heavy(operator)
        || operator.op_type.ends_with("Pool")
        || operator.op_type == "DynamicQuantizeLinear"
}

/// The exceptions: what engines fold into the heavy operator that follows.
fn feeds_block(operator: &Operator) -> bool {
    let kind = operator.standard();
    kind.contains("uantizeLinear")
        || matches!(kind, "Div" | "Pad" | "Reshape" | "Softmax" | "Transpose")
}

/// What a growing part has pulled in: copied operators, and weights.
pub(super) struct Needs<'l, 'a> {
    layout: &'l Layout<'a>,
    pub(super) copies: HashSet<usize>,
    pub(super) weights: HashSet<&'a str>,
    pub(super) bytes: u64,
}

impl<'l, 'a> Needs<'l, 'a> {
    pub(super) fn new(layout: &'l Layout<'a>) -> Self {
        Self { layout, copies: HashSet::new(), weights: HashSet::new(), bytes: 0 }
    }

    pub(super) fn add_operator(&mut self, index: usize) {
        self.bytes = self.bytes.saturating_add(self.layout.operator(index).weight_bytes());
        self.add_values(self.layout.flow.reads[index].clone());
    }

    pub(super) fn add_values(&mut self, mut names: Vec<&'a str>) {
        let layout = self.layout;
        while let Some(name) = names.pop() {
            let bytes = match (layout.flow.producer.get(name), layout.weights.get(name)) {
                (Some(&index), _) if layout.is_copied[index] && self.copies.insert(index) => {
                    names.extend(&layout.flow.reads[index]);
                    layout.operator(index).weight_bytes()
                }
                (None, Some(&bytes)) if self.weights.insert(name) => bytes,
                _ => 0,
            };
            self.bytes = self.bytes.saturating_add(bytes);
        }
    }
}
