//! The `static` back end of macOS, which runs the command under `sandbox-exec`.

use std::os::fd::OwnedFd;
use std::path::Path;

use super::backend::{Backend, Setup};
use super::handle::KeeperHandle;
use super::launch::{Launch, Orders, Restriction, private_folder};
use super::{SETUP_FAILED, seatbelt, unix};
use crate::error::{Context, Error, Result};
use crate::event::Protection;
use crate::os::Probe;
use crate::policy::backend::BackendKind;
use crate::process::TreeControl;

const SANDBOX_EXEC: &str = "/usr/bin/sandbox-exec";

/// macOS has no file leases, so the writers of a file are found by searching the processes instead.
pub const PROBE: Probe = Probe::SILENT;

pub struct Seatbelt;

impl TreeControl for Seatbelt {}

impl Backend for Seatbelt {
    fn kind(&self) -> BackendKind {
        BackendKind::Seatbelt
    }

    fn probe(&self, _warnings: &mut Vec<String>) -> Result<Protection> {
        std::fs::metadata(SANDBOX_EXEC).context(format_args!("{SETUP_FAILED}: {SANDBOX_EXEC}"))?;
        Ok(Protection {
            backend: self.kind().name().into(),
            kernel: unix::kernel_release(),
            landlock_abi: 0,
            pidfd_getfd: false,
        })
    }

    fn launch(&self, setup: Setup) -> Result<KeeperHandle> {
        let fixed = setup.fixed()?;
        let launch = &setup.launch;
        // A list that lacks chiton's own ports is not to be trusted.
        let taken =
            host_ports().filter(|taken| fixed.ports.iter().all(|port| taken.contains(port)));
        let profile = seatbelt::profile(
            fixed,
            &launch.temp,
            launch.terminal.as_deref(),
            taken.as_deref(),
        )?;
        let folder = private_folder(&launch.temp);
        let file = folder.join("profile.sb");
        std::fs::create_dir(&folder).context(SETUP_FAILED)?;
        std::fs::write(&file, profile).context(SETUP_FAILED)?;

        let mut argv = vec![
            SANDBOX_EXEC.into(),
            "-f".into(),
            file.into(),
            launch.program.clone(),
        ];
        argv.extend(launch.argv.iter().skip(1).cloned());
        let mut env = launch.env.clone();
        env.extend(
            launch
                .temp
                .file_name()
                .map(|name| (seatbelt::FOLDER_VARIABLE.into(), name.into())),
        );
        let orders = Orders {
            launch: Launch {
                program: SANDBOX_EXEC.into(),
                argv,
                env,
                ..setup.launch
            },
            restriction: Restriction::Delegated,
        };
        let (keeper, _) = KeeperHandle::spawn(&orders, &setup.gate)?;
        Ok(keeper)
    }
}

/// The TCP ports on which something listens on this machine, if `netstat` can tell.
fn host_ports() -> Option<Vec<u16>> {
    let output = std::process::Command::new("/usr/sbin/netstat")
        .args(["-an", "-p", "tcp"])
        .output()
        .ok()?;
    if !output.status.success() {
        return None;
    }
    Some(seatbelt::listening_ports(&String::from_utf8_lossy(
        &output.stdout,
    )))
}

/// Refuses root. macOS has no capabilities to drop, and root keeps every right that a profile does not deny.
pub fn shed_capabilities() -> Result<()> {
    if rustix::process::geteuid().is_root() {
        return Err(
            Error::new(format!("{SETUP_FAILED}: it was started as root"))
                .hint("start chiton as an ordinary user"),
        );
    }
    Ok(())
}

/// Prepares this process to execute `sandbox-exec`, which does the confining.
pub fn restrict(_restriction: &Restriction, _temp: &Path) -> Result<Option<OwnedFd>> {
    unix::close_others_at_exec().context("cannot close inherited descriptors")?;
    Ok(None)
}
