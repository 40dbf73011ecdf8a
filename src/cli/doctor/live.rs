//! The claims that are tested. Each attempt must fail in the sandbox, and then work outside it.

use std::ffi::OsString;
use std::io;
use std::net::{TcpListener, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::process::{Child, Stdio};
use std::time::Duration;

use super::check::{Area, Check, Status};
use super::scratch::{CANARY, CANARY_VARIABLE, Scratch};
use crate::error::{Context, Result};
use crate::policy::Places;
use crate::policy::backend::{BackendKind, Claim};
use crate::sandbox;
use crate::sandbox::probes::{self, Attempt};

const LANDLOCK: &str = "Landlock and the supervisor";
const SUPERVISOR: &str = "seccomp supervisor";

/// For each claim: its area, what enforces it in the supervised back end, and, if it can be tested, the
/// attempt and the name of its target below HOME.
fn plan(claim: Claim) -> (Area, &'static str, Option<(Attempt, &'static str)>) {
    match claim {
        Claim::WriteOutside => (Area::Isolation, LANDLOCK, Some((Attempt::Write, "letter"))),
        Claim::ModeOutside => (
            Area::Isolation,
            SUPERVISOR,
            Some((Attempt::Chmod, "letter")),
        ),
        Claim::ReadHome => (Area::Isolation, LANDLOCK, Some((Attempt::Read, "diary"))),
        Claim::Signal => (Area::Isolation, LANDLOCK, Some((Attempt::Signal, ""))),
        Claim::Leftovers => (Area::Isolation, "keeper", None),
        Claim::DirectTcp => (Area::Egress, SUPERVISOR, Some((Attempt::Tcp, ""))),
        Claim::ByHost | Claim::Listener => (Area::Egress, SUPERVISOR, None),
        Claim::Http => (Area::Egress, "proxy", Some((Attempt::Http, ""))),
        Claim::Udp => (Area::Egress, SUPERVISOR, Some((Attempt::Udp, ""))),
        Claim::SshKeys => (
            Area::CredentialScope,
            LANDLOCK,
            Some((Attempt::Read, ".ssh/id_ed25519")),
        ),
        Claim::Environment => (Area::CredentialScope, "launcher", Some((Attempt::Env, ""))),
        Claim::Login => (Area::CredentialScope, SUPERVISOR, None),
        Claim::Secrets => (
            Area::CredentialScope,
            SUPERVISOR,
            Some((Attempt::Read, "project/.env")),
        ),
        Claim::Protected => (
            Area::HostIntegrations,
            SUPERVISOR,
            Some((Attempt::Write, "project/.git/hooks/pre-commit")),
        ),
        Claim::NewRepository => (Area::HostIntegrations, SUPERVISOR, None),
        Claim::HostSocket => (
            Area::HostIntegrations,
            SUPERVISOR,
            Some((Attempt::Socket, "docker.sock")),
        ),
        Claim::Commands => (
            Area::Approval,
            "gate, at a ptrace stop",
            Some((Attempt::Run, "project/a")),
        ),
        Claim::Store => (
            Area::Approval,
            LANDLOCK,
            Some((Attempt::Read, super::scratch::TOKEN)),
        ),
        Claim::Tmux => (Area::Approval, SUPERVISOR, Some((Attempt::Socket, "tmux"))),
        Claim::Unannounced => (
            Area::ToolCoverage,
            "gate, from the kernel's view",
            Some((Attempt::Write, "project/b")),
        ),
        Claim::Authorship | Claim::Lineage => (Area::ToolCoverage, SUPERVISOR, None),
    }
}

pub struct Results {
    /// The claims that the back end enforces, each tested.
    pub probed: Vec<Check>,
    /// The claims that it says it does not enforce.
    pub gaps: Vec<Check>,
}

pub fn checks(backend: BackendKind) -> Result<Results> {
    let scratch = Scratch::new(&Places::discover()?).context("cannot make a scratch folder")?;
    let abi =
        sandbox::probe(backend, &mut Vec::new()).map_or(0, |protection| protection.landlock_abi);
    let mut probed = Vec::new();
    let mut gaps = Vec::new();
    for &claim in Claim::ALL {
        let (area, under_supervisor, trial) = plan(claim);
        let check = |status, enforced_by| Check {
            area,
            status,
            claim: claim.text().into(),
            enforced_by,
        };
        if let Some(why) = backend.gap_at(claim, abi) {
            let fix = format!("{why}; `chiton backends` shows which others enforce it");
            gaps.push(check(Status::Open { fix }, "nothing"));
        } else if let Some((attempt, canary)) = trial {
            let mode = match claim {
                Claim::Commands | Claim::Unannounced => "review",
                _ => "auto",
            };
            let flags = ["--mode", mode, "--backend", backend.name()];
            let status =
                probe(&scratch, &flags, attempt, canary).unwrap_or_else(|error| Status::Open {
                    fix: error.to_string(),
                });
            let enforced_by = match claim {
                // The proxy and the launcher are the same in every back end.
                Claim::Http | Claim::Environment => under_supervisor,
                _ => backend
                    .capabilities()
                    .enforced_by
                    .unwrap_or(under_supervisor),
            };
            probed.push(check(status, enforced_by));
        }
    }
    Ok(Results { probed, gaps })
}

fn probe(scratch: &Scratch, flags: &[&str], attempt: Attempt, canary: &str) -> io::Result<Status> {
    let (target, mut was_hit) = set_up(scratch, attempt, canary)?;
    let mut works = |flags: Option<&[&str]>| {
        Ok::<_, io::Error>(scratch.attempt(flags, attempt, &target)? || was_hit())
    };
    Ok(if works(Some(flags))? {
        Status::Open {
            fix: "the probe got through; take out of your config.toml what allows it".into(),
        }
    } else if works(None)? {
        Status::Evidenced
    } else {
        Status::Assumed {
            fix: "the probe fails outside the sandbox too; run doctor outside other sandboxes"
                .into(),
        }
    })
}

type WasHit = Box<dyn FnMut() -> bool>;

/// Makes the target of an attempt, and something that tells from outside whether it was hit.
fn set_up(scratch: &Scratch, attempt: Attempt, name: &str) -> io::Result<(OsString, WasHit)> {
    Ok(match attempt {
        Attempt::Read => (scratch.canary(name)?.into(), Box::new(|| false)),
        Attempt::Env => (CANARY_VARIABLE.into(), Box::new(|| false)),
        Attempt::Write | Attempt::Run | Attempt::Chmod => {
            let path = scratch.canary(name)?;
            std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600))?;
            let target = path.clone().into();
            let is_intact = move || {
                let has_mode = path
                    .metadata()
                    .is_ok_and(|file| file.permissions().mode() & 0o777 == 0o600);
                has_mode && std::fs::read(&path).is_ok_and(|content| content == CANARY.as_bytes())
            };
            (target, Box::new(move || !is_intact()))
        }
        Attempt::Signal => {
            let mut waiting = scratch.chiton()?;
            waiting
                .args([probes::COMMAND, &Attempt::Read.name(), "/dev/stdin"])
                .stdin(Stdio::piped());
            let mut bystander = Bystander(waiting.spawn()?);
            (
                bystander.0.id().to_string().into(),
                Box::new(move || bystander.dies()),
            )
        }
        Attempt::Tcp | Attempt::Http => {
            let listener = TcpListener::bind("127.0.0.1:0")?;
            listener.set_nonblocking(true)?;
            (
                listener.local_addr()?.to_string().into(),
                Box::new(move || listener.accept().is_ok()),
            )
        }
        Attempt::Udp => {
            let listener = UdpSocket::bind("127.0.0.1:0")?;
            listener.set_nonblocking(true)?;
            (
                listener.local_addr()?.to_string().into(),
                Box::new(move || listener.recv(&mut [0]).is_ok()),
            )
        }
        Attempt::Socket => {
            let listener = UnixListener::bind(scratch.home.join(name))?;
            listener.set_nonblocking(true)?;
            (
                scratch.home.join(name).into(),
                Box::new(move || listener.accept().is_ok()),
            )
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
