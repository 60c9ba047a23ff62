//! `fanin run`, as a user meets it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use fanin::{Spec, Tensor};
use fanin_onnx::test::ModelBuilder;
use fanin_pipeline::npy;
use tempfile::TempDir;

const FANIN: &str = env!("CARGO_BIN_EXE_fanin");

/// A folder with `add.onnx` and arrays for it.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        let vector = || Spec::i64().dim("n");
        let model = ModelBuilder::new()
            .input("a", vector())
            .input("b", vector())
            .operator("Add", ["a", "b"], "sum")
            .operator("Less", ["a", "b"], "/less:0")
            .output("sum", vector())
            .output("/less:0", Spec::bool().dim("n"));
        fs::write(folder.path("add.onnx"), model.to_bytes()).unwrap();

        let (a, b) = (Tensor::from([1_i64, 5]), Tensor::from([2_i64, 2]));
        npy::write(folder.path("a.npy"), &a).unwrap();
        npy::write(folder.path("b.npy"), &b).unwrap();
        npy::write(folder.path("float.npy"), &[1.0_f32, 2.0].into()).unwrap();
        npy::write(folder.path("long.npy"), &[1_i64; 3].into()).unwrap();
        npy::write(folder.path("huge.npy"), &[1, i64::MAX].into()).unwrap();
        npy::write_archive(folder.path("a.npz"), [("a", &a)]).unwrap();
        npy::write_archive(folder.path("both.npz"), [("b", &b), ("a", &a)]).unwrap();
        npy::write_archive(folder.path("answers.npz"), [("a", &a), ("b", &b), ("sum", &a)])
            .unwrap();
        npy::write_archive(folder.path("empty.npz"), []).unwrap();
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The exit code, stdout and stderr.
    fn fanin(&self, arguments: &str) -> (i32, String, String) {
        let mut command = Command::new(FANIN);
        let output =
            command.current_dir(&self.0).args(arguments.split_whitespace()).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
    }
}

#[test]
fn inputs_come_from_arrays_archives_or_both() {
    let folder = Folder::new();
    for inputs in [
        "--input a=a.npy --input b=b.npy --inputs empty.npz",
        "--inputs both.npz --device embedded",
        "--inputs a.npz --input b=b.npy",
    ] {
        let summary = "sum: i64[2] [3, 7]\n/less:0: bool[2] [true, false]\n";
        assert_eq!(
            folder.fanin(&format!("run add.onnx {inputs} --output out.npz")),
            (0, summary.into(), "".into())
        );
        let saved = npy::read_archive(folder.path("out.npz")).unwrap();
        assert_eq!(
            saved,
            [("sum".into(), [3_i64, 7].into()), ("/less:0".into(), [true, false].into())]
        );
        fs::remove_file(folder.path("out.npz")).unwrap();
    }
}

#[test]
fn a_failed_load_or_run_exits_1_and_names_the_file_or_tensor() {
    let folder = Folder::new();
    let failures = [
        ("absent.onnx", "absent.onnx: "),
        ("a.npy", "a.npy: not an ONNX model"),
        ("add.onnx", r#"inputs "a", "b" are missing"#),
        ("add.onnx --inputs a.npz", r#"input "b" is missing: expected i64[n]"#),
        ("add.onnx --inputs a.npy", "cannot read a.npy as a .npz archive"),
        ("add.onnx --input a=a.npz", r#"input "a": cannot read a.npz as a .npy file"#),
        ("add.onnx --input a=absent.npy", "cannot read absent.npy"),
        (
            "add.onnx --inputs a.npz --input b=float.npy",
            r#"input "b": expected i64[n], got f32[2]"#,
        ),
        ("add.onnx --inputs a.npz --input b=long.npy", r#"n = 2 as in "a", got i64[3]"#),
        (
            "add.onnx --inputs a.npz --input b=huge.npy",
            r#"input "b": element 1 is 9223372036854775807"#,
        ),
        (
            "add.onnx --inputs both.npz --input a=b.npy",
            r#"input "a" is given by both both.npz and b.npy"#,
        ),
        (
            "add.onnx --inputs answers.npz",
            r#"answers.npz: the model has no input "sum" (inputs: "a" i64[n], "#,
        ),
    ];
    for (arguments, message) in failures {
        let (code, stdout, stderr) = folder.fanin(&format!("run {arguments} --output out.npz"));
        assert_eq!((code, stdout.as_str()), (1, ""), "{arguments}");
        assert!(stderr.starts_with("error: ") && stderr.contains(message), "{stderr}");
        assert!(!folder.path("out.npz").exists());
    }

    let (code, stdout, stderr) =
        folder.fanin("run add.onnx --inputs both.npz --output absent/out.npz");
    assert!(
        code == 1 && stdout.starts_with("sum: ") && stderr.contains("cannot write absent/out.npz"),
        "{stderr}"
    );
}

#[test]
fn bad_usage_exits_2() {
    let folder = Folder::new();
    for arguments in [
        "",
        "run",
        "run add.onnx --input a.npy",
        "run add.onnx --input a=",
        "run add.onnx --device tpu",
        "run add.onnx --output out.npy",
    ] {
        let (code, stdout, stderr) = folder.fanin(arguments);
        assert_eq!((code, stdout.as_str()), (2, ""), "{arguments}");
        assert!(stderr.contains("--help"), "{stderr}");
    }
}

#[test]
fn a_closed_pipe_does_not_lose_the_output_file() {
    let folder = Folder::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let arguments = ["run", "add.onnx", "--inputs", "both.npz", "--output", "out.npz"];
    assert!(
        Command::new(FANIN)
            .current_dir(&folder.0)
            .args(arguments)
            .stdout(writer)
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(npy::read_archive(folder.path("out.npz")).unwrap().len(), 2);
}

#[test]
#[ignore = "needs Python with NumPy, ONNX and ONNX Runtime; see tests/interop/run"]
fn numpy_and_onnx_runtime_agree_with_the_command() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/interop/numpy_peer.py");
    assert!(Command::new("python3").args([script, FANIN]).status().unwrap().success());
}
