//! Turns a kernel with an initramfs into something that looks like the host.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use rustix::io::Errno;
use rustix::mount::{MountFlags, mount};
use rustix::time::{ClockId, Timespec};

use crate::error::{Context, Result};
use crate::sandbox::linux::sys;
use crate::sandbox::linux::vm::wire::{Job, MODULES_FOLDER, SHARE_TAG};

const NEW_ROOT: &str = "/host";
const MODULE_INIT_COMPRESSED_FILE: i32 = 4;
const SETTINGS: [(&str, &str); 3] = [
    // The host knows a process by its id alone.
    ("kernel/pid_max", "4194304"),
    // In a namespace, a program's path could mean another file than the gate judged.
    ("user/max_user_namespaces", "0"),
    // A request waits for as long as its ask does.
    ("kernel/hung_task_timeout_secs", "0"),
];

fn load_modules() -> Result<()> {
    let listing = std::fs::read_dir(MODULES_FOLDER)
        .into_iter()
        .flatten()
        .flatten();
    let mut modules: Vec<PathBuf> = listing.map(|entry| entry.path()).collect();
    modules.sort();
    let load = |module: &PathBuf| -> io::Result<()> {
        let flags = if module.extension().is_some_and(|kind| kind == "ko") {
            0
        } else {
            MODULE_INIT_COMPRESSED_FILE
        };
        match rustix::system::finit_module(File::open(module)?, c"", flags) {
            Ok(()) | Err(Errno::EXIST) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    };
    // Which of the first two needs the other depends on the kernel's version.
    modules.retain(|module| load(module).is_err());
    for module in &modules {
        load(module).context(format_args!("cannot load {}", module.display()))?;
    }
    Ok(())
}

/// Makes the share the root, with the guest's own `/proc`, `/sys` and `/dev` over the host's.
pub fn mount_share() -> Result<()> {
    load_modules()?;
    let mount_all = || -> io::Result<()> {
        let plain = MountFlags::NOSUID | MountFlags::NODEV;
        std::fs::create_dir(NEW_ROOT)?;
        mount(SHARE_TAG, NEW_ROOT, "virtiofs", plain, None)?;
        std::env::set_current_dir(NEW_ROOT)?;
        rustix::mount::mount_move(".", "/")?;
        rustix::process::chroot(".")?;
        mount("proc", "/proc", "proc", plain, None)?;
        mount("sysfs", "/sys", "sysfs", plain, None)?;
        mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, None)?;
        for (folder, kind, options) in [
            ("/dev/pts", "devpts", c"mode=600,ptmxmode=666"),
            ("/dev/shm", "tmpfs", c"mode=1777"),
        ] {
            std::fs::create_dir(folder)?;
            mount(kind, folder, kind, MountFlags::NOSUID, options)?;
        }
        for (name, target) in [
            ("fd", ""),
            ("stdin", "/0"),
            ("stdout", "/1"),
            ("stderr", "/2"),
        ] {
            std::os::unix::fs::symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
        }
        Ok(())
    };
    mount_all().context("cannot mount the share")
}

pub fn set_up(job: &Job) -> io::Result<()> {
    let now = Timespec {
        tv_sec: job.now.as_second(),
        tv_nsec: job.now.subsec_nanosecond().into(),
    };
    rustix::time::clock_settime(ClockId::Realtime, now)?;
    rustix::system::sethostname(&job.hostname)?;
    for (name, value) in SETTINGS {
        match std::fs::write(format!("/proc/sys/{name}"), value) {
            // This kernel has no such feature.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            written => written?,
        }
    }
    Ok(sys::start_loopback()?)
}
