//! Neighbouring operators give together what they would give apart.

use std::f32::consts::SQRT_2;

use fanin::{Spec, Tensor};
use fanin_onnx::test::ModelBuilder;

use crate::support::*;

/// Compares `y` with that of the same model in which `inner` values are outputs too and nothing is constant,
/// so that nothing is fused.
async fn assert_fuses_rightly(
    constants: &[(&str, Tensor)],
    inner: &[&str],
    operators: impl Fn(ModelBuilder) -> ModelBuilder,
    x: Tensor,
) {
    let (mut fused, mut apart) = (ModelBuilder::new(), ModelBuilder::new().input("x", Spec::f32()));
    let mut request = fanin::Request::new().input("x", x.clone());
    for (name, value) in constants {
        fused = fused.constant(name, value.clone());
        apart = apart.input(name, Spec::from(value));
        request = request.input(*name, value.clone());
    }
    let apart = inner
        .iter()
        .chain(&["y"])
        .fold(operators(apart), |model, name| model.output(name, Spec::f32()));
    let expected: Tensor = load(apart).await.run(request).await.unwrap().take("y").unwrap();
    assert_gives(operators(fused), x, expected).await;
}

fn waves(shape: &[usize]) -> Tensor {
    tensor(shape, wave(shape.iter().product()))
}

#[tokio::test]
async fn gelu_is_fused_only_with_its_own_constants() {
    for (root, half) in [
        (Tensor::scalar(SQRT_2), 0.5_f32),
        (Tensor::scalar(1.4_f32), 0.5),
        (Tensor::scalar(SQRT_2), 0.49),
        (floats([1, 1], &[SQRT_2]), 0.5),
    ] {
        let constants =
            [("root", root), ("one", Tensor::scalar(1.0_f32)), ("half", Tensor::scalar(half))];
        let gelu = |model: ModelBuilder| {
            let gate = model
                .operator("Div", ["x", "root"], "u")
                .operator("Erf", ["u"], "erf")
                .operator("Add", ["erf", "one"], "gate");
            gate.operator("Mul", ["x", "gate"], "twice").operator("Mul", ["twice", "half"], "y")
        };
        assert_fuses_rightly(&constants, &[], gelu, waves(&[40])).await;
    }
}

#[tokio::test]
async fn a_normalisation_takes_any_axes_and_any_shape_of_scale() {
    for (axes, scale) in [
        (&[-1][..], &[4][..]),
        (&[1, 2], &[3, 4]),
        (&[1], &[4]),
        (&[0, 2], &[3, 1]),
        (&[-1], &[5, 1, 1, 4]),
    ] {
        let constants = [
            ("two", Tensor::scalar(2.0_f32)),
            ("epsilon", Tensor::scalar(0.01_f32)),
            ("scale", waves(scale)),
            ("bias", waves(&[4])),
        ];
        let norm = |model: ModelBuilder| {
            let centred = model.operator("ReduceMean", ["x"], "mean").ints("axes", axes).operator(
                "Sub",
                ["x", "mean"],
                "centred",
            );
            let variance = centred
                .operator("Pow", ["centred", "two"], "squares")
                .operator("ReduceMean", ["squares"], "variance")
                .ints("axes", axes);
            let deviation = variance.operator("Add", ["variance", "epsilon"], "sum").operator(
                "Sqrt",
                ["sum"],
                "deviation",
            );
            let scaled = deviation.operator("Div", ["centred", "deviation"], "unit").operator(
                "Mul",
                ["unit", "scale"],
                "scaled",
            );
            scaled.operator("Add", ["scaled", "bias"], "y")
        };
        assert_fuses_rightly(&constants, &[], norm, waves(&[2, 3, 4])).await;
    }
}

#[tokio::test]
async fn attention_takes_any_mask_and_any_axis() {
    // More queries than one block has.
    const TOKENS: usize = 130;
    for (mask, axis) in
        [(&[2, 1, TOKENS][..], -1), (&[TOKENS, TOKENS], 2), (&[3, 1, 1, 1], -1), (&[TOKENS], 1)]
    {
        let constants = [("mask", waves(mask)), ("root", Tensor::scalar(3.0_f32))];
        let attention = |model: ModelBuilder| {
            let scores = model
                .operator("Transpose", ["x"], "keys")
                .ints("perm", &[0, 2, 1])
                .operator("MatMul", ["x", "keys"], "scores");
            let masked = scores.operator("Div", ["scores", "root"], "scaled").operator(
                "Add",
                ["mask", "scaled"],
                "masked",
            );
            masked.operator("Softmax", ["masked"], "weights").int("axis", axis).operator(
                "MatMul",
                ["weights", "x"],
                "y",
            )
        };
        assert_fuses_rightly(&constants, &["weights"], attention, waves(&[2, TOKENS, 3])).await;
    }
}

#[tokio::test]
async fn a_value_that_is_read_again_is_not_changed_in_place() {
    let model = ModelBuilder::new().operator("Neg", ["x"], "t").operator("Identity", ["t"], "same");
    let model = model.operator("Relu", ["same"], "cut").operator("Sub", ["cut", "t"], "y");
    assert_gives(model, [1.0_f32, -2.0], [1.0_f32, 0.0]).await;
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
async fn a_layer_that_quantises_each_row_is_fused_only_with_its_own_constants() {
    for (levels, rows) in [(255.0_f32, 70), (100.0, 3)] {
        let weights = (0..5 * 4).map(|at| (at * 37 % 127 - 63) as i8).collect();
        let constants = [
            ("floor", Tensor::scalar(1e-20_f32)),
            ("levels", Tensor::scalar(levels)),
            ("one", Tensor::scalar(1.0_f32)),
            ("zero", Tensor::scalar(0_u8)),
            ("weights", Tensor::new([5, 4], weights).unwrap()),
            ("scales", [0.01_f32, 0.02, 0.005, 0.001].into()),
            ("sums", waves(&[1, 4])),
            ("bias", waves(&[4])),
        ];
        let layer = |model: ModelBuilder| {
            model
                .operator("ReduceMin", ["x"], "least")
                .ints("axes", &[1])
                .operator("ReduceMax", ["x"], "most")
                .ints("axes", &[1])
                .operator("Sub", ["most", "least"], "difference")
                .operator("Max", ["difference", "floor"], "span")
                .operator("Div", ["span", "levels"], "step")
                .operator("Sub", ["x", "least"], "shifted")
                .operator("Div", ["shifted", "step"], "steps")
                .operator("QuantizeLinear", ["steps", "one", "zero"], "bytes")
                .operator("MatMulInteger", ["bytes", "weights"], "whole")
                .operator("Cast", ["whole"], "products")
                .int("to", 1)
                .operator("Mul", ["products", "scales"], "scaled")
                .operator("Mul", ["scaled", "step"], "of_steps")
                .operator("Gemm", ["least", "sums", "bias"], "of_least")
                .operator("Add", ["of_steps", "of_least"], "y")
        };
        assert_fuses_rightly(&constants, &["of_steps"], layer, waves(&[rows, 5])).await;
    }
}

#[tokio::test]
async fn a_sum_after_a_gemm_broadcasts_as_it_would_apart() {
    for shape in [&[4][..], &[], &[3, 1], &[2, 3, 4]] {
        let layer = |model: ModelBuilder| {
            model.operator("Gemm", ["x", "weights"], "product").int("transB", 1).operator(
                "Add",
                ["bias", "product"],
                "y",
            )
        };
        let constants = [("weights", waves(&[4, 5])), ("bias", waves(shape))];
        assert_fuses_rightly(&constants, &["product"], layer, waves(&[3, 5])).await;
    }
}
