//! Probes and launches the `supervised` and `static` back ends.

use rustix::io::Errno;
use rustix::process::Pid;

use super::kernel::{self, FILTERS_PORTS};
use super::streams::InheritedStreams;
use super::supervisor::Supervisor;
use super::sys;
use super::workers::WorkerPool;
use crate::error::{Error, Result};
use crate::event::Protection;
use crate::policy::backend::BackendKind;
use crate::process::TreeControl;
use crate::sandbox::SETUP_FAILED;
use crate::sandbox::backend::{Backend, Setup};
use crate::sandbox::handle::KeeperHandle;
use crate::sandbox::launch::{Orders, Restriction};
use crate::sandbox::roots::Roots;

/// Landlock, and a seccomp supervisor that asks the gate about each trapped call.
pub struct Supervised;

impl TreeControl for Supervised {}

impl Backend for Supervised {
    fn kind(&self) -> BackendKind {
        BackendKind::Supervised
    }

    fn probe(&self, warnings: &mut Vec<String>) -> Result<Protection> {
        let abi = kernel::landlock_abi(warnings)?;
        if abi < 2 {
            return Err(too_old(abi, "2 that chiton needs").hint("use Linux 5.19 or later"));
        }
        Ok(kernel::protection(self.kind(), abi))
    }

    fn launch(&self, setup: Setup) -> Result<KeeperHandle> {
        let Setup {
            launch,
            protection,
            gate,
            exits,
            ..
        } = setup;
        let files = &gate.policy.files;
        let abi = protection.landlock_abi;
        let roots = Roots::new(files.roots(), files.holes());
        let inherited = InheritedStreams::new(launch.terminal.as_deref());
        let restriction = Restriction::Supervised {
            roots: roots.all(),
            abi,
            traps_walks: gate.guards_reads,
            moves_ports: gate.policy.places.origin.is_some(),
        };
        let (keeper, listener) = KeeperHandle::spawn(
            &Orders {
                launch,
                restriction,
            },
            &gate,
        )?;
        check_can_inspect(keeper.root).map_err(|error| kernel::suggest_static(error, abi))?;
        // From here on files get their modes from the agent's umask.
        rustix::process::umask(rustix::fs::Mode::empty());
        let listener = listener.ok_or_else(|| Error::new(SETUP_FAILED))?;
        let keeper_pid = keeper.process.id().cast_signed();
        let supervisor = Supervisor::new(
            listener,
            gate,
            roots,
            inherited,
            keeper_pid,
            exits,
            protection.pidfd_getfd,
        );
        WorkerPool::start(supervisor);
        Ok(keeper)
    }
}

/// `static` on Linux: Landlock and a seccomp filter, with no supervisor.
pub struct Landlock;

impl TreeControl for Landlock {}

impl Backend for Landlock {
    fn kind(&self) -> BackendKind {
        BackendKind::Landlock
    }

    fn probe(&self, warnings: &mut Vec<String>) -> Result<Protection> {
        let abi = kernel::landlock_abi(warnings)?;
        if abi < FILTERS_PORTS {
            let needed = format!(
                "{FILTERS_PORTS} that `static` needs to offer the proxy without opening the network"
            );
            return Err(too_old(abi, &needed).hint("use Linux 6.7 or later, or another --backend"));
        }
        Ok(kernel::protection(self.kind(), abi))
    }

    fn launch(&self, setup: Setup) -> Result<KeeperHandle> {
        let fixed = setup.fixed()?;
        let confinement = &fixed.confinement;
        let workspace = &setup.gate.policy.places.workspace;
        let [read, write] = Roots::of(confinement, &confinement.hidden_now, Some(workspace));
        let restriction = Restriction::Landlock {
            read: read.all(),
            write: write.all(),
            ports: fixed.ports.clone(),
            abi: setup.protection.landlock_abi,
        };
        let orders = Orders {
            launch: setup.launch,
            restriction,
        };
        let (keeper, _) = KeeperHandle::spawn(&orders, &setup.gate)?;
        Ok(keeper)
    }
}

fn too_old(abi: u8, needed: &str) -> Error {
    Error::new(format!(
        "{SETUP_FAILED}: Landlock ABI {abi} is older than the {needed}"
    ))
}

/// The supervisor must be able to read the arguments of a call from memory, and to stop an exec with ptrace.
fn check_can_inspect(root: Pid) -> Result<()> {
    let pid = root.as_raw_pid();
    // Both attempts are meant to fail: address 0 is not mapped, and the process is not yet traced.
    // Any other error means that permission is missing.
    let (what, failure) = match sys::read_memory(pid, 0, &mut [0]) {
        Err(Errno::FAULT) => (
            "use ptrace on it",
            sys::trace(pid, sys::Trace::Interrupt).err(),
        ),
        result => ("read its memory", result.err()),
    };
    let hint = "set kernel.yama.ptrace_scope to 0 or 1; \
        in a container, let its seccomp profile pass ptrace and process_vm_readv";
    match failure {
        None | Some(Errno::SRCH) => Ok(()),
        Some(errno) => {
            Err(Error::new(format!("{SETUP_FAILED}: chiton may not {what}: {errno}")).hint(hint))
        }
    }
}
