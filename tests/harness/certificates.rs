//! A company's own CA, and the server certificates that it signs.

use std::sync::Arc;

use base64::Engine;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;

use super::World;

pub struct Authority {
    pem: String,
    issuer: Issuer<'static, KeyPair>,
}

fn pem(label: &str, der: &[u8]) -> String {
    let lines: String = der
        .chunks(48)
        .map(|line| base64::engine::general_purpose::STANDARD.encode(line) + "\n")
        .collect();
    format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")
}

impl Authority {
    pub fn unknown() -> Self {
        let mut parameters = CertificateParams::default();
        let key = KeyPair::generate().unwrap();
        parameters
            .distinguished_name
            .push(DnType::CommonName, "The company's CA");
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Self {
            pem: pem("CERTIFICATE", parameters.self_signed(&key).unwrap().der()),
            issuer: Issuer::new(parameters, key),
        }
    }

    /// One that the user's environment names.
    pub fn of(world: &mut World) -> Self {
        let authority = Self::unknown();
        world.write("~/company.pem", &authority.pem);
        for name in [
            "SSL_CERT_FILE",
            "CURL_CA_BUNDLE",
            "GIT_SSL_CAINFO",
            "NODE_EXTRA_CA_CERTS",
        ] {
            world.set(name, world.path("~/company.pem"));
        }
        authority
    }

    fn sign(&self, name: &str) -> (rcgen::Certificate, Vec<u8>) {
        let mut parameters = CertificateParams::new([name.into()]).unwrap();
        let key = KeyPair::generate().unwrap();
        parameters.use_authority_key_identifier_extension = true;
        (
            parameters.signed_by(&key, &self.issuer).unwrap(),
            key.serialize_der(),
        )
    }

    /// Writes `~/server.pem` and `~/server.key`.
    pub fn write_server_files(&self, world: &World, name: &str) {
        let (certificate, key) = self.sign(name);
        world.write("~/server.pem", &pem("CERTIFICATE", certificate.der()));
        world.write("~/server.key", &pem("PRIVATE KEY", &key));
    }

    #[expect(deprecated, reason = "it is the provider that chiton is built with")]
    pub fn server(&self, name: &str) -> Option<Arc<ServerConfig>> {
        let (certificate, key) = self.sign(name);
        let config = ServerConfig::builder().with_no_client_auth();
        Some(
            config
                .with_single_cert(
                    vec![certificate.into()],
                    PrivatePkcs8KeyDer::from(key).into(),
                )
                .unwrap()
                .into(),
        )
    }
}
