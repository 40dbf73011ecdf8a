//! Landlock: what holds even if the supervisor is misled. It grants no write but to a few devices.

use std::ffi::OsString;
use std::os::fd::BorrowedFd;
use std::path::Path;

use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, NetPort, PathBeneath, Ruleset,
    RulesetAttr, RulesetCreatedAttr, RulesetError, Scope,
};
use rustix::fs::{FileType, Mode, OFlags};

use crate::os::open_beneath;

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

/// What is opened besides where no supervisor acts for the agent.
pub struct Openings<'a> {
    pub write: &'a [OsString],
    pub ports: &'a [u16],
    /// The one folder whose unix sockets can be reached.
    pub temp: &'a Path,
}

/// Restricts the calling process. Anything less than all of it is an error.
pub fn restrict(
    roots: &[OsString],
    openings: Option<Openings>,
    abi: u8,
) -> Result<(), RulesetError> {
    let version = ABI::from(i32::from(abi.min(NEWEST_ABI)));
    // The filter vets ioctls; this right would also cover those of a terminal.
    let handled = AccessFs::from_all(version) & !AccessFs::IoctlDev;
    let mut ruleset = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(handled)?;
    if !AccessNet::from_all(version).is_empty() {
        // A rule on binding would be by number, and `listen` binds without one.
        ruleset = ruleset.handle_access(if openings.is_some() {
            AccessNet::ConnectTcp.into()
        } else {
            AccessNet::from_all(version)
        })?;
    }
    if abi >= SCOPES_SIGNALS {
        ruleset = ruleset.scope(Scope::from_all(version))?;
    }
    let mut ruleset = ruleset.create()?;
    let writes = handled & !(AccessFs::MakeBlock | AccessFs::MakeChar | AccessFs::ResolveUnix);
    let mut trees = roots
        .iter()
        .map(|root| (Path::new(root), AccessFs::from_read(version)))
        .collect::<Vec<_>>();
    if let Some(Openings { write, ports, temp }) = &openings {
        trees.extend(
            write
                .iter()
                .map(|root| (Path::new(root), writes))
                .chain([(*temp, writes | (handled & AccessFs::ResolveUnix))]),
        );
        for port in *ports {
            ruleset = ruleset.add_rule(NetPort::new(*port, AccessNet::ConnectTcp))?;
        }
        // So that `>/dev/stderr` works where that is a terminal or a file.
        let is_written = |stream: &BorrowedFd| {
            rustix::fs::fcntl_getfl(stream).is_ok_and(|flags| flags.intersects(OFlags::ACCMODE))
        };
        for stream in [rustix::stdio::stdout(), rustix::stdio::stderr()]
            .into_iter()
            .filter(is_written)
        {
            if std::fs::read_link(crate::os::link_to(stream)).is_ok_and(|path| path.exists()) {
                ruleset = ruleset.add_rule(PathBeneath::new(
                    stream,
                    AccessFs::WriteFile | AccessFs::Truncate,
                ))?;
            }
        }
    }
    // What is gone by now is not readable, which is the safe way to fail.
    for (root, rights) in trees
        .into_iter()
        .filter_map(|(root, rights)| Some((open_beneath(root, OFlags::PATH).ok()?, rights)))
    {
        let is_folder = rustix::fs::fstat(&root)
            .is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_dir());
        ruleset = ruleset.add_rule(PathBeneath::new(
            root,
            if is_folder {
                rights
            } else {
                rights & AccessFs::from_file(version)
            },
        ))?;
    }
    for device in FREE_DEVICES.iter().filter_map(|path| {
        rustix::fs::open(*path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()
    }) {
        ruleset = ruleset.add_rule(PathBeneath::new(
            device,
            AccessFs::ReadFile | AccessFs::WriteFile,
        ))?;
    }
    ruleset.restrict_self().map(drop)
}

/// Whether a device number is one of `FREE_DEVICES`.
pub fn is_free_device(device: rustix::fs::Dev) -> bool {
    matches!(
        (rustix::fs::major(device), rustix::fs::minor(device)),
        (1, 3 | 5 | 7..=9) | (5, 0 | 2)
    )
}
