//! Contenders in other languages, which run as child processes and time themselves.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, ensure};
use tempfile::TempDir;

pub enum Language {
    C,
    Cpp,
}

pub struct PeerProgram(TempDir);

impl PeerProgram {
    /// Fails if the compiler or a library is missing.
    pub fn compile(language: Language, source: &str, flags: &[&str]) -> anyhow::Result<Self> {
        let (compiler, standard, file) = match language {
            Language::C => ("cc", "-std=gnu11", "peer.c"),
            Language::Cpp => ("c++", "-std=c++17", "peer.cpp"),
        };
        let folder = TempDir::new()?;
        std::fs::write(folder.path().join(file), source)?;
        let output = Command::new(compiler)
            .current_dir(&folder)
            .args([standard, "-O3", "-DNDEBUG", "-pthread", "-o", "peer", file])
            .args(flags)
            .output()
            .with_context(|| format!("cannot run {compiler}"))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "{}",
            complaint.lines().next().unwrap_or("the compiler failed")
        );
        Ok(Self(folder))
    }

    pub fn start(&self, arguments: &[&str]) -> anyhow::Result<Peer> {
        Peer::start(Command::new(self.0.path().join("peer")).args(arguments))
    }
}

/// Makes every warning an error, which is how tests lint a peer.
#[cfg(test)]
pub const STRICT: [&str; 3] = ["-Wall", "-Wextra", "-Werror"];

pub struct Peer {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Peer {
    pub fn start(command: &mut Command) -> anyhow::Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(child.stdout.take().context("the peer has no stdout")?);
        Ok(Self { child, answers })
    }

    pub fn tell(&mut self, line: impl std::fmt::Display) -> anyhow::Result<()> {
        let stdin = self.child.stdin.as_mut().context("the peer has no stdin")?;
        Ok(stdin.write_all(format!("{line}\n").as_bytes())?)
    }

    /// Sends work, such as a number of repeats, and gets back how many nanoseconds it took.
    pub fn time(&mut self, work: impl std::fmt::Display) -> anyhow::Result<Duration> {
        self.tell(work)?;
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
