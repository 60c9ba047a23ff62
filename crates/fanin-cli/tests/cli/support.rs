use std::fs;
use std::path::PathBuf;
use std::process::Command;

use fanin::{Spec, Tensor};
use fanin_onnx::test::ModelBuilder;
use fanin_pipeline::npy;
use tempfile::TempDir;

pub const FANIN: &str = env!("CARGO_BIN_EXE_fanin");

/// A folder with `add.onnx` and arrays for it.
pub struct Folder(pub TempDir);

impl Folder {
    pub fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        let vector = || Spec::i64().dim("n");
        let model = ModelBuilder::new()
            .input("a", vector())
            .input("b", vector())
            .operator("Add", ["a", "b"], "sum")
            .operator("Less", ["a", "b"], "/less:0")
            .output("sum", vector())
            .output("/less:0", Spec::bool().dim("n"));
        folder.save("add.onnx", &model);

        let (a, b) = (Tensor::from([1_i64, 5]), Tensor::from([2_i64, 2]));
        npy::write(folder.path("a.npy"), &a).unwrap();
        npy::write(folder.path("b.npy"), &b).unwrap();
        npy::write(folder.path("float.npy"), &[1.0_f32, 2.5].into()).unwrap();
        npy::write(folder.path("long.npy"), &[1_i64; 3].into()).unwrap();
        npy::write_archive(folder.path("a.npz"), [("a", &a)]).unwrap();
        npy::write_archive(folder.path("both.npz"), [("b", &b), ("a", &a)]).unwrap();
        npy::write_archive(folder.path("answers.npz"), [("a", &a), ("b", &b), ("sum", &a)])
            .unwrap();
        npy::write_archive(folder.path("empty.npz"), []).unwrap();
        let echo =
            "format = 1\ninputs.text = { type = 'bytes', shape = ['n'] }\noutputs.echo = 'text'";
        fs::write(folder.path("echo.toml"), echo).unwrap();
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn save(&self, name: &str, model: &ModelBuilder) {
        fs::write(self.path(name), model.to_bytes()).unwrap();
    }

    /// The exit code, stdout and stderr.
    pub fn fanin(&self, arguments: &str) -> (i32, String, String) {
        self.run(&mut Command::new(FANIN), arguments)
    }

    pub fn run(&self, command: &mut Command, arguments: &str) -> (i32, String, String) {
        let output =
            command.current_dir(&self.0).args(arguments.split_whitespace()).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
    }
}

#[cfg(unix)]
pub fn signal(child: &std::process::Child, name: &str) {
    let kill = format!("kill -{name} {}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}
