//! What is past a limit is refused by a process that could not hold it.

#![cfg(target_os = "linux")]

use std::fs::{self, File};
use std::process::Command;

use fanin::Spec;
use fanin_onnx::test::ModelBuilder;
use fanin_pipeline::npy;

use crate::support::{FANIN, Folder};

const CAP_KIB: usize = 256 << 10;

#[test]
fn refusals_fit_under_a_memory_cap() {
    let folder = Folder::new();
    for name in ["vast.toml", "vast.onnx", "vast.npy"] {
        File::create(folder.path(name)).unwrap().set_len(8 << 30).unwrap();
    }
    File::create(folder.path("line.txt")).unwrap().set_len(512 << 20).unwrap();
    fs::write(folder.path("deep.toml"), format!("format = {}", "[".repeat(1 << 20))).unwrap();
    let header = b"{'descr':'<i8','fortran_order':False,'shape':(100000000000,)}\n";
    let lie = [b"\x93NUMPY\x01\x00".as_slice(), &[header.len() as u8, 0], header].concat();
    fs::write(folder.path("lie.npy"), lie).unwrap();

    for (arguments, message) in [
        ("run vast.toml", "16777216 bytes"),
        ("run deep.toml", "deep.toml:1"),
        ("run vast.onnx", "2 GiB"),
        ("run add.onnx --input a=lie.npy", "lie.npy"),
        ("run add.onnx --input a=vast.npy", "vast.npy"),
        ("run echo.toml --lines text=line.txt", "16777216 bytes"),
        ("bench add.onnx --dim n=1000000000", "too large to make up"),
    ] {
        let mut capped = Command::new("sh");
        // Each thread's stack counts too.
        capped.env("TOKIO_WORKER_THREADS", "2");
        capped.args(["-c", &format!("ulimit -d {CAP_KIB} && exec \"$0\" \"$@\""), FANIN]);
        let (code, _, stderr) = folder.run(&mut capped, arguments);
        assert!(code == 1 && stderr.contains(message), "{arguments}: {stderr}");
        assert!(!stderr.contains("out of memory"), "{arguments}: {stderr}");
    }
}

#[test]
#[ignore = "needs ONNX Runtime; see tests/interop/run"]
fn the_memory_limit_is_the_option_or_else_the_files_or_else_the_systems() {
    let folder = Folder::new();
    let model = ModelBuilder::new().input("shape", Spec::i64().dim(2));
    let model = model.operator("ConstantOfShape", ["shape"], "zeros");
    folder
        .save("zeros.onnx", &model.operator("ReduceMax", ["zeros"], "y").output("y", Spec::f32()));
    let pipeline = "format = 1
memory_limit = '8MiB'
inputs.shape = { type = 'i64' }
outputs.y = 'zeros'
nodes.zeros = { model = 'zeros.onnx', inputs = ['shape'] }";
    fs::write(folder.path("zeros.toml"), pipeline).unwrap();
    npy::write(folder.path("16MiB.npy"), &[2048_i64, 2048].into()).unwrap();
    npy::write(folder.path("4GiB.npy"), &[1_i64 << 15, 1 << 15].into()).unwrap();

    for (arguments, refusal) in [
        ("zeros.onnx --input shape=16MiB.npy", None),
        ("zeros.onnx --input shape=16MiB.npy --memory-limit 4MiB", Some("limit of 4.0 MiB")),
        ("zeros.toml --input shape=16MiB.npy", Some("limit of 8.0 MiB")),
        ("zeros.toml --input shape=16MiB.npy --memory-limit 64MiB", None),
        ("zeros.onnx --input shape=4GiB.npy", Some("--memory-limit")),
    ] {
        let mut capped = Command::new("sh");
        capped.args(["-c", "ulimit -d 2097152 && exec \"$0\" \"$@\"", FANIN]);
        let (code, _, stderr) = folder.run(&mut capped, &format!("run {arguments} --device ort"));
        assert_eq!(code, i32::from(refusal.is_some()), "{arguments}: {stderr}");
        assert!(stderr.contains(refusal.unwrap_or_default()), "{arguments}: {stderr}");
    }
}
