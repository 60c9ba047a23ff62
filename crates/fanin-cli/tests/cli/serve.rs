//! `fanin serve`, and pipelines that use it.

use std::fs;
use std::process::Command;

use crate::served::Served;
use crate::support::{FANIN, Folder};

fn run_with(folder: &Folder, token: &str, arguments: &str) -> (i32, String, String) {
    folder.run(Command::new(FANIN).env("TOKEN", token), arguments)
}

#[test]
fn a_file_may_name_the_tokens_header_and_give_a_size_with_its_unit() {
    let folder = Folder::new();
    let served = Served::start(&folder, &["echo.toml"]);
    let file = format!(
        "format = 1
        inputs.text = {{}}
        nodes.echo = {{ step = 'remote', name = 'echo', inputs = ['text'] }}
        outputs.answer = 'echo'
        [devices.server]
        token_header = 'authorization'
        max_message_bytes = '1KiB'
        {}",
        served.as_device()
    );
    fs::write(folder.path("relay.toml"), file).unwrap();
    let relay = |text: &str| {
        run_with(&folder, "Bearer sesame", &format!("run relay.toml --json --text text={text}"))
    };
    assert_eq!(relay("hello"), (0, "{\"answer\":[\"hello\"]}\n".into(), String::new()));
    let (code, _, stderr) = relay(&"x".repeat(1025));
    assert!(code == 1 && stderr.contains("1024"), "{stderr}");
}

#[test]
fn a_written_partition_runs_on_a_server_once_its_device_is_remote() {
    let folder = Folder::new();
    assert_eq!(folder.fanin("partition add.onnx --parts 2 --out parts").0, 0);
    let served = Served::start(&folder, &["parts/part0.onnx", "parts/part1.onnx"]);
    let text = fs::read_to_string(folder.path("parts/pipeline.toml")).unwrap();
    fs::write(
        folder.path("parts/pipeline.toml"),
        text.replace("kind = \"embedded\"", &served.as_device()),
    )
    .unwrap();

    let arguments = "run parts/pipeline.toml --inputs both.npz";
    assert_eq!(
        run_with(&folder, "sesame", arguments),
        folder.fanin("run add.onnx --inputs both.npz")
    );
    let (code, _, stderr) = run_with(&folder, "guess", &format!("{arguments} -vv"));
    assert!(
        code == 1 && stderr.contains("access is refused") && !stderr.contains("guess"),
        "{stderr}"
    );
}

#[test]
fn a_remote_step_takes_its_signature_from_the_server() {
    let folder = Folder::new();
    let served = Served::start(&folder, &["echo.toml"]);
    let node = "nodes.there = { step = 'remote', name = 'echo', inputs = { text = 'words' } }";
    let text =
        format!("format = 1\ninputs.words = {{}}\n{node}\noutputs.back = 'there'\n[devices.far]\n");
    fs::write(folder.path("p.toml"), text + &served.as_device()).unwrap();
    let ran = run_with(&folder, "sesame", "run p.toml --text words=hello --json");
    assert_eq!(ran, (0, "{\"back\":[\"hello\"]}\n".into(), "".into()));
}

#[cfg(unix)]
#[test]
fn sigterm_exits_0() {
    let mut served = Served::start(&Folder::new(), &["add.onnx"]);
    served.signal("TERM");
    assert_eq!(served.child.wait().unwrap().code(), Some(0));
}

#[test]
fn targets_of_one_stem_are_refused() {
    let (code, _, stderr) = Folder::new().fanin("serve add.onnx ./add.onnx --http 0");
    assert!(code == 1 && stderr.contains(r#"two targets would be served as "add""#), "{stderr}");
}
