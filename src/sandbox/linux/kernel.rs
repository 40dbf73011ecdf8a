//! Finds out what this kernel offers.

use std::os::fd::AsRawFd;

use rustix::process::{PidfdFlags, PidfdGetfdFlags};

use super::sys;
use crate::error::{Context, Error, Result};
use crate::event::Protection;
use crate::policy::backend::BackendKind;
use crate::sandbox::SETUP_FAILED;
use crate::sandbox::unix::kernel_release;

/// A variable that lowers the Landlock ABI that chiton uses, to try what an older kernel would do.
const ABI_CAP: &str = "CHITON_LANDLOCK_ABI";
/// From this ABI on, Landlock can filter TCP by port.
pub const FILTERS_PORTS: u8 = 4;

/// The Landlock ABI to use.
pub fn landlock_abi(warnings: &mut Vec<String>) -> Result<u8> {
    let abi = sys::landlock_abi().map_err(|errno| {
        let kernel = kernel_release();
        Error::new(format!(
            "{SETUP_FAILED}: Landlock is not available on this kernel ({kernel}): {errno}"
        ))
        .hint(
            "use Linux 5.19 or later with `landlock` in the kernel's lsm= list; \
            in a container, let its seccomp profile pass the landlock_* calls",
        )
    })?;
    let Ok(cap) = std::env::var(ABI_CAP) else {
        return Ok(abi);
    };
    let cap = cap.parse::<u8>().context(ABI_CAP)?;
    if cap < abi {
        warnings.push(format!(
            "{ABI_CAP} limits Landlock to ABI {cap}; this kernel has {abi}"
        ));
    }
    Ok(cap.min(abi))
}

/// Describes a back end on this kernel, for the session's record.
pub fn protection(kind: BackendKind, landlock_abi: u8) -> Protection {
    Protection {
        backend: kind.name().into(),
        kernel: kernel_release(),
        landlock_abi,
        pidfd_getfd: has_pidfd_getfd(),
    }
}

/// Docker's default seccomp profile refuses this call.
fn has_pidfd_getfd() -> bool {
    let Ok(own) = rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty())
    else {
        return false;
    };
    rustix::process::pidfd_getfd(&own, own.as_raw_fd(), PidfdGetfdFlags::empty()).is_ok()
}

/// Adds to the hint of an error from the supervised back end. Only the user may choose the weaker one.
pub fn suggest_static(error: Error, abi: u8) -> Error {
    let offer = if abi < FILTERS_PORTS {
        "`--backend static` cannot offer the proxy on this kernel without opening the network"
            .into()
    } else {
        let gaps = BackendKind::Landlock.gaps(abi);
        format!("Or pass `--backend static`, if you accept that with it {gaps}")
    };
    let hint = format!("{}. {offer}", error.hint.as_deref().unwrap_or_default());
    error.hint(hint)
}
