//! Reading and writing model files.

use std::fs;

use fanin::{DType, Dim, ErrorKind, Plan, Program, Spec, Tensor};
use fanin_onnx::test::ModelBuilder;
use fanin_onnx::{Model, Strategy};

use crate::support::*;

async fn load_file(name: &str, bytes: &[u8]) -> anyhow::Result<Plan> {
    let (_folder, path) = save(name, bytes);
    Ok(executor(embedded()).load(&Model::read(path)?.graph("onnx")?).await?)
}

#[test]
fn the_signature_is_the_declared_one_without_the_weights() {
    let model = dense()
        .input("ids", Spec::i64().dim(Dim::Free).dim("?").dim("tokens"))
        .input("flag", Spec::bool().scalar())
        .input("anything", Spec::of(DType::F16));
    let (_folder, model) = read(&model);
    let signature = model.signature();
    let inputs: Vec<_> =
        signature.inputs().iter().map(|port| format!("{} {}", port.name(), port.ty())).collect();
    assert_eq!(
        inputs,
        ["x f32[batch, 2]", "ids i64[?, ?, tokens]", "flag bool[]", "anything f16[..]"]
    );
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
async fn files_that_cannot_run_name_the_file_and_the_cause() {
    let whole = dense().to_bytes();
    let neg = |input| unary("Neg", input, Spec::f32());
    let cyclic = ModelBuilder::new().operator("Neg", ["y"], "z").operator("Neg", ["z"], "y");
    let files = [
        (Vec::new(), "it has no graph"),
        (b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "a Git LFS pointer"),
        (b"<!DOCTYPE html><html>Not found</html>".to_vec(), "not an ONNX model"),
        (cyclic.output("y", Spec::f32()).to_bytes(), "cycle"),
        (
            neg(Spec::f32()).operator("Abs", ["nowhere"], "z").output("z", Spec::f32()).to_bytes(),
            r#""nowhere""#,
        ),
        (whole[..whole.len() / 2].to_vec(), "or a truncated one"),
        (unary("Frobnicate", Spec::f32(), Spec::f32()).to_bytes(), "Frobnicate"),
        (neg(Spec::bytes()).to_bytes(), r#"cannot run Neg "y" with strings"#),
        (
            neg(Spec::f32()).input("unread", Spec::bytes()).to_bytes(),
            r#"cannot run the input "unread" with strings"#,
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

#[cfg(unix)]
#[tokio::test]
async fn external_weights_load_from_the_models_folders_and_nowhere_else() {
    use std::os::unix::fs::symlink;

    // Laid out as in the Hugging Face cache.
    let (root, outside) = save("outside.data", &[0; 4]);
    let (blobs, snapshot) = (root.path().join("blobs"), root.path().join("snapshot"));
    [&blobs, &snapshot].into_iter().for_each(|folder| fs::create_dir(folder).unwrap());
    fs::write(blobs.join("2"), 5.0_f32.to_le_bytes()).unwrap();
    for (target, link) in
        [("../blobs/1", "model.onnx"), ("../blobs/2", "w.data"), ("../blobs/2", "w.bin")]
    {
        symlink(target, snapshot.join(link)).unwrap();
    }
    symlink(&outside, snapshot.join("escape.data")).unwrap();

    let load = async |len, location| {
        let model = ModelBuilder::new().input("x", Spec::f32()).external_weight("w", len, location);
        let model = model.operator("Add", ["x", "w"], "y").output("y", Spec::f32());
        fs::write(blobs.join("1"), model.to_bytes()).unwrap();
        load_program(fanin_onnx::file(snapshot.join("model.onnx"))).await
    };
    for location in ["w.data", "w.bin"] {
        let plan = load(1, location).await.unwrap();
        assert_eq!(apply(&plan, [1.0_f32]).await.unwrap(), Tensor::from([6.0_f32]));
    }
    for (len, location, cause) in [
        (1, "absent.data", r#"cannot find its weights in "absent.data""#),
        (1, "escape.data", "not a file in the model's folder"),
        (1, "../outside.data", "not a file in the model's folder"),
        (1, outside.to_str().unwrap(), "not a file in the model's folder"),
        (1 << 50, "w.data", "w.data"),
    ] {
        let error = load(len, location).await.unwrap_err().to_string();
        assert!(error.contains("model.onnx: ") && error.contains(cause), "{error}");
    }
}

#[test]
fn a_file_that_is_cut_anywhere_is_an_error_or_still_has_its_whole_graph() {
    let whole = dense().to_bytes();
    let (_folder, path) = save("cut.onnx", &whole);
    let expected = Model::read(&path).unwrap();
    for len in 0..whole.len() {
        fs::write(&path, &whole[..len]).unwrap();
        match Model::read(&path) {
            Ok(model) => assert_eq!(model.signature(), expected.signature()),
            Err(error) => assert!(error.to_string().contains("cut.onnx: not an ONNX"), "{error}"),
        }
    }
}

/// `x + w + v`, where `w` is external and `v` is large enough to be left on disk.
fn with_large_weights() -> (tempfile::TempDir, Model) {
    let model = ModelBuilder::new()
        .input("x", Spec::f32())
        .external_weight("w", 4096, "w.data")
        .weight("v", [4096], &[2.0; 4096])
        .operator("Add", ["x", "w"], "t")
        .operator("Add", ["t", "v"], "y")
        .output("y", Spec::f32());
    let (folder, path) = save("model.onnx", &model.to_bytes());
    fs::write(folder.path().join("w.data"), 5.0_f32.to_le_bytes().repeat(4096)).unwrap();
    (folder, Model::read(path).unwrap())
}

#[tokio::test]
async fn a_written_part_keeps_external_weights_external_and_only_its_own() {
    let ((source, model), out) = (with_large_weights(), tempfile::tempdir().unwrap());
    let partition = model.partition(&Strategy::parts(2)).unwrap();
    for part in partition.parts() {
        part.model.write(out.path().join(&part.name)).unwrap();
    }
    drop(source);

    let len = |name| fs::metadata(out.path().join(name)).map(|file| file.len()).ok();
    assert!(len("part0") < Some(1024) && len("part1") > Some(4 * 4096));
    assert_eq!((len("part0.data"), len("part1.data")), (Some(4 * 4096), None));
    let mut value = Tensor::from([1.0_f32]);
    for part in ["part0", "part1"] {
        let plan = load_program(fanin_onnx::file(out.path().join(part))).await.unwrap();
        value = apply(&plan, value).await.unwrap();
    }
    assert_eq!(value, Tensor::from(vec![8.0_f32; 4096]));
}

#[tokio::test]
async fn weights_that_changed_after_the_model_was_read_are_refused() {
    let (folder, model) = with_large_weights();
    fs::write(folder.path().join("w.data"), [0; 5 * 4096]).unwrap();
    let error = load_program(model.program()).await.unwrap_err().to_string();
    assert!(error.contains("w.data") && error.contains("changed"), "{error}");
}

#[test]
fn fields_that_fanin_does_not_know_are_written_again() {
    // Field 1000, of 6 bytes.
    let unknown = b"\xc2\x3e\x06future";
    let bytes =
        [&dense().operator("Neg", ["y"], "z").output("z", Spec::f32()).to_bytes(), &unknown[..]]
            .concat();
    let (folder, path) = save("model.onnx", &bytes);
    let partition = Model::read(path).unwrap().partition(&Strategy::parts(2)).unwrap();
    for part in partition.parts() {
        let path = folder.path().join(&part.name);
        part.model.write(&path).unwrap();
        assert!(fs::read(path).unwrap().windows(unknown.len()).any(|bytes| bytes == unknown));
    }
}
