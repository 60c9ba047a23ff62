//! Where the Hub and its cache are, in code and in the environment.

use std::ffi::OsString;
use std::fmt;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow};

use super::Repository;

/// A Hugging Face Hub or a mirror of it, and the folder in which its files are cached.
///
/// ```no_run
/// use fanin_models::hub::Hub;
///
/// # async fn download() -> anyhow::Result<()> {
/// let hub = Hub::from_env()?.offline(true);
/// let mut minilm = hub.repository("Xenova/all-MiniLM-L6-v2@main")?;
/// let tokenizer = minilm.fetch("tokenizer.json").await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Hub {
    pub(super) cache: PathBuf,
    pub(super) endpoint: String,
    pub(super) token: Option<Token>,
    pub(super) is_offline: bool,
    /// For the answer to a question about a file.
    pub(super) metadata_timeout: Duration,
    /// For each piece of a download.
    pub(super) download_timeout: Duration,
    pub(super) retries: u32,
    pub(super) shows_progress: bool,
}

impl Hub {
    /// The public Hub, without a token, with its cache in the folder `cache`. It reads no `HF_` variable.
    pub fn new(cache: impl Into<PathBuf>) -> Self {
        Self {
            cache: cache.into(),
            endpoint: "https://huggingface.co".into(),
            token: None,
            is_offline: false,
            metadata_timeout: Duration::from_secs(30),
            download_timeout: Duration::from_secs(30),
            retries: 5,
            shows_progress: false,
        }
    }

    /// The Hub that Hugging Face's own tools would use, by `HF_HOME`, `HF_ENDPOINT`, `HF_TOKEN`,
    /// `HF_HUB_OFFLINE` and the other variables that the manual's page "Models" lists. It shows progress.
    ///
    /// # Errors
    /// If a time-out is not a number, or there is neither a home folder nor `HF_HOME`.
    pub fn from_env() -> anyhow::Result<Self> {
        Variables { get: &|name| std::env::var_os(name), home: std::env::home_dir() }.hub()
    }

    /// Asks the server at `url`, such as a mirror, in place of the public Hub.
    pub fn endpoint(self, url: impl Into<String>) -> Self {
        Self { endpoint: url.into(), ..self }
    }

    /// Sends this access token to the endpoint, and never to a host that it redirects to.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(Token::Given(token.into())), ..self }
    }

    /// Whether to use only the cache, and fail for a file that is not there.
    pub fn offline(self, is_offline: bool) -> Self {
        Self { is_offline, ..self }
    }

    /// How long the server may be silent before a request is tried again: 30 s by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { metadata_timeout: timeout, download_timeout: timeout, ..self }
    }

    /// How many times in a row a request is tried again when it brings nothing new: 5 by default. The first
    /// follows at once, and the others after 1, 2, 4 and then 8 s, or when the server says.
    pub fn retries(self, retries: u32) -> Self {
        Self { retries, ..self }
    }

    /// Whether a download shows a progress bar, if stderr is a terminal.
    pub fn progress(self, shows_progress: bool) -> Self {
        Self { shows_progress, ..self }
    }

    /// The model repository `OWNER/REPO` on its branch `main`, or `OWNER/REPO@REVISION`, where the revision
    /// is a branch, a tag or a commit. This reads and asks nothing.
    ///
    /// # Errors
    /// If no repository can have that name.
    pub fn repository(&self, name: &str) -> anyhow::Result<Repository> {
        Repository::new(self.clone(), name)
    }
}

#[derive(Clone)]
pub(super) enum Token {
    Given(String),
    /// Where `hf auth login` keeps it. The file is read only if there is something to download.
    Stored(PathBuf),
}

impl Token {
    /// The token without the white space around it, unless there is none. This blocks.
    pub(super) fn read(&self) -> anyhow::Result<Option<String>> {
        let text = match self {
            Self::Given(token) => token.clone(),
            Self::Stored(path) => match std::fs::read_to_string(path) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
                text => text.with_context(|| format!("cannot read {}", path.display()))?,
            },
        };
        let token = text.trim_start_matches('\u{feff}').trim();
        Ok((!token.is_empty()).then(|| token.into()))
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Given(_) => f.write_str("Given(..)"),
            Self::Stored(path) => f.debug_tuple("Stored").field(path).finish(),
        }
    }
}

/// The environment. An empty variable counts as unset.
struct Variables<'a> {
    get: &'a dyn Fn(&str) -> Option<OsString>,
    home: Option<PathBuf>,
}

impl Variables<'_> {
    fn hub(&self) -> anyhow::Result<Hub> {
        let caches = self.path("XDG_CACHE_HOME").or(self.home.as_ref().map(|it| it.join(".cache")));
        let home = self.path("HF_HOME").or(caches.map(|caches| caches.join("huggingface")));
        let in_home = |name| Some(home.as_ref()?.join(name));
        let cache = self.path("HF_HUB_CACHE").or(self.path("HUGGINGFACE_HUB_CACHE"));
        let cache = cache.or(in_home("hub"));
        let defaults = Hub::new(cache.context("there is no home folder to cache in: set HF_HOME")?);

        let given = self.text("HF_TOKEN").or(self.text("HUGGING_FACE_HUB_TOKEN"));
        let stored = self.path("HF_TOKEN_PATH").or(in_home("token"));
        let token = given.map(Token::Given).or(stored.map(Token::Stored));
        let is_offline = self.flag("HF_HUB_OFFLINE").or(self.flag("TRANSFORMERS_OFFLINE"));
        Ok(Hub {
            endpoint: self.text("HF_ENDPOINT").unwrap_or(defaults.endpoint),
            token: token.filter(|_| self.flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") != Some(true)),
            is_offline: is_offline == Some(true),
            metadata_timeout: (self.seconds("HF_HUB_ETAG_TIMEOUT")?)
                .unwrap_or(defaults.metadata_timeout),
            download_timeout: (self.seconds("HF_HUB_DOWNLOAD_TIMEOUT")?)
                .unwrap_or(defaults.download_timeout),
            shows_progress: self.flag("HF_HUB_DISABLE_PROGRESS_BARS") != Some(true),
            ..defaults
        })
    }

    fn text(&self, name: &str) -> Option<String> {
        let value = (self.get)(name)?;
        Some(value.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
    }

    fn flag(&self, name: &str) -> Option<bool> {
        Some(["1", "on", "yes", "true"].contains(&&*self.text(name)?.to_lowercase()))
    }

    fn seconds(&self, name: &str) -> anyhow::Result<Option<Duration>> {
        let Some(text) = self.text(name) else { return Ok(None) };
        let seconds = text
            .parse()
            .map_err(|_| anyhow!("{name} is {text:?}, not a whole number of seconds"))?;
        Ok((seconds > 0).then(|| Duration::from_secs(seconds)))
    }

    /// With `~` and `$NAME` expanded, which no shell does in a Dockerfile or a service's unit.
    fn path(&self, name: &str) -> Option<PathBuf> {
        let value = (self.get)(name).filter(|value| !value.is_empty())?;
        let Some(text) = value.to_str() else { return Some(value.into()) };
        let home = || self.home.as_ref()?.to_str();
        Some(
            shellexpand::full_with_context_no_errors(text, home, |name| self.text(name))
                .as_ref()
                .into(),
        )
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn hub(variables: &[(&str, &str)]) -> anyhow::Result<Hub> {
        let get = |name: &str| Some(variables.iter().find(|(own, _)| *own == name)?.1.into());
        Variables { get: &get, home: Some("/home/ada".into()) }.hub()
    }

    #[test]
    fn the_cache_is_where_python_has_it() {
        for (variables, cache) in [
            (&[][..], "/home/ada/.cache/huggingface/hub"),
            (&[("HF_HOME", "")], "/home/ada/.cache/huggingface/hub"),
            (&[("XDG_CACHE_HOME", "/fast")], "/fast/huggingface/hub"),
            (&[("XDG_CACHE_HOME", "/fast"), ("HF_HOME", "~/hf")], "/home/ada/hf/hub"),
            (&[("HF_HOME", "${DISK}/$UNSET"), ("DISK", "/mnt")], "/mnt/$UNSET/hub"),
            (&[("HF_HOME", "/hf"), ("HUGGINGFACE_HUB_CACHE", "/old")], "/old"),
            (&[("HF_HUB_CACHE", "~/new"), ("HUGGINGFACE_HUB_CACHE", "/old")], "/home/ada/new"),
        ] {
            assert_eq!(hub(variables).unwrap().cache, Path::new(cache), "{variables:?}");
        }
    }

    #[test]
    fn flags_and_times_are_read_as_python_reads_them() {
        for (value, is_offline) in [("1", true), ("True", true), ("yes", true), ("0", false)] {
            assert_eq!(hub(&[("HF_HUB_OFFLINE", value)]).unwrap().is_offline, is_offline);
        }
        assert!(hub(&[("TRANSFORMERS_OFFLINE", "1")]).unwrap().is_offline);
        let slow = hub(&[("HF_HUB_DOWNLOAD_TIMEOUT", "300")]).unwrap();
        assert_eq!((slow.metadata_timeout.as_secs(), slow.download_timeout.as_secs()), (30, 300));
        let error = hub(&[("HF_HUB_ETAG_TIMEOUT", "1m")]).unwrap_err().to_string();
        assert_eq!(error, r#"HF_HUB_ETAG_TIMEOUT is "1m", not a whole number of seconds"#);
    }

    #[test]
    fn a_token_comes_clean_from_its_variable_or_its_file_and_is_never_printed() {
        let folder = tempfile::tempdir().unwrap();
        let home = ("HF_HOME", folder.path().to_str().unwrap());
        let token = |variables: &[_]| hub(variables).unwrap().token?.read().unwrap();
        assert_eq!(token(&[home]), None);
        std::fs::write(folder.path().join("token"), "\u{feff}stored\r\n").unwrap();
        assert_eq!(token(&[home, ("HF_TOKEN", "\n")]).unwrap(), "stored");
        assert_eq!(token(&[home, ("HF_TOKEN", "given\n")]).unwrap(), "given");
        assert_eq!(token(&[home, ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]), None);
        assert!(!format!("{:?}", hub(&[("HF_TOKEN", "secret")])).contains("secret"));
    }
}
