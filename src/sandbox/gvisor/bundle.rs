//! The OCI bundle: an empty root, and a mount for each thing that the policy opens.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use serde_json::{Value, json};

use super::{INSIDE_COMMAND, JOB_FILE, Job};
use crate::policy::fixed::Confinement;
use crate::policy::is_beneath;
use crate::sandbox::roots::Roots;

/// gVisor provides these itself, so they are never mounted from the host.
const VIRTUAL: [&str; 3] = ["/proc", "/sys", "/dev"];

fn text(path: &Path) -> io::Result<&str> {
    path.to_str()
        .ok_or_else(|| io::Error::other(format!("the name {} is not UTF-8", path.display())))
}

fn bind(source: &Path, destination: &Path, is_writable: bool) -> io::Result<Value> {
    let options = ["rbind", if is_writable { "rw" } else { "ro" }];
    Ok(
        json!({"type": "bind", "source": text(source)?, "destination": text(destination)?, "options": options}),
    )
}

/// Creates the bundle in `folder`.
pub fn write(
    folder: &Path,
    job: &Job,
    confinement: &Confinement,
    own_program: &Path,
) -> io::Result<()> {
    let [root, bridge, no_folder, no_file] =
        ["root", "bridge", "no-folder", "no-file"].map(|name| folder.join(name));
    for folder in &[folder, &root, &bridge, &no_folder] {
        std::fs::DirBuilder::new().mode(0o700).create(folder)?;
    }
    std::fs::write(&no_file, "")?;
    std::fs::write(bridge.join(JOB_FILE), serde_json::to_vec(job)?)?;

    // runsc opens what it mounts over, and a socket cannot be opened. So the folder around one is split.
    let (sockets, hidden): (Vec<_>, Vec<_>) = confinement
        .hidden_now
        .iter()
        .cloned()
        .partition(|path| is_socket(path));
    let [read, write] = Roots::of(confinement, &sockets, None);
    let opened = Opened::new(&read, &write);

    let mut mounts = vec![json!({"type": "proc", "source": "proc", "destination": "/proc"})];
    for path in ["/tmp", "/dev/shm"] {
        mounts.push(json!({"type": "tmpfs", "source": "tmpfs", "destination": path}));
    }
    for (path, &is_writable) in &opened.0 {
        if !opened.contains(path, is_writable) {
            mounts.push(bind(path, path, is_writable)?);
        }
    }
    for path in paths_to_cover(&hidden, &opened) {
        let cover = if path.is_dir() { &no_folder } else { &no_file };
        mounts.push(bind(cover, path, false)?);
    }
    mounts.push(bind(&bridge, &bridge, false)?);
    for link in read.links.union(&write.links) {
        if !opened.contains(link, false) {
            copy_symlink(link, &root)?;
        }
    }
    let spec = json!({
        "ociVersion": "1.0.2",
        "root": {"path": "root", "readonly": true},
        "hostname": "sandbox",
        "mounts": mounts,
        "process": {
            "args": [text(own_program)?, INSIDE_COMMAND, text(&bridge)?],
            "cwd": text(&std::env::current_dir()?)?,
            "user": {"uid": 0, "gid": 0},
            "noNewPrivileges": true,
        },
        "linux": {"namespaces": (["pid", "ipc", "uts", "mount"].map(|kind| json!({"type": kind})))},
    });
    std::fs::write(folder.join("config.json"), spec.to_string())
}

/// The host's paths that the policy opens, and whether each is writable.
struct Opened<'a>(BTreeMap<&'a Path, bool>);

impl<'a> Opened<'a> {
    fn new(read: &'a Roots, write: &'a Roots) -> Self {
        let mut opened = BTreeMap::new();
        for (roots, is_writable) in [(read, false), (write, true)] {
            for path in roots.folders.iter().chain(&roots.files) {
                if !VIRTUAL.iter().any(|own| path.starts_with(own)) {
                    opened.insert(path.as_path(), is_writable);
                }
            }
        }
        Self(opened)
    }

    /// Whether the mount of a folder above `path` already gives this access to it.
    fn contains(&self, path: &Path, needs_writing: bool) -> bool {
        self.0.iter().any(|(top, &is_writable)| {
            *top != path && is_beneath(path, top) && (is_writable || !needs_writing)
        })
    }
}

/// The hidden paths that a mount would expose, and that need an empty file or folder mounted over them.
fn paths_to_cover<'a>(hidden: &'a [PathBuf], opened: &Opened) -> BTreeSet<&'a PathBuf> {
    let is_in_hidden_folder = |path: &PathBuf| {
        hidden
            .iter()
            .any(|top| top != path && is_beneath(path, top))
    };
    hidden
        .iter()
        .filter(|path| opened.contains(path, false))
        .filter(|path| !path.is_symlink() && !is_closed_to_user(path) && !is_in_hidden_folder(path))
        .collect()
}

/// Whether this is another user's file that can be neither read nor written, such as `/etc/shadow`.
fn is_closed_to_user(path: &Path) -> bool {
    let is_own = path
        .metadata()
        .is_ok_and(|about| about.uid() == rustix::process::geteuid().as_raw());
    let lacks = |right| rustix::fs::access(path, right).is_err();
    !is_own && path.is_file() && lacks(Access::READ_OK) && lacks(Access::WRITE_OK)
}

fn is_socket(path: &Path) -> bool {
    path.symlink_metadata()
        .is_ok_and(|about| about.file_type().is_socket())
}

/// Recreates one of the host's symlinks, such as `/bin`, below the sandbox's root.
fn copy_symlink(link: &Path, root: &Path) -> io::Result<()> {
    let copy = root.join(link.strip_prefix("/").unwrap_or(link));
    // A link on the way would lead this write out of the root.
    if copy.ancestors().any(Path::is_symlink) {
        return Ok(());
    }
    if let Some(folder) = copy.parent() {
        std::fs::create_dir_all(folder)?;
    }
    std::os::unix::fs::symlink(link.read_link()?, copy)
}
