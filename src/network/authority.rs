//! The session's certificate authority. Its key is made in this process's memory, and never leaves
//! it.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, OnceLock};

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};

use super::{BoxError, HANDSHAKE_TIME, Stream};
use crate::error::{Context, Result};
use crate::event::Host;
use crate::sync::lock;

const MAX_CACHED: usize = 256;

struct Root {
    certificate: CertificateDer<'static>,
    issuer: Issuer<'static, KeyPair>,
}

#[derive(Default)]
pub struct Authority {
    root: OnceLock<Result<Root>>,
    /// By name, and by whether HTTP/2 is spoken.
    servers: Mutex<HashMap<(String, bool), Arc<ServerConfig>>>,
}

/// Valid from two days ago for about a year, which is as long as clients accept.
fn parameters(names: Vec<String>, common_name: &str) -> Result<CertificateParams, BoxError> {
    let today = jiff::Timestamp::now()
        .to_zoned_datetime(jiff::tz::TimeZone::UTC)
        .date();
    let day = |days: i64| {
        let date = today.checked_add(jiff::Span::new().days(days))?;
        Ok::<_, BoxError>(rcgen::date_time_ymd(
            date.year().into(),
            date.month() as u8,
            date.day() as u8,
        ))
    };
    let mut parameters = CertificateParams::new(names)?;
    parameters.not_before = day(-2)?;
    parameters.not_after = day(360)?;
    parameters
        .distinguished_name
        .push(DnType::CommonName, format!("{common_name:.64}"));
    parameters.use_authority_key_identifier_extension = true;
    Ok(parameters)
}

impl Authority {
    fn root(&self) -> Result<&Root> {
        let make = || {
            let mut parameters = parameters(Vec::new(), "chiton, for one session")?;
            let key = KeyPair::generate()?;
            parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
            parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
            Ok::<_, BoxError>(Root {
                certificate: parameters.self_signed(&key)?.into(),
                issuer: Issuer::new(parameters, key),
            })
        };
        self.root
            .get_or_init(|| make().context("cannot make the session's CA"))
            .as_ref()
            .map_err(Clone::clone)
    }

    pub fn certificate(&self) -> Result<CertificateDer<'static>> {
        self.root().map(|root| root.certificate.clone())
    }

    fn cached_config(&self, name: &str, is_h2: bool) -> Result<Arc<ServerConfig>, BoxError> {
        let mut servers = lock(&self.servers);
        let key = (name.to_owned(), is_h2);
        if let Some(known) = servers.get(&key) {
            return Ok(known.clone());
        }
        let config = Arc::new(self.server_config(name, is_h2)?);
        if servers.len() == MAX_CACHED {
            servers.clear();
        }
        servers.insert(key, config.clone());
        Ok(config)
    }

    /// Issues a certificate for `name`.
    fn server_config(&self, name: &str, is_h2: bool) -> Result<ServerConfig, BoxError> {
        let mut names = vec![name.to_owned()];
        if name == "127.0.0.1" {
            names.extend(["localhost".into(), "::1".into()]);
        }
        let mut parameters = parameters(names, name)?;
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = KeyPair::generate()?;
        let certificate =
            parameters.signed_by(&key, &self.root().map_err(|error| error.cause)?.issuer)?;
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let mut config = ServerConfig::builder_with_provider(super::trust::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certificate.into()], key)?;
        let protocol = if is_h2 { "h2" } else { "http/1.1" };
        config.alpn_protocols = vec![protocol.into()];
        Ok(config)
    }

    /// Takes the client's TLS handshake in the place of `host`.
    pub async fn accept(&self, host: &Host, stream: Stream, is_h2: bool) -> io::Result<Stream> {
        let config = self
            .cached_config(host.name(), is_h2)
            .map_err(io::Error::other)?;
        let handshake = tokio_rustls::TlsAcceptor::from(config).accept(stream);
        let stream = tokio::time::timeout(HANDSHAKE_TIME, handshake).await??;
        Ok(Box::new(stream))
    }
}
