//! The `vm` back end: the agent runs in a virtual machine with no network device, whose file server is chiton.
//!
//! The keeper's child is the `runner`, which starts QEMU and stands in for the command on the host's terminal. In the
//! session's own process, `host` serves the files and hears the helper. In the machine, `guest` is the first process
//! and that helper. `wire` has what they say to each other.

mod guest;
mod host;
mod initramfs;
mod machine;
mod runner;
mod wire;

use std::os::unix::fs::DirBuilderExt;

pub use guest::init;
pub use runner::run;
pub use wire::{GUEST_COMMAND, RUNNER_COMMAND};

use self::machine::Machine;
use self::runner::Plan;
use super::kernel;
use crate::error::{Context, Result};
use crate::event::Protection;
use crate::policy::Policy;
use crate::policy::backend::BackendKind;
use crate::process::TreeControl;
use crate::sandbox::SETUP_FAILED;
use crate::sandbox::backend::{Backend, Setup};
use crate::sandbox::handle::KeeperHandle;
use crate::sandbox::launch::{Launch, Orders, Restriction, private_folder};

pub struct Vm;

/// To stop QEMU stops all that runs in it.
impl TreeControl for Vm {}

impl Backend for Vm {
    fn kind(&self) -> BackendKind {
        BackendKind::Vm
    }

    /// Landlock confines QEMU.
    fn probe(&self, warnings: &mut Vec<String>) -> Result<Protection> {
        Ok(kernel::protection(
            self.kind(),
            kernel::landlock_abi(warnings)?,
        ))
    }

    fn check(&self, policy: &Policy, warnings: &mut Vec<String>) -> Result<()> {
        if Machine::find(policy)?.is_emulated {
            warnings.push("vm.accelerator is \"tcg\": software emulation is slow, and is not a security boundary".into());
        }
        Ok(())
    }

    fn launch(&self, setup: Setup) -> Result<KeeperHandle> {
        let Setup {
            launch,
            protection,
            gate,
            exits,
            ..
        } = setup;
        let machine = Machine::find(&gate.policy)?;
        let folder = private_folder(&launch.temp);
        std::fs::DirBuilder::new()
            .mode(0o700)
            .create(&folder)
            .context(SETUP_FAILED)?;
        let plan = Plan {
            initramfs: initramfs::cached(&machine.modules, &gate.policy.places.store)
                .context("cannot make the initramfs")?,
            machine,
            landlock_abi: protection.landlock_abi,
            has_terminal: launch.terminal.is_some(),
        };
        plan.write(&folder).context(SETUP_FAILED)?;
        let server = host::Server::bind(&folder).context(SETUP_FAILED)?;

        let own = std::env::current_exe().context(SETUP_FAILED)?;
        let runner = Launch {
            argv: vec![
                own.clone().into(),
                RUNNER_COMMAND.into(),
                folder.clone().into(),
            ],
            program: own.into(),
            env: Vec::new(),
            ..launch.clone()
        };
        let orders = Orders {
            launch: runner,
            restriction: Restriction::Delegated,
        };
        let (mut keeper, _) = KeeperHandle::spawn(&orders, &gate)?;
        let end = server.start(launch, gate, exits, keeper.process.id().cast_signed())?;
        keeper.on_end = Some(end);
        Ok(keeper)
    }
}
