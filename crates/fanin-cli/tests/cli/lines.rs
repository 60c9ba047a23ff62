//! `fanin run` on text.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::{FANIN, Folder};

fn records(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn texts_under_one_name_are_a_batch_and_stay_text_in_json() {
    let folder = Folder::new();
    let (code, stdout, _) = folder.fanin(r#"run echo.toml --text text=a=b --text text="\é --json"#);
    assert_eq!((code, records(&stdout)), (0, vec![json!({"echo": ["a=b", "\"\\é"]})]));
    let (code, _, stderr) = folder.fanin("run add.onnx --text a=hello");
    assert!(code == 1 && stderr.contains(r#"input "a" takes i64[n], not text"#), "{stderr}");
}

#[test]
fn each_line_gets_a_record_in_order_and_a_bad_one_fails_alone() {
    let folder = Folder::new();
    fs::write(folder.path("lines.txt"), b"\xef\xbb\xbfone\r\n\r\ncaf\xe9\r\nlast").unwrap();
    let echo =
        |line: u8, text: &str| json!({"line": line, "text": text, "outputs": {"echo": [text]}});
    let expected = [
        echo(1, "one"),
        echo(2, ""),
        json!({"line": 3, "error": "line 3 is not UTF-8"}),
        echo(4, "last"),
    ];
    let (code, stdout, stderr) = folder.fanin("run echo.toml --lines text=lines.txt");
    assert_eq!((code, records(&stdout)), (1, expected.to_vec()));
    assert!(
        stderr.starts_with("error: 1 of 4 lines failed") && !stderr.contains('\x1b'),
        "{stderr}"
    );

    assert_eq!(folder.fanin("run echo.toml --lines text=lines.txt --output out.jsonl").1, "");
    assert_eq!(fs::read_to_string(folder.path("out.jsonl")).unwrap(), stdout);
    let (code, _, stderr) = folder.fanin("run echo.toml --lines text=lines.txt --output lines.txt");
    assert!(code == 1 && stderr.contains("uses it already"), "{stderr}");
}

#[test]
fn standard_input_is_answered_line_by_line_and_a_closed_pipe_ends_it_quietly() {
    let folder = Folder::new();
    let mut command = Command::new(FANIN);
    command.current_dir(&folder.0).args(["run", "echo.toml", "--lines", "text=-"]);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut stdin, stdout) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
    writeln!(stdin, "first").unwrap();
    let first = BufReader::new(stdout).lines().next().unwrap().unwrap();
    assert_eq!(records(&first)[0]["text"], "first");
    // A child that another test is starting may hold the pipe for a moment.
    while writeln!(stdin, "more").is_ok() {}
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}
