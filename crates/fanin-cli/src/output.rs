//! Standard output, standard error, and the files that a command writes.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, ensure};
use fanin_pipeline::Draft;

use crate::target::Target;

/// The target of the logs that stand for notes, warnings and errors.
pub const MESSAGES: &str = "fanin::command";
static LOGS_MESSAGES: AtomicBool = AtomicBool::new(false);

/// A reader that has left is no error.
pub fn print(lines: impl IntoIterator<Item = impl Display>) -> anyhow::Result<()> {
    let mut stdout = io::BufWriter::new(io::stdout().lock());
    let printed = lines.into_iter().try_for_each(|line| writeln!(stdout, "{line}"));
    match printed.and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        printed => printed.context("cannot write to standard output"),
    }
}

/// From now on notes, warnings and errors are logs.
pub fn log_messages() {
    LOGS_MESSAGES.store(true, Relaxed);
}

macro_rules! messages {
    ($($name:ident: $colour:literal, $level:ident;)*) => {$(
        pub fn $name(message: impl Display) {
            match LOGS_MESSAGES.load(Relaxed) {
                true => tracing::$level!(target: MESSAGES, "{message:#}"),
                false => tell(stringify!($name), $colour, message),
            }
        }
    )*};
}

messages! {
    note: 36, info;
    warning: 33, warn;
    error: 31, error;
}

fn tell(label: &str, colour: u8, message: impl Display) {
    let (on, off) =
        if has_colour() { (format!("\x1b[1;{colour}m"), "\x1b[0m") } else { (String::new(), "") };
    _ = writeln!(io::stderr(), "{on}{label}:{off} {}", plain(format_args!("{message:#}")));
}

/// Names come from files, and may hold terminal controls.
pub fn plain(text: impl Display) -> String {
    let show = |char: char| match char.is_control() && char != '\n' {
        true => char.escape_default().to_string(),
        false => char.into(),
    };
    text.to_string().chars().map(show).collect()
}

pub fn has_colour() -> bool {
    io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty())
}

/// Tries each file that is `wanted`, so that a wrong path shows before the work. None may be one of `read`.
pub fn check_writable<'a>(
    wanted: impl IntoIterator<Item = &'a PathBuf>,
    read: impl IntoIterator<Item = &'a PathBuf>,
    target: &Target,
) -> anyhow::Result<()> {
    let resolve = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    let mut used: Vec<_> = read.into_iter().map(|path| resolve(path)).collect();
    for path in wanted {
        let is_source =
            path.extension().is_some_and(|it| it == "onnx" || it == "toml") || target.reads(path);
        ensure!(!is_source, "cannot write {}: that names a model's file", path.display());
        ensure!(
            !used.contains(&resolve(path)),
            "cannot write {}: this command uses it already",
            path.display()
        );
        used.push(resolve(path));
        Draft::create(path)?;
    }
    Ok(())
}

/// Columns, each as wide as its widest cell.
pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let rows: Vec<_> =
        rows.into_iter().map(|row| row.map(|cell| plain(cell).replace('\n', r"\n"))).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [_; N] = std::array::from_fn(width);
    let pad = |(cell, width): (&String, usize)| {
        format!("  {cell}{}", " ".repeat(width - cell.chars().count()))
    };
    rows.iter()
        .map(|row| row.iter().zip(widths).map(pad).collect::<String>().trim_end().into())
        .collect()
}
