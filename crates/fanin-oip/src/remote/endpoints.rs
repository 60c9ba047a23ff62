use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use fanin::ExecutorBuilder;
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use tonic::transport::Endpoint;

use super::Remote;
use super::link::{Link, Options};
use crate::wire::MAX_MESSAGE_BYTES;

/// Probes have a connection of their own, so only TCP's keep-alive shows that the one for calls has been cut. That of
/// HTTP/2 will not do, as gRPC's own servers close a connection that pings often.
const KEEPALIVE: Duration = Duration::from_secs(15);
const WINDOW: u32 = 8 << 20;

/// Servers that hold the same models, and how to reach them. `Debug` shows no header.
#[derive(Clone)]
#[must_use]
pub struct Endpoints {
    addresses: Vec<String>,
    headers: Vec<(String, String)>,
    ca_certificate: Option<Vec<u8>>,
    slots: usize,
    options: Options,
}

impl Endpoints {
    /// Each address is `http://HOST:PORT`, `https://HOST:PORT` for TLS, or `HOST:PORT` for the first.
    pub fn new(addresses: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            addresses: addresses.into_iter().map(Into::into).collect(),
            headers: Vec::new(),
            ca_certificate: None,
            slots: 32,
            options: Options {
                max_message_bytes: MAX_MESSAGE_BYTES,
                probe_interval: Duration::from_secs(1),
                probe_timeout: Duration::from_secs(30),
            },
        }
    }

    /// Sends this header with every call. Its value reaches no log and no error.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.push((name.into(), value.into()));
        self
    }

    /// Sends `authorization: Bearer TOKEN`, as [`Endpoints::header`] does.
    pub fn bearer_token(self, token: &str) -> Self {
        self.header("authorization", format!("Bearer {token}"))
    }

    /// Trusts these PEM certificates in place of the system's.
    pub fn ca_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.ca_certificate = Some(pem.into());
        self
    }

    /// Has at most `slots` calls at each server. The default is 32.
    pub fn slots(mut self, slots: usize) -> Self {
        self.slots = slots;
        self
    }

    /// The largest request or reply. The default is 256 MiB.
    pub fn max_message_bytes(mut self, bytes: usize) -> Self {
        self.options.max_message_bytes = bytes;
        self
    }

    /// How often a server is asked whether its models are ready. The default is a second. One that is not is asked at
    /// least ten times a second.
    pub fn probe_interval(mut self, interval: Duration) -> Self {
        self.options.probe_interval = interval;
        self
    }

    /// How long a server may leave that unanswered before it counts as dead. The default is 30 seconds.
    pub fn probe_timeout(mut self, timeout: Duration) -> Self {
        self.options.probe_timeout = timeout;
        self
    }

    /// A device for each address. Nothing connects yet.
    ///
    /// # Errors
    /// If there is no address, or an address, a header or a certificate is malformed.
    pub fn devices(&self) -> anyhow::Result<Vec<Remote>> {
        ensure!(!self.addresses.is_empty(), "there are no endpoints");
        let mut headers = HeaderMap::new();
        for (name, value) in &self.headers {
            let value = HeaderValue::from_str(value);
            let mut value =
                value.with_context(|| format!("the header {name:?} holds a control character"))?;
            value.set_sensitive(true);
            headers
                .append(HeaderName::try_from(name).context("a header's name is malformed")?, value);
        }
        let link = |address: &String| {
            Ok(Arc::new(Link::new(self.endpoint(address)?, headers.clone(), self.options)))
        };
        let group: Arc<[_]> = self.addresses.iter().map(link).collect::<anyhow::Result<_>>()?;
        Ok(group
            .iter()
            .map(|link| Remote { link: link.clone(), group: group.clone(), slots: self.slots })
            .collect())
    }

    /// Adds [the devices](Endpoints::devices) as replicas under one name.
    ///
    /// # Errors
    /// As that.
    pub fn add_to(&self, builder: ExecutorBuilder, name: &str) -> anyhow::Result<ExecutorBuilder> {
        Ok(self
            .devices()?
            .into_iter()
            .fold(builder, |builder, device| builder.device(name, device)))
    }

    fn endpoint(&self, address: &str) -> anyhow::Result<Endpoint> {
        // Checked before an error repeats the address.
        ensure!(
            !address.contains(['@', '?']),
            "an endpoint may hold no password or query; use a header"
        );
        let url =
            if address.contains("://") { address.into() } else { format!("http://{address}") };
        let uri = url
            .parse::<Uri>()
            .ok()
            .filter(|uri| uri.path() == "/" && uri.host() != Some("") && has_port_or_none(uri));
        let uri = uri.with_context(|| {
            format!("expected an endpoint such as http://127.0.0.1:8001, not {address:?}")
        })?;
        let endpoint = Endpoint::from(uri.clone())
            .tcp_keepalive(Some(KEEPALIVE))
            .tcp_keepalive_interval(Some(KEEPALIVE / 3))
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(WINDOW);
        match (uri.scheme_str(), self.ca_certificate.as_deref()) {
            (Some("https"), pem) => with_tls(endpoint, pem),
            (Some("http"), None) => Ok(endpoint),
            (Some("http"), Some(_)) => {
                bail!("a certificate is given, but {address} is not https://")
            }
            _ => bail!("{address} is neither http:// nor https://"),
        }
    }
}

/// Trusts the certificates in `pem`, or else the system's.
#[cfg(feature = "tls")]
fn with_tls(endpoint: Endpoint, pem: Option<&[u8]>) -> anyhow::Result<Endpoint> {
    use tokio_rustls::rustls::pki_types::CertificateDer;
    use tokio_rustls::rustls::pki_types::pem::PemObject;
    use tonic::transport::{Certificate, ClientTlsConfig};

    let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']);
    let config = ClientTlsConfig::new().domain_name(host);
    let config = match pem {
        Some(pem) => {
            // tonic would take it, and trust nobody.
            CertificateDer::from_pem_slice(pem).context("the given PEM has no CA certificate")?;
            config.ca_certificate(Certificate::from_pem(pem))
        }
        None => config.with_native_roots(),
    };
    Ok(endpoint.tls_config(config)?)
}

#[cfg(not(feature = "tls"))]
fn with_tls(_: Endpoint, _: Option<&[u8]>) -> anyhow::Result<Endpoint> {
    bail!("https:// needs the feature `tls`")
}

/// A port that is out of range parses as none.
fn has_port_or_none(uri: &Uri) -> bool {
    uri.port().is_some() || uri.authority().map(|it| it.as_str()) == uri.host()
}

impl fmt::Debug for Endpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoints").field("count", &self.addresses.len()).finish_non_exhaustive()
    }
}
