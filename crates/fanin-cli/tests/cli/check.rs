//! `fanin check`.

use fanin::Spec;
use fanin_onnx::test::ModelBuilder;

use crate::support::Folder;

#[test]
#[ignore = "needs ONNX Runtime; see tests/interop/run"]
fn engines_that_agree_pass_on_given_or_made_up_inputs() {
    let folder = Folder::new();
    for inputs in ["--inputs both.npz", ""] {
        let (code, stdout, stderr) = folder.fanin(&format!("check add.onnx {inputs}"));
        assert_eq!((code, stdout.as_str()), (0, "embedded and ort agree on all 2 outputs\n"));
        assert_eq!(stderr.contains("made-up"), inputs.is_empty());
    }
}

#[test]
#[ignore = "needs ONNX Runtime; see tests/interop/run"]
fn the_first_tensor_where_engines_part_is_named() {
    let folder = Folder::new();
    // Two engines draw different random numbers.
    let model =
        start().operator("Abs", ["x"], "same").operator("RandomUniformLike", ["same"], "noise");
    folder.save("noisy.onnx", &model.operator("Neg", ["noise"], "y").output("y", Spec::f32()));
    let (code, _, stderr) = folder.fanin("check noisy.onnx");
    assert!(code == 1 && stderr.contains(r#"differ in the output "y""#), "{stderr}");
    assert!(stderr.contains(r#"part at "noise", from RandomUniformLike"#), "{stderr}");
    assert_eq!(folder.fanin("check noisy.onnx --atol 1").0, 0);
}

#[test]
#[ignore = "needs ONNX Runtime; see tests/interop/run"]
fn a_difference_that_reaches_no_output_fails_nothing() {
    let folder = Folder::new();
    let model =
        start().operator("RandomUniformLike", ["x"], "noise").operator("Floor", ["noise"], "y");
    folder.save("floor.onnx", &model.output("y", Spec::f32()));
    assert_eq!(folder.fanin("check floor.onnx").1, "embedded and ort agree on the output\n");
}

#[test]
#[ignore = "needs ONNX Runtime; see tests/interop/run"]
fn a_quantised_model_may_drift_but_no_operator_may_be_wrong() {
    let folder = Folder::new();
    let quantized = |model: ModelBuilder| {
        let model = model.weight("0", [], &[0.0]).operator("Cast", ["0"], "zero").int("to", 2);
        let model = model.weight("step", [], &[2.0]).operator(
            "QuantizeLinear",
            ["edge", "step", "zero"],
            "q",
        );
        model.operator("DequantizeLinear", ["q", "step", "zero"], "y").output("y", Spec::f32())
    };
    // Faint noise stands in for two engines' rounding, of values that are on the edge between two steps.
    // A branch is judged as one operator.
    let rounding = |low: f32, high: f32| {
        let draw = || {
            ModelBuilder::new()
                .operator("RandomUniformLike", ["x"], "unit")
                .operator("Mul", ["unit", "width"], "noise")
                .operator("Add", ["noise", "low"], "drawn")
                .output("drawn", Spec::f32())
        };
        let model = start().input("either", Spec::bool().scalar());
        let model = model.weight("low", [], &[low]).weight("width", [], &[high - low]);
        let model = model.operator("If", ["either"], "edge");
        model.subgraph("then_branch", draw()).subgraph("else_branch", draw())
    };
    folder.save("healthy.onnx", &quantized(rounding(24.999, 25.001)));
    let (code, stdout, stderr) = folder.fanin("check healthy.onnx");
    assert!(code == 0 && stdout.contains("roundings of a quantised model"), "{stdout}{stderr}");

    folder.save("broken.onnx", &quantized(rounding(23.0, 27.0)));
    let (code, _, stderr) = folder.fanin("check broken.onnx");
    assert!(code == 1 && stderr.contains(r#"part at "edge""#), "{stderr}");
}

fn start() -> ModelBuilder {
    ModelBuilder::new().input("x", Spec::f32().dim(256))
}
