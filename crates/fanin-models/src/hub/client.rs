//! Requests to the Hub: its redirects, its headers, and which failures are worth another try.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use reqwest::header::{self, HeaderValue};
use reqwest::{Method, Response, StatusCode, Url, redirect};

use super::Hub;
use super::cache::is_commit;

const MOST_REDIRECTS: usize = 20;
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

const COMMIT: &str = "x-repo-commit";
const ERROR_CODE: &str = "x-error-code";
/// On a redirect, these two describe the file that it leads to.
const LINKED_ETAG: &str = "x-linked-etag";
const LINKED_SIZE: &str = "x-linked-size";

#[derive(Debug)]
pub(super) struct Client {
    http: reqwest::Client,
    endpoint: Url,
    authorization: Option<HeaderValue>,
    metadata_timeout: Duration,
    pub(super) download_timeout: Duration,
    retries: u32,
}

/// What the Hub says of a file.
pub(super) enum Answer {
    Found(Metadata),
    /// The commit has no such file.
    NoFile,
    /// A bare 404, as some mirrors give whether they lack the file, the commit or the repository.
    NotFound,
    NoRevision,
}

pub(super) struct Metadata {
    pub(super) commit: String,
    /// Names the content, and so its blob.
    pub(super) etag: String,
    pub(super) size: Option<u64>,
}

impl Client {
    /// This blocks, to read the token and the system's certificates.
    pub(super) fn new(hub: &Hub) -> anyhow::Result<Self> {
        let endpoint = Url::parse(&hub.endpoint).ok();
        let endpoint = endpoint.filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint = endpoint.with_context(|| {
            format!("the endpoint (HF_ENDPOINT) {:?} is not an http or https URL", hub.endpoint)
        })?;
        let token = match &hub.token {
            Some(token) => token.read()?,
            None => None,
        };
        let http = reqwest::Client::builder()
            .user_agent(concat!("fanin/", env!("CARGO_PKG_VERSION")))
            // `send` follows them, to see their headers and to decide who gets the token.
            .redirect(redirect::Policy::none())
            .build()?;
        Ok(Self {
            http,
            endpoint,
            authorization: token.as_deref().map(bearer).transpose()?,
            metadata_timeout: hub.metadata_timeout,
            download_timeout: hub.download_timeout,
            retries: hub.retries,
        })
    }

    pub(super) fn url(&self, repository: &str, revision: &str, file: &str) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut()
            .expect("an HTTP URL has a path")
            .pop_if_empty()
            .extend(repository.split('/').chain(["resolve", revision]).chain(file.split('/')));
        url
    }

    pub(super) fn backoff(&self) -> Backoff {
        Backoff { retries: self.retries, failures: 0 }
    }

    /// Asks about the file at `url`, again if need be.
    pub(super) async fn ask(&self, url: &Url) -> anyhow::Result<Answer> {
        let mut backoff = self.backoff();
        loop {
            match within(self.metadata_timeout, self.ask_once(url)).await {
                Ok(answer) => return Ok(answer),
                Err(error) => backoff.pause_or_fail(error).await?,
            }
        }
    }

    async fn ask_once(&self, url: &Url) -> anyhow::Result<Answer> {
        let (mut commit, mut etag, mut size) = (None, None, None);
        let has_said_all = |response: &Response| {
            commit = commit.take().or(text(response, COMMIT).map(String::from));
            etag = etag.take().or(text(response, LINKED_ETAG).map(String::from));
            size = size.or(number(response, LINKED_SIZE));
            commit.is_some() && etag.is_some() && size.is_some()
        };
        let response = self.send(Method::HEAD, url, 0, has_said_all).await?;
        let commit = commit.filter(|commit| is_commit(commit));
        match (response.status(), text(&response, ERROR_CODE)) {
            (StatusCode::NOT_FOUND, Some("EntryNotFound")) => return Ok(Answer::NoFile),
            (StatusCode::NOT_FOUND, Some("RevisionNotFound")) => return Ok(Answer::NoRevision),
            (StatusCode::NOT_FOUND, None) => return Ok(Answer::NotFound),
            (status, _) if status.is_redirection() => {}
            _ => self.check_status(&response)?,
        }

        let etag = etag.as_deref().or(text(&response, "etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let (Some(commit), Some(etag)) = (commit, etag.filter(|etag| is_file_name(etag))) else {
            bail!(
                "{} gives no usable X-Repo-Commit and ETag, as a Hub would: check HF_ENDPOINT and any proxy",
                origin(response.url())
            );
        };
        let size = size.or(number(&response, "content-length"));
        Ok(Answer::Found(Metadata { commit, etag: etag.into(), size }))
    }

    /// Requests the file at `url` from byte `start` on. The server may send all of it anyway.
    pub(super) async fn get(&self, url: &Url, start: u64) -> anyhow::Result<Response> {
        let request = self.send(Method::GET, url, start, |_| false);
        let response = within(self.download_timeout, request).await?;
        self.check_status(&response).map(|()| response)
    }

    /// Follows redirects until there is none, or `is_enough` accepts a response.
    async fn send(
        &self,
        method: Method,
        url: &Url,
        start: u64,
        mut is_enough: impl FnMut(&Response) -> bool,
    ) -> anyhow::Result<Response> {
        let mut url = url.clone();
        for _ in 0..=MOST_REDIRECTS {
            // Sizes and ranges would count compressed bytes.
            let mut request = (self.http.request(method.clone(), url.clone()))
                .header(header::ACCEPT_ENCODING, "identity");
            if start > 0 {
                request = request.header(header::RANGE, format!("bytes={start}-"));
            }
            if let Some(authorization) = &self.authorization
                && url.origin() == self.endpoint.origin()
            {
                request = request.header(header::AUTHORIZATION, authorization);
            }
            let response = request.send().await.map_err(|cause| broken(&url, cause))?;
            if is_enough(&response) || !response.status().is_redirection() {
                return Ok(response);
            }
            let next = text(&response, "location").and_then(|next| url.join(next).ok());
            url = next.with_context(|| format!("{} redirects to nowhere", origin(&url)))?;
        }
        bail!("{} redirects more than {MOST_REDIRECTS} times", origin(&self.endpoint))
    }

    fn check_status(&self, response: &Response) -> anyhow::Result<()> {
        let status = response.status();
        if status.is_success() {
            return Ok(());
        }
        let refusal = format!("{} answers {status}", origin(response.url()));
        if status.is_server_error() || matches!(status.as_u16(), 408 | 429) {
            let retry_after = number(response, "retry-after").map(Duration::from_secs);
            bail!(Transient { message: refusal, retry_after });
        }
        let is_redirected = response.url().origin() != self.endpoint.origin();
        let advice = match (text(response, ERROR_CODE), status.as_u16()) {
            (_, 401 | 403) if is_redirected && self.authorization.is_some() => {
                "the token is sent only to the endpoint, so set HF_ENDPOINT to this server if it needs it"
            }
            (Some("GatedRepo"), _) => {
                "the repository is gated: accept its terms on the Hub, and set HF_TOKEN"
            }
            (Some("RepoNotFound"), _) | (_, 401 | 403) => {
                "check the repository's name, and if it is private, that HF_TOKEN may read it"
            }
            _ => text(response, "x-error-message").unwrap_or("it gives no reason"),
        };
        bail!("{refusal}: {advice}")
    }
}

/// A failure after which the same request may succeed.
#[derive(Debug)]
pub(super) struct Transient {
    message: String,
    retry_after: Option<Duration>,
}

impl Transient {
    pub(super) fn new(message: String) -> Self {
        Self { message, retry_after: None }
    }
}

impl fmt::Display for Transient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Transient {}

/// Counts failures in a row, and pauses longer after each.
pub(super) struct Backoff {
    retries: u32,
    failures: u32,
}

impl Backoff {
    /// Waits until it is time for another try, or gives `error` back if there will be none.
    pub(super) async fn pause_or_fail(&mut self, error: anyhow::Error) -> anyhow::Result<()> {
        let transient = error.downcast_ref::<Transient>().filter(|_| self.failures < self.retries);
        let Some(&Transient { retry_after, .. }) = transient else { return Err(error) };
        let own = Duration::from_secs((1 << self.failures.min(4)) / 2);
        self.failures += 1;
        tokio::time::sleep(retry_after.unwrap_or(own).min(LONGEST_PAUSE)).await;
        Ok(())
    }
}

/// Fails if `request` takes longer than `limit`.
pub(super) async fn within<T>(
    limit: Duration,
    request: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let silent = |_| Transient::new(format!("nothing arrived for {limit:?}"));
    tokio::time::timeout(limit, request).await.map_err(silent)?
}

/// A failure of the connection. It names only the server, as the rest of a URL may be a signature.
pub(super) fn broken(url: &Url, cause: reqwest::Error) -> anyhow::Error {
    let cause = anyhow!(cause.without_url());
    Transient::new(format!("the connection to {} failed: {}", origin(url), cause.root_cause()))
        .into()
}

pub(super) fn text<'a>(response: &'a Response, header: &str) -> Option<&'a str> {
    response.headers().get(header)?.to_str().ok()
}

fn number(response: &Response, header: &str) -> Option<u64> {
    text(response, header)?.parse().ok()
}

fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}

fn is_file_name(etag: &str) -> bool {
    crate::cache_path::is_plain(etag) && !etag.contains(['/', '\\'])
}

fn bearer(token: &str) -> anyhow::Result<HeaderValue> {
    ensure!(
        token.bytes().all(|byte| byte.is_ascii_graphic()),
        "the access token has a character that no token has: check HF_TOKEN"
    );
    let mut value = HeaderValue::try_from(format!("Bearer {token}"))?;
    value.set_sensitive(true);
    Ok(value)
}
