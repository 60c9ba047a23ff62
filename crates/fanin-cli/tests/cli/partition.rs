//! `fanin partition`, and `fanin run` in parts.

use crate::support::Folder;

#[test]
fn parts_in_memory_and_on_disk_give_what_the_whole_does() {
    let folder = Folder::new();
    let (code, table, _) = folder.fanin("partition add.onnx --parts 2 --out parts");
    let rows: Vec<Vec<_>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!(code, 0);
    assert_eq!(rows[0], ["part", "device", "operators", "weights", "cost", "traffic"]);
    assert_eq!(rows[2][..3], ["part1.onnx", "embedded", "1"]);

    let whole = folder.fanin("run add.onnx --inputs both.npz");
    for target in ["parts/pipeline.toml", "add.onnx --parts 2", "add.onnx --at sum --memory 1MB"] {
        assert_eq!(folder.fanin(&format!("run {target} --inputs both.npz")), whole);
    }
}

#[test]
fn a_cut_that_cannot_be_made_exits_1_and_writes_nothing() {
    let folder = Folder::new();
    for (arguments, message) in [
        ("partition add.onnx --parts 3 --out parts", "add.onnx: it cannot be cut into 3 parts"),
        ("partition a.npy --parts 2 --out parts", "a.npy: not an ONNX model"),
        ("partition add.onnx --parts 2 --out a.npy", "cannot write to a.npy"),
        ("run add.onnx --at total", r#"add.onnx: it computes no tensor "total""#),
        ("run add.onnx --device ort,embedded", "no device after it would get one; list it last"),
        ("run pipeline.toml --parts 2", "a pipeline file has its own parts"),
        ("run pipeline.toml", "cannot read pipeline.toml"),
    ] {
        let (code, stdout, stderr) = folder.fanin(arguments);
        assert!(code == 1 && stdout.is_empty() && stderr.contains(message), "{stderr}");
        assert!(!folder.path("parts").exists());
    }
}
