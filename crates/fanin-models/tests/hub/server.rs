//! A Hub with the one repository `owner/repo`, which can misbehave as real ones do.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use std::sync::Arc;

use fanin_models::hub::Hub;
use parking_lot::{Mutex, MutexGuard};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

/// The server, and an empty cache for its clients.
pub struct Server {
    pub url: String,
    pub cache: TempDir,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    commits: HashMap<String, HashMap<String, Vec<u8>>>,
    branches: HashMap<String, String>,
    pub requests: Vec<Request>,
    /// What goes wrong with the next downloads.
    pub faults: VecDeque<Fault>,
    pub redirect: Option<Redirect>,
    /// A 404 does not say what is missing, as on some mirrors.
    pub is_terse: bool,
    pub ignores_ranges: bool,
    pub etag: Option<&'static str>,
}

#[derive(Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub headers: HashMap<String, String>,
}

#[derive(Clone, Copy)]
pub enum Fault {
    /// The connection ends after this many bytes of the body.
    DropAfter(usize),
    /// The body has this length, and its header agrees.
    Resize(usize),
    Status(u16),
}

pub enum Redirect {
    /// To this prefix and the same path, with nothing else.
    Bare(String),
    /// The same with the file's description, as the Hub does for large files.
    Described(String),
}

impl Server {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::default());
        let shared = state.clone();
        tokio::spawn(async move {
            while let Ok((connection, _)) = listener.accept().await {
                tokio::spawn(serve(connection, shared.clone()));
            }
        });
        Self { url, cache: tempfile::tempdir().unwrap(), state }
    }

    /// A server whose `main` is commit 1, with these files.
    pub async fn with(files: &[(&str, &[u8])]) -> Self {
        let server = Self::start().await;
        server.push("main", 1, files);
        server
    }

    pub fn push(&self, branch: &str, number: u8, files: &[(&str, &[u8])]) {
        let files = files.iter().map(|&(name, content)| (name.into(), content.into()));
        self.state().commits.insert(commit(number), files.collect());
        self.state().branches.insert(branch.replace('/', "%2F"), commit(number));
    }

    pub fn forget(&self, number: u8) {
        self.state().commits.remove(&commit(number));
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// A client with the one retry that needs no pause.
    pub fn hub(&self) -> Hub {
        Hub::new(self.cache.path()).endpoint(&self.url).retries(1)
    }

    pub async fn fetch(&self, file: &str) -> Result<PathBuf, String> {
        fetch(&self.hub(), "owner/repo", file).await
    }

    /// A path in the repository's folder in the cache.
    pub fn cached(&self, path: &str) -> PathBuf {
        self.cache.path().join("models--owner--repo").join(path)
    }

    /// The range that each download has asked for.
    pub fn ranges(&self) -> Vec<String> {
        let state = self.state();
        let downloads = state.requests.iter().filter(|request| request.method == "GET");
        downloads.map(|it| it.headers.get("range").cloned().unwrap_or("all".into())).collect()
    }
}

pub async fn fetch(hub: &Hub, repository: &str, file: &str) -> Result<PathBuf, String> {
    let fetched = async { hub.repository(repository)?.fetch(file).await };
    fetched.await.map_err(|error| format!("{error:#}"))
}

pub fn commit(number: u8) -> String {
    format!("{number:040x}")
}

pub fn etag(content: &[u8]) -> String {
    format!("{:x}", BuildHasherDefault::<DefaultHasher>::default().hash_one(content))
}

#[track_caller]
pub fn assert_fails(result: Result<PathBuf, String>, part: &str) {
    let error = result.unwrap_err();
    assert!(error.contains(part), "{error}");
}

#[track_caller]
pub fn assert_holds(result: Result<PathBuf, String>, content: &[u8]) {
    assert_eq!(std::fs::read(result.unwrap()).unwrap(), content);
}

async fn serve(mut connection: TcpStream, state: Arc<Mutex<State>>) -> std::io::Result<()> {
    let mut lines = BufReader::new(&mut connection).lines();
    let first = lines.next_line().await?.unwrap_or_default();
    let [method, path, _] = first.split(' ').collect::<Vec<_>>()[..] else { return Ok(()) };
    let mut request = Request { method: method.into(), path: path.into(), headers: HashMap::new() };
    while let Some((name, value)) = lines.next_line().await?.unwrap_or_default().split_once(": ") {
        request.headers.insert(name.to_lowercase(), value.into());
    }
    let (status, headers, body) = state.lock().answer(&request);
    state.lock().requests.push(request);
    let head = format!("HTTP/1.1 {status} -\r\nconnection: close\r\n{headers}\r\n");
    connection.write_all(&[head.as_bytes(), &body].concat()).await
}

impl State {
    fn answer(&mut self, request: &Request) -> (u16, String, Vec<u8>) {
        let path = &request.path;
        let redirect = self.redirect.as_ref().filter(|_| path.starts_with("/owner/"));
        if let Some(Redirect::Bare(prefix)) = redirect {
            return (301, format!("location: {prefix}{path}\r\n"), vec![]);
        }
        let missing = |code| match self.is_terse {
            true => (404, String::new(), vec![]),
            false => (404, format!("x-error-code: {code}\r\n"), vec![]),
        };
        let Some((_, name)) = path.split_once("/owner/repo/resolve/") else {
            return (401, "x-error-code: RepoNotFound\r\n".into(), vec![]);
        };
        let (revision, file) = name.split_once('/').unwrap();
        let commit = self.branches.get(revision).map_or(revision, String::as_str);
        let Some(files) = self.commits.get(commit) else { return missing("RevisionNotFound") };
        let file = percent_encoding::percent_decode_str(file).decode_utf8().unwrap();
        let Some(content) = files.get(&*file) else { return missing("EntryNotFound") };

        let (etag, size) = (self.etag.map_or_else(|| etag(content), String::from), content.len());
        let mut headers = format!("x-repo-commit: {commit}\r\n");
        if let Some(Redirect::Described(prefix)) = redirect {
            headers += &format!("x-linked-etag: \"{etag}\"\r\nx-linked-size: {size}\r\n");
            return (302, headers + &format!("location: {prefix}{path}\r\n"), vec![]);
        }
        headers += &format!("etag: W/\"{etag}\"\r\n");
        if request.method == "HEAD" {
            return (200, headers + &format!("content-length: {size}\r\n"), vec![]);
        }

        let (mut status, mut body) = (200, content.clone());
        if let Some(range) = request.headers.get("range").filter(|_| !self.ignores_ranges) {
            let start = range.trim_matches(|it: char| !it.is_ascii_digit()).parse().unwrap();
            headers += &format!("content-range: bytes {start}-{}/{size}\r\n", size - 1);
            (status, body) = (206, body.split_off(start));
        }
        let mut length = body.len();
        match self.faults.pop_front() {
            Some(Fault::DropAfter(sent)) => body.truncate(sent),
            Some(Fault::Resize(wrong)) => {
                body.resize(wrong, 0);
                length = wrong;
            }
            Some(Fault::Status(status)) => return (status, "retry-after: 0\r\n".into(), vec![]),
            None => {}
        }
        (status, headers + &format!("content-length: {length}\r\n"), body)
    }
}
