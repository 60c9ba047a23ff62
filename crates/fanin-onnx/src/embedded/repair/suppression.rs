//! `NonMaxSuppression` as a loop. rten's own mixes batches and classes, and is not greedy by score.
//!
//! Each pass picks the best box that is left for every batch and class at once, and strikes out those
//! that overlap it. Scores are `[batch, class, box]`.

use fanin::Spec;

use super::emit::Emitter;
use super::rewrites::arg_extreme;
use crate::proto::{Attribute, Graph, Operator, ValueInfo};

/// Values outside the loop that its body reads.
struct Setting {
    /// For each of the two axes, the boxes' least and greatest coordinate, as `[batch, 1, box]`.
    edges: [[String; 2]; 2],
    areas: String,
    positions: String,
    overlap_limit: String,
}

pub(super) fn emit(operator: &Operator, emit: &mut Emitter<'_>) -> String {
    let scalar = emit.ints(&[]);
    let mut optional = |index, default: fn(&mut Emitter<'_>) -> String| match operator.input(index)
    {
        "" => default(emit),
        given => emit.reshape(given, &scalar),
    };
    let most = optional(2, |emit| emit.int(0));
    let overlap_limit = optional(3, |emit| emit.float(0.0));
    let least_score = optional(4, |emit| emit.float(f32::NEG_INFINITY));

    // One more box, which is never picked, keeps every axis from being empty.
    let (struck, zero, one) = (emit.float(f32::NEG_INFINITY), emit.int(0), emit.int(1));
    let [box_pads, score_pads] =
        [[0, 0, 0, 0, 1, 0], [0, 0, 0, 0, 0, 1]].map(|pads| emit.ints(&pads));
    let boxes = emit.op("Pad", &[operator.input(0), &box_pads]);
    let scores = emit.op("Pad", &[operator.input(1), &score_pads, &struck]);
    let is_candidate = emit.op("Greater", &[&scores, &least_score]);
    let scores = emit.op("Where", &[&is_candidate, &scores, &struck]);

    let edges = [0, 1]
        .map(|axis| edges(&boxes, axis, operator.int("center_point_box").unwrap_or(0) != 0, emit));
    let [height, width] = edges.each_ref().map(|[low, high]| emit.op("Sub", &[high, low]));
    let areas = emit.op("Mul", &[&height, &width]);
    let (shape, two) = (emit.op("Shape", &[&scores]), emit.int(2));
    let count = emit.op("Gather", &[&shape, &two]);
    let positions = emit.op("Range", &[&zero, &count, &one]);

    // At least one pass, so that the loop's outputs have their shape.
    let passes = emit.op("Max", &[&most, &one]);
    let body = body(&Setting { edges, areas, positions, overlap_limit }, Emitter::new(emit.names));
    let outputs = [(); 3].map(|()| emit.names.like("suppression"));
    let looping =
        Operator::new("Loop", &[&passes, &one, &scores], "").with(Attribute::graph("body", body));
    emit.operators.push(Operator { outputs: outputs.to_vec(), ..looping });

    // From `[pass, batch, class, 1]` to `[batch, class, pass, 1]`, the order of the result.
    let [picks, is_real] = [&outputs[1], &outputs[2]].map(|stacked| {
        emit.add(
            Operator::new("Transpose", &[stacked], "").with(Attribute::ints("perm", &[1, 2, 0, 3])),
        )
    });
    let wants_any = emit.op("Greater", &[&most, &zero]);
    let is_real = emit.op("And", &[&is_real, &wants_any]);
    let places = emit.op("NonZero", &[&is_real]);
    let places = emit.op("Transpose", &[&places]);
    let picked = emit.op("GatherND", &[&picks, &places]);
    let [start, end, columns] = [0, 2, 1].map(|number| emit.ints(&[number]));
    let picked = emit.op("Unsqueeze", &[&picked, &columns]);
    let batch_and_class = emit.op("Slice", &[&places, &start, &end, &columns]);
    emit.concat(&[&batch_and_class, &picked], 1)
}

fn edges(boxes: &str, axis: i64, are_centred: bool, emit: &mut Emitter<'_>) -> [String; 2] {
    let classes = emit.ints(&[1]);
    let [first, second] = [axis, axis + 2].map(|coordinate| {
        let coordinate = emit.int(coordinate);
        let column = emit.op_with("Gather", &[boxes, &coordinate], "axis", 2);
        emit.op("Unsqueeze", &[&column, &classes])
    });
    if !are_centred {
        return ["Min", "Max"].map(|extreme| emit.op(extreme, &[&first, &second]));
    }
    let two = emit.float(2.0);
    let half = emit.op("Div", &[&second, &two]);
    ["Sub", "Add"].map(|side| emit.op(side, &[&first, &half]))
}

fn body(setting: &Setting, mut emit: Emitter<'_>) -> Graph {
    let inputs = [(); 3].map(|()| emit.names.like("suppression"));
    let (scores, struck, zero) = (&inputs[2], emit.float(f32::NEG_INFINITY), emit.float(0.0));
    let pick = arg_extreme(
        &Operator::new("ArgMax", &[scores], "").with(Attribute::int("axis", 2)),
        &mut emit,
    );
    let best = emit.op_with("GatherElements", &[scores, &pick], "axis", 2);
    let is_real = emit.op("Greater", &[&best, &struck]);

    let shape = emit.op("Shape", &[scores]);
    let of_pick = |all: &str, emit: &mut Emitter<'_>| {
        let for_each_class = emit.op("Expand", &[all, &shape]);
        emit.op_with("GatherElements", &[&for_each_class, &pick], "axis", 2)
    };
    let [height, width] = setting.edges.each_ref().map(|[low, high]| {
        let (picked_low, picked_high) = (of_pick(low, &mut emit), of_pick(high, &mut emit));
        let (low, high) =
            (emit.op("Max", &[low, &picked_low]), emit.op("Min", &[high, &picked_high]));
        let length = emit.op("Sub", &[&high, &low]);
        emit.op("Max", &[&length, &zero])
    });
    let (shared, picked_area) =
        (emit.op("Mul", &[&height, &width]), of_pick(&setting.areas, &mut emit));
    let both = emit.op("Add", &[&setting.areas, &picked_area]);
    let union = emit.op("Sub", &[&both, &shared]);
    let overlap = emit.op("Div", &[&shared, &union]);
    let overlaps = emit.op("Greater", &[&overlap, &setting.overlap_limit]);
    let is_pick = emit.op("Equal", &[&setting.positions, &pick]);
    let goes = emit.op("Or", &[&overlaps, &is_pick]);
    let left = emit.op("Where", &[&goes, &struck, scores]);

    let best_left = emit.op_with("ReduceMax", &[&left], "keepdims", 0);
    let goes_on = emit.op("Greater", &[&best_left, &struck]);
    let declare = |name: &String| ValueInfo::new(name, &Spec::any());
    Graph {
        inputs: inputs.iter().map(declare).collect(),
        outputs: [goes_on, left, pick, is_real].iter().map(declare).collect(),
        operators: emit.operators,
        ..Graph::default()
    }
}
