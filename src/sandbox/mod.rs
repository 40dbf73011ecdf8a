//! The back ends that confine the agent, and the keeper process that starts each of them.
//!
//! [`Backend`] is the interface, and [`select`] picks the implementation. `docs/architecture.md`
//! explains the mechanisms.
#![allow(unsafe_code)]

mod backend;
#[cfg(target_os = "linux")]
mod bridge;
mod cleanup;
#[cfg(target_os = "linux")]
pub mod gvisor;
mod handle;
mod keeper;
mod launch;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(not(target_os = "linux"))]
mod macos;
pub mod probes;
#[cfg(target_os = "linux")]
mod roots;
pub mod seatbelt;
mod unix;

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustix::process::Signal;

use backend::{Backend, Setup};
pub use backend::{Exits, Fixed};
use handle::KeeperHandle;
pub use handle::News;
pub use keeper::{exit_status, keep};
pub use launch::{KEEPER_COMMAND, Launch};
#[cfg(target_os = "linux")]
use linux as native;
#[cfg(target_os = "linux")]
pub use linux::vm;
#[cfg(not(target_os = "linux"))]
use macos as native;
pub use native::{PROBE, shed_capabilities};
pub use unix::{fork, keep_to_built_in_lookups, note_signal};

use crate::error::{Error, Result};
use crate::event::Protection;
use crate::gate::Gate;
use crate::policy::backend::BackendKind;

/// Starts the message of every error in setting up.
const SETUP_FAILED: &str = "cannot set up the sandbox";

/// The implementation of a back end, if this system has one.
pub fn select(kind: BackendKind) -> Result<&'static dyn Backend> {
    #[cfg(target_os = "linux")]
    const AVAILABLE: &[&dyn Backend] = &[
        &linux::Supervised,
        &linux::Landlock,
        &gvisor::Gvisor,
        &vm::Vm,
    ];
    #[cfg(not(target_os = "linux"))]
    const AVAILABLE: &[&dyn Backend] = &[&macos::Seatbelt];

    let found = AVAILABLE.iter().find(|backend| backend.kind() == kind);
    found.copied().ok_or_else(|| {
        Error::new(format!(
            "{SETUP_FAILED}: this system has no {kind:?} back end"
        ))
        .hint("`chiton backends` lists them")
    })
}

/// Checks that this machine can run a session with this back end.
pub fn probe(kind: BackendKind, warnings: &mut Vec<String>) -> Result<Protection> {
    select(kind)?.probe(warnings)
}

/// A running sandbox. Dropping it ends every process inside.
pub struct Sandbox {
    backend: &'static dyn Backend,
    keeper: KeeperHandle,
}

impl Sandbox {
    /// Starts the command under the back end that the gate's policy names.
    pub fn start(
        launch: Launch,
        protection: &Protection,
        gate: Arc<Gate>,
        exits: Exits,
        fixed: Option<Fixed>,
    ) -> Result<Self> {
        let backend = select(gate.policy.backend)?;
        if backend.capabilities().fixed_at_launch != fixed.is_some() {
            return Err(Error::new(format!(
                "{SETUP_FAILED}: the policy does not fit the back end"
            )));
        }
        let keeper = backend.launch(Setup {
            launch,
            protection,
            gate,
            exits,
            fixed,
        })?;
        Ok(Self { backend, keeper })
    }

    /// Becomes readable when there is `news`.
    pub fn line(&self) -> BorrowedFd<'_> {
        self.keeper.channel()
    }

    pub fn news(&self) -> News {
        self.keeper.news()
    }

    /// Sends a signal to the command.
    pub fn signal(&self, signal: Signal) {
        self.backend.signal(&self.keeper, signal);
    }

    /// Lets a stopped command go on.
    pub fn resume(&self) {
        self.backend.resume(&self.keeper);
    }

    /// Kills what is still running, and returns the command's status as a shell would.
    pub fn finish(self) -> Result<u8> {
        self.backend.kill(self.keeper)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_that_the_flag_accepts_has_an_implementation() {
        for listed in BackendKind::ALL {
            if let Ok(kind) = listed.name().parse() {
                assert_eq!(select(kind).unwrap().kind(), kind);
            }
        }
    }
}
