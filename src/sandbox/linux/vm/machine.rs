//! Finds QEMU, a kernel and its modules, and says what is missing.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::policy::vm::{Accelerator, MAX_CPUS};
use crate::policy::{Policy, Zone, canonical};
use crate::sandbox::SETUP_FAILED;
use crate::sandbox::unix::kernel_release;

pub const KVM: &str = "/dev/kvm";
const MIN_MEMORY: u64 = 512 << 20;
/// In the order in which they load. A kernel may have any of them built in.
const MODULES: [&str; 7] = [
    "drivers/virtio/virtio_ring",
    "drivers/virtio/virtio",
    "drivers/virtio/virtio_pci_modern_dev",
    "drivers/virtio/virtio_pci_legacy_dev",
    "drivers/virtio/virtio_pci",
    "fs/fuse/fuse",
    "fs/fuse/virtiofs",
];

#[derive(Serialize, Deserialize)]
pub struct Machine {
    pub qemu: PathBuf,
    pub kernel: PathBuf,
    pub modules: Vec<PathBuf>,
    pub is_emulated: bool,
    pub memory_mib: u64,
    pub cpus: usize,
}

fn missing(cause: impl std::fmt::Display, fix: &str) -> Error {
    Error::new(format!("{SETUP_FAILED}: {cause}")).hint(fix)
}

impl Machine {
    pub fn find(policy: &Policy) -> Result<Self> {
        let settings = &policy.vm;
        let name = format!("qemu-system-{}", std::env::consts::ARCH);
        let qemu = policy.host_program(name.as_ref()).ok_or_else(|| {
            missing(
                format!("`{name}` is not on your PATH"),
                "install QEMU, as with `apt install qemu-system`",
            )
        })?;
        let is_emulated = settings.accelerator == Some(Accelerator::Tcg);
        if !is_emulated
            && let Err(error) = std::fs::File::options().read(true).write(true).open(KVM)
        {
            let fix = "join the group `kvm` and log in again; if there is no such file, turn virtualization on in the firmware";
            return Err(missing(format!("cannot open {KVM}: {error}"), fix));
        }
        let memory = settings.memory.map_or(4 << 30, |bytes| bytes.0);
        if memory < MIN_MEMORY {
            return Err(missing(
                "vm.memory is too small",
                "give it at least \"512 MiB\"",
            ));
        }
        let own_cpus = std::thread::available_parallelism().map_or(1, usize::from);
        let cpus = settings.cpus.unwrap_or(own_cpus.min(4));
        if !(1..=MAX_CPUS).contains(&cpus) {
            return Err(missing(
                format!("vm.cpus cannot be {cpus}"),
                &format!("give it a number from 1 to {MAX_CPUS}"),
            ));
        }
        let named = |written: Option<&str>, key: &str| {
            let Some(written) = written else {
                return Ok(None);
            };
            let path = policy
                .places
                .expand(written.as_ref())
                .map(|path| canonical(&path));
            match path {
                Some(path) if policy.files.zone(&path) == Zone::Outside => Ok(Some(path)),
                Some(_) => Err(missing(
                    format!("the agent could change vm.{key}"),
                    "move it out of the writable folders",
                )),
                None => Err(missing(
                    format!("a variable in vm.{key} is not set"),
                    "set it, or write the path out",
                )),
            }
        };
        let kernel = find_kernel(named(
            settings.kernel.as_ref().map(AsRef::as_ref),
            "kernel",
        )?)?;
        let modules = named(settings.modules.as_ref().map(AsRef::as_ref), "modules")?;
        Ok(Self {
            qemu: canonical(&qemu),
            modules: find_modules(&modules.unwrap_or_else(|| modules_of(&kernel)))?,
            kernel,
            is_emulated,
            memory_mib: memory >> 20,
            cpus,
        })
    }
}

fn find_kernel(named: Option<PathBuf>) -> Result<PathBuf> {
    let release = kernel_release();
    let beside_modules = PathBuf::from(format!("/usr/lib/modules/{release}/vmlinuz"));
    let own = if beside_modules.exists() {
        beside_modules
    } else {
        format!("/boot/vmlinuz-{release}").into()
    };
    let kernel = named.unwrap_or_else(|| canonical(&own));
    match std::fs::File::open(&kernel).and_then(|file| file.metadata()) {
        Ok(found) if found.is_file() => Ok(kernel),
        found => {
            let why = found
                .err()
                .map_or("it is no file".into(), |error| error.to_string());
            let fix = "name one that you can read in vm.kernel, and its modules in vm.modules; on Ubuntu, copy yours with sudo";
            Err(missing(
                format!("cannot read the kernel {}: {why}", kernel.display()),
                fix,
            ))
        }
    }
}

/// By the release in the kernel's name, or else that of this machine.
fn modules_of(kernel: &Path) -> PathBuf {
    let release = kernel
        .file_name()
        .and_then(|name| name.to_str()?.strip_prefix("vmlinuz-"));
    Path::new("/lib/modules").join(release.map_or_else(kernel_release, Into::into))
}

fn find_modules(folder: &Path) -> Result<Vec<PathBuf>> {
    if let Err(error) = folder.read_dir() {
        return Err(missing(
            format!("cannot read the modules in {}: {error}", folder.display()),
            "name the folder of that kernel's modules in vm.modules",
        ));
    }
    let file_of = |name: &str| {
        let mut files = ["ko", "ko.xz", "ko.zst", "ko.gz"]
            .into_iter()
            .map(|kind| folder.join(format!("kernel/{name}.{kind}")));
        files.find(|file| file.is_file())
    };
    let built_in = std::fs::read_to_string(folder.join("modules.builtin")).unwrap_or_default();
    if file_of("fs/fuse/virtiofs").is_none() && !built_in.contains("/virtiofs.ko") {
        let fix = "name the folder of that kernel's modules in vm.modules; on Ubuntu, install linux-modules-extra";
        return Err(missing(
            format!("{} has no module `virtiofs`", folder.display()),
            fix,
        ));
    }
    Ok(MODULES.into_iter().filter_map(file_of).collect())
}
