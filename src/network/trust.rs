//! The certificates that chiton trusts: the machine's, and those that the user's variables name.
//! No server goes unverified.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};
use rustls_native_certs::{load_certs_from_paths, load_native_certs};

use super::{BoxError, Failure, HANDSHAKE_TIME, Stream};
use crate::event::Host;

/// Each names a file of certificates, for some kind of client.
#[rustfmt::skip]
pub const BUNDLE_VARIABLES: [&str; 11] = [
    "SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT",
    "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE", "DENO_CERT", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "npm_config_cafile",
];
/// Where distributions keep all of the machine's certificates in one file.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, which docs/network.md says"
)]
pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

#[derive(Default)]
pub struct Trust {
    roots: OnceLock<Vec<CertificateDer<'static>>>,
    client: OnceLock<Result<ClientConfig, String>>,
}

fn load_roots() -> Vec<CertificateDer<'static>> {
    let mut roots = Vec::new();
    let named = BUNDLE_VARIABLES.iter().filter_map(std::env::var_os);
    let mut files: Vec<_> = named.map(PathBuf::from).collect();
    match SYSTEM_BUNDLES
        .iter()
        .map(Path::new)
        .find(|file| file.exists())
    {
        Some(bundle) => files.push(bundle.into()),
        None => roots.extend(load_native_certs().certs),
    }
    for file in files {
        roots.extend(load_certs_from_paths(Some(&file), None).certs);
    }
    if let Some(folders) = std::env::var_os("SSL_CERT_DIR") {
        for folder in std::env::split_paths(&folders) {
            roots.extend(load_certs_from_paths(None, Some(&folder)).certs);
        }
    }
    roots.sort_by(|a, b| a.as_ref().cmp(b.as_ref()));
    roots.dedup();
    roots
}

impl Trust {
    pub fn roots(&self) -> &[CertificateDer<'static>] {
        self.roots.get_or_init(load_roots)
    }

    fn client(&self) -> Result<ClientConfig, String> {
        let make = || {
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(self.roots().iter().cloned());
            let usual =
                WebPkiServerVerifier::builder_with_provider(store.into(), provider()).build()?;
            let verifier = Arc::new(Verifier {
                usual,
                roots: self.roots().into(),
            });
            let config = ClientConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()?;
            Ok::<_, BoxError>(
                config
                    .dangerous()
                    .with_custom_certificate_verifier(verifier)
                    .with_no_client_auth(),
            )
        };
        self.client
            .get_or_init(|| make().map_err(|error| error.to_string()))
            .clone()
    }

    /// Starts TLS with a server. Also returns whether the server chose HTTP/2.
    pub async fn connect(
        &self,
        host: &Host,
        stream: Stream,
        offer_h2: bool,
    ) -> Result<(Stream, bool), Failure> {
        let handshake = async {
            let mut config = self.client()?;
            if offer_h2 {
                config.alpn_protocols.push(b"h2".into());
            }
            config.alpn_protocols.push(b"http/1.1".into());
            let connecting = tokio_rustls::TlsConnector::from(Arc::new(config))
                .connect(host.name().to_owned().try_into()?, stream);
            let stream = tokio::time::timeout(HANDSHAKE_TIME, connecting).await??;
            let is_h2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            Ok::<_, BoxError>((Box::new(stream) as Stream, is_h2))
        };
        handshake.await.map_err(|error| {
            let advice = if error.to_string().contains("UnknownIssuer") {
                "; name its CA in SSL_CERT_FILE"
            } else {
                ""
            };
            Failure::Unreachable(format!("cannot verify {host}: {error}{advice}"))
        })
    }
}

/// The usual checks, but for two things that other clients accept too: a trusted self-signed
/// certificate that is marked as a CA, and a certificate for `localhost` at 127.0.0.1.
#[derive(Debug)]
struct Verifier {
    usual: Arc<WebPkiServerVerifier>,
    roots: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        stapled: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let verify = |name: &ServerName| match self
            .usual
            .verify_server_cert(leaf, chain, name, stapled, now)
        {
            // `openssl req -x509` marks a server's own certificate as a CA. Its dates have been
            // checked by then.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(error)))
                if matches!(
                    error.0.downcast_ref(),
                    Some(webpki::Error::CaUsedAsEndEntity)
                ) && self.roots.contains(leaf) =>
            {
                rustls::client::verify_server_name(&leaf.try_into()?, name)
                    .map(|()| ServerCertVerified::assertion())
            }
            result => result,
        };
        // `localhost` and its address are one host here.
        verify(name).or_else(|error| match ServerName::try_from("localhost") {
            Ok(localhost) if name.to_str() == "127.0.0.1" => verify(&localhost),
            _ => Err(error),
        })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls12_signature(message, leaf, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls13_signature(message, leaf, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
