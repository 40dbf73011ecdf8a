//! How the keeper's child confines itself, just before it executes the command.

use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::io::Errno;
use rustix::process::Signal;

use super::kernel::suggest_static;
use super::landlock_rules::{self, Openings};
use super::{filter, sys};
use crate::error::{Context, Error, Result};
use crate::sandbox::SETUP_FAILED;
use crate::sandbox::launch::Restriction;

/// chiton acts for the agent, so it must hold no right that the agent lacks. Call before any thread starts.
pub fn shed_capabilities() -> Result<()> {
    sys::drop_capabilities().context("cannot drop capabilities")
}

/// Confines this process. Returns the seccomp listener, if there is one.
pub fn restrict(restriction: &Restriction, temp: &Path) -> Result<Option<OwnedFd>> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).context(SETUP_FAILED)?;
    sys::close_others_at_exec().context("cannot close inherited descriptors")?;
    shed_capabilities()?;
    rustix::thread::set_no_new_privs(true).context("cannot set no_new_privs")?;
    let keeper = std::os::unix::process::parent_id();
    match restriction {
        Restriction::Delegated => Ok(None),
        Restriction::Landlock {
            read,
            write,
            ports,
            abi,
        } => {
            let openings = Openings { write, ports, temp };
            landlock_rules::restrict(read, Some(openings), *abi).map_err(landlock_error)?;
            sys::install_plain_filter(&filter::plain_program(*abi, keeper))
                .context(format_args!("{SETUP_FAILED}: seccomp"))?;
            Ok(None)
        }
        Restriction::Supervised {
            roots,
            abi,
            traps_walks,
            moves_ports,
        } => {
            landlock_rules::restrict(roots, None, *abi).map_err(landlock_error)?;
            let listener =
                sys::install_filter(&filter::program(*abi, keeper, *traps_walks, *moves_ports))
                    .map_err(|errno| suggest_static(listener_error(errno), *abi))?;
            Ok(Some(listener))
        }
    }
}

fn landlock_error(error: landlock::RulesetError) -> Error {
    Error::new(format!("{SETUP_FAILED}: Landlock: {error}"))
        .hint("in a container, let its seccomp profile pass the landlock_* calls")
}

fn listener_error(errno: Errno) -> Error {
    let hint = if errno == Errno::BUSY {
        "a process tree can have only one, and this one has it: start chiton outside any other chiton, \
        and in WSL2 turn mirrored networking off"
    } else {
        "use Linux 5.19 or later; in a container, let its seccomp profile pass the seccomp call"
    };
    Error::new(format!("{SETUP_FAILED}: no seccomp listener: {errno}")).hint(hint)
}
