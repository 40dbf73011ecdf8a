//! The keeper's child. It runs QEMU, confined, and stands in for the command: it carries the standard streams and
//! signals, and ends with the command's status.

use std::io::{self, BufReader, Read};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use rustix::io::FdFlags;
use rustix::process::Signal;
use rustix::termios::{OptionalActions, tcsetattr};
use serde::{Deserialize, Serialize};

use super::machine::{KVM, Machine};
use super::wire::{self, CONSOLE_SOCKET, Console, FILES_SOCKET, GUEST_COMMAND, SHARE_TAG};
use crate::error::{Context, Error, Result};
use crate::event::text::visible;
use crate::sandbox::bridge::{catch_signals, copy_stream, enter_raw_mode, send_controls};
use crate::sandbox::linux::{filter, landlock_rules, sys};
use crate::sandbox::{SETUP_FAILED, unix};

const PLAN_FILE: &str = "plan.json";
const BOOT_TIME: Duration = Duration::from_secs(120);
/// Of what QEMU and the guest's kernel say, for an error.
const LOG_KEPT: usize = 1000;
/// What QEMU may read, besides its own installation, the kernel and the initramfs.
const SYSTEM: [&str; 7] = [
    "/usr",
    "/lib",
    "/lib64",
    "/nix/store",
    "/gnu/store",
    "/etc/ld.so.cache",
    "/etc/alternatives",
];
#[cfg(target_arch = "x86_64")]
const BOARD: (&str, &str) = ("q35", "ttyS0");
#[cfg(target_arch = "aarch64")]
const BOARD: (&str, &str) = ("virt,gic-version=max", "ttyAMA0");

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub machine: Machine,
    pub initramfs: PathBuf,
    pub landlock_abi: u8,
    pub has_terminal: bool,
}

enum News {
    Booted,
    /// One of the two output streams has ended.
    Drained,
    Exited(u8),
    /// QEMU has ended, and this is the last that it said.
    Stopped(String),
}

impl Plan {
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        std::fs::write(folder.join(PLAN_FILE), serde_json::to_vec(self)?)
    }

    fn qemu(&self, files: &UnixStream) -> Command {
        let Machine {
            memory_mib,
            cpus,
            is_emulated,
            ..
        } = self.machine;
        let (board, console) = BOARD;
        let (accelerator, processor) = if is_emulated {
            ("tcg", "max")
        } else {
            ("kvm", "host")
        };
        let options = format!(
            "-nodefaults -no-user-config -no-reboot -display none -nic none -serial stdio \
            -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny \
            -machine {board},memory-backend=memory -accel {accelerator} -cpu {processor} -smp {cpus} -m {memory_mib}M \
            -object memory-backend-memfd,id=memory,size={memory_mib}M,share=on -chardev socket,id=files,fd={} \
            -device vhost-user-fs-pci,chardev=files,tag={SHARE_TAG},queue-size=1024",
            files.as_raw_fd()
        );
        let mut command = Command::new(&self.machine.qemu);
        command.args(options.split(' ')).current_dir("/");
        command
            .arg("-kernel")
            .arg(&self.machine.kernel)
            .arg("-initrd")
            .arg(&self.initramfs);
        command.args(["-append", &format!("console={console} loglevel=1 panic=-1 no_timer_check cryptomgr.notests -- {GUEST_COMMAND}")]);
        command
    }

    /// Confines this process, and executes QEMU. Returns only if that fails.
    fn become_qemu(&self, files: &UnixStream, log: &OwnedFd) -> Result<()> {
        let Machine {
            qemu,
            kernel,
            is_emulated,
            ..
        } = &self.machine;
        let runner = std::os::unix::process::parent_id();
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
            .context(SETUP_FAILED)?;
        // So that it has no terminal, and no key's signal reaches it.
        unix::begin_session().context(SETUP_FAILED)?;
        rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null").context(SETUP_FAILED)?)
            .context(SETUP_FAILED)?;
        rustix::stdio::dup2_stdout(log)
            .and_then(|()| rustix::stdio::dup2_stderr(log))
            .context(SETUP_FAILED)?;
        rustix::io::fcntl_setfd(files, FdFlags::empty()).context(SETUP_FAILED)?;

        let prefix = qemu.ancestors().nth(2).unwrap_or(qemu);
        let own = ["lib", "share/qemu"].map(|folder| prefix.join(folder));
        let read = SYSTEM
            .iter()
            .map(PathBuf::from)
            .chain(own)
            .chain([qemu, kernel, &self.initramfs].map(Clone::clone));
        let read: Vec<_> = read
            .map(|path| crate::policy::canonical(&path).into())
            .collect();
        let write: &[_] = if *is_emulated { &[] } else { &[KVM.into()] };
        landlock_rules::restrict_to(&read, write, self.landlock_abi)
            .context("cannot confine QEMU")?;
        sys::install_plain_filter(&filter::machine_program(self.landlock_abi, runner))
            .context("cannot confine QEMU")?;
        Err(self.qemu(files).exec()).context(format_args!("cannot run {}", qemu.display()))
    }
}

pub fn run(folder: &Path) -> Result<u8> {
    run_machine(folder).map_err(|error| error.status(125))
}

fn run_machine(folder: &Path) -> Result<u8> {
    let plan: Plan =
        serde_json::from_slice(&std::fs::read(folder.join(PLAN_FILE)).context(SETUP_FAILED)?)
            .context(SETUP_FAILED)?;
    let console = UnixListener::bind(folder.join(CONSOLE_SOCKET)).context(SETUP_FAILED)?;
    let files = UnixStream::connect(folder.join(FILES_SOCKET)).context(SETUP_FAILED)?;
    let (log, log_end) = io::pipe().context(SETUP_FAILED)?;
    // No thread may start before this fork. QEMU dies with this process.
    if unix::fork().context(SETUP_FAILED)?.is_none() {
        return plan.become_qemu(&files, &log_end.into()).map(|()| 0);
    }
    drop((files, log_end));

    let saved_modes = plan
        .has_terminal
        .then(enter_raw_mode)
        .transpose()
        .context(SETUP_FAILED)?;
    let (sender, news) = channel();
    let for_log = sender.clone();
    std::thread::spawn(move || for_log.send(News::Stopped(last_words(log))));
    std::thread::spawn(move || serve_console(&console, &sender));
    let status = await_status(&news, plan.machine.is_emulated);
    if let Some(modes) = &saved_modes {
        let _ = tcsetattr(rustix::stdio::stdin(), OptionalActions::Drain, modes);
    }
    status
}

fn last_words(mut log: impl Read) -> String {
    let (mut kept, mut piece) = (Vec::new(), [0; 4096]);
    while let Ok(length @ 1..) = log.read(&mut piece) {
        kept.extend(&piece[..length]);
        kept.drain(..kept.len().saturating_sub(LOG_KEPT));
    }
    let text = String::from_utf8_lossy(&kept);
    visible(&text.split_whitespace().collect::<Vec<_>>().join(" ")).to_string()
}

fn await_status(news: &Receiver<News>, is_emulated: bool) -> Result<u8> {
    let hint = if is_emulated {
        "check vm.kernel and vm.modules, which must belong together"
    } else {
        "check vm.kernel and vm.modules, and that this machine can run others: inside a virtual one, KVM often cannot"
    };
    match news.recv_timeout(BOOT_TIME) {
        Ok(News::Stopped(said)) => {
            return Err(
                Error::new(format!("{SETUP_FAILED}: the machine did not start: {said}")).hint(hint),
            );
        }
        Err(_) => {
            return Err(
                Error::new(format!("{SETUP_FAILED}: the machine did not start in time")).hint(hint),
            );
        }
        Ok(_) => {}
    }
    let (mut status, mut open_outputs) = (None, 2);
    for next in news {
        match next {
            News::Booted => {}
            News::Drained => open_outputs -= 1,
            News::Exited(own) => status = Some(own),
            News::Stopped(said) => {
                return Err(Error::new(format!("the machine has stopped: {said}"))
                    .hint("if it ran out of memory, raise vm.memory"));
            }
        }
        if let Some(status) = status.filter(|_| open_outputs <= 0) {
            return Ok(status);
        }
    }
    Err(Error::new("the machine has stopped"))
}

/// Takes each kind of stream once.
fn serve_console(listener: &UnixListener, news: &Sender<News>) -> io::Result<()> {
    let mut seen = Vec::new();
    for stream in listener.incoming() {
        let mut stream = BufReader::new(stream?);
        let kind: Console = wire::receive(&mut stream)?;
        if seen.contains(&kind) {
            continue;
        }
        seen.push(kind);
        let _ = news.send(News::Booted);
        let news = news.clone();
        std::thread::spawn(move || carry(kind, stream, &news));
    }
    Ok(())
}

fn carry(kind: Console, mut stream: BufReader<UnixStream>, news: &Sender<News>) -> io::Result<()> {
    let ending = match kind {
        Console::Control => {
            // Until now a signal ends this process, and so the boot.
            let (signals, inside) = (catch_signals()?, stream.get_ref().try_clone()?);
            std::thread::spawn(move || send_controls(signals, inside));
            News::Exited(wire::receive(&mut stream)?)
        }
        Console::Input => {
            copy_stream(io::stdin(), stream.get_ref());
            return stream.get_ref().shutdown(Shutdown::Write);
        }
        Console::Output => {
            copy_stream(stream, io::stdout());
            News::Drained
        }
        Console::Errors => {
            copy_stream(stream, io::stderr());
            News::Drained
        }
    };
    news.send(ending).map_err(io::Error::other)
}
