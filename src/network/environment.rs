//! The variables and files by which programs find the proxy, trust the session's CA, and get their
//! stand-ins.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use rustls::pki_types::CertificateDer;

use super::trust::BUNDLE_VARIABLES;
use super::vault::Loan;
use super::{Network, Proxy};
use crate::error::{Context, Result};
use crate::event::secrets::is_unguessable;
use crate::event::text::quote;
use crate::policy::aws::AwsScope;
use crate::policy::credentials::Source;
use crate::policy::google;

pub type Environment = BTreeMap<OsString, OsString>;

pub(super) fn prepare(
    network: &Network,
    proxy: &Proxy,
    temp: &Path,
    env: &mut Environment,
) -> Result<()> {
    add_proxy_variables(network.proxy, proxy.password.as_deref(), env);
    if let Some(socket) = &network.ssh_agent {
        env.insert("SSH_AUTH_SOCK".into(), socket.into());
    }
    if let Some(home) = network.gpg_agent.as_deref().and_then(Path::parent) {
        env.insert("GNUPGHOME".into(), home.into());
    }
    for loan in &proxy.vault.loans {
        add_stand_in(loan, env);
        match &loan.credential.source {
            Source::Aws(scope) => add_aws_stand_ins(&loan.stand_in, scope, temp, env)?,
            Source::Google(real) => {
                let stand_in = proxy
                    .gate
                    .reading_a_credential(|| google::stand_in_for(real));
                add_google_stand_in(&stand_in, temp, env)?;
            }
            _ => {}
        }
    }
    add_git_helpers(&proxy.vault.loans, env);
    let policy = &proxy.gate.policy;
    // On macOS the system's own are in a keychain, which the sandbox cannot read.
    if cfg!(target_os = "macos")
        || policy.inspects_for_tools()
        || !policy.credentials.is_empty()
        || !policy.remote_servers.is_empty()
        || policy.budget.tokens.is_some()
    {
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
            if !options.is_empty() {
                options.push(" ");
            }
            options.push(format!("-Djavax.net.ssl.trustStore={}", store.display()));
        }
    }
    Ok(())
}

fn add_proxy_variables(address: SocketAddr, password: Option<&str>, env: &mut Environment) {
    let url = match password {
        Some(password) => format!("http://chiton:{password}@{address}"),
        None => format!("http://{address}"),
    };
    for name in ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"] {
        env.insert(name.into(), (&url).into());
    }
    // A back end that needs a password cannot divert connections, so Node must be told to use the
    // proxy.
    if password.is_some() {
        env.insert("NODE_USE_ENV_PROXY".into(), "1".into());
    }
}

fn add_stand_in(loan: &Loan, env: &mut Environment) {
    // The same value may be passed under another name too.
    for value in loan.values().iter().filter(|value| is_unguessable(value)) {
        for given in env.values_mut() {
            if let Some(text) = given.to_str() {
                *given = text.replace(value, &loan.stand_in).into();
            }
        }
    }
    env.insert((&loan.credential.name).into(), (&loan.stand_in).into());
}

fn add_google_stand_in(
    stand_in: &serde_json::Value,
    temp: &Path,
    env: &mut Environment,
) -> Result<()> {
    let file = temp.join("google-credentials.json");
    std::fs::write(&file, stand_in.to_string()).context("cannot write the stand-in for Google")?;
    env.insert(google::FILE_VARIABLE.into(), file.into());
    // Libraries take the project only from a service account's file.
    if let Some(project) = stand_in["project_id"].as_str() {
        env.entry("GOOGLE_CLOUD_PROJECT".into())
            .or_insert(project.into());
    }
    Ok(())
}

/// A program that is told to use a profile ignores the variables, so the stand-ins are in a file too.
fn add_aws_stand_ins(
    stand_in: &str,
    scope: &AwsScope,
    temp: &Path,
    env: &mut Environment,
) -> Result<()> {
    let mut sections = ini::Ini::new();
    for profile in super::aws::keys::profile_of(scope)
        .into_iter()
        .chain(["default".into()])
    {
        sections
            .with_section(Some(profile))
            .set("aws_access_key_id", stand_in)
            .set("aws_secret_access_key", stand_in);
    }
    let file = temp.join("aws-credentials");
    sections
        .write_to_file(&file)
        .context("cannot write the stand-ins for AWS")?;
    env.insert("AWS_SHARED_CREDENTIALS_FILE".into(), file.into());
    env.insert("AWS_CONFIG_FILE".into(), "/dev/null".into());
    env.insert("AWS_SECRET_ACCESS_KEY".into(), stand_in.into());
    env.remove(std::ffi::OsStr::new("AWS_SESSION_TOKEN"));
    Ok(())
}

/// The URLs under which git may know the credential's hosts.
fn git_urls(loan: &Loan) -> Vec<String> {
    let mut hosts = BTreeSet::new();
    for host in &loan.credential.hosts {
        let host = host.to_string();
        hosts.insert(host.replace("127.0.0.1", "localhost"));
        hosts.insert(host);
    }
    hosts
        .iter()
        .flat_map(|host| [format!("https://{host}"), format!("http://{host}")])
        .collect()
}

/// Makes git send the stand-in when one of the credential's hosts asks for a password.
fn add_git_helpers(loans: &[Loan], env: &mut Environment) {
    let given = env
        .get(&OsString::from("GIT_CONFIG_COUNT"))
        .and_then(|count| count.to_str()?.parse().ok());
    let mut count: usize = given.unwrap_or(0);
    for loan in loans.iter().rev() {
        if loan.credential.is_model_key
            || matches!(loan.credential.source, Source::Aws(_) | Source::Google(_))
        {
            continue;
        }
        let helper = format!(
            "!printf 'username=%s\\npassword=%s\\n' {} {} #",
            quote(&loan.credential.username),
            loan.stand_in
        );
        for url in git_urls(loan) {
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
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        let alias = number.to_string();
        store.extend(text(&alias));
        let date = [0; 8];
        store.extend(date);
        store.extend(text("X.509"));
        store.extend((certificate.len() as u32).to_be_bytes());
        store.extend_from_slice(certificate);
    }
    let digest = [0; 20];
    store.extend(digest);
    store
}
