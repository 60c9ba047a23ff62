//! `fanin devices`, and devices that cannot run.

use std::process::Command;

use crate::support::{FANIN, Folder};

/// As on a machine with neither a GPU nor ONNX Runtime.
fn on_a_bare_machine(arguments: &str) -> (i32, String, String) {
    let mut command = Command::new(FANIN);
    command.env("CUDA_VISIBLE_DEVICES", "").env("ORT_DYLIB_PATH", "absent.so");
    Folder::new().run(&mut command, arguments)
}

#[test]
fn each_device_is_listed_with_its_hardware_or_what_it_lacks() {
    let (code, stdout, _) = on_a_bare_machine("devices");
    let expected = [
        ("embedded    available ", "cores"),
        ("ort         unavailable ", if cfg!(feature = "ort") { "absent.so" } else { "built" }),
        ("cuda        unavailable ", "NVIDIA driver"),
        ("ort-cuda    unavailable ", "NVIDIA driver"),
    ];
    assert_eq!((code, stdout.lines().count()), (0, expected.len()), "{stdout}");
    for (line, (start, cause)) in stdout.lines().zip(expected) {
        assert!(line.starts_with(start) && line.contains(cause), "{line}");
    }
}

#[test]
fn a_gpu_that_cannot_be_used_exits_1_and_says_what_is_missing() {
    let tract = if cfg!(feature = "cuda") { "CUDA driver" } else { "--features cuda" };
    let ort = if cfg!(feature = "ort") { "ONNX Runtime" } else { "--features ort" };
    for (device, missing) in [("cuda", tract), ("ort-cuda", ort), ("ort-cuda:1", ort)] {
        let arguments = format!("run add.onnx --inputs both.npz --device {device}");
        let (code, stdout, stderr) = on_a_bare_machine(&arguments);
        assert!(code == 1 && stdout.is_empty() && stderr.contains(missing), "{stderr}");
    }
}
