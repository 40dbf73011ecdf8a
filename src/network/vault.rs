//! The real values of the session's credentials, which exist only in this process.
//!
//! The agent gets a stand-in for each: a random token that the proxy replaces on the way to the
//! server.

use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use rustix::process::{Pid, Signal};

use super::aws;
use super::oauth::google;
use super::outbound::Outbound;
use crate::error::{Context, Error, Result};
use crate::event::{Body, Finding, Severity};
use crate::gate::Gate;
use crate::policy::credentials::{Credential, MAX_VALUE_BYTES, Source, new_mark, prefix_of};
use crate::policy::document::read_small;
use crate::policy::{Policy, Zone, canonical, shell};
use crate::sync::lock;

const COMMAND_TIME: Duration = Duration::from_secs(30);
/// The AWS CLI renews a session's keys well before they end.
const AWS_TTL: Duration = Duration::from_secs(300);
/// Its access tokens last an hour.
const GOOGLE_TTL: Duration = Duration::from_secs(900);
/// Old values are kept for scrubbing, as a server may still echo one.
const VALUES_KEPT: usize = 4;

/// A credential that is lent to the session, with its stand-in and its real values.
pub struct Loan {
    pub credential: Credential,
    pub stand_in: String,
    /// The latest comes last.
    values: Mutex<Vec<String>>,
    /// When the latest was fetched. Held during a fetch.
    fetched: tokio::sync::Mutex<Option<Timestamp>>,
}

pub struct Vault {
    pub loans: Vec<Loan>,
}

impl Vault {
    pub fn open(gate: &Gate) -> Result<Self> {
        let lend = |credential: &Credential| {
            // A command may ask for a fingerprint or take seconds, so it waits for the first use.
            let value = match credential.source {
                Source::Variable | Source::File(_) => Some(fetch(credential, gate)?),
                _ => None,
            };
            let stand_in =
                prefix_of(value.as_deref().unwrap_or_default()).to_owned() + &new_mark()?;
            Ok(Loan {
                credential: credential.clone(),
                stand_in,
                fetched: value.is_some().then(Timestamp::now).into(),
                values: Vec::from_iter(value).into(),
            })
        };
        let mut loans = Vec::new();
        for credential in &gate.policy.credentials {
            // The gate has the stand-ins of a log-in, as they are in a file.
            if credential.login().is_none() {
                loans.push(lend(credential)?);
            }
            gate.permissions.leases.lend(credential)?;
        }
        Ok(Self { loans })
    }
}

impl Loan {
    pub fn values(&self) -> Vec<String> {
        lock(&self.values).clone()
    }

    /// The current value, and whether it had to be fetched just now.
    pub async fn value(&self, gate: &Arc<Gate>, outbound: Outbound<'_>) -> Result<(String, bool)> {
        let mut fetched = self.fetched.lock().await;
        let age = fetched.map(|time| Timestamp::now().duration_since(time).unsigned_abs());
        let ttl = self.credential.ttl.or(match self.credential.source {
            Source::Aws(_) => Some(AWS_TTL),
            Source::Google(_) => Some(GOOGLE_TTL),
            _ => None,
        });
        let is_stale = age.is_none_or(|age| ttl.is_some_and(|ttl| age >= ttl));
        if is_stale {
            let value = self.fetch(gate, outbound).await?;
            let mut values = lock(&self.values);
            values.retain(|old| *old != value);
            if values.len() == VALUES_KEPT {
                values.remove(0);
            }
            values.push(value);
            *fetched = Some(Timestamp::now());
        }
        Ok((self.values().pop().unwrap_or_default(), is_stale))
    }

    async fn fetch(&self, gate: &Arc<Gate>, outbound: Outbound<'_>) -> Result<String> {
        if let Source::Google(file) = &self.credential.source
            && let Some(token) =
                google::access_token(&gate.reading_a_credential(|| google::read(file))?, outbound)
                    .await?
        {
            self.credential.redact(&token);
            return Ok(token);
        }
        let credential = self.credential.clone();
        let gate = gate.clone();
        let fetched = tokio::task::spawn_blocking(move || fetch(&credential, &gate)).await;
        fetched.context("the fetch failed")?
    }
}

fn fetch(credential: &Credential, gate: &Gate) -> Result<String> {
    let Credential { name, source, .. } = credential;
    let hint = "correct the credential, or take it out of the config";
    let bytes = match source {
        Source::Variable => std::env::var_os(name)
            .unwrap_or_default()
            .into_encoded_bytes(),
        Source::File(file) => gate
            .reading_a_credential(|| read_small(file, MAX_VALUE_BYTES))
            .context(format_args!("cannot read {name} from {}", file.display()))
            .map_err(|error| error.hint(hint))?,
        Source::Command(command) => run(command, name, gate)?,
        Source::Aws(scope) => aws::keys::find(scope, &gate.policy.places, |command| {
            run(command, name, gate)
        })?
        .into(),
        Source::Google(file) => {
            run(&google::gcloud_command(file), name, gate).map_err(|error| {
                Error::new(format!(
                    "only `gcloud` can get a token with {}, and {}",
                    file.display(),
                    error.cause
                ))
            })?
        }
        Source::Login(_) => Vec::new(),
    };
    let is_fit = |value: &&str| {
        (1..=MAX_VALUE_BYTES).contains(&(value.len() as u64)) && !value.contains(char::is_control)
    };
    let value = std::str::from_utf8(&bytes)
        .ok()
        .map(str::trim)
        .filter(is_fit);
    let value = value.ok_or_else(|| {
        Error::new(format!(
            "the value of {name} is not one line of at most {MAX_VALUE_BYTES} bytes"
        ))
        .hint(hint)
    })?;
    for secret in secrets_in(credential, value) {
        credential.redact(secret);
    }
    Ok(value.into())
}

/// AWS's keys are several secrets in one value.
pub fn secrets_in<'a>(credential: &Credential, value: &'a str) -> Vec<&'a str> {
    match credential.source {
        Source::Aws(_) => value.split(' ').collect(),
        _ => vec![value],
    }
}

fn agent_can_change(path: &Path, policy: &Policy) -> bool {
    [path.into(), canonical(path)]
        .iter()
        .any(|path: &PathBuf| policy.files.zone(path) != Zone::Outside)
}

/// A credential's command runs outside the sandbox, so the agent must not be able to change what it
/// names.
pub fn check_commands(policy: &Policy) -> Result<()> {
    for Credential { name, source, .. } in &policy.credentials {
        let Source::Command(command) = source else {
            continue;
        };
        let words = shell::parse(command).unwrap_or_default().commands.concat();
        let written = words
            .iter()
            .map(|word| word.text.replace(['"', '{', '}'], ""))
            .filter(|word| word.starts_with(['/', '~', '$']));
        if let Some(path) = written
            .filter_map(|word| policy.places.expand(word.as_ref()))
            .find(|path| agent_can_change(path, policy))
        {
            return Err(Error::new(format!(
                "the command for {name} names {}, which the agent can change",
                path.display()
            ))
            .hint("move that outside the workspace and the other writable folders"));
        }
    }
    Ok(())
}

fn run(command: &str, name: &str, gate: &Gate) -> Result<Vec<u8>> {
    let step = format!("the command for {name} failed");
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&folders)
        .filter(|folder| folder.is_absolute() && !agent_can_change(folder, &gate.policy));
    let mut shell = Command::new("/bin/sh");
    // chiton's own umask may be 0, which the command must not inherit.
    shell
        .args(["-c", &format!("umask 077\n{command}")])
        .env("PATH", std::env::join_paths(folders).context(&step)?);
    shell
        .current_dir("/")
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = shell.spawn().context(&step)?;
    let output = read_in_background(child.stdout.take());
    let errors = read_in_background(child.stderr.take());
    let Some(status) = wait_up_to(&mut child, COMMAND_TIME).context(&step)? else {
        let _ = rustix::process::kill_process_group(Pid::from_child(&child), Signal::KILL);
        let _ = child.wait();
        return Err(Error::new(format!(
            "{step}: it took more than {} seconds",
            COMMAND_TIME.as_secs()
        )));
    };
    // A daemon that it started may keep the pipes open.
    let grace = Duration::from_secs(1);
    if status.success() {
        return output.recv_timeout(grace).context(&step);
    }
    // Only the user sees the command's error output, as it could hold a secret.
    let said =
        String::from_utf8_lossy(&errors.recv_timeout(grace).unwrap_or_default()).into_owned();
    let detail = format!(
        "{step} ({status}): {:.300}",
        said.trim().lines().last().unwrap_or("it said nothing")
    );
    gate.context.recorder.record(
        None,
        Body::Finding(Finding::new(
            "credential-command",
            Severity::Medium,
            detail,
            vec![format!("it ended with {status}")],
        )),
    )?;
    Err(Error::new(format!("{step} ({status})")))
}

/// None if the child is still running after `limit`.
fn wait_up_to(child: &mut Child, limit: Duration) -> std::io::Result<Option<ExitStatus>> {
    let began = Instant::now();
    while child.try_wait()?.is_none() && began.elapsed() < limit {
        std::thread::sleep(Duration::from_millis(5));
    }
    child.try_wait()
}

fn read_in_background(
    pipe: Option<impl Read + Send + 'static>,
) -> std::sync::mpsc::Receiver<Vec<u8>> {
    let (sender, receiver) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        pipe?
            .take(MAX_VALUE_BYTES + 2)
            .read_to_end(&mut bytes)
            .ok()?;
        sender.send(bytes).ok()
    });
    receiver
}
