//! TLS for `https://` endpoints, or an error without that feature.

pub(super) use imp::Tls;

#[cfg(feature = "tls")]
mod imp {
    use std::io;
    use std::sync::Arc;

    use anyhow::ensure;
    use tokio::net::TcpStream;
    use tokio_rustls::TlsConnector;
    use tokio_rustls::client::TlsStream;
    use tokio_rustls::rustls::pki_types::pem::PemObject;
    use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName};
    use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

    #[derive(Clone)]
    pub(crate) struct Tls(TlsConnector);

    impl Tls {
        /// Trusts the certificates in `pem`, or else the system's.
        pub(crate) fn new(pem: Option<&[u8]>) -> anyhow::Result<Self> {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(match pem {
                Some(pem) => CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>()?,
                None => rustls_native_certs::load_native_certs().certs,
            });
            let source = if pem.is_some() { "the given PEM" } else { "this system" };
            ensure!(!roots.is_empty(), "{source} has no CA certificate");
            let config = ClientConfig::builder_with_provider(Arc::new(
                crypto::aws_lc_rs::default_provider(),
            ));
            let mut config = config
                .with_safe_default_protocol_versions()?
                .with_root_certificates(roots)
                .with_no_client_auth();
            config.alpn_protocols.push(b"h2".into());
            Ok(Self(Arc::new(config).into()))
        }

        pub(crate) async fn connect(
            &self,
            host: &str,
            stream: TcpStream,
        ) -> io::Result<TlsStream<TcpStream>> {
            self.0
                .connect(ServerName::try_from(host.to_owned()).map_err(io::Error::other)?, stream)
                .await
        }
    }
}

#[cfg(not(feature = "tls"))]
mod imp {
    use tokio::net::TcpStream;

    #[derive(Clone)]
    pub(crate) enum Tls {}

    impl Tls {
        pub(crate) fn new(_: Option<&[u8]>) -> anyhow::Result<Self> {
            anyhow::bail!("https:// needs the feature `tls`")
        }

        pub(crate) async fn connect(&self, _: &str, _: TcpStream) -> std::io::Result<TcpStream> {
            match *self {}
        }
    }
}
