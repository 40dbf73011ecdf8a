//! Landlock: what holds even if the supervisor is misled. It grants no write but to a few devices.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use landlock::{
    ABI, Access, AccessFs, AccessNet, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError, Scope,
};
use rustix::fs::{FileType, Mode, OFlags};

use crate::changes::open_beneath;
use crate::policy::{FileRules, is_beneath};

/// Devices that the kernel opens for the agent directly.
const FREE_DEVICES: [&str; 7] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty", "/dev/ptmx"];
/// From this ABI on, Landlock keeps signals inside the sandbox.
pub const SCOPES_SIGNALS: u8 = 6;
const NEWEST_ABI: u8 = 9;

/// What the kernel lets the agent read and run.
#[derive(Default)]
pub struct Roots {
    folders: BTreeSet<PathBuf>,
    files: BTreeSet<PathBuf>,
}

impl Roots {
    pub fn new(rules: &FileRules) -> Self {
        let is_reachable = |hole: &&Path| rustix::fs::access(*hole, rustix::fs::Access::READ_OK).is_ok();
        let holes: Vec<&Path> = rules.holes().filter(is_reachable).collect();
        let mut roots = Self::default();
        rules.roots().for_each(|root| roots.add(root, &holes));
        roots
    }

    /// A rule cannot leave out part of a folder, so a folder with a hole is added by its other children.
    fn add(&mut self, path: &Path, holes: &[&Path]) {
        let Ok(found) = path.symlink_metadata() else { return };
        if found.is_file() {
            self.files.insert(path.into());
        } else if found.is_dir() && !holes.iter().any(|hole| is_beneath(hole, path) && *hole != path) {
            self.folders.insert(path.into());
        } else if found.is_dir() {
            let children = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
            children
                .filter(|child| !holes.contains(&child.as_path()))
                .for_each(|child| self.add(&child, holes));
        }
    }

    /// A rule on a single file stays on its inode when the file is replaced, so only folders count here.
    pub fn can_read(&self, path: &Path) -> bool {
        path.ancestors().any(|folder| self.folders.contains(folder))
    }

    pub fn can_run(&self, path: &Path) -> bool {
        self.files.contains(path) || self.can_read(path)
    }

    pub fn all(&self) -> Vec<OsString> {
        self.folders.iter().chain(&self.files).map(Into::into).collect()
    }
}

/// Restricts the calling process. Anything less than all of it is an error.
pub fn restrict(roots: &[OsString], abi: u8) -> Result<(), RulesetError> {
    let version = ABI::from(i32::from(abi.min(NEWEST_ABI)));
    // The filter vets ioctls; this right would also cover those of a terminal.
    let handled = AccessFs::from_all(version) & !AccessFs::IoctlDev;
    let mut ruleset =
        Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(handled)?;
    if !AccessNet::from_all(version).is_empty() {
        ruleset = ruleset.handle_access(AccessNet::from_all(version))?;
    }
    if abi >= SCOPES_SIGNALS {
        ruleset = ruleset.scope(Scope::from_all(version))?;
    }
    let mut ruleset = ruleset.create()?;
    // What is gone by now is not readable, which is the safe way to fail.
    for root in roots.iter().filter_map(|root| open_beneath(Path::new(root), OFlags::PATH).ok()) {
        let is_folder =
            rustix::fs::fstat(&root).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_dir());
        let rights =
            if is_folder { AccessFs::from_read(version) } else { AccessFs::ReadFile | AccessFs::Execute };
        ruleset = ruleset.add_rule(PathBeneath::new(root, rights))?;
    }
    for device in FREE_DEVICES
        .iter()
        .filter_map(|path| rustix::fs::open(*path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok())
    {
        ruleset = ruleset.add_rule(PathBeneath::new(device, AccessFs::ReadFile | AccessFs::WriteFile))?;
    }
    ruleset.restrict_self().map(drop)
}

/// Whether a device number is one of `FREE_DEVICES`.
pub fn is_free_device(device: rustix::fs::Dev) -> bool {
    matches!((rustix::fs::major(device), rustix::fs::minor(device)), (1, 3 | 5 | 7..=9) | (5, 0 | 2))
}
