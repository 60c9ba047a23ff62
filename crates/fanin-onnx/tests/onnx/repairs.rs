//! Forms that rten gets wrong, with the values that the ONNX specification gives.

use fanin::{Spec, Tensor};
use fanin_onnx::test::ModelBuilder;

use crate::support::*;

/// Runs a model that has all but its input `x` and its output `y`.
async fn assert_gives(model: ModelBuilder, x: impl Into<Tensor>, y: impl Into<Tensor>) {
    let (x, y) = (x.into(), y.into());
    let declared = model.input("x", Spec::from(&x)).output("y", Spec::of(y.dtype()));
    assert_close(&apply(&load(declared).await, x).await.unwrap(), &y);
}

fn on_x(operator: &str) -> ModelBuilder {
    ModelBuilder::new().operator(operator, ["x"], "y")
}

#[tokio::test]
async fn of_equal_extremes_the_first_is_picked_unless_the_last_is_asked_for() {
    let x = [3.0_f32, 1.0, 3.0, 1.0];
    assert_gives(on_x("ArgMax"), x, [0_i64]).await;
    assert_gives(on_x("ArgMin"), x, [1_i64]).await;
    assert_gives(on_x("ArgMax").int("select_last_index", 1), x, [2_i64]).await;
}

#[tokio::test]
async fn anything_but_zero_casts_to_true() {
    let not = ModelBuilder::new().operator("Cast", ["x"], "t").int("to", 9);
    let not = not.operator("Not", ["t"], "y");
    assert_gives(not.clone(), [0.0_f32, 0.5, -2.0], [true, false, false]).await;
    assert_gives(not, [0_i64, 2, -1], [true, false, false]).await;
}

#[tokio::test]
async fn the_sign_of_zero_is_zero() {
    assert_gives(on_x("Sign"), [-3.0_f32, 0.0, 2.0], [-1.0_f32, 0.0, 1.0]).await;
}

#[tokio::test]
async fn softmax_before_opset_13_spans_the_trailing_axes() {
    let x = floats([1, 2, 2], &[0.0; 4]);
    assert_gives(on_x("Softmax").opset(11), x.clone(), floats([1, 2, 2], &[0.25; 4])).await;
    assert_gives(on_x("Softmax"), x, floats([1, 2, 2], &[0.5; 4])).await;
}

#[tokio::test]
async fn a_product_with_a_vector_drops_its_axis() {
    let model =
        ModelBuilder::new().weight("w", [2], &[1.0, 10.0]).operator("MatMul", ["x", "w"], "y");
    let x = floats([1, 1, 2, 2], &[1.0, 2.0, 3.0, 4.0]);
    assert_gives(model, x, floats([1, 1, 2], &[21.0, 43.0])).await;
}

#[tokio::test]
async fn a_quotient_that_is_rounded_is_exact() {
    let model = ModelBuilder::new().weight("w", [], &[41.0]).operator("Div", ["x", "w"], "t");
    assert_gives(model.operator("Floor", ["t"], "y"), [41.0_f32, 82.0], [1.0_f32, 2.0]).await;
}

#[tokio::test]
async fn same_lower_puts_the_odd_padding_first() {
    let model = ModelBuilder::new()
        .weight("k", [1, 1, 1, 2], &[1.0, 10.0])
        .operator("Conv", ["x", "k"], "y")
        .text("auto_pad", "SAME_LOWER");
    let row = |values| floats([1, 1, 1, 3], values);
    assert_gives(model, row(&[1.0, 2.0, 3.0]), row(&[10.0, 21.0, 32.0])).await;
}

#[tokio::test]
async fn boxes_are_suppressed_in_each_class_apart() {
    let model = ModelBuilder::new()
        .weight("boxes", [1, 3, 4], &[0., 0., 1., 1., 0., 0.1, 1., 1.1, 5., 5., 6., 6.])
        .int_weight("most", [1], &[2])
        .weight("overlap", [1], &[0.5])
        .operator("NonMaxSuppression", ["boxes", "x", "most", "overlap"], "y");
    let scores = floats([1, 2, 3], &[0.9, 0.8, 0.1, 0.2, 0.7, 0.3]);
    let chosen = vec![0_i64, 0, 0, 0, 0, 2, 0, 1, 1, 0, 1, 2];
    assert_gives(model, scores, Tensor::new([4, 3], chosen).unwrap()).await;
}

pub fn resize(mode: &str) -> ModelBuilder {
    ModelBuilder::new()
        .input("x", Spec::f32().shape([1, 1, 2, 2]))
        .weight("scales", [4], &[1.0, 1.0, 2.0, 2.0])
        .operator("Neg", ["x"], "t")
        .operator("Resize", ["t", "", "scales"], "y")
        .text("mode", mode)
        .output("y", Spec::f32())
}

#[tokio::test]
async fn only_the_wrong_form_is_refused_and_the_error_names_the_way_out() {
    let wide = ModelBuilder::new().input("x", Spec::i64()).int_weight("w", [1], &[1 << 40]);
    let wide = wide.operator("Add", ["x", "w"], "y").output("y", Spec::i64());
    for (model, operator) in [(resize("cubic"), "Resize"), (wide, "Add")] {
        let error = load_on(embedded(), &model).await.unwrap_err().to_string();
        assert!(error.contains(operator) && error.contains("--device ort"), "{error}");
    }
    let ones = apply(&load(resize("linear")).await, floats([1, 1, 2, 2], &[-1.0; 4])).await;
    assert_eq!(ones.unwrap(), floats([1, 1, 4, 4], &[1.0; 16]));
}

#[tokio::test]
async fn a_tile_is_not_taken_for_repeating_each_element() {
    let model = ModelBuilder::new()
        .int_weight("axis", [1], &[1])
        .int_weight("twice", [3], &[1, 2, 2])
        .int_weight("flat", [2], &[1, 4])
        .operator("Unsqueeze", ["x", "axis"], "u")
        .operator("Expand", ["u", "twice"], "e")
        .operator("Reshape", ["e", "flat"], "r")
        .operator("Abs", ["r"], "y");
    assert_gives(model, floats([1, 2], &[1.0, 2.0]), floats([1, 4], &[1.0, 2.0, 1.0, 2.0])).await;
}

#[tokio::test]
async fn a_constant_that_changes_no_element_still_adds_its_axes() {
    for (operator, neutral) in [("Add", 0.0), ("Sub", 0.0), ("Mul", 1.0), ("Div", 1.0)] {
        let model = ModelBuilder::new().weight("w", [1, 1], &[neutral]);
        let model = model.operator(operator, ["x", "w"], "t").operator("Abs", ["t"], "y");
        assert_gives(model, [1.0_f32, 2.0], floats([1, 2], &[1.0, 2.0])).await;
    }
}

#[tokio::test]
async fn a_bias_after_a_product_is_broadcast() {
    let product = |bias: &[f32], columns: i64| {
        ModelBuilder::new()
            .weight("w", [1, columns], &[1.0, 2.0][..columns as usize])
            .weight("b", [bias.len() as i64], bias)
            .operator("MatMul", ["x", "w"], "t")
            .operator("Add", ["t", "b"], "y")
    };
    let x = || floats([2, 1], &[1.0, 2.0]);
    assert_gives(product(&[10.0], 2), x(), floats([2, 2], &[11.0, 12.0, 12.0, 14.0])).await;
    assert_gives(product(&[10.0, 20.0], 1), x(), floats([2, 2], &[11.0, 21.0, 12.0, 22.0])).await;
}

#[tokio::test]
async fn a_quotient_is_exact_wherever_it_is_rounded() {
    let quotient = || ModelBuilder::new().weight("w", [], &[41.0]).operator("Div", ["x", "w"], "q");
    let moved = quotient().operator("Identity", ["q"], "t").operator("Floor", ["t"], "y");
    assert_gives(moved, [41.0_f32], [1.0_f32]).await;
    let returned = quotient().operator("Identity", ["q"], "y");
    let plan = load(returned.input("x", Spec::f32()).output("y", Spec::f32())).await;
    assert_eq!(apply(&plan, [41.0_f32]).await.unwrap(), Tensor::from([1.0_f32]));
}

#[tokio::test]
async fn a_slice_without_axes_takes_the_first_ones() {
    let model =
        ModelBuilder::new().int_weight("from", [1], &[1]).int_weight("to", [1], &[i64::MAX]);
    let model = model.operator("Slice", ["x", "from", "to"], "y");
    assert_gives(model, floats([2, 2], &[1.0, 2.0, 3.0, 4.0]), floats([1, 2], &[3.0, 4.0])).await;
}

#[tokio::test]
async fn a_recurrent_layer_runs_full_sequences_and_refuses_shorter_ones() {
    let model = ModelBuilder::new()
        .input("x", Spec::i32().dim(1))
        .weight("steps", [2, 1, 1], &[1.0, 1.0])
        .weight("w", [1, 4, 1], &[1.0; 4])
        .operator("LSTM", ["steps", "w", "w", "", "x"], "y")
        .int("hidden_size", 1)
        .output("y", Spec::f32());
    let plan = load(model).await;
    assert_close(&apply(&plan, [2_i32]).await.unwrap(), &floats([2, 1, 1, 1], &[0.36961, 0.65054]));
    let error = apply(&plan, [1_i32]).await.unwrap_err().to_string();
    assert!(error.contains("LSTM of sequences of unequal") && error.contains("ort"), "{error}");
}

#[tokio::test]
async fn a_wide_constant_of_any_length_is_refused_wherever_it_would_show() {
    for (operator, len) in [("Mul", 100), ("Gather", 2), ("Gather", 100), ("Gather", 1000)] {
        let model = ModelBuilder::new()
            .input("x", Spec::i64().dim(1))
            .int_weight("w", [len], &vec![1 << 40; len as usize])
            .operator(operator, ["w", "x"], "y")
            .output("y", Spec::i64());
        let error = load_on(embedded(), &model).await.unwrap_err().to_string();
        assert!(error.contains("32 bits"), "{error}");
    }
}
