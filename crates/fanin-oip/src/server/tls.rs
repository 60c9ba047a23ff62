//! The server's certificate.

use std::sync::Arc;
use std::{fmt, io};

use anyhow::{Context, ensure};
use parking_lot::RwLock;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ServerConfig, crypto};
use tokio_rustls::server::TlsStream;

/// A certificate and its key, for [`Listeners::tls`](super::Listeners::tls). Clones share them.
#[derive(Clone)]
pub struct Tls(Arc<RwLock<TlsAcceptor>>);

impl Tls {
    /// From a chain of certificates, the server's own first, and its private key. Both are PEM.
    ///
    /// # Errors
    /// If either is malformed, or they do not belong together.
    pub fn new(certificates: &[u8], key: &[u8]) -> anyhow::Result<Self> {
        let chain = CertificateDer::pem_slice_iter(certificates).collect::<Result<Vec<_>, _>>();
        let chain = chain.context("the certificate is not PEM")?;
        ensure!(!chain.is_empty(), "the certificate is not PEM");
        let key = PrivateKeyDer::from_pem_slice(key)
            .ok()
            .context("the key is not an unencrypted private key in PEM")?;
        let mut config =
            ServerConfig::builder_with_provider(crypto::aws_lc_rs::default_provider().into())
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(chain, key)
                .context("the key does not suit the certificate")?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Self(Arc::new(RwLock::new(Arc::new(config).into()))))
    }

    /// Gives new connections the certificate of `renewed`.
    pub fn replace(&self, renewed: &Self) {
        let acceptor = renewed.0.read().clone();
        *self.0.write() = acceptor;
    }

    pub(super) async fn accept(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let acceptor = self.0.read().clone();
        acceptor.accept(stream).await
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").finish_non_exhaustive()
    }
}
