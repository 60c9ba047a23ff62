//! A process of `fanin serve`.

use std::io::{BufRead, BufReader, Lines, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStderr, Command, Stdio};

use crate::support::{FANIN, Folder};

/// Killed when dropped. Its token is `sesame`.
pub struct Served {
    pub child: Child,
    messages: Lines<BufReader<ChildStderr>>,
    http: String,
    grpc: String,
}

impl Served {
    pub fn start(folder: &Folder, arguments: &[&str]) -> Self {
        let mut command = Command::new(FANIN);
        command.current_dir(&folder.0).arg("serve").args(arguments).args(["--http=0", "--grpc=0"]);
        let mut child =
            command.env("FANIN_TOKEN", "sesame").stderr(Stdio::piped()).spawn().unwrap();
        let mut messages = BufReader::new(child.stderr.take().unwrap()).lines();
        let line = messages.next().unwrap().unwrap();
        let address = |index| {
            line.split("http://").nth(index).expect(&line).split([',', '"']).next().unwrap().into()
        };
        Self { child, messages, http: address(1), grpc: address(2) }
    }

    pub fn as_device(&self) -> String {
        format!("kind = \"remote\"\nendpoints = \"{}\"\ntoken_env = \"TOKEN\"", self.grpc)
    }

    /// Waits for the next line on its standard error.
    pub fn message(&mut self) -> String {
        self.messages.next().unwrap().unwrap()
    }

    #[cfg(unix)]
    pub fn signal(&self, name: &str) {
        crate::support::signal(&self.child, name);
    }

    /// The status and the body.
    pub fn http(&self, method: &str, path: &str, body: &str) -> (u16, String) {
        let (mut stream, mut response) = (TcpStream::connect(&self.http).unwrap(), String::new());
        let headers = format!("authorization: Bearer sesame\r\ncontent-length: {}", body.len());
        write!(stream, "{method} {path} HTTP/1.0\r\n{headers}\r\n\r\n{body}").unwrap();
        stream.read_to_string(&mut response).unwrap();
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.into())
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        _ = (self.child.kill(), self.child.wait());
    }
}
