//! The back ends of Linux. In `supervised`, Landlock is the floor and a seccomp supervisor performs the rest. In
//! `static`, Landlock and a plain filter do all.

mod crew;
mod datagrams;
mod descriptors;
mod entries;
mod exec;
mod filter;
mod floor;
mod metadata;
mod neighbours;
mod open;
mod pointers;
mod rename;
mod request;
mod resolve;
mod shortcuts;
mod sockets;
mod supervisor;
mod sys;

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal};

use super::roots::Roots;
use super::{Exits, Fixed, Launch, Orders, Restraint, STEP, Sandbox, gvisor};
use crate::error::{Context, Error, Result};
use crate::event::Protection;
use crate::gate::Gate;
use crate::os::Probe;
use crate::policy::backend::Backend;

pub const PROBE: Probe = Probe {
    writers: sys::writers,
    is_alone: sys::is_open_only_here,
};

/// Lowers the Landlock ABI that chiton uses, to try what an older kernel would do.
const ABI_CAP: &str = "CHITON_LANDLOCK_ABI";
/// From this ABI on, Landlock knows TCP ports.
const FILTERS_PORTS: u8 = 4;

fn landlock_abi(kernel: &str, warnings: &mut Vec<String>) -> Result<u8> {
    let abi = sys::landlock_abi().map_err(|errno| {
        Error::new(format!(
            "{STEP}: Landlock is not available on this kernel ({kernel}): {errno}"
        ))
        .hint(
            "use Linux 5.19 or later with `landlock` in the kernel's lsm= list; \
            in a container, let its seccomp profile pass the landlock_* calls",
        )
    })?;
    let cap = std::env::var(ABI_CAP)
        .ok()
        .map(|cap| cap.parse::<u8>())
        .transpose()
        .context(ABI_CAP)?
        .filter(|cap| *cap < abi);
    warnings.extend(
        cap.map(|cap| format!("{ABI_CAP} limits Landlock to ABI {cap}; this kernel has {abi}")),
    );
    Ok(cap.unwrap_or(abi))
}

/// Checks that this machine can hold a session.
pub fn probe(backend: Backend, warnings: &mut Vec<String>) -> Result<Protection> {
    let kernel = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let landlock_abi = if backend == Backend::Gvisor {
        gvisor::find_runsc().map(|_| 0)?
    } else {
        landlock_abi(&kernel, warnings)?
    };
    let too_old = |why: String, hint: &str| {
        Err(Error::new(format!(
            "{STEP}: Landlock ABI {landlock_abi} is older than the {why}"
        ))
        .hint(hint))
    };
    match (backend, landlock_abi) {
        (Backend::Supervised, ..2) => {
            return too_old("2 that chiton needs".into(), "use Linux 5.19 or later");
        }
        (Backend::Landlock, ..FILTERS_PORTS) => {
            let why = format!(
                "{FILTERS_PORTS} that `static` needs to offer the proxy without opening the network"
            );
            return too_old(why, "use Linux 6.7 or later, or another --backend");
        }
        _ => {}
    }
    let own = rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty());
    let taken = own.and_then(|own| {
        rustix::process::pidfd_getfd(&own, own.as_raw_fd(), PidfdGetfdFlags::empty())
    });
    Ok(Protection {
        backend: backend.name().into(),
        kernel,
        landlock_abi,
        pidfd_getfd: taken.is_ok(),
    })
}

/// chiton acts for the agent, so it must hold no right that the agent lacks. Call before any thread starts.
pub fn shed_capabilities() -> Result<()> {
    sys::drop_capabilities().context("cannot drop capabilities")
}

/// Whether this process becomes the parent of the orphans below it.
pub fn adopt_orphans(adopts: bool) -> Result<()> {
    rustix::process::set_child_subreaper(adopts.then(rustix::process::getpid))
        .context("cannot watch the sandbox")
}

pub(super) fn start(
    launch: Launch,
    protection: &Protection,
    gate: Arc<Gate>,
    exits: Exits,
    fixed: Option<Fixed>,
) -> Result<Sandbox> {
    let abi = protection.landlock_abi;
    let orders = match fixed {
        None => return supervise(launch, protection, gate, exits),
        Some(fixed) if gate.policy.backend == Backend::Gvisor => Orders {
            launch: gvisor::wrap(launch, &fixed)?,
            restraint: Restraint::Delegated,
        },
        Some(Fixed { confinement, ports }) => {
            let [read, write] = Roots::of(
                &confinement,
                &confinement.hidden_now,
                Some(&gate.policy.places.workspace),
            )
            .map(|roots| roots.all());
            Orders {
                launch,
                restraint: Restraint::Landlock {
                    read,
                    write,
                    ports,
                    abi,
                },
            }
        }
    };
    Sandbox::launch(&orders, &gate).map(|(sandbox, _)| sandbox)
}

fn supervise(
    launch: Launch,
    protection: &Protection,
    gate: Arc<Gate>,
    exits: Exits,
) -> Result<Sandbox> {
    let files = &gate.policy.files;
    let abi = protection.landlock_abi;
    let roots = Roots::new(files.roots(), files.holes());
    let inherited = open::Inherited::new(launch.terminal.as_deref());
    let orders = Orders {
        launch,
        restraint: Restraint::Supervised {
            roots: roots.all(),
            abi,
            traps_walks: gate.guards_reads,
        },
    };
    let (sandbox, listener) = Sandbox::launch(&orders, &gate)?;
    check_oversight(sandbox.root).map_err(|error| or_static(error, abi))?;
    // From here on files get their modes from the agent's umask.
    rustix::process::umask(rustix::fs::Mode::empty());
    let listener = listener.ok_or_else(|| Error::new(STEP))?;
    let keeper = sandbox.keeper.id().cast_signed();
    supervisor::Supervisor::start(
        listener,
        gate,
        roots,
        inherited,
        keeper,
        exits,
        protection.pidfd_getfd,
    );
    Ok(sandbox)
}

/// Only the user can choose the weaker back end.
fn or_static(error: Error, abi: u8) -> Error {
    let offer = match abi {
        ..FILTERS_PORTS => {
            "`--backend static` cannot offer the proxy on this kernel without opening the network"
                .into()
        }
        _ => {
            format!(
                "Or pass `--backend static`, if you accept that with it {}",
                Backend::Landlock.gaps(abi)
            )
        }
    };
    let hint = format!("{}. {offer}", error.hint.as_deref().unwrap_or_default());
    error.hint(hint)
}

/// The supervisor reads each call's arguments from memory, and judges each exec at a ptrace stop.
fn check_oversight(root: Pid) -> Result<()> {
    // Both attempts are meant to fail, only not for want of permission.
    let (what, refusal) = match sys::read_memory(root.as_raw_pid(), 0, &mut [0]) {
        Err(Errno::FAULT) => (
            "use ptrace on it",
            sys::trace(root.as_raw_pid(), sys::Trace::Interrupt).err(),
        ),
        result => ("read its memory", result.err()),
    };
    refusal.filter(|errno| *errno != Errno::SRCH).map_or(Ok(()), |errno| {
        Err(Error::new(format!("{STEP}: chiton may not {what}: {errno}")).hint(
            "set kernel.yama.ptrace_scope to 0 or 1; in a container, let its seccomp profile pass ptrace and process_vm_readv",
        ))
    })
}

/// Confines this process, which is about to become the command. Returns the seccomp listener, if there is one.
pub(super) fn restrain(restraint: &Restraint, temp: &std::path::Path) -> Result<Option<OwnedFd>> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).context(STEP)?;
    sys::close_others_at_exec().context("cannot close inherited descriptors")?;
    shed_capabilities()?;
    rustix::thread::set_no_new_privs(true).context("cannot set no_new_privs")?;
    let no_landlock = |error| {
        Error::new(format!("{STEP}: Landlock: {error}"))
            .hint("in a container, let its seccomp profile pass the landlock_* calls")
    };
    let keeper = std::os::unix::process::parent_id();
    match restraint {
        Restraint::Delegated => Ok(None),
        Restraint::Landlock {
            read,
            write,
            ports,
            abi,
        } => {
            floor::restrict(read, Some(floor::Openings { write, ports, temp }), *abi)
                .map_err(no_landlock)?;
            sys::install_plain_filter(&filter::plain_program(*abi, keeper))
                .context(format_args!("{STEP}: seccomp"))
                .map(|()| None)
        }
        Restraint::Supervised {
            roots,
            abi,
            traps_walks,
        } => {
            floor::restrict(roots, None, *abi).map_err(no_landlock)?;
            sys::install_filter(&filter::program(*abi, keeper, *traps_walks)).map(Some).map_err(|errno| {
                let hint = match errno {
                    Errno::BUSY => {
                        "a process tree can have only one, and this one has it: start chiton outside any other chiton, \
                        and in WSL2 turn mirrored networking off"
                    }
                    _ => "use Linux 5.19 or later; in a container, let its seccomp profile pass the seccomp call",
                };
                or_static(Error::new(format!("{STEP}: no seccomp listener: {errno}")).hint(hint), *abi)
            })
        }
    }
}
