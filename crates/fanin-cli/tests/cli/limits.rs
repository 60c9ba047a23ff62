//! What is past a limit is refused by a process that could not hold it.

#![cfg(target_os = "linux")]

use std::fs::{self, File};
use std::process::Command;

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
