//! Small models through the embedded device.

use std::path::PathBuf;

use fanin::{
    DType, Dim, ErrorKind, Executor, Graph, Plan, Program, Request, Signature, Spec, Tensor, f16,
};
use fanin_onnx::Embedded;
use fanin_onnx::test::ModelBuilder;
use tempfile::TempDir;

fn save(name: &str, bytes: &[u8]) -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join(name);
    std::fs::write(&path, bytes).unwrap();
    (folder, path)
}

fn executor() -> Executor {
    Executor::builder().device("onnx", Embedded::new().threads(2)).build().unwrap()
}

async fn load_file(name: &str, bytes: &[u8]) -> anyhow::Result<Plan> {
    let (_folder, path) = save(name, bytes);
    Ok(executor().load(&fanin_onnx::graph(path, "onnx")?).await?)
}

async fn load(model: ModelBuilder) -> Plan {
    load_file("model.onnx", &model.to_bytes()).await.unwrap()
}

async fn load_program(program: Program) -> fanin::Result<Plan> {
    let mut graph = Graph::builder("test");
    let x = graph.input("x", Spec::any());
    let y = graph.node("model", program).on("onnx").input(x).output();
    graph.output("y", y);
    executor().load(&graph.build()?).await
}

async fn apply(plan: &Plan, x: impl Into<Tensor>) -> fanin::Result<Tensor> {
    plan.run(Request::new().input("x", x)).await?.take("y")
}

fn unary(operator: &str, input: Spec, output: Spec) -> ModelBuilder {
    ModelBuilder::new().input("x", input).operator(operator, ["x"], "y").output("y", output)
}

fn dense() -> ModelBuilder {
    ModelBuilder::new()
        .input("x", Spec::f32().dim("batch").dim(2))
        .input("w", Spec::f32().shape([2, 2]))
        .weight("w", [2, 2], &[1.0, 2.0, 3.0, 4.0])
        .operator("MatMul", ["x", "w"], "y")
        .output("y", Spec::f32().dim("batch").dim(2))
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_runs_share_one_model_and_get_their_own_rows() {
    let plan = load(dense()).await;
    let rows =
        |n: usize, row: [f32; 2]| Tensor::new([n, 2], row.map(|x| x * n as f32).repeat(n)).unwrap();
    let outputs = futures::future::try_join_all((0..32).map(|n| apply(&plan, rows(n, [1.0, 1.0]))));
    for (n, output) in outputs.await.unwrap().into_iter().enumerate() {
        assert_eq!(output, rows(n, [4.0, 6.0]));
    }
}

#[test]
fn the_signature_is_the_declared_one_without_the_weights() {
    let model = dense()
        .input("ids", Spec::i64().dim(Dim::Free).dim("?").dim("tokens"))
        .input("flag", Spec::bool().scalar())
        .input("anything", Spec::of(DType::F16));
    let (_folder, path) = save("model.onnx", &model.to_bytes());
    let signature = fanin_onnx::read_signature(path).unwrap();
    let inputs: Vec<_> =
        signature.inputs().iter().map(|port| format!("{} {}", port.name(), port.ty())).collect();
    assert_eq!(
        inputs,
        ["x f32[batch, 2]", "ids i64[?, ?, tokens]", "flag bool[]", "anything f16[..]"]
    );
}

#[tokio::test]
async fn every_supported_type_comes_back_as_declared() {
    let cases: [(&str, Tensor, Tensor); 9] = [
        ("Neg", [1.5_f32].into(), [-1.5_f32].into()),
        ("Neg", [1.5_f64, f64::INFINITY].into(), [-1.5_f64, f64::NEG_INFINITY].into()),
        ("Neg", [f16::ONE].into(), [f16::NEG_ONE].into()),
        ("Neg", Tensor::scalar(7_i32), Tensor::scalar(-7_i32)),
        (
            "Identity",
            [i32::MIN, i32::MAX].map(i64::from).into(),
            [i32::MIN, i32::MAX].map(i64::from).into(),
        ),
        ("Not", [true, false].into(), [false, true].into()),
        ("Identity", [-8_i8].into(), [-8_i8].into()),
        ("Identity", Vec::<u8>::new().into(), Vec::<u8>::new().into()),
        (
            "Transpose",
            Tensor::new([2, 2], vec![1_i64, 2, 3, 4]).unwrap(),
            Tensor::new([2, 2], vec![1_i64, 3, 2, 4]).unwrap(),
        ),
    ];
    for (operator, input, expected) in cases {
        let plan = load(unary(operator, Spec::from(&input), Spec::from(&expected))).await;
        assert_eq!(apply(&plan, input).await.unwrap(), expected);
    }
}

#[tokio::test]
async fn a_number_that_the_engine_cannot_hold_is_refused_by_name() {
    let cases: [(Tensor, Tensor, &str); 2] = [
        (
            [0, 1_i64 << 31].into(),
            [3_i64].into(),
            "element 1 is 2147483648, but the embedded device computes i64 as i32",
        ),
        (
            [-1e300_f64].into(),
            [3.0_f64].into(),
            "element 0 is -1e300, but the embedded device computes f64 as f32",
        ),
    ];
    for (too_wide, fine, message) in cases {
        let plan = load(unary("Identity", Spec::of(fine.dtype()), Spec::of(fine.dtype()))).await;
        let error = apply(&plan, too_wide).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert_eq!(error.to_string(), format!("node \"model.onnx\": input \"x\": {message}"));
        assert_eq!(apply(&plan, fine.clone()).await.unwrap(), fine);
    }
}

#[tokio::test]
async fn an_operator_that_fails_is_an_error_and_the_next_run_works() {
    let model = ModelBuilder::new().input("x", Spec::f32()).weight("w", [2], &[1.0, 2.0]);
    let plan = load(model.operator("Add", ["x", "w"], "y").output("y", Spec::f32())).await;
    assert_eq!(apply(&plan, [0.0_f32; 3]).await.unwrap_err().kind(), ErrorKind::KernelFailed);
    assert_eq!(apply(&plan, [1.0_f32; 2]).await.unwrap(), Tensor::from([2.0_f32, 3.0]));
}

#[tokio::test]
async fn an_output_may_be_an_input_or_a_weight() {
    let model = dense().output("x", Spec::f32()).output("w", Spec::f32());
    let x = Tensor::new([1, 2], vec![1.0_f32, 0.0]).unwrap();
    let outputs = load(model).await.run(Request::new().input("x", x.clone())).await.unwrap();
    assert_eq!(outputs.tensor("x").unwrap(), &x);
    assert_eq!(outputs.tensor("w").unwrap().as_slice::<f32>().unwrap(), [1.0, 2.0, 3.0, 4.0]);
}

#[tokio::test]
async fn the_files_extension_does_not_matter() {
    for name in ["MODEL.ONNX", "model.bin", "model"] {
        let plan =
            load_file(name, &unary("Neg", Spec::f32(), Spec::f32()).to_bytes()).await.unwrap();
        assert_eq!(apply(&plan, [1.0_f32]).await.unwrap(), Tensor::from([-1.0_f32]));
    }
}

#[tokio::test]
async fn a_wrongly_declared_shape_is_reported_and_can_be_corrected() {
    let (_folder, path) =
        save("model.onnx", &unary("Neg", Spec::f32().dim("n"), Spec::f32().dim(1)).to_bytes());
    let plan = load_program(fanin_onnx::file(&path)).await.unwrap();
    let error = apply(&plan, [1.0_f32; 2]).await.unwrap_err();
    assert_eq!(error.to_string(), r#"node "model": output "y": expected f32[1], got f32[2]"#);

    let corrected = |output: &str, spec| {
        fanin_onnx::file(&path)
            .with_signature(Signature::new().input("x", Spec::f32()).output(output, spec))
    };
    let plan = load_program(corrected("y", Spec::f32())).await.unwrap();
    assert_eq!(apply(&plan, [1.0_f32; 2]).await.unwrap(), Tensor::from([-1.0_f32; 2]));
    for (program, message) in [
        (corrected("z", Spec::f32()), r#"the model has no output "z""#),
        (corrected("y", Spec::i64()), r#"output "y" is of type f32, not i64[..]"#),
    ] {
        let error = load_program(program).await.unwrap_err().to_string();
        assert!(error.ends_with(message), "{error}");
    }
}

#[tokio::test]
async fn files_that_cannot_run_name_the_file_and_the_cause() {
    let whole = dense().to_bytes();
    let neg = |input| unary("Neg", input, Spec::f32());
    let files = [
        (Vec::new(), "it has no graph"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "not an ONNX model"),
        (whole[..whole.len() / 2].to_vec(), "or a truncated one"),
        (unary("Frobnicate", Spec::f32(), Spec::f32()).to_bytes(), "Frobnicate"),
        (
            neg(Spec::bytes()).to_bytes(),
            r#"input "x" is of type bytes, which the embedded device cannot"#,
        ),
        (neg(Spec::f32()).input("x", Spec::f32()).to_bytes(), r#"two inputs are named "x""#),
        (neg(Spec::any()).to_bytes(), r#"input "x" has ONNX element type 0"#),
    ];
    for (bytes, cause) in files {
        let error = load_file("bad.onnx", &bytes).await.unwrap_err().to_string();
        assert!(error.contains("bad.onnx: ") && error.contains(cause), "{error}");
    }

    let missing = load_program(fanin_onnx::file("absent.onnx")).await.unwrap_err();
    assert_eq!(missing.kind(), ErrorKind::LoadFailed);
    assert!(missing.to_string().starts_with(r#"node "model": absent.onnx: "#), "{missing}");
    let closure = load_program(Program::blocking(|_| Ok(()))).await.unwrap_err();
    assert!(closure.to_string().ends_with("runs ONNX models, not a blocking closure"), "{closure}");
}

#[tokio::test]
async fn extents_that_only_seem_equal_are_not_taken_to_be() {
    let shape_of =
        |dims: [&str; 2]| unary("Shape", Spec::f32().shape(dims), Spec::i64().dim(2)).to_bytes();
    let mut plans = Vec::new();
    for placeholder in ["?", "None", "-1", ""] {
        plans.push(load_file("model.onnx", &shape_of([placeholder; 2])).await.unwrap());
    }
    let relaxed = Signature::new().input("x", Spec::f32()).output("y", Spec::i64());
    let (_folder, path) = save("model.onnx", &shape_of(["n", "n"]));
    plans.push(load_program(fanin_onnx::file(path).with_signature(relaxed)).await.unwrap());

    for plan in plans {
        let input = Tensor::new([2, 5], vec![0.0_f32; 10]).unwrap();
        assert_eq!(apply(&plan, input).await.unwrap(), Tensor::from([2_i64, 5]));
    }
}

#[cfg(unix)]
#[tokio::test]
async fn external_weights_load_from_the_models_folders_and_nowhere_else() {
    use std::os::unix::fs::symlink;

    // Laid out as in the Hugging Face cache.
    let (root, outside) = save("outside.data", &[0; 4]);
    let (blobs, snapshot) = (root.path().join("blobs"), root.path().join("snapshot"));
    [&blobs, &snapshot].into_iter().for_each(|folder| std::fs::create_dir(folder).unwrap());
    std::fs::write(blobs.join("2"), 5.0_f32.to_le_bytes()).unwrap();
    for (target, link) in
        [("../blobs/1", "model.onnx"), ("../blobs/2", "w.data"), ("../blobs/2", "w.bin")]
    {
        symlink(target, snapshot.join(link)).unwrap();
    }
    symlink(&outside, snapshot.join("escape.data")).unwrap();

    let load = async |len, location| {
        let model = ModelBuilder::new().input("x", Spec::f32()).external_weight("w", len, location);
        let model = model.operator("Add", ["x", "w"], "y").output("y", Spec::f32());
        std::fs::write(blobs.join("1"), model.to_bytes()).unwrap();
        load_program(fanin_onnx::file(snapshot.join("model.onnx"))).await
    };
    assert_eq!(
        apply(&load(1, "w.data").await.unwrap(), [1.0_f32]).await.unwrap(),
        Tensor::from([6.0_f32])
    );
    for (len, location, cause) in [
        (1, "absent.data", r#"cannot find its weights in "absent.data""#),
        (1, "escape.data", "not a file in the model's folder"),
        (1, "../outside.data", "not a file in the model's folder"),
        (1, outside.to_str().unwrap(), "not a file in the model's folder"),
        (1, "w.bin", "ends in .data or .onnx_data"),
        (1 << 50, "w.data", "w.data"),
    ] {
        let error = load(len, location).await.unwrap_err().to_string();
        assert!(error.contains("model.onnx: ") && error.contains(cause), "{error}");
    }
}
