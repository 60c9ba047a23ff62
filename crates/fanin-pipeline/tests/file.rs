//! Pipeline files, written by hand and by the partitioner.

use std::fs;
use std::path::PathBuf;

use fanin::{Request, Spec, Tensor};
use fanin_onnx::test::ModelBuilder;
use fanin_onnx::{Model, Partition, Strategy};
use fanin_pipeline::{Engine, Pipeline, write_partition};
use tempfile::TempDir;

/// It must always open as it stands.
const FORMAT_1: &str = r#"format = 1
name = "difference"
static_assignment = true

[devices.left]
kind = "embedded"
threads = 1
slots = 2
memory = 1_000_000

[devices.right]
kind = "embedded"

[inputs.x]
type = "f32"
shape = ["n"]

[inputs.anything]

[nodes.last]
model = "models/sub.onnx"
device = ["left", "right"]
inputs = { a = "x", b = "first.y" }

[nodes.first]
model = "models/sub.onnx"
device = "left"
copies = 2
inputs = { a = "anything", b = "x" }

[outputs]
y = "last"
"#;

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        fs::create_dir(folder.path("models")).unwrap();
        let model = ModelBuilder::new().input("a", Spec::f32()).input("b", Spec::f32());
        let model = model.operator("Sub", ["a", "b"], "y").output("y", Spec::f32());
        fs::write(folder.path("models/sub.onnx"), model.to_bytes()).unwrap();
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    async fn read(&self, text: &str) -> anyhow::Result<Pipeline> {
        fs::write(self.path("p.toml"), text)?;
        Pipeline::read(self.path("p.toml")).await
    }

    /// Negates `names[0]` into `names[1]`, and so on.
    fn chain(&self, names: &[&str], parts: usize) -> Partition {
        let model = ModelBuilder::new().input(names[0], Spec::f32().dim(fanin::Dim::Free));
        let model =
            names.windows(2).fold(model, |all, pair| all.operator("Neg", [pair[0]], pair[1]));
        let model = model.output(names[names.len() - 1], Spec::f32());
        fs::write(self.path("chain.onnx"), model.to_bytes()).unwrap();
        let model = Model::read(self.path("chain.onnx")).unwrap();
        model.partition(&Strategy::parts(parts)).unwrap().on(["cpu"])
    }

    fn write(&self, partition: &Partition, name: &str) -> anyhow::Result<PathBuf> {
        write_partition(partition, &[("cpu", Engine::Embedded)], self.path(name))
    }

    fn list(&self, name: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(name)).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

#[tokio::test]
async fn format_1_runs_however_an_editor_saved_it() {
    let folder = Folder::new();
    let on_windows = format!("\u{feff}{}", FORMAT_1.replace('\n', "\r\n"));
    for text in [FORMAT_1, FORMAT_1.trim_end(), &on_windows] {
        let (executor, plan) = folder.read(text).await.unwrap().load().await.unwrap();
        assert_eq!((plan.graph().name(), executor.devices().len() > 1), ("difference", true));
        let request = Request::new().input("x", [5.0_f32]).input("anything", [1.0_f32]);
        assert_eq!(plan.run(request).await.unwrap().tensor("y").unwrap(), &[9.0_f32].into());
    }
}

#[tokio::test]
async fn a_lone_model_needs_no_device() {
    let (folder, node) =
        (Folder::new(), "nodes.m = { model = 'models/sub.onnx', inputs = ['x', 'x'] }");
    let pipeline =
        folder.read(&format!("format = 1\ninputs.x = {{}}\n{node}\noutputs.y = 'm'")).await;
    let (_executor, plan) = pipeline.unwrap().load().await.unwrap();
    let outputs = plan.run(Request::new().input("x", [5.0_f32])).await.unwrap();
    assert_eq!(outputs.tensor("y").unwrap(), &[0.0_f32].into());
}

#[tokio::test]
async fn a_mistake_is_named_with_its_line() {
    let folder = Folder::new();
    for (right, wrong, message) in [
        ("format = 1", "", "p.toml:1: not a pipeline file"),
        ("format = 1", "format = 3\nnovelty = 1", "p.toml:1: format 3 is unknown"),
        ("name = ", "name ", "p.toml:2: "),
        (
            "threads",
            "thread",
            r#":7: device "left": there is no key "thread"; did you mean "threads"?"#,
        ),
        ("threads = 1", "threads = 0", r#"p.toml:7: device "left": `threads` must be at least 1"#),
        ("slots = 2", "library = 'x'", r#"p.toml:8: device "left": there is no key "library""#),
        (r#""embedded""#, r#""tpu""#, r#"p.toml:6: device "left": there is no kind "tpu""#),
        (r#""f32""#, r#""float""#, r#"p.toml:15: input "x": "#),
        (
            r#""f32""#,
            r#""i64""#,
            r#"p.toml:29: node "first": input "b": expected f32[..], but "x""#,
        ),
        (
            r#"["n"]"#,
            "[-1]",
            r#"p.toml:16: input "x": `shape`: an extent is a whole number, a name, or "?""#,
        ),
        ("sub.onnx", "absent.onnx", "p.toml:21: "),
        (
            r#""right"]"#,
            r#""rigth"]"#,
            r#"p.toml:22: node "last": there is no device "rigth"; did you mean "right"?"#,
        ),
        (r#"["left", "right"]"#, "[]", "p.toml:"),
        ("first.y", "first.z", r#"p.toml:23: there is no value "first.z"; did you mean"#),
        (r#"a = "x", "#, "", r#"p.toml:20: node "last": input "a" is not wired"#),
        (r#"a = "x""#, r#"c = "x""#, r#"p.toml:23: node "last": there is no input "c""#),
        (r#"b = "x""#, r#"b = "last""#, r#"cycle: "last" reads "first" reads "last""#),
        ("1_000_000", "0", "`memory`: expected a size above zero"),
        ("1_000_000", "'lots'", "`memory`: expected a size above zero"),
        ("copies = 2", "copies = 0", "`copies` must be at least 1"),
    ] {
        let text = FORMAT_1.replacen(right, wrong, 1);
        let loading = async { folder.read(&text).await?.load().await };
        let error = loading.await.unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[tokio::test]
async fn a_written_partition_runs_whatever_its_tensors_are_called() {
    let folder = Folder::new();
    let names = ["part0.a.b", "a.b", "\"\n[outputs]", "/x:0 ü", "part0.y", "'''\\"];
    for parts in 1..names.len() {
        let pipeline = folder.write(&folder.chain(&names, parts), "out").unwrap();
        let (_executor, plan) = fanin_pipeline::load(pipeline).await.unwrap();
        let outputs = plan.run(Request::new().input(names[0], [2.0_f32])).await.unwrap();
        assert_eq!(outputs.tensor(names[5]).unwrap(), &Tensor::from([-2.0_f32]));
    }
}

#[test]
fn a_partition_replaces_an_earlier_one_and_nothing_else() {
    let (folder, names) = (Folder::new(), ["a", "b", "c", "d"]);
    folder.write(&folder.chain(&names, 3), "out").unwrap();
    fs::write(folder.path("out/notes.txt"), "").unwrap();
    folder.write(&folder.chain(&names, 2), "out").unwrap();
    assert_eq!(folder.list("out"), ["notes.txt", "part0.onnx", "part1.onnx", "pipeline.toml"]);

    fs::write(folder.path("out/part2.onnx"), "the user's").unwrap();
    folder.write(&folder.chain(&names, 1), "out").unwrap();
    let error = folder.write(&folder.chain(&names, 3), "out").unwrap_err().to_string();
    assert!(error.contains("part2.onnx is in the way"), "{error}");
    assert_eq!(folder.list("out"), ["notes.txt", "part0.onnx", "part2.onnx", "pipeline.toml"]);

    fs::write(folder.path("models/pipeline.toml"), FORMAT_1).unwrap();
    let error = folder.write(&folder.chain(&names, 2), "models").unwrap_err().to_string();
    assert!(error.contains("pipeline.toml is in the way"), "{error}");
    assert_eq!(folder.list("models"), ["pipeline.toml", "sub.onnx"]);
}
