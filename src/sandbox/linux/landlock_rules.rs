//! The Landlock rules, which hold even if the supervisor is misled.
//!
//! Under the supervisor they allow no write but to a few devices.

use std::ffi::OsString;
use std::path::Path;

use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, NetPort, PathBeneath,
    Ruleset, RulesetAttr, RulesetCreated, RulesetCreatedAttr, RulesetError, Scope,
};
use rustix::fs::{FileType, Mode, OFlags};

use crate::os::{link_to, open_beneath};

/// Devices that the kernel opens for the agent directly.
const FREE_DEVICES: [&str; 7] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
    "/dev/ptmx",
];
/// From this ABI on, Landlock keeps signals inside the sandbox.
pub const SCOPES_SIGNALS: u8 = 6;
/// From this ABI on, Landlock guards unix sockets by their paths.
pub const GUARDS_SOCKETS: u8 = 9;
const NEWEST_ABI: u8 = 9;

/// What the `static` back end allows besides reading, as it has no supervisor to act for the agent.
pub struct Openings<'a> {
    pub write: &'a [OsString],
    pub ports: &'a [u16],
    /// The one folder whose unix sockets can be reached.
    pub temp: &'a Path,
}

/// Restricts the calling process to reading `roots`. It is an error if the kernel cannot enforce every rule.
pub fn restrict(
    roots: &[OsString],
    openings: Option<Openings>,
    abi: u8,
) -> Result<(), RulesetError> {
    ruleset_for(roots, openings, abi)?.restrict_self().map(drop)
}

/// The same with a few devices to write, and no port.
pub fn restrict_to(roots: &[OsString], devices: &[OsString], abi: u8) -> Result<(), RulesetError> {
    let mut ruleset = ruleset_for(roots, None, abi)?;
    for device in devices {
        ruleset = allow_tree(
            ruleset,
            device.as_ref(),
            AccessFs::ReadFile | AccessFs::WriteFile,
            ABI::V1,
        )?;
    }
    ruleset.restrict_self().map(drop)
}

fn ruleset_for(
    roots: &[OsString],
    openings: Option<Openings>,
    abi: u8,
) -> Result<RulesetCreated, RulesetError> {
    let version = ABI::from(i32::from(abi.min(NEWEST_ABI)));
    // The seccomp filter vets ioctls. This right would also cover those of a terminal.
    let handled = AccessFs::from_all(version) & !AccessFs::IoctlDev;
    let mut ruleset = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(handled)?;
    if !AccessNet::from_all(version).is_empty() {
        // `static` leaves binding alone: a rule would go by port, and `listen` binds without naming one.
        let network = if openings.is_some() {
            AccessNet::ConnectTcp.into()
        } else {
            AccessNet::from_all(version)
        };
        ruleset = ruleset.handle_access(network)?;
    }
    if abi >= SCOPES_SIGNALS {
        ruleset = ruleset.scope(Scope::from_all(version))?;
    }
    let mut ruleset = ruleset.create()?;

    for root in roots {
        ruleset = allow_tree(
            ruleset,
            root.as_ref(),
            AccessFs::from_read(version),
            version,
        )?;
    }
    if let Some(Openings { write, ports, temp }) = openings {
        let writes = handled & !(AccessFs::MakeBlock | AccessFs::MakeChar | AccessFs::ResolveUnix);
        for root in write {
            ruleset = allow_tree(ruleset, root.as_ref(), writes, version)?;
        }
        ruleset = allow_tree(
            ruleset,
            temp,
            writes | (handled & AccessFs::ResolveUnix),
            version,
        )?;
        for port in ports {
            ruleset = ruleset.add_rule(NetPort::new(*port, AccessNet::ConnectTcp))?;
        }
        ruleset = allow_output_streams(ruleset)?;
    }
    allow_free_devices(ruleset)
}

fn allow_tree(
    ruleset: RulesetCreated,
    root: &Path,
    rights: BitFlags<AccessFs>,
    version: ABI,
) -> Result<RulesetCreated, RulesetError> {
    // What is gone by now gets no rule, which is the safe way to fail.
    let Ok(root) = open_beneath(root, OFlags::PATH) else {
        return Ok(ruleset);
    };
    let is_folder =
        rustix::fs::fstat(&root).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_dir());
    let rights = if is_folder {
        rights
    } else {
        rights & AccessFs::from_file(version)
    };
    ruleset.add_rule(PathBeneath::new(root, rights))
}

/// So that `>/dev/stderr` works where that is a terminal or a file.
fn allow_output_streams(mut ruleset: RulesetCreated) -> Result<RulesetCreated, RulesetError> {
    for stream in [rustix::stdio::stdout(), rustix::stdio::stderr()] {
        let is_written =
            rustix::fs::fcntl_getfl(stream).is_ok_and(|flags| flags.intersects(OFlags::ACCMODE));
        if is_written && std::fs::read_link(link_to(stream)).is_ok_and(|path| path.exists()) {
            let rights = AccessFs::WriteFile | AccessFs::Truncate;
            ruleset = ruleset.add_rule(PathBeneath::new(stream, rights))?;
        }
    }
    Ok(ruleset)
}

fn allow_free_devices(mut ruleset: RulesetCreated) -> Result<RulesetCreated, RulesetError> {
    for path in FREE_DEVICES {
        if let Ok(device) = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
            let rights = AccessFs::ReadFile | AccessFs::WriteFile;
            ruleset = ruleset.add_rule(PathBeneath::new(device, rights))?;
        }
    }
    Ok(ruleset)
}

/// Whether a device number is one of `FREE_DEVICES`.
pub fn is_free_device(device: rustix::fs::Dev) -> bool {
    matches!(
        (rustix::fs::major(device), rustix::fs::minor(device)),
        (1, 3 | 5 | 7..=9) | (5, 0 | 2)
    )
}
