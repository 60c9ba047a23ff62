//! Operators that the embedded device refuses, when no device is chosen.

use std::fs;
use std::process::Command;

use fanin::Spec;
use fanin_onnx::test::ModelBuilder;

use crate::support::{FANIN, Folder};

const COMMANDS: [&str; 2] = ["run words.onnx --input a=a.npy", "run words.toml --input a=a.npy"];

fn folder() -> Folder {
    let folder = Folder::new();
    let model = ModelBuilder::new()
        .input("a", Spec::i64().dim(2))
        .operator("TfIdfVectorizer", ["a"], "counts")
        .text("mode", "TF")
        .int("min_gram_length", 1)
        .int("max_gram_length", 1)
        .int("max_skip_count", 0)
        .ints("ngram_counts", &[0])
        .ints("ngram_indexes", &[0])
        .ints("pool_int64s", &[5])
        .operator("Neg", ["counts"], "y")
        .output("y", Spec::f32());
    folder.save("words.onnx", &model);
    let pipeline = "format = 1
inputs.a = { type = 'i64' }
outputs.y = 'words'
nodes.words = { model = 'words.onnx', inputs = ['a'] }";
    fs::write(folder.path("words.toml"), pipeline).unwrap();
    folder
}

#[test]
#[ignore = "needs ONNX Runtime; see tests/interop/run"]
fn they_go_to_onnx_runtime_with_a_note_unless_a_device_is_chosen() {
    let folder = folder();
    for command in COMMANDS {
        let (code, stdout, stderr) = folder.fanin(command);
        assert!(code == 0 && stdout.contains("[-1"), "{stdout}{stderr}");
        assert!(
            stderr.contains("TfIdfVectorizer") && stderr.contains("ONNX Runtime runs"),
            "{stderr}"
        );
        assert_eq!(folder.fanin(&format!("{command} --device embedded")).0, 1);
    }
}

#[test]
fn without_the_library_the_refusal_names_the_operator_and_the_way_out() {
    for command in COMMANDS {
        let (code, _, stderr) =
            folder().run(Command::new(FANIN).env("ORT_DYLIB_PATH", "absent.so"), command);
        assert!(code == 1 && stderr.contains("TfIdfVectorizer"), "{stderr}");
        assert!(stderr.contains("--device ort"), "{stderr}");
    }
}
