//! Safe wrappers for the system calls that rustix does not offer.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, Result};
use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::os::Writers;
use crate::sandbox::unix::check;
pub use crate::sandbox::unix::kill;

pub fn landlock_abi() -> Result<u8> {
    const VERSION: u32 = 1;
    // SAFETY: with this flag the kernel reads no memory.
    let abi = check(unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, 0_usize, 0_usize, VERSION)
    })?;
    Ok(u8::try_from(abi).unwrap_or(u8::MAX))
}

/// For the calling thread, and the threads and programs that it starts.
pub fn drop_capabilities() -> Result<()> {
    if rustix::thread::capabilities(None)?
        .effective
        .contains(CapabilitySet::SETPCAP)
    {
        for bit in 0..64 {
            match rustix::thread::remove_capability_from_bounding_set(
                CapabilitySet::from_bits_retain(1 << bit),
            ) {
                Ok(()) | Err(Errno::INVAL) => {}
                Err(errno) => return Err(errno),
            }
        }
    }
    let none = CapabilitySet::empty();
    rustix::thread::set_capabilities(
        None,
        CapabilitySets {
            effective: none,
            permitted: none,
            inheritable: none,
        },
    )
}

/// Marks every descriptor but the standard three to be closed at exec.
pub fn close_others_at_exec() -> Result<()> {
    // SAFETY: with this flag nothing is closed now, so no owned descriptor goes stale.
    check(unsafe {
        libc::syscall(
            libc::SYS_close_range,
            3,
            u32::MAX,
            libc::CLOSE_RANGE_CLOEXEC,
        )
    })
    .map(drop)
}

/// Installs a seccomp filter, and returns the listener on which its trapped calls arrive.
pub fn install_filter(program: &[libc::sock_filter]) -> Result<OwnedFd> {
    let program = libc::sock_fprog {
        len: program.len() as u16,
        filter: program.as_ptr().cast_mut(),
    };
    let flags =
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: the kernel copies the program, which outlives the call.
    let listener = check(unsafe {
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            flags,
            &raw const program,
        )
    })?;
    // SAFETY: the call returned a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(listener as RawFd) })
}

/// A filter that hands no call to a supervisor.
pub fn install_plain_filter(program: &[libc::sock_filter]) -> Result<()> {
    let program = libc::sock_fprog {
        len: program.len() as u16,
        filter: program.as_ptr().cast_mut(),
    };
    // SAFETY: the kernel copies the program, which outlives the call.
    check(
        unsafe {
            libc::prctl(
                libc::PR_SET_SECCOMP,
                libc::SECCOMP_MODE_FILTER,
                &raw const program,
            )
        }
        .into(),
    )
    .map(drop)
}

/// The supervisor's end of a seccomp filter.
pub struct Listener(pub OwnedFd);

impl Listener {
    /// Lets the kernel switch straight between target and supervisor. Linux has it from 6.6.
    pub fn prefer_direct_switch(&self) {
        const SYNC_WAKE_UP: libc::c_ulong = 1;
        // SAFETY: the argument is a plain number.
        unsafe {
            libc::ioctl(
                self.0.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS,
                SYNC_WAKE_UP,
            )
        };
    }

    pub fn has_no_process(&self) -> bool {
        self.poll().contains(PollFlags::HUP)
    }

    pub fn has_queued_call(&self) -> bool {
        self.poll().contains(PollFlags::IN)
    }

    fn poll(&self) -> PollFlags {
        let mut source = [PollFd::new(&self.0, PollFlags::IN)];
        let _ = rustix::event::poll(&mut source, Some(&Timespec::default()));
        source[0].revents()
    }

    pub fn receive(&self) -> Result<libc::seccomp_notif> {
        let data = libc::seccomp_data {
            nr: 0,
            arch: 0,
            instruction_pointer: 0,
            args: [0; 6],
        };
        let mut notice = libc::seccomp_notif {
            id: 0,
            pid: 0,
            flags: 0,
            data,
        };
        // SAFETY: the request fills in exactly this structure.
        let result = unsafe {
            libc::ioctl(
                self.0.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_RECV,
                &raw mut notice,
            )
        };
        check(result.into()).map(|_| notice)
    }

    /// Whether the target still waits, which also proves that its pid has not been reused.
    pub fn is_waiting(&self, id: u64) -> bool {
        // SAFETY: the request reads one u64.
        unsafe {
            libc::ioctl(
                self.0.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_ID_VALID,
                &raw const id,
            ) == 0
        }
    }

    /// A target that has died needs no answer.
    pub fn respond(&self, response: libc::seccomp_notif_resp) {
        // SAFETY: the request reads exactly this structure.
        unsafe {
            libc::ioctl(
                self.0.as_raw_fd(),
                libc::SECCOMP_IOCTL_NOTIF_SEND,
                &raw const response,
            )
        };
    }

    /// Gives the target a copy of `file` as the result of its call.
    pub fn respond_with(&self, id: u64, file: BorrowedFd, close_on_exec: bool) -> Result<RawFd> {
        self.add(
            id,
            file,
            (libc::SECCOMP_ADDFD_FLAG_SEND as u32, 0),
            close_on_exec,
        )
    }

    /// Gives the target a copy of `file`, and returns its number there.
    pub fn inject(&self, id: u64, file: BorrowedFd, close_on_exec: bool) -> Result<RawFd> {
        self.inject_at(id, file, None, close_on_exec)
    }

    /// With a number, as `dup2` would.
    pub fn inject_at(
        &self,
        id: u64,
        file: BorrowedFd,
        number: Option<u32>,
        close_on_exec: bool,
    ) -> Result<RawFd> {
        self.add(
            id,
            file,
            number.map_or((0, 0), |number| {
                (libc::SECCOMP_ADDFD_FLAG_SETFD as u32, number)
            }),
            close_on_exec,
        )
    }

    fn add(
        &self,
        id: u64,
        file: BorrowedFd,
        (flags, newfd): (u32, u32),
        close_on_exec: bool,
    ) -> Result<RawFd> {
        let newfd_flags = if close_on_exec {
            libc::O_CLOEXEC.cast_unsigned()
        } else {
            0
        };
        let add = libc::seccomp_notif_addfd {
            id,
            flags,
            srcfd: file.as_raw_fd().cast_unsigned(),
            newfd,
            newfd_flags,
        };
        rustix::io::retry_on_intr(|| {
            // SAFETY: the request reads exactly this structure.
            let fd = unsafe {
                libc::ioctl(
                    self.0.as_raw_fd(),
                    libc::SECCOMP_IOCTL_NOTIF_ADDFD,
                    &raw const add,
                )
            };
            check(fd.into()).map(|fd| fd as RawFd)
        })
    }
}

/// Reads as much of the range as is mapped.
pub fn read_memory(pid: i32, address: u64, buffer: &mut [u8]) -> Result<usize> {
    let local = libc::iovec {
        iov_base: buffer.as_mut_ptr().cast(),
        iov_len: buffer.len(),
    };
    let remote = libc::iovec {
        iov_base: std::ptr::without_provenance_mut(address as usize),
        iov_len: buffer.len(),
    };
    // SAFETY: the kernel writes at most `buffer.len()` bytes of ours; the other address is the target's.
    check(unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) } as _)
        .map(|length| length as usize)
}

pub fn write_memory(pid: i32, address: u64, bytes: &[u8]) -> Result<()> {
    let local = libc::iovec {
        iov_base: bytes.as_ptr().cast_mut().cast(),
        iov_len: bytes.len(),
    };
    let remote = libc::iovec {
        iov_base: std::ptr::without_provenance_mut(address as usize),
        iov_len: bytes.len(),
    };
    // SAFETY: the kernel only reads our memory.
    check(unsafe { libc::process_vm_writev(pid, &local, 1, &remote, 1, 0) } as _).map(drop)
}

/// Has the kernel check the fields of a `struct open_how`, on an empty path.
pub fn check_open_how(how: [u64; 3]) -> Result<()> {
    // SAFETY: the kernel reads the string and 24 bytes. No file has that name, so no descriptor is made.
    check(unsafe {
        libc::syscall(
            libc::SYS_openat2,
            libc::AT_FDCWD,
            c"".as_ptr(),
            &raw const how,
            size_of_val(&how),
        )
    })
    .map(drop)
}

/// Truncates by name. If we opened the file, the journal would take our close for the agent's.
pub fn truncate(path: &str, length: i64) -> Result<()> {
    let path = std::ffi::CString::new(path).or(Err(Errno::INVAL))?;
    // SAFETY: the kernel only reads the string, which ends in a NUL.
    check(unsafe { libc::truncate(path.as_ptr(), length) }.into()).map(drop)
}

/// Whether anyone has `file` open or mapped for writing, in which case the kernel refuses a read lease.
/// `file` must be open read-only.
pub fn writers(file: BorrowedFd) -> Writers {
    /// NFS, CIFS and SMB2 also refuse one that their server has not granted.
    const REMOTE: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];
    match try_lease(file, libc::F_RDLCK) {
        Ok(()) => Writers::None,
        Err(Errno::AGAIN)
            if rustix::fs::fstatfs(file)
                .is_ok_and(|disk| !REMOTE.contains(&(disk.f_type as u32))) =>
        {
            Writers::Some
        }
        Err(_) => Writers::Unknown,
    }
}

/// The kernel grants a write lease only if no other descriptor has the file open.
pub fn is_open_only_here(file: BorrowedFd) -> bool {
    try_lease(file, libc::F_WRLCK).is_ok()
}

fn try_lease(file: BorrowedFd, kind: libc::c_int) -> Result<()> {
    const F_SETSIG: libc::c_int = 10;
    let fd = file.as_raw_fd();
    // SAFETY: these take plain numbers. SIGURG, which is ignored, stands in for SIGIO should the lease be broken.
    unsafe {
        libc::fcntl(fd, F_SETSIG, libc::SIGURG);
        check(libc::fcntl(fd, libc::F_SETLEASE, kind).into())?;
        libc::fcntl(fd, libc::F_SETLEASE, libc::F_UNLCK);
    }
    Ok(())
}

/// `address` is a raw `sockaddr`, as the target wrote it.
pub fn bind(socket: impl AsFd, address: &[u8]) -> Result<()> {
    // SAFETY: the kernel reads at most `address.len()` bytes, at any alignment.
    check(
        unsafe {
            libc::bind(
                socket.as_fd().as_raw_fd(),
                address.as_ptr().cast(),
                address.len() as _,
            )
        }
        .into(),
    )
    .map(drop)
}

pub fn connect(socket: impl AsFd, address: &[u8]) -> Result<()> {
    // SAFETY: the kernel reads at most `address.len()` bytes, at any alignment.
    check(
        unsafe {
            libc::connect(
                socket.as_fd().as_raw_fd(),
                address.as_ptr().cast(),
                address.len() as _,
            )
        }
        .into(),
    )
    .map(drop)
}

/// Keeps a socket off every network but loopback. Undoing that takes a capability.
pub fn confine_to_loopback(socket: impl AsFd) -> Result<()> {
    let fd = socket.as_fd().as_raw_fd();
    let level = libc::SOL_SOCKET;
    let option = libc::SO_BINDTODEVICE;
    let mut device = [0_u8; libc::IFNAMSIZ];
    let mut length = device.len() as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes.
    let result =
        unsafe { libc::getsockopt(fd, level, option, device.as_mut_ptr().cast(), &mut length) };
    check(result.into())?;
    if device.starts_with(b"lo\0") {
        return Ok(());
    }
    // SAFETY: the kernel reads three bytes.
    check(unsafe { libc::setsockopt(fd, level, option, c"lo".as_ptr().cast(), 3) }.into()).map(drop)
}

/// SIOCGIFADDR, SIOCGIFDSTADDR, SIOCGIFBRDADDR and SIOCGIFNETMASK. Only an IP socket answers them.
pub const ADDRESS_QUERIES: [u32; 4] = [0x8915, 0x8917, 0x8919, 0x891b];

/// `interface` is a `struct ifreq`.
pub fn query_address(
    socket: impl AsFd,
    query: u32,
    interface: &mut [u8; size_of::<libc::ifreq>()],
) -> Result<()> {
    assert!(ADDRESS_QUERIES.contains(&query));
    // SAFETY: these requests read and write one `ifreq`, at any alignment, and follow no pointer in it.
    check(
        unsafe {
            libc::ioctl(
                socket.as_fd().as_raw_fd(),
                query as _,
                interface.as_mut_ptr(),
            )
        }
        .into(),
    )
    .map(drop)
}

/// Gives the calling thread a current folder of its own.
pub fn unshare_current_folder() -> Result<()> {
    // SAFETY: CLONE_FS leaves memory and descriptors shared.
    check(unsafe { libc::unshare(libc::CLONE_FS) }.into()).map(drop)
}

/// `shmget`, `semget` or `msgget`.
pub fn get_ipc_object(call: libc::c_long, args: [u64; 3]) -> Result<i64> {
    assert!([libc::SYS_shmget, libc::SYS_semget, libc::SYS_msgget].contains(&call));
    // SAFETY: these three calls take plain numbers.
    check(unsafe { libc::syscall(call, args[0], args[1], args[2]) })
}

#[derive(Clone, Copy)]
pub enum Trace {
    Seize,
    Interrupt,
    RunToSyscall,
    /// With the signal to deliver, or 0.
    Detach(i32),
}

pub fn trace(pid: i32, step: Trace) -> Result<()> {
    let (request, data) = match step {
        Trace::Seize => (
            libc::PTRACE_SEIZE,
            libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_EXITKILL | libc::PTRACE_O_TRACESYSGOOD,
        ),
        Trace::Interrupt => (libc::PTRACE_INTERRUPT, 0),
        Trace::RunToSyscall => (libc::PTRACE_SYSCALL, 0),
        Trace::Detach(signal) => (libc::PTRACE_DETACH, signal),
    };
    // SAFETY: none of these requests touches our memory.
    check(unsafe { libc::ptrace(request, pid, 0_usize, data as usize) }).map(drop)
}

/// The pid and wait status of the task that the calling thread traces.
pub fn wait_for_tracee() -> Result<(i32, i32)> {
    let mut status = 0;
    rustix::io::retry_on_intr(|| {
        // SAFETY: the kernel writes one int.
        check(unsafe { libc::waitpid(-1, &mut status, libc::__WALL | libc::__WNOTHREAD) }.into())
    })
    .map(|pid| (pid as i32, status))
}

/// Turns the call that a tracee is stopped at into `exit_group(status)`.
#[cfg(target_arch = "x86_64")]
pub fn turn_into_exit(pid: i32, status: u8) -> Result<()> {
    let registers = [
        (libc::ORIG_RAX, libc::SYS_exit_group),
        (libc::RDI, status.into()),
    ];
    for (register, value) in registers {
        // SAFETY: the request writes a register of the tracee, and none of our memory.
        check(unsafe { libc::ptrace(libc::PTRACE_POKEUSER, pid, register as usize * 8, value) })?;
    }
    Ok(())
}

#[cfg(not(target_arch = "x86_64"))]
pub fn turn_into_exit(_pid: i32, _status: u8) -> Result<()> {
    Err(Errno::NOSYS)
}

/// Brings a new kernel's loopback device up.
pub fn start_loopback() -> Result<()> {
    let socket = rustix::net::socket(
        rustix::net::AddressFamily::INET,
        rustix::net::SocketType::DGRAM,
        None,
    )?;
    // An `ifreq` with the device's name and then its flags.
    let mut request = [0_u8; size_of::<libc::ifreq>()];
    request[..2].copy_from_slice(b"lo");
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&(libc::IFF_UP as u16).to_ne_bytes());
    // SAFETY: the kernel reads a structure of this size.
    check(
        unsafe {
            libc::ioctl(
                socket.as_raw_fd(),
                libc::SIOCSIFFLAGS as _,
                request.as_ptr(),
            )
        }
        .into(),
    )
    .map(drop)
}

/// The loader and the libraries that this program runs with, by the paths at which they were found.
pub fn loaded_libraries() -> Vec<std::path::PathBuf> {
    unsafe extern "C" fn add(
        info: *mut libc::dl_phdr_info,
        _size: usize,
        list: *mut libc::c_void,
    ) -> libc::c_int {
        // SAFETY: the C library passes a valid description, and `list` is the vector below.
        let (name, list) = unsafe {
            (
                (*info).dlpi_name,
                &mut *list.cast::<Vec<std::path::PathBuf>>(),
            )
        };
        if !name.is_null() {
            // SAFETY: it is a C string that lives as long as the library is loaded.
            list.push(
                unsafe { std::ffi::CStr::from_ptr(name) }
                    .to_string_lossy()
                    .into_owned()
                    .into(),
            );
        }
        0
    }
    let mut list: Vec<std::path::PathBuf> = Vec::new();
    // SAFETY: `add` has the signature that is expected, and `list` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut list).cast()) };
    list.retain(|path| path.is_absolute() && !path.starts_with("/proc"));
    list
}
