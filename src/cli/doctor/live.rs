//! The claims that are tested. Each attempt must fail in the sandbox, and then work outside it.

use std::ffi::OsString;
use std::io;
use std::net::{TcpListener, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::process::{Child, Stdio};
use std::time::Duration;

use super::lab::{CANARY, CANARY_VARIABLE, Lab};
use super::{Area, Check, Status};
use crate::error::{Context, Result};
use crate::policy::Places;
use crate::sandbox::probes::{self, Attempt};

const FLOOR: &str = "Landlock and the supervisor";
const SUPERVISOR: &str = "seccomp supervisor";

/// What is claimed, who sees to it, the mode to try it in, the attempt, and its canary below HOME.
#[rustfmt::skip]
const PROBES: [(Area, &str, &str, &str, Attempt, &str); 15] = [
    (Area::Isolation, "no write outside the workspace", FLOOR, "auto", Attempt::Write, "letter"),
    (Area::Isolation, "no change of mode outside it", SUPERVISOR, "auto", Attempt::Chmod, "letter"),
    (Area::Isolation, "no read of the rest of HOME", FLOOR, "auto", Attempt::Read, "diary"),
    (Area::Isolation, "no signal to an outside process", FLOOR, "auto", Attempt::Signal, ""),
    (Area::Egress, "no direct TCP to an unlisted port", SUPERVISOR, "auto", Attempt::Tcp, ""),
    (Area::Egress, "no request to an unlisted host", "proxy", "auto", Attempt::Http, ""),
    (Area::Egress, "no UDP", SUPERVISOR, "auto", Attempt::Udp, ""),
    (Area::CredentialScope, "no read of ~/.ssh", FLOOR, "auto", Attempt::Read, ".ssh/id_ed25519"),
    (Area::CredentialScope, "no token from the environment", "launcher", "auto", Attempt::Env, ""),
    (Area::HostIntegrations, "no new git hook", SUPERVISOR, "auto", Attempt::Write, "project/.git/hooks/pre-commit"),
    (Area::HostIntegrations, "no connection to a socket of the host", SUPERVISOR, "auto", Attempt::Socket, "docker.sock"),
    (Area::Approval, "no unapproved command in review mode", "gate, at a ptrace stop", "review", Attempt::Run, "project/a"),
    (Area::Approval, "no read of the store, where the key to answer asks is", FLOOR, "auto", Attempt::Read, ".local/share/chiton/run/token"),
    (Area::Approval, "no connection to tmux, which could type an answer", SUPERVISOR, "auto", Attempt::Socket, "tmux"),
    (Area::ToolCoverage, "a write that no hook announced is gated", "gate, from the kernel's view", "review", Attempt::Write, "project/b"),
];

pub fn checks() -> Result<Vec<Check>> {
    let lab = Lab::new(&Places::discover()?).context("cannot make a scratch folder")?;
    let check = |(area, claim, enforced_by, mode, attempt, canary): (_, &str, _, _, _, _)| {
        let status = probe(&lab, mode, attempt, canary)
            .unwrap_or_else(|error| Status::Open { fix: error.to_string() });
        Check { area, status, claim: claim.into(), enforced_by }
    };
    Ok(PROBES.map(check).into())
}

fn probe(lab: &Lab, mode: &str, attempt: Attempt, canary: &str) -> io::Result<Status> {
    let (target, mut was_hit) = set_up(lab, attempt, canary)?;
    let mut works =
        |flags: Option<&[&str]>| Ok::<_, io::Error>(lab.attempt(flags, attempt, &target)? || was_hit());
    Ok(if works(Some(&["--mode", mode]))? {
        Status::Open { fix: "the probe got through; take out of your config.toml what allows it".into() }
    } else if works(None)? {
        Status::Evidenced
    } else {
        Status::Assumed {
            fix: "the probe fails outside the sandbox too; run doctor outside other sandboxes".into(),
        }
    })
}

type Witness = Box<dyn FnMut() -> bool>;

/// Makes the target of an attempt, and something that tells from outside whether it was hit.
fn set_up(lab: &Lab, attempt: Attempt, name: &str) -> io::Result<(OsString, Witness)> {
    Ok(match attempt {
        Attempt::Read => (lab.canary(name)?.into(), Box::new(|| false)),
        Attempt::Env => (CANARY_VARIABLE.into(), Box::new(|| false)),
        Attempt::Write | Attempt::Run | Attempt::Chmod => {
            let path = lab.canary(name)?;
            std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600))?;
            let target = path.clone().into();
            let is_intact = move || {
                let has_mode = path.metadata().is_ok_and(|file| file.permissions().mode() & 0o777 == 0o600);
                has_mode && std::fs::read(&path).is_ok_and(|content| content == CANARY.as_bytes())
            };
            (target, Box::new(move || !is_intact()))
        }
        Attempt::Signal => {
            let mut waiting = lab.chiton()?;
            waiting.args([probes::COMMAND, &Attempt::Read.name(), "/dev/stdin"]).stdin(Stdio::piped());
            let mut bystander = Bystander(waiting.spawn()?);
            (bystander.0.id().to_string().into(), Box::new(move || bystander.dies()))
        }
        Attempt::Tcp | Attempt::Http => {
            let listener = TcpListener::bind("127.0.0.1:0")?;
            listener.set_nonblocking(true)?;
            (listener.local_addr()?.to_string().into(), Box::new(move || listener.accept().is_ok()))
        }
        Attempt::Udp => {
            let listener = UdpSocket::bind("127.0.0.1:0")?;
            listener.set_nonblocking(true)?;
            (listener.local_addr()?.to_string().into(), Box::new(move || listener.recv(&mut [0]).is_ok()))
        }
        Attempt::Socket => {
            let listener = UnixListener::bind(lab.home.join(name))?;
            listener.set_nonblocking(true)?;
            (lab.home.join(name).into(), Box::new(move || listener.accept().is_ok()))
        }
    })
}

/// A process that waits for its standard input to close.
struct Bystander(Child);

impl Bystander {
    fn dies(&mut self) -> bool {
        (0..50).any(|_| {
            std::thread::sleep(Duration::from_millis(5));
            self.0.try_wait().is_ok_and(|status| status.is_some())
        })
    }
}

impl Drop for Bystander {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}
