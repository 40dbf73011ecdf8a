//! The OCI bundle: an empty root, and a mount for each thing that the policy opens.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use serde_json::{Value, json};

use super::{INSIDE_COMMAND, JOB, Job};
use crate::policy::fixed::Confinement;
use crate::policy::is_beneath;
use crate::sandbox::roots::Roots;

/// gVisor has its own.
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
    std::fs::write(bridge.join(JOB), serde_json::to_vec(job)?)?;

    // runsc opens what it mounts over, and a socket cannot be opened. So the folder around one is split.
    let is_socket = |path: &&PathBuf| {
        path.symlink_metadata()
            .is_ok_and(|about| about.file_type().is_socket())
    };
    let (sockets, hidden): (Vec<_>, Vec<_>) = confinement.hidden_now.iter().partition(is_socket);
    let [read, write] = Roots::of(
        confinement,
        &sockets.into_iter().cloned().collect::<Vec<_>>(),
        None,
    );
    let mut opened = BTreeMap::<&PathBuf, bool>::new();
    for (roots, is_writable) in [(&read, false), (&write, true)] {
        let real = roots
            .folders
            .iter()
            .chain(&roots.files)
            .filter(|path| !VIRTUAL.iter().any(|own| path.starts_with(own)));
        opened.extend(real.map(|path| (path, is_writable)));
    }
    let is_below = |path: &Path, needs_writing: bool| {
        opened.iter().any(|(top, is_writable)| {
            *top != path && is_beneath(path, top) && *is_writable >= needs_writing
        })
    };
    let mut mounts = vec![json!({"type": "proc", "source": "proc", "destination": "/proc"})];
    mounts.extend(
        ["/tmp", "/dev/shm"]
            .map(|path| json!({"type": "tmpfs", "source": "tmpfs", "destination": path})),
    );
    for (path, is_writable) in opened
        .iter()
        .filter(|(path, is_writable)| !is_below(path, **is_writable))
    {
        mounts.push(bind(path, path, *is_writable)?);
    }
    let is_shut = |path: &Path| {
        let is_own = path
            .metadata()
            .is_ok_and(|about| about.uid() == rustix::process::geteuid().as_raw());
        !is_own
            && path.is_file()
            && [Access::READ_OK, Access::WRITE_OK]
                .iter()
                .all(|right| rustix::fs::access(path, *right).is_err())
    };
    let is_to_cover = |path: &&PathBuf| {
        is_below(path, false)
            && !path.is_symlink()
            && !is_shut(path)
            && !hidden
                .iter()
                .any(|top| top != path && is_beneath(path, top))
    };
    for path in hidden
        .iter()
        .copied()
        .filter(is_to_cover)
        .collect::<std::collections::BTreeSet<_>>()
    {
        mounts.push(bind(
            if path.is_dir() { &no_folder } else { &no_file },
            path,
            false,
        )?);
    }
    mounts.push(bind(&bridge, &bridge, false)?);
    for link in read
        .links
        .union(&write.links)
        .filter(|link| !is_below(link, false))
    {
        let copy = root.join(link.strip_prefix("/").unwrap_or(link));
        // A link on the way would lead this write out of the root.
        if !copy.ancestors().any(Path::is_symlink) {
            copy.parent().map(std::fs::create_dir_all).transpose()?;
            std::os::unix::fs::symlink(link.read_link()?, copy)?;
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
