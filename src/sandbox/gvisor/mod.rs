//! The `gvisor` back end: the agent runs under a rootless `runsc`, with no network.
//!
//! The keeper's child runs `outside`, which starts `runsc`, whose first process runs `inside`. Together
//! these two are the *bridge*: they carry chiton's ports, signals and the terminal's size over unix sockets
//! in a shared folder.

mod bundle;
mod inside;
mod outside;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use inside::inside;
pub use outside::outside;

use super::backend::{Backend, Fixed, Setup};
use super::handle::KeeperHandle;
use super::launch::{Launch, Orders, Restriction, private_folder};
use super::{SETUP_FAILED, linux};
use crate::error::{Context, Error, Result};
use crate::event::Protection;
use crate::policy::backend::BackendKind;
use crate::process::TreeControl;

pub const OUTSIDE_COMMAND: &str = "__gvisor";
pub const INSIDE_COMMAND: &str = "__bridge";
const CONTROL_SOCKET: &str = "control";
const JOB_FILE: &str = "job.json";

pub struct Gvisor;

impl TreeControl for Gvisor {}

impl Backend for Gvisor {
    fn kind(&self) -> BackendKind {
        BackendKind::Gvisor
    }

    fn probe(&self, _warnings: &mut Vec<String>) -> Result<Protection> {
        find_runsc()?;
        Ok(linux::protection(self.kind(), 0))
    }

    fn launch(&self, setup: Setup) -> Result<KeeperHandle> {
        let orders = Orders {
            launch: wrap(&setup.launch, setup.fixed()?)?,
            restriction: Restriction::Delegated,
        };
        let (keeper, _) = KeeperHandle::spawn(&orders, &setup.gate)?;
        Ok(keeper)
    }
}

/// What both halves of the bridge need to know.
#[derive(Serialize, Deserialize)]
struct Job {
    launch: Launch,
    ports: Vec<u16>,
}

impl Job {
    fn read(bridge: &Path) -> Result<Self> {
        serde_json::from_slice(&std::fs::read(bridge.join(JOB_FILE)).context(SETUP_FAILED)?)
            .context(SETUP_FAILED)
    }
}

fn find_runsc() -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    // One in the workspace could be the agent's work, and it runs unconfined.
    let workspace = std::env::current_dir().context(SETUP_FAILED)?;
    let is_usable = |file: &PathBuf| {
        file.is_absolute()
            && file.is_file()
            && !crate::policy::canonical(file).starts_with(&workspace)
    };
    let mut candidates = std::env::split_paths(&path).map(|folder| folder.join("runsc"));
    let hint = "install gVisor: `apt install runsc` on Debian and Ubuntu, \
        or see gvisor.dev/docs/user_guide/install";
    candidates.find(is_usable).ok_or_else(|| {
        Error::new(format!("{SETUP_FAILED}: `runsc` is not on your PATH")).hint(hint)
    })
}

/// Writes the bundle, and returns the command that runs it.
fn wrap(launch: &Launch, fixed: &Fixed) -> Result<Launch> {
    let folder = private_folder(&launch.temp);
    let own = std::env::current_exe().context(SETUP_FAILED)?;
    let job = Job {
        launch: launch.clone(),
        ports: fixed.ports.clone(),
    };
    bundle::write(&folder, &job, &fixed.confinement, &own)
        .context("cannot write the bundle for gVisor")?;
    let argv: Vec<OsString> = vec![
        own.clone().into(),
        OUTSIDE_COMMAND.into(),
        find_runsc()?.into(),
        folder.into(),
    ];
    Ok(Launch {
        program: own.into(),
        argv,
        env: Vec::new(),
        ..launch.clone()
    })
}
