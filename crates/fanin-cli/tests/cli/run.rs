//! `fanin run`.

use std::fs;
use std::process::Command;

use fanin::Spec;
use fanin_onnx::test::ModelBuilder;
use fanin_pipeline::npy;

use crate::support::{FANIN, Folder};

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
            r#"float.npy: input "b" is f32, and does not convert: element 1 is 2.5"#,
        ),
        ("add.onnx --inputs a.npz --input b=long.npy", r#"n = 2 as in "a", got i64[3]"#),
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
        code == 1 && stdout.is_empty() && stderr.contains("cannot write absent/out.npz"),
        "{stderr}"
    );
}

#[test]
fn nan_in_an_output_is_a_warning() {
    let folder = Folder::new();
    let model = ModelBuilder::new().input("x", Spec::f32()).operator("Asin", ["x"], "y");
    folder.save("nan.onnx", &model.output("y", Spec::f32()));
    let (_, stdout, stderr) = folder.fanin("run nan.onnx --input x=a.npy --json");
    assert_eq!(stdout, "{\"y\":[1.5707964,\"NaN\"]}\n");
    assert!(stderr.starts_with(r#"note: input "x" is converted from i64 to f32"#), "{stderr}");
    let (code, _, stderr) = folder.fanin("run nan.onnx --input x=float.npy");
    assert!(code == 0 && stderr.contains(r#"output "y" holds NaN in 1 of 2"#), "{stderr}");
}

#[cfg(feature = "ort")]
#[test]
fn a_missing_or_wrong_library_is_named_and_the_embedded_device_needs_none() {
    let folder = Folder::new();
    let other_library = cfg!(all(target_os = "linux", target_env = "gnu")).then_some("libm.so.6");
    for library in ["absent/libonnxruntime.so", "a.npy"].into_iter().chain(other_library) {
        let run = |device| {
            let arguments = format!("run add.onnx --inputs both.npz --device {device}");
            folder.run(Command::new(FANIN).env("ORT_DYLIB_PATH", library), &arguments)
        };
        let (code, _, stderr) = run("ort");
        assert!(code == 1 && stderr.contains("cannot load ONNX Runtime from"), "{stderr}");
        assert!(stderr.contains(library), "{stderr}");
        assert_eq!((run("embedded").0, run("embedded,ort").0), (0, 0));
    }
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
        "run add.onnx --output out.txt",
        "run add.onnx --output -",
        "run add.onnx --parts 0",
        "run add.onnx --parts 2 --at sum",
        "partition add.onnx --parts 2",
        "partition add.onnx --out parts",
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
