//! `fanin inspect`, `graph`, `bench` and `completions`, and traces.

use std::fs;

use serde_json::Value;

use crate::support::Folder;

#[test]
fn inspect_lists_inputs_outputs_nodes_devices_and_weights() {
    let expected = "\
inputs:
  a  i64[n]
  b  i64[n]
outputs:
  sum      i64[n]
  /less:0  bool[n]
nodes:
  add.onnx  add.onnx  on cuda  0 B  reads a, b
devices:
  cuda  cuda  0 B of weights
weights: 0 B
";
    assert_eq!(
        Folder::new().fanin("inspect add.onnx --device cuda"),
        (0, expected.into(), "".into())
    );
}

#[test]
fn a_saved_trace_puts_times_in_a_picture_of_its_own_graph_only() {
    let folder = Folder::new();
    let (code, _, stderr) = folder.fanin("run add.onnx --parts 2 --inputs both.npz --trace t.json");
    assert!(code == 0 && stderr.contains("critical path: part"), "{stderr}");
    for (format, start) in [("dot", "digraph"), ("mermaid", "flowchart"), ("svg", "<svg")] {
        let (code, picture, _) =
            folder.fanin(&format!("graph add.onnx --parts 2 --format {format}"));
        assert!(
            code == 0 && picture.starts_with(start) && picture.contains("on embedded"),
            "{picture}"
        );
    }
    assert_eq!(folder.fanin("graph add.onnx --parts 2 --trace t.json --output g.svg").0, 0);
    assert_eq!(fs::read_to_string(folder.path("g.svg")).unwrap().matches("%</text>").count(), 2);
    let (code, _, stderr) = folder.fanin("graph echo.toml --trace t.json");
    assert!(code == 1 && stderr.contains(r#"it has no node of the graph "echo""#), "{stderr}");
}

#[test]
fn a_run_that_times_out_exits_1_and_still_leaves_its_trace() {
    let folder = Folder::new();
    let (code, _, stderr) =
        folder.fanin("run add.onnx --inputs both.npz --timeout 0s --trace t.json -o o.npz");
    assert!(code == 1 && stderr.contains("deadline"), "{stderr}");
    assert!(fs::read_to_string(folder.path("t.json")).unwrap().contains("DeadlineExceeded"));
    assert!(!folder.path("o.npz").exists());
}

#[test]
fn made_up_inputs_agree_on_a_name_whatever_its_axis() {
    let folder = Folder::new();
    let file = "format = 1
        inputs.state = { type = 'f32', shape = [2, 'batch'] }
        inputs.x = { type = 'f32', shape = ['batch', 'steps', 'steps'] }
        outputs = { state = 'state', x = 'x' }";
    fs::write(folder.path("recurrent.toml"), file).unwrap();
    let (code, _, stderr) = folder.fanin("bench recurrent.toml --runs 1");
    assert!(
        code == 0 && stderr.contains("f32[2, 1]") && stderr.contains("f32[1, 32, 32]"),
        "{stderr}"
    );
}

#[test]
fn bench_counts_every_run_at_a_concurrency_or_a_rate() {
    let folder = Folder::new();
    for options in ["--concurrency 4 --dim n=3", "--rate 5000 --input a=a.npy"] {
        let (code, stdout, stderr) =
            folder.fanin(&format!("bench add.onnx --runs 20 --json {options}"));
        assert!(code == 0 && stderr.contains(r#"input "b" is a made-up i64["#), "{stderr}");
        let report: Value = serde_json::from_str(&stdout).unwrap();
        assert!(
            report["succeeded"] == 20
                && report["nodes"][0]["calls"] == 20
                && report["latency_ms"]["p99"].is_f64()
        );
    }
    let (code, stdout, _) = folder.fanin("bench add.onnx --runs 3 --timeout 0s");
    assert!(code == 1 && stdout.contains("failed      3 deadline_exceeded"), "{stdout}");
    assert!(folder.fanin("bench add.onnx --dim m=3").2.contains(r#"no input has a dimension "m""#));
}

#[test]
fn completions_and_logging_are_there_when_asked_for() {
    let folder = Folder::new();
    assert!(folder.fanin("completions bash").1.contains("--concurrency"));
    let (code, _, stderr) = folder.fanin("run add.onnx --inputs both.npz -v");
    assert!(code == 0 && stderr.contains("loaded") && !stderr.contains('\x1b'), "{stderr}");
}

#[test]
fn no_file_that_a_pipeline_names_is_replaced() {
    let folder = Folder::new();
    fs::rename(folder.path("add.onnx"), folder.path("model.bin")).unwrap();
    let node = "nodes.m = { model = 'model.bin', inputs = ['a', 'b'] }";
    let text =
        format!("format = 1\ninputs = {{ a = {{}}, b = {{}} }}\n{node}\noutputs.y = 'm.sum'");
    fs::write(folder.path("p.toml"), text).unwrap();
    let (code, _, stderr) = folder.fanin("run p.toml --inputs both.npz --trace model.bin");
    assert!(code == 1 && stderr.contains("that names a model's file"), "{stderr}");
}
