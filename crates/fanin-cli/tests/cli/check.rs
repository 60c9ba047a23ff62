//! `fanin check`.

use fanin::Spec;
use fanin_onnx::test::ModelBuilder;
use fanin_pipeline::npy;

use crate::support::Folder;

#[test]
#[ignore = "needs ONNX Runtime; see tests/interop/run"]
fn engines_that_agree_pass_on_given_or_made_up_inputs() {
    let folder = Folder::new();
    for inputs in ["--inputs both.npz", ""] {
        let (code, stdout, stderr) = folder.fanin(&format!("check add.onnx {inputs}"));
        assert_eq!((code, stdout.as_str()), (0, "embedded and ort agree on all 2 tensors\n"));
        assert_eq!(stderr.contains("made-up"), inputs.is_empty());
    }
}

#[test]
#[ignore = "needs ONNX Runtime; see tests/interop/run"]
fn the_first_tensor_where_engines_part_is_named() {
    let folder = Folder::new();
    // The embedded device computes f64 as f32, and so loses the 1.
    let model = ModelBuilder::new()
        .input("x", Spec::of(fanin::DType::F64))
        .operator("Abs", ["x"], "same")
        .operator("ReduceMin", ["same"], "least")
        .operator("Sub", ["same", "least"], "apart")
        .operator("Neg", ["apart"], "y")
        .output("y", Spec::of(fanin::DType::F64));
    folder.save("precise.onnx", &model);
    npy::write(folder.path("x.npy"), &[1e9_f64, 1e9 + 1.0].into()).unwrap();

    let (code, _, stderr) = folder.fanin("check precise.onnx --input x=x.npy");
    assert!(code == 1 && stderr.contains(r#"part at "apart", from Sub"#), "{stderr}");
    assert!(stderr.contains("element 1 is 0.0 against 1.0"), "{stderr}");
    assert_eq!(folder.fanin("check precise.onnx --input x=x.npy --atol 1").0, 0);
}
