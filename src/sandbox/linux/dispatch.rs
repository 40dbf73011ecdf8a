//! Hands each trapped system call to the function that handles it.

use rustix::io::{Errno, Result};

use super::caller::{Reply, await_handovers};
use super::filter::{SYS_FCHMODAT2, SYS_RENAMEAT};
use super::metadata::Change;
use super::metadata_calls::{self as metadata, Subject, TimeFormat};
use super::request::Request;
use super::supervisor::Supervisor;
use super::tcp_ports;
use super::{
    datagrams, draft_numbers, drafts, entries, exec, fast_path, git_pointers, ipc, open, openat2,
    processes, rename, sockets,
};

/// Decides a trapped call, and performs it if that is the supervisor's job. This may block on an ask.
pub fn answer(supervisor: &Supervisor, notice: libc::seccomp_notif) -> Result<Reply> {
    if let Some(reply) = fast_path::try_read(supervisor, &notice) {
        return reply;
    }
    await_handovers();
    dispatch(&Request::new(supervisor, notice)?)
}

/// `a` to `f` are the call's arguments, in the order of its man page.
#[allow(non_upper_case_globals)]
fn dispatch(request: &Request) -> Result<Reply> {
    use libc::*;
    let [a, b, c, d, e, f] = request.args;
    let int = |index: usize| request.args[index] as c_int;
    // The descriptor at this index, and the path in the argument after it.
    let at = |folder: usize| request.path_at(int(folder), request.args[folder + 1]);
    let cwd = |address| request.path_at(AT_FDCWD, address);
    let named = |address, flags| cwd(address).map(|at| Subject::Path(at, flags));
    let change = |subject, change| metadata::change(request, subject, change);
    let open_file = || Subject::Descriptor(int(0));
    let set_attribute = || metadata::attribute(request, b, Some((c, d, int(4))));
    // A failure here fails the call at hand, but an exit must not be held up.
    if let Err(errno) = git_pointers::install_pointer(request)
        && request.call != SYS_exit_group
    {
        return Err(errno);
    }
    drafts::catch_up(request);
    let remove_attribute = || metadata::attribute(request, b, None);
    match request.call {
        SYS_openat => open::open(request, at(0)?, int(2), d as u32),
        SYS_openat2 => openat2::open(request, at(0)?, c, d),
        SYS_close => Ok(draft_numbers::close(request, a as u32)),
        SYS_mkdirat => entries::make_folder(request, at(0)?, c as u32),
        SYS_mknodat => entries::make_node(request, at(0)?, c as u32),
        SYS_unlinkat => entries::remove(request, &at(0)?, int(2)),
        SYS_symlinkat => {
            let at = at(1)?;
            entries::make_symlink(request, &request.string(a, PATH_MAX as usize)?, at)
        }
        SYS_linkat => entries::link(request, at(0)?, at(2)?, int(4)),
        SYS_RENAMEAT => rename::rename(request, at(0)?, at(2)?, 0),
        SYS_renameat2 => rename::rename(request, at(0)?, at(2)?, e as u32),

        SYS_truncate => change(named(a, 0)?, Change::Length(b.cast_signed())),
        SYS_fchmod => change(open_file(), Change::Mode(b as u32)),
        SYS_fchmodat => change(Subject::Path(at(0)?, 0), Change::Mode(c as u32)),
        SYS_FCHMODAT2 => change(Subject::Path(at(0)?, int(3)), Change::Mode(c as u32)),
        SYS_fchown => change(open_file(), Change::Owner(b as u32, c as u32)),
        SYS_fchownat => change(
            Subject::Path(at(0)?, int(4)),
            Change::Owner(c as u32, d as u32),
        ),
        SYS_utimensat => change(
            metadata::path_or_descriptor(request, int(3))?,
            metadata::times(request, c, TimeFormat::Nanoseconds)?,
        ),
        SYS_setxattr => change(named(a, 0)?, set_attribute()?),
        SYS_lsetxattr => change(named(a, AT_SYMLINK_NOFOLLOW)?, set_attribute()?),
        SYS_fsetxattr => change(open_file(), set_attribute()?),
        SYS_removexattr => change(named(a, 0)?, remove_attribute()?),
        SYS_lremovexattr => change(named(a, AT_SYMLINK_NOFOLLOW)?, remove_attribute()?),
        SYS_fremovexattr => change(open_file(), remove_attribute()?),

        SYS_execve => exec::exec(request, cwd(a)?, b, 0),
        SYS_execveat => exec::exec(request, at(0)?, c, int(4)),
        SYS_exit_group => Ok(processes::exit(request, int(0))),
        SYS_clone | SYS_unshare => Err(processes::refuse_namespace(request)),

        SYS_socket => sockets::socket(request, int(0), int(1), int(2)),
        SYS_socketpair => sockets::datagram_pair(request, int(1), d),
        SYS_connect => sockets::connect(request, int(0), &sockets::address(request, b, int(2))?),
        SYS_bind => sockets::bind(request, int(0), &sockets::address(request, b, int(2))?),
        SYS_listen => sockets::listen(request, int(0), int(1)),
        SYS_sendto => datagrams::send(
            request,
            int(0),
            &[(b, c)],
            &sockets::address(request, e, int(5))?,
        ),
        SYS_sendmsg => datagrams::send_message(request, int(0), b),
        SYS_sendmmsg => datagrams::send_messages(request, int(0), b, c as u32),

        SYS_recvfrom => datagrams::receive(request, int(0), &[(b, c)], int(3), (e, f)),
        SYS_recvmsg => datagrams::receive_message(request, int(0), b, int(2)),
        SYS_getsockname => tcp_ports::address_of(request, tcp_ports::End::Own, int(0), b, c),
        SYS_getpeername => tcp_ports::address_of(request, tcp_ports::End::Peer, int(0), b, c),
        SYS_ioctl => datagrams::interface_address(request, int(0), b as u32, c),
        SYS_setsockopt => Ok(datagrams::set_option(request, int(0), int(1), int(2))),

        SYS_kill => processes::kill(request, int(0), int(1)),
        SYS_pidfd_send_signal => processes::signal_by_descriptor(request, int(0), int(1)),
        SYS_tkill | SYS_tgkill | SYS_rt_sigqueueinfo | SYS_rt_tgsigqueueinfo => {
            processes::check_target(request, int(0))
        }
        SYS_prlimit64 if c == 0 => Ok(Reply::Continue),
        SYS_prlimit64 | SYS_sched_setaffinity | SYS_sched_setscheduler => {
            processes::check_target(request, int(0))
        }
        SYS_sched_setparam | SYS_sched_setattr => processes::check_target(request, int(0)),
        SYS_fcntl => processes::check_target(request, int(2)),
        // Their first argument says whether the second is a process, a group or a user.
        SYS_setpriority => processes::reprioritize(request, int(0), int(1)),
        SYS_ioprio_set => processes::reprioritize(request, int(0).wrapping_sub(1), int(1)),

        SYS_shmget | SYS_semget => ipc::get_ipc_object(request, 2),
        SYS_msgget => ipc::get_ipc_object(request, 1),
        SYS_shmat | SYS_shmctl => ipc::use_ipc_object(request, SYS_shmget),
        SYS_semop | SYS_semtimedop | SYS_semctl => ipc::use_ipc_object(request, SYS_semget),
        SYS_msgsnd | SYS_msgrcv | SYS_msgctl => ipc::use_ipc_object(request, SYS_msgget),

        _ => dispatch_legacy(request),
    }
}

/// The calls without `at` in their names, which newer architectures do not have.
#[cfg(target_arch = "x86_64")]
#[allow(non_upper_case_globals)]
fn dispatch_legacy(request: &Request) -> Result<Reply> {
    use libc::*;
    let [a, b, c, ..] = request.args;
    let int = |index: usize| request.args[index] as c_int;
    let cwd = |address| request.path_at(AT_FDCWD, address);
    let named = |address, flags| cwd(address).map(|at| Subject::Path(at, flags));
    let change = |subject, change| metadata::change(request, subject, change);
    match request.call {
        SYS_open => open::open(request, cwd(a)?, int(1), c as u32),
        SYS_creat => open::open(request, cwd(a)?, O_CREAT | O_WRONLY | O_TRUNC, b as u32),
        SYS_mkdir => entries::make_folder(request, cwd(a)?, b as u32),
        SYS_mknod => entries::make_node(request, cwd(a)?, b as u32),
        SYS_unlink => entries::remove(request, &cwd(a)?, 0),
        SYS_rmdir => entries::remove(request, &cwd(a)?, AT_REMOVEDIR),
        SYS_symlink => {
            let at = cwd(b)?;
            entries::make_symlink(request, &request.string(a, PATH_MAX as usize)?, at)
        }
        SYS_link => entries::link(request, cwd(a)?, cwd(b)?, 0),
        SYS_rename => rename::rename(request, cwd(a)?, cwd(b)?, 0),
        SYS_chmod => change(named(a, 0)?, Change::Mode(b as u32)),
        SYS_chown => change(named(a, 0)?, Change::Owner(b as u32, c as u32)),
        SYS_lchown => change(
            named(a, AT_SYMLINK_NOFOLLOW)?,
            Change::Owner(b as u32, c as u32),
        ),
        SYS_utime => change(
            named(a, 0)?,
            metadata::times(request, b, TimeFormat::Seconds)?,
        ),
        SYS_utimes => change(
            named(a, 0)?,
            metadata::times(request, b, TimeFormat::Microseconds)?,
        ),
        SYS_futimesat => change(
            metadata::path_or_descriptor(request, 0)?,
            metadata::times(request, c, TimeFormat::Microseconds)?,
        ),
        _ => Err(Errno::NOSYS),
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn dispatch_legacy(_request: &Request) -> Result<Reply> {
    Err(Errno::NOSYS)
}
