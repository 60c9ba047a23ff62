//! Makes each piece a model of its own.

use std::collections::{HashMap, HashSet};

use anyhow::Context;

use super::Part;
use super::cuts::Piece;
use super::layout::{Layout, Needs};
use crate::Model;
use crate::analysis::cost;
use crate::proto::{self, ValueInfo};

pub(super) fn parts(
    whole: &Model,
    layout: &Layout<'_>,
    pieces: Vec<Piece>,
) -> anyhow::Result<Vec<Part>> {
    let graph = layout.proto.main();
    let mut part_of = vec![None; graph.operators.len()];
    for (part, piece) in pieces.iter().enumerate() {
        piece.operators.iter().for_each(|&index| part_of[index] = Some(part));
    }
    let mut crossing = HashSet::new();
    for &index in &layout.line {
        let crosses = |name: &&&str| {
            let source = layout.flow.producer.get(**name).and_then(|&own| part_of[own]);
            source.is_some() && source != part_of[index]
        };
        crossing.extend(layout.flow.reads[index].iter().filter(crosses).copied());
    }
    let mut shell = layout.proto.clone();
    *shell.main_mut() = proto::Graph::default();
    let [given, returned] = [&graph.inputs, &graph.outputs]
        .map(|values| values.iter().map(|own| (&*own.name, own)).collect());
    let assembler = Assembler { layout, given, returned, crossing, shell };

    let count = pieces.len();
    let part = |(number, piece): (usize, Piece)| {
        let (name, proto) =
            (part_name(whole, number), assembler.model(&piece, number, number + 1 == count)?);
        let operators = || piece.operators.iter().map(|&index| layout.operator(index));
        let sent = operators()
            .flat_map(|own| own.results())
            .filter(|own| assembler.crossing.contains(own));
        Ok(Part {
            operators: proto.main().operators.len(),
            cost: operators().map(|operator| cost(operator, &layout.facts)).sum::<f64>() as u64,
            traffic: sent.map(|name| layout.facts.bytes(name)).sum::<f64>() as u64,
            model: Model::new(format!("{} ({name})", whole.label()), whole.path(), proto)?,
            devices: piece.device.into_iter().collect(),
            name,
        })
    };
    pieces.into_iter().enumerate().map(part).collect()
}

struct Assembler<'l, 'a> {
    layout: &'l Layout<'a>,
    /// The model's inputs.
    given: HashMap<&'a str, &'a ValueInfo>,
    /// The model's outputs.
    returned: HashMap<&'a str, &'a ValueInfo>,
    /// Values that one part computes and another reads.
    crossing: HashSet<&'a str>,
    /// The model without its graph's contents.
    shell: proto::Model,
}

impl<'a> Assembler<'_, 'a> {
    fn model(&self, piece: &Piece, number: usize, is_last: bool) -> anyhow::Result<proto::Model> {
        let (layout, whole) = (self.layout, self.layout.proto.main());
        let results = || piece.operators.iter().flat_map(|&index| layout.operator(index).results());
        let mut outputs: Vec<_> = results()
            .filter(|name| self.crossing.contains(name) || self.returned.contains_key(name))
            .collect();
        let mut needs = Needs::new(layout);
        piece.operators.iter().for_each(|&index| needs.add_operator(index));
        // The last part also returns the outputs that no part computes: constants and inputs.
        let is_left =
            |name: &&str| layout.flow.producer.get(name).is_none_or(|&own| layout.is_copied[own]);
        let left: Vec<_> = whole
            .outputs
            .iter()
            .map(|own| &*own.name)
            .filter(|name| is_last && is_left(name))
            .collect();
        needs.add_values(left.clone());
        outputs.extend(&left);

        let mut operators: Vec<_> = piece.operators.iter().chain(&needs.copies).copied().collect();
        operators.sort_unstable();
        let mut known: HashSet<_> =
            operators.iter().flat_map(|&index| layout.operator(index).results()).collect();
        let is_inside =
            |value: &&ValueInfo| known.contains(&*value.name) && !outputs.contains(&&*value.name);
        let intermediates = whole.intermediates.iter().filter(is_inside).cloned().collect();
        // A weight is an input too where the model lists it as one, as old versions of the format must.
        let is_input = |name: &&'a str| {
            let is_listed = || whole.inputs.iter().any(|input| input.name == *name);
            known.insert(name) && (!needs.weights.contains(name) || is_listed())
        };
        let read = operators.iter().flat_map(|&index| &layout.flow.reads[index]).chain(&left);
        let inputs: Vec<_> = read.copied().filter(is_input).collect();

        let has = |weight: &proto::Weight| needs.weights.contains(&*weight.name);
        let declare = |names: Vec<&str>, declared| {
            names
                .into_iter()
                .map(|name| self.declare(name, declared))
                .collect::<anyhow::Result<_>>()
        };
        let mut model = self.shell.clone();
        *model.main_mut() = proto::Graph {
            name: format!("{}_part{number}", whole.name),
            operators: operators.iter().map(|&index| layout.operator(index).clone()).collect(),
            weights: whole.weights.iter().filter(|own| has(own)).cloned().collect(),
            sparse_weights: whole
                .sparse_weights
                .iter()
                .filter(|own| own.values.as_ref().is_some_and(has))
                .cloned()
                .collect(),
            inputs: declare(inputs, &self.given)?,
            outputs: declare(outputs, &self.returned)?,
            intermediates,
            unknown: whole.unknown.clone(),
        };
        Ok(model)
    }

    /// As the model `declared` it, or else as far as it is certain. So the shape of an output, which is a
    /// hint, never becomes that of a later part's input, which is checked.
    fn declare(
        &self,
        name: &str,
        declared: &HashMap<&str, &ValueInfo>,
    ) -> anyhow::Result<ValueInfo> {
        let inferred = || Some(ValueInfo::new(name, &self.layout.facts.spec(name)?));
        let found = declared.get(name).map(|&declared| declared.clone()).or_else(inferred);
        found.with_context(|| {
            format!("the cut crosses {name:?}, which is not a tensor of a known type")
        })
    }
}

/// `partN`, unless the model has a value that the part's own would be named like.
fn part_name(whole: &Model, number: usize) -> String {
    let ports = || whole.signature().inputs().iter().chain(whole.signature().outputs());
    let mut name = format!("part{number}");
    while ports().any(|port| port.name().split('.').next() == Some(&name)) {
        name.push('_');
    }
    name
}
