//! Contenders in C++, which run as child processes and time themselves.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, ensure};
use tempfile::TempDir;

pub struct PeerProgram(TempDir);

impl PeerProgram {
    /// Fails if the compiler or a library is missing.
    pub fn compile(source: &str, flags: &[&str]) -> anyhow::Result<Self> {
        let folder = TempDir::new()?;
        std::fs::write(folder.path().join("peer.cpp"), source)?;
        let output = Command::new("c++")
            .current_dir(&folder)
            .args(["-std=c++17", "-O3", "-DNDEBUG", "-pthread", "-o", "peer", "peer.cpp"])
            .args(flags)
            .output()
            .context("cannot run c++")?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}", complaint.lines().next().unwrap_or("c++ failed"));
        Ok(Self(folder))
    }

    pub fn start(&self, arguments: &[&str]) -> anyhow::Result<Peer> {
        let mut command = Command::new(self.0.path().join("peer"));
        let mut child =
            command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(child.stdout.take().context("the peer has no stdout")?);
        Ok(Peer { child, answers })
    }
}

pub struct Peer {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Peer {
    pub fn tell(&mut self, line: impl std::fmt::Display) -> anyhow::Result<()> {
        let stdin = self.child.stdin.as_mut().context("the peer has no stdin")?;
        Ok(stdin.write_all(format!("{line}\n").as_bytes())?)
    }

    /// Sends a number of repeats, and gets back how many nanoseconds they took.
    pub fn time(&mut self, repeats: usize) -> anyhow::Result<Duration> {
        self.tell(repeats)?;
        let mut answer = String::new();
        self.answers.read_line(&mut answer)?;
        Ok(Duration::from_nanos(answer.trim().parse().context("the peer failed")?))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // This closes its stdin, which ends it.
        _ = self.child.wait();
    }
}
