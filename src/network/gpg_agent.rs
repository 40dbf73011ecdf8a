//! A filter in front of the user's gpg-agent. Programs can learn which keys it has, the gate decides on each
//! signature, and nothing else passes.
//!
//! gpg in the sandbox gets a home of its own, with copies of the public keys and the filter's socket.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use super::key_agents;
use crate::calls::Origin;
use crate::error::{Context, Result};
use crate::event::Access;
use crate::gate::Gate;
use crate::policy::document::read_small;
use crate::policy::known::KNOWN;

/// The protocol's own limit, with the line's end.
const MAX_LINE: u64 = 1002;
const MAX_KEYRING_BYTES: u64 = 64 << 20;
/// "Forbidden" and "unknown command", from gpg-agent.
const FORBIDDEN: &[u8] = b"ERR 67109115 Forbidden by chiton\n";
const UNKNOWN: &[u8] = b"ERR 67109139 Unknown IPC command\n";
/// Where the agent may ask for a passphrase. The terminal is chiton's, so it is not among these.
const PROMPT_VARIABLES: [&str; 4] = [
    "DISPLAY",
    "WAYLAND_DISPLAY",
    "XAUTHORITY",
    "DBUS_SESSION_BUS_ADDRESS",
];

/// Returns the filter's socket, if the user has keys. Must be called inside the runtime.
pub fn start(gate: &Arc<Gate>, temp: &Path) -> Result<Option<PathBuf>> {
    const STEP: &str = "cannot offer the gpg-agent";
    let Some(users) = &gate.policy.gpg_home else {
        return Ok(None);
    };
    let home = temp.join("gnupg");
    let put = |name: &str, content: &[u8]| {
        let file = home.join(name);
        let mut folders = std::fs::DirBuilder::new();
        folders
            .recursive(true)
            .mode(0o700)
            .create(file.parent().unwrap_or(&home))?;
        std::fs::write(file, content)
    };
    for name in &KNOWN.gpg.public_files {
        if let Ok(content) = read_small(&users.join(name), MAX_KEYRING_BYTES) {
            put(name, &content).context(STEP)?;
        }
    }
    for name in &KNOWN.gpg.settings {
        put(
            name,
            gate.policy.without_tokens(&users.join(name)).as_bytes(),
        )
        .context(STEP)?;
    }
    let socket = home.join("S.gpg-agent");
    let serve = |client: tokio::net::UnixStream, gate: Arc<Gate>, origin| async move {
        let client = client.into_std()?;
        client.set_nonblocking(false)?;
        tokio::task::spawn_blocking(move || Filter::connect(&gate, origin)?.serve(&client)).await?
    };
    key_agents::listen(gate, &socket, serve).context(STEP)?;
    Ok(Some(socket))
}

/// What one of GnuPG's programs prints, run outside on the user's own home.
fn run(gate: &Gate, program: &str, arguments: &[&str]) -> io::Result<String> {
    let policy = &gate.policy;
    let (file, home) = policy
        .host_program(program.as_ref())
        .zip(policy.gpg_home.as_ref())
        .ok_or(io::ErrorKind::NotFound)?;
    let mut shell = Command::new("/bin/sh");
    // chiton's own umask may be 0. The agent that this may start is the user's, and outlives the session.
    shell
        .args(["-c", r#"umask 077; exec "$0" "$@""#])
        .arg(file)
        .args(arguments);
    shell
        .env("GNUPGHOME", home)
        .current_dir("/")
        .stdin(Stdio::null());
    let output = crate::process::leaving_orphans(|| shell.output())
        .map_err(|error| io::Error::other(error.cause))??;
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

fn read_line(from: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    from.take(MAX_LINE).read_until(b'\n', &mut line)?;
    if line.ends_with(b"\n") {
        Ok(line)
    } else {
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}

#[derive(Debug, PartialEq)]
enum Request<'a> {
    /// It changes nothing, and gives no secret away.
    Harmless,
    /// It would choose where a prompt appears, or what that says.
    Ignored,
    /// By its keygrip.
    PickKey(&'a str),
    Sign,
    /// Clients go on without it.
    Unknown,
    Forbidden,
}

fn parse(line: &str) -> Request<'_> {
    let (command, rest) = line
        .trim_end()
        .split_once(' ')
        .unwrap_or((line.trim_end(), ""));
    match command {
        "RESET" | "NOP" | "BYE" | "HAVEKEY" | "KEYINFO" | "READKEY" | "SETHASH" => {
            Request::Harmless
        }
        "GETINFO" if rest == "version" || rest.starts_with("cmd_has_option ") => Request::Harmless,
        "OPTION" | "SETKEYDESC" => Request::Ignored,
        "SIGKEY" if rest.len() == 40 && rest.bytes().all(|byte| byte.is_ascii_hexdigit()) => {
            Request::PickKey(rest)
        }
        "PKSIGN" => Request::Sign,
        "GETINFO" | "SCD" | "AGENT_ID" | "GETEVENTCOUNTER" => Request::Unknown,
        _ => Request::Forbidden,
    }
}

/// The fingerprint and first user id of the key that has this keygrip, from gpg's listing with colons.
fn find_key(listing: &str, keygrip: &str) -> Option<(String, String)> {
    listing.split("\nsec:").find_map(|key| {
        let values = |kind| {
            let records = key.lines().filter(move |line| line.starts_with(kind));
            records.filter_map(|line| line.split(':').nth(9))
        };
        values("grp:").find(|grip| grip.eq_ignore_ascii_case(keygrip))?;
        Some((values("fpr:").next()?.into(), values("uid:").next()?.into()))
    })
}

struct Filter<'a> {
    gate: &'a Gate,
    origin: Origin,
    agent: BufReader<UnixStream>,
    keygrip: String,
}

impl<'a> Filter<'a> {
    fn connect(gate: &'a Gate, origin: Origin) -> io::Result<Self> {
        run(gate, "gpgconf", &["--launch", "gpg-agent"])?;
        let socket = run(gate, "gpgconf", &["--list-dirs", "agent-socket"])?;
        let mut filter = Self {
            gate,
            origin,
            agent: BufReader::new(UnixStream::connect(socket.trim_end())?),
            keygrip: String::new(),
        };
        read_line(&mut filter.agent)?;
        for name in PROMPT_VARIABLES {
            if let Some(value) = std::env::var(name)
                .ok()
                .filter(|value| !value.contains('\n'))
            {
                filter.pass(&format!("OPTION putenv={name}={value}\n"), &mut io::sink())?;
            }
        }
        Ok(filter)
    }

    fn serve(&mut self, mut client: &UnixStream) -> io::Result<()> {
        let mut requests = BufReader::new(client);
        client.write_all(b"OK chiton\n")?;
        loop {
            let line = String::from_utf8_lossy(&read_line(&mut requests)?).into_owned();
            match parse(&line) {
                Request::Harmless => self.pass(&line, &mut client)?,
                Request::Ignored => client.write_all(b"OK\n")?,
                Request::Unknown => client.write_all(UNKNOWN)?,
                Request::PickKey(keygrip) => {
                    self.keygrip = keygrip.into();
                    client.write_all(b"OK\n")?;
                }
                Request::Sign => self.sign(client)?,
                Request::Forbidden => {
                    let what = "use your gpg-agent for more than a signature".into();
                    self.gate.blocked(
                        &self.origin,
                        Access::Other { what },
                        "it is offered only to list keys and to sign",
                    );
                    client.write_all(FORBIDDEN)?;
                }
            }
        }
    }

    fn sign(&mut self, mut client: &UnixStream) -> io::Result<()> {
        let listing = run(
            self.gate,
            "gpg",
            &[
                "--batch",
                "--with-colons",
                "--with-keygrip",
                "--list-secret-keys",
            ],
        )?;
        let Some((fingerprint, user)) = find_key(&listing, &self.keygrip) else {
            return client.write_all(FORBIDDEN);
        };
        let about = format!(
            "the key `{user}` makes a signature in your name, for {}",
            self.origin.program()
        );
        // A client that waits for its answer sends nothing, so one that is readable has given up.
        let is_waiting = || {
            let flags = rustix::net::RecvFlags::PEEK | rustix::net::RecvFlags::DONTWAIT;
            rustix::net::recv(client, &mut [0; 1], flags)
                .is_err_and(|errno| errno == rustix::io::Errno::AGAIN)
        };
        let key = Access::GpgKey { fingerprint };
        if self
            .gate
            .network
            .use_key(&self.origin, &key, &about, &is_waiting)
            .is_err()
        {
            return client.write_all(FORBIDDEN);
        }
        self.pass(&format!("SIGKEY {}\n", self.keygrip), &mut io::sink())?;
        self.pass(
            "SETKEYDESC Sign+for+a+program+in+chiton,+as+you+have+allowed:%0A%25c\n",
            &mut io::sink(),
        )?;
        self.pass("PKSIGN\n", &mut client)
    }

    /// Sends one request, and copies its answer. The client is never asked for anything.
    fn pass(&mut self, request: &str, client: &mut impl Write) -> io::Result<()> {
        self.agent.get_mut().write_all(request.as_bytes())?;
        loop {
            let line = read_line(&mut self.agent)?;
            if line.starts_with(b"INQUIRE") {
                self.agent.get_mut().write_all(b"CAN\n")?;
                continue;
            }
            client.write_all(&line)?;
            if line.starts_with(b"OK") || line.starts_with(b"ERR") {
                return Ok(());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_questions_and_signatures_pass() {
        for line in [
            "EXPORT_KEY AB\n",
            "PKDECRYPT\n",
            "pksign\n",
            "PKSIGN\tx\n",
            " PKSIGN\n",
            "SIGKEY --another AB\n",
            "KILLAGENT\n",
        ] {
            assert_eq!(parse(line), Request::Forbidden, "{line}");
        }
        assert_eq!(parse("PKSIGN nonce\n"), Request::Sign);
        assert_eq!(parse("OPTION putenv=DISPLAY=:9\n"), Request::Ignored);
    }

    #[test]
    fn a_subkey_goes_by_its_primary_key() {
        let key = |id: &str| {
            format!(
                "sec:u:\nfpr:::::::::{id}:\ngrp:::::::::{id}1:\nuid:u::::1::2::Name {id}:\nssb:u:\nfpr:::::::::X:\ngrp:::::::::{id}2:\n"
            )
        };
        let listing = key("A") + &key("B");
        assert_eq!(
            find_key(&listing, "B2"),
            Some(("B".into(), "Name B".into()))
        );
        assert_eq!(find_key(&listing, "C1"), None);
    }
}
