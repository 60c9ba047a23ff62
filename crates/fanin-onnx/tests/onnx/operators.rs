//! Forms of operators that are easy to get wrong, with the values that the ONNX specification gives.
//! `tests/differential` covers far more, against ONNX Runtime.

use std::f32::consts::PI;

use fanin::{ErrorKind, Spec, Tensor};
use fanin_onnx::test::ModelBuilder;
use fanin_onnx::{Embedded, Support};

use crate::support::*;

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
async fn constants_that_are_whole_numbers_fold_as_their_type() {
    let model = ModelBuilder::new().weight("a", [], &[1.0]).weight("b", [], &[8.0]);
    let model = model.operator("Div", ["a", "b"], "scale").operator("Mul", ["x", "scale"], "y");
    assert_gives(model, [8.0_f32, 16.0], [1.0_f32, 2.0]).await;
}

#[tokio::test]
async fn a_choice_between_constant_scalars_is_a_scalar() {
    let model = ModelBuilder::new()
        .int_weight("a", [], &[1])
        .int_weight("b", [], &[0])
        .operator("Equal", ["a", "a"], "same")
        .operator("Where", ["same", "a", "b"], "index")
        .operator("Gather", ["x", "index"], "y");
    assert_gives(model, floats([2, 2], &[1.0, 2.0, 3.0, 4.0]), [3.0_f32, 4.0]).await;
}

#[tokio::test]
async fn nan_is_never_turned_into_a_number() {
    let bounds = || ModelBuilder::new().weight("low", [], &[0.0]).weight("high", [], &[1.0]);
    let x = [f32::NAN, 3.0];
    assert_gives(bounds().operator("Clip", ["x", "low", "high"], "y"), x, [f32::NAN, 1.0]).await;
    assert_gives(bounds().operator("Max", ["low", "x"], "y"), x, [f32::NAN, 3.0]).await;
    assert_gives(bounds().operator("Min", ["x", "high"], "y"), x, [f32::NAN, 1.0]).await;
    assert_gives(on_x("Relu"), x, x).await;
    assert_gives(on_x("ReduceMax"), x, [f32::NAN]).await;
    assert_gives(on_x("ReduceMin"), x, [f32::NAN]).await;
    let pooled = on_x("MaxPool").ints("kernel_shape", &[2]);
    assert_gives(pooled, floats([1, 1, 2], &x), floats([1, 1, 1], &[f32::NAN])).await;
}

#[tokio::test]
async fn a_clip_without_bounds_stops_at_the_limits_of_its_own_type() {
    use fanin::f16;
    assert_gives(on_x("Clip"), [f16::NEG_INFINITY, f16::INFINITY], [f16::MIN, f16::MAX]).await;
}

#[tokio::test]
async fn an_expansion_may_have_fewer_axes_than_its_input() {
    let model =
        ModelBuilder::new().weight("w", [1, 2, 1], &[1.0, 2.0]).operator("Expand", ["w", "x"], "y");
    assert_gives(model, [2_i64, 2], floats([1, 2, 2], &[1.0, 1.0, 2.0, 2.0])).await;
}

#[tokio::test]
async fn a_convolution_slides_over_three_axes() {
    let model = ModelBuilder::new().weight("w", [1, 1, 2, 1, 1], &[1.0, 10.0]).operator(
        "Conv",
        ["x", "w"],
        "y",
    );
    let x = floats([1, 1, 2, 1, 2], &[1.0, 2.0, 3.0, 4.0]);
    assert_gives(model, x, floats([1, 1, 1, 1, 2], &[31.0, 42.0])).await;
}

#[tokio::test]
async fn a_cubic_resize_overshoots_at_an_edge() {
    let model = ModelBuilder::new().weight("scales", [1], &[2.0]);
    let model = model.operator("Resize", ["x", "", "scales"], "y").text("mode", "cubic");
    assert_gives(model, [0.0_f32, 256.0], [-27.0_f32, 58.0, 198.0, 283.0]).await;
}

#[tokio::test]
async fn an_attention_mask_of_integers_is_added_to_the_scores() {
    let model = ModelBuilder::new()
        .opset(23)
        .weight("q", [1, 1, 1, 1], &[0.0])
        .weight("k", [1, 1, 2, 1], &[0.0; 2])
        .weight("v", [1, 1, 2, 1], &[10.0, 20.0])
        .operator("Attention", ["q", "k", "v", "x"], "y");
    assert_gives(model.clone(), tensor([1, 2], [0_i64, 1]), floats([1; 4], &[17.310_586])).await;
    assert_gives(model.clone(), tensor([1, 2], [false, true]), floats([1; 4], &[20.0])).await;
    assert_gives(model, tensor([1, 2], [false; 2]), floats([1; 4], &[0.0])).await;
}

#[tokio::test]
async fn fused_bert_attention_does_not_see_the_padding() {
    // Every score is zero, and each token is its own value.
    let model = ModelBuilder::new()
        .weight("tokens", [1, 3, 1], &[1.0, 3.0, 50.0])
        .weight("w", [1, 3], &[0.0, 0.0, 1.0])
        .weight("b", [3], &[0.0; 3])
        .operator("com.microsoft.Attention", ["tokens", "w", "b", "x"], "y")
        .int("num_heads", 1);
    let mean_of_two = || floats([1, 3, 1], &[2.0; 3]);
    assert_gives(model.clone(), [2_i32], mean_of_two()).await;
    assert_gives(model, tensor([1, 3], [1_i32, 1, 0]), mean_of_two()).await;
}

#[tokio::test]
async fn a_token_outside_the_table_is_invalid_input() {
    let table = || {
        ModelBuilder::new().weight("table", [2, 2], &[1.0, 3.0, 8.0, 4.0]).weight(
            "ones",
            [2],
            &[1.0; 2],
        )
    };
    let inputs = ["x", "", "table", "table", "", "ones", "ones"];
    let fused = table().operator("com.microsoft.EmbedLayerNormalization", inputs, "y");
    assert_gives(fused.clone(), tensor([1, 1], [1_i32]), floats([1, 1, 2], &[2.0, 0.0])).await;
    for model in [fused, table().operator("Gather", ["table", "x"], "y")] {
        let plan = load(model.input("x", Spec::i32()).output("y", Spec::f32())).await;
        let error = apply(&plan, tensor([1, 1], [2_i32])).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(
            error.to_string().ends_with("the index 2 is out of range for 2 elements"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_recurrent_layer_stops_at_each_sequences_length() {
    let model = ModelBuilder::new()
        .weight("steps", [2, 2, 1], &[1.0; 4])
        .weight("w", [1, 4, 1], &[1.0; 4])
        .operator("LSTM", ["steps", "w", "w", "", "x"], "y")
        .int("hidden_size", 1);
    assert_gives(model, [2_i32, 1], floats([2, 1, 2, 1], &[0.36961, 0.36961, 0.65054, 0.0])).await;
}

#[tokio::test]
async fn a_loop_collects_a_value_from_each_pass_and_from_none() {
    let body = ModelBuilder::new()
        .input("pass", Spec::i64())
        .input("go", Spec::bool())
        .input("sum", Spec::f32().dim(2))
        .operator("Neg", ["next"], "seen")
        .operator("Add", ["sum", "start"], "next")
        .output("go", Spec::bool())
        .output("next", Spec::f32().dim(2))
        .output("seen", Spec::f32().dim(2));
    let model = ModelBuilder::new().weight("start", [2], &[1.0, 2.0]);
    let model =
        model.operator("Loop", ["x", "", "start"], "last").and_output("y").subgraph("body", body);
    assert_gives(model.clone(), Tensor::scalar(2_i64), floats([2, 2], &[-2.0, -4.0, -3.0, -6.0]))
        .await;
    assert_gives(model, Tensor::scalar(0_i64), floats([0, 2], &[])).await;
}

/// The phase of each bin as PyTorch exports it, which is NaN for a bin that is exactly zero.
#[tokio::test]
async fn every_bin_of_a_steady_signal_has_a_phase() {
    let model = ModelBuilder::new()
        .int_weight("four", [], &[4])
        .weight("zero", [], &[0.0])
        .weight("pi", [], &[PI])
        .operator("STFT", ["x", "four", "", "four"], "bins")
        .operator("Split", ["bins"], "real")
        .and_output("imaginary")
        .int("axis", -1)
        .operator("Div", ["imaginary", "real"], "slope")
        .operator("Atan", ["slope"], "angle")
        .operator("Add", ["angle", "pi"], "above")
        .operator("Sub", ["angle", "pi"], "below")
        .operator("Greater", ["imaginary", "zero"], "is_above")
        .operator("Where", ["is_above", "above", "below"], "turned")
        .operator("Less", ["real", "zero"], "is_left")
        .operator("Where", ["is_left", "turned", "angle"], "y");
    let plan = load(model.input("x", Spec::f32()).output("y", Spec::f32())).await;
    let phases = apply(&plan, floats([1, 4], &[-0.5; 4])).await.unwrap().into_vec::<f32>().unwrap();
    assert!(
        phases.len() == 3 && phases[0] == PI && phases.iter().all(|phase| phase.is_finite()),
        "{phases:?}"
    );
}

#[tokio::test]
async fn whatever_is_refused_names_the_operator_and_the_way_out() {
    let pool = || on_x("MaxPool").ints("kernel_shape", &[1]);
    let branch =
        || ModelBuilder::new().operator("Det", ["x"], "inner").output("inner", Spec::f32());
    let branching =
        ModelBuilder::new().constant("c", Tensor::scalar(true)).operator("If", ["c"], "y");
    for (model, operator, form) in [
        (on_x("Det"), "Det", "at all"),
        (on_x("Relu").int("slope", 2), "Relu", r#"with the attribute "slope""#),
        (
            pool().and_output("where").output("where", Spec::i64()),
            "MaxPool",
            "with its output number 2",
        ),
        (pool().text("auto_pad", "MIRROR"), "MaxPool", r#"with auto_pad = "MIRROR""#),
        (on_x("Cast").int("to", 8), "Cast", "with strings"),
        (
            branching.subgraph("then_branch", branch()).subgraph("else_branch", branch()),
            "Det",
            "at all",
        ),
    ] {
        let model = model.input("x", Spec::f32()).output("y", Spec::f32());
        let error = load_on(embedded(), &model).await.unwrap_err().to_string();
        let refusal = Embedded::new().refusals(&read(&model).1).remove(0).unwrap();
        assert!(error.ends_with(&refusal), "{error}");
        assert!(refusal.contains(&format!("cannot run {operator} ")), "{refusal}");
        assert!(
            refusal.ends_with(&format!("{form}; ONNX Runtime may run it (`--device ort`)")),
            "{refusal}"
        );
    }
}

#[tokio::test]
async fn erf_keeps_its_precision_near_zero() {
    let plan = load(unary("Erf", Spec::f32(), Spec::f32())).await;
    let y = apply(&plan, [1e-7_f32, -1e-5, 0.1, 0.5]).await.unwrap();
    let expected = [1.128_379_2e-7_f32, -1.128_379_2e-5, 0.112_462_92, 0.520_499_9];
    for (got, expected) in y.as_slice::<f32>().unwrap().iter().zip(expected) {
        assert!((got / expected - 1.0).abs() < 1e-5, "{got} is not {expected}");
    }
}

#[tokio::test]
async fn an_old_opset_has_its_own_meaning_and_an_unknown_one_is_refused() {
    let model = ModelBuilder::new().opset(6).weight("slopes", [2], &[2.0, 3.0]);
    let model = model.operator("PRelu", ["x", "slopes"], "y");
    assert_gives(
        model,
        floats([1, 2, 2], &[-1.0; 4]),
        floats([1, 2, 2], &[-2.0, -2.0, -3.0, -3.0]),
    )
    .await;

    let future = unary("Relu", Spec::f32(), Spec::f32()).opset(99);
    let error = load_on(embedded(), &future).await.unwrap_err().to_string();
    assert!(error.contains("in opset 99") && error.contains("--device ort"), "{error}");
}
