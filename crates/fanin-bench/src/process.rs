//! Servers in processes of their own, and what Linux says of this one.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, ensure};
use tempfile::TempDir;

/// Killed when dropped.
pub struct Process {
    child: Child,
    /// Those of the first line that it printed, such as its addresses.
    pub words: Vec<String>,
    _folder: Option<TempDir>,
}

impl Process {
    pub fn start(command: &mut Command, _folder: Option<TempDir>) -> anyhow::Result<Self> {
        let (child, mut line) = (command.stdout(Stdio::piped()).spawn()?, String::new());
        let mut process = Self { child, words: Vec::new(), _folder };
        BufReader::new(process.child.stdout.as_mut().context("it has no stdout")?)
            .read_line(&mut line)?;
        process.words.extend(line.split_whitespace().map(String::from));
        ensure!(!process.words.is_empty(), "a server did not start");
        Ok(process)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = (self.child.kill(), self.child.wait());
    }
}

/// The number after `label` in `/proc/self/status`.
pub fn status(label: &str) -> anyhow::Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let number =
        status.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next());
    Ok(number.with_context(|| format!("the kernel reports no {label}"))?.parse()?)
}
