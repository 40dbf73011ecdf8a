//! The variables and files by which programs find the proxy, trust the session's CA, and get their stand-ins.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use rustls::pki_types::CertificateDer;

use super::trust::BUNDLE_VARIABLES;
use super::vault::Loan;
use super::{Network, Proxy};
use crate::error::{Context, Result};
use crate::event::text::quote;

pub type Environment = BTreeMap<OsString, OsString>;

pub(super) fn prepare(
    network: &Network,
    proxy: &Proxy,
    temp: &Path,
    env: &mut Environment,
) -> Result<()> {
    let log_in = proxy
        .password
        .as_ref()
        .map(|password| format!("chiton:{password}@"))
        .unwrap_or_default();
    for name in ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"] {
        env.insert(
            name.into(),
            format!("http://{log_in}{}", network.proxy).into(),
        );
    }
    env.extend(
        proxy
            .password
            .iter()
            .map(|_| ("NODE_USE_ENV_PROXY".into(), "1".into())),
    );
    env.extend(
        network
            .ssh_agent
            .iter()
            .map(|socket| ("SSH_AUTH_SOCK".into(), socket.into())),
    );
    for loan in &proxy.vault.loans {
        // The same value may be passed under another name too.
        for value in loan
            .values()
            .iter()
            .filter(|value| crate::event::secrets::is_unguessable(value))
        {
            for given in env.values_mut() {
                *given = given.to_str().map_or(given.clone(), |text| {
                    text.replace(value, &loan.stand_in).into()
                });
            }
        }
        env.insert((&loan.credential.name).into(), (&loan.stand_in).into());
    }
    add_git_helpers(&proxy.vault.loans, env);
    let policy = &proxy.gate.policy;
    if policy.inspects_for_tools() || !policy.credentials.is_empty() {
        const STEP: &str = "cannot write the session's certificates";
        let mut certificates = proxy.trust.roots().to_vec();
        certificates.push(proxy.authority.certificate()?);
        let bundle = temp.join("certificates.pem");
        std::fs::write(&bundle, certificates.iter().map(pem).collect::<String>()).context(STEP)?;
        env.extend(BUNDLE_VARIABLES.map(|name| (name.into(), (&bundle).into())));
        // Java announces its variable at each start, so it is not set for a model's key alone.
        if policy.inspects_for_tools() {
            let store = temp.join("certificates.jks");
            std::fs::write(&store, java_store(&certificates)).context(STEP)?;
            let options = env.entry("JAVA_TOOL_OPTIONS".into()).or_default();
            options.push(format!(
                "{}-Djavax.net.ssl.trustStore={}",
                if options.is_empty() { "" } else { " " },
                store.display()
            ));
        }
    }
    Ok(())
}

/// So that `git` sends the stand-in when one of the credential's hosts asks for a password.
fn add_git_helpers(loans: &[Loan], env: &mut Environment) {
    let given = env
        .get(&OsString::from("GIT_CONFIG_COUNT"))
        .and_then(|count| count.to_str()?.parse().ok());
    let mut count: usize = given.unwrap_or(0);
    for Loan {
        credential,
        stand_in,
        ..
    } in loans
        .iter()
        .rev()
        .filter(|loan| !loan.credential.is_model_key)
    {
        let helper = format!(
            "!printf 'username=%s\\npassword=%s\\n' {} {stand_in} #",
            quote(&credential.username)
        );
        let hosts = credential
            .hosts
            .iter()
            .map(ToString::to_string)
            .flat_map(|host| [host.replace("127.0.0.1", "localhost"), host]);
        for url in hosts
            .collect::<std::collections::BTreeSet<_>>()
            .iter()
            .flat_map(|host| ["https", "http"].map(|scheme| format!("{scheme}://{host}")))
        {
            // An empty value drops the user's own helpers, which cannot reach their stores.
            for value in ["", &helper] {
                env.insert(
                    format!("GIT_CONFIG_KEY_{count}").into(),
                    format!("credential.{url}.helper").into(),
                );
                env.insert(format!("GIT_CONFIG_VALUE_{count}").into(), value.into());
                count += 1;
            }
        }
        env.insert("GIT_CONFIG_COUNT".into(), count.to_string().into());
    }
}

fn pem(certificate: &CertificateDer) -> String {
    let lines: String = certificate
        .chunks(48)
        .map(|line| BASE64.encode(line) + "\n")
        .collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

/// The JKS format, which Java reads with no password. So the digest at its end is left blank.
fn java_store(certificates: &[CertificateDer]) -> Vec<u8> {
    const MAGIC: u32 = 0xfeed_feed;
    const VERSION: u32 = 2;
    const TRUSTED_CERTIFICATE: u32 = 2;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [MAGIC, VERSION, certificates.len() as u32]
        .map(u32::to_be_bytes)
        .concat();
    for (number, certificate) in certificates.iter().enumerate() {
        let alias = text(&number.to_string());
        let date = [0; 8];
        let length = (certificate.len() as u32).to_be_bytes();
        store.extend(
            [
                &TRUSTED_CERTIFICATE.to_be_bytes()[..],
                &alias,
                &date,
                &text("X.509"),
                &length,
                certificate,
            ]
            .concat(),
        );
    }
    [store, vec![0; 20]].concat()
}
