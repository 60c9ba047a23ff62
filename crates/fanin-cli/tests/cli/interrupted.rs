//! An `--output` that cannot be finished.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};

use fanin_pipeline::npy;

use crate::support::{FANIN, Folder, signal};

/// Runs the command after a line of the shell.
fn after(line: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{line}; exec \"$0\" \"$@\""), FANIN]);
    command
}

fn saved(folder: &Folder) -> Vec<std::fs::DirEntry> {
    folder.path("out").read_dir().unwrap().flatten().collect()
}

/// Returns once it has written a line, and waits for the next.
fn writing(folder: &Folder, shell: &str) -> Child {
    std::fs::create_dir(folder.path("out")).unwrap();
    let mut command = after(shell);
    command.current_dir(&folder.0).args(["run", "echo.toml", "--lines=text=-", "--output=out/all"]);
    let mut child = command.stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    writeln!(child.stdin.as_mut().unwrap(), "one").unwrap();
    while !saved(folder).iter().any(|file| file.metadata().is_ok_and(|it| it.len() > 0)) {
        std::thread::yield_now();
    }
    child
}

#[test]
fn a_signal_leaves_no_file() {
    let folder = Folder::new();
    let mut child = writing(&folder, "true");
    let _open = child.stdin.take();
    signal(&child, "TERM");
    assert_eq!((child.wait().unwrap().signal(), saved(&folder).len()), (Some(15), 0));
}

#[test]
fn sighup_leaves_no_file_unless_it_is_ignored() {
    // The tests may themselves have been started to ignore it.
    let [plain, under_nohup] = [Folder::new(), Folder::new()];
    let mut child =
        writing(&plain, r#"exec perl -e '$SIG{HUP} = "DEFAULT"; exec @ARGV' "$0" "$@""#);
    let _open = child.stdin.take();
    signal(&child, "HUP");
    assert_eq!((child.wait().unwrap().signal(), saved(&plain).len()), (Some(1), 0));

    let mut child = writing(&under_nohup, "trap '' HUP");
    signal(&child, "HUP");
    assert!(child.wait().unwrap().success() && under_nohup.path("out/all").exists());
}

#[test]
fn a_full_disk_gives_one_message() {
    let folder = Folder::new();
    std::fs::create_dir(folder.path("out")).unwrap();
    npy::write(folder.path("large.npy"), &vec![1_i64; 10_000].into()).unwrap();
    std::fs::write(folder.path("many.txt"), "line\n".repeat(1000)).unwrap();
    let add = "add.onnx --input a=large.npy --input b=large.npy";
    for rest in [
        format!("{add} --output out/a.npz"),
        format!("{add} --output out/a.json"),
        "echo.toml --lines text=many.txt --output out/a".into(),
    ] {
        let (code, _, stderr) =
            folder.run(&mut after("trap '' XFSZ; ulimit -f 8"), &format!("run {rest}"));
        assert_eq!(
            (code, stderr.matches("os error").count(), saved(&folder).len()),
            (1, 1, 0),
            "{stderr}"
        );
        assert!(
            stderr.starts_with("error: cannot write") && stderr.lines().count() == 1,
            "{stderr}"
        );
    }
}
