//! Receives trapped calls, and hands each to the code that performs it.

use std::collections::{HashMap, HashSet};

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use rustix::io::{Errno, Result};

use super::crew::Crew;
use super::datagrams::Datagrams;
use super::descriptors::Sockets;
use super::entries::SYS_RENAMEAT;
use super::filter::SYS_FCHMODAT2;
use super::metadata::{Change, Subject, TimeFormat};
use super::open::Inherited;
use super::pointers::Draft;
use super::request::{Reply, Request, Task, await_handovers};
use super::shortcuts::Verdicts;
use super::sys::Listener;
use crate::gate::Gate;
use crate::process;
use crate::sandbox::backend::Exits;
use crate::sandbox::roots::Roots;

pub struct Supervisor {
    pub listener: Listener,
    pub gate: Arc<Gate>,
    pub roots: Roots,
    pub inherited: Inherited,
    pub keeper: i32,
    pub exits: Exits,
    pub datagrams: Datagrams,
    /// Where `/etc/resolv.conf` leads.
    pub resolver_settings: std::path::PathBuf,
    pub sockets: Sockets,
    pub tasks: Mutex<HashMap<i32, Arc<Task>>>,
    /// Tasks that one of our threads has seized for an exec.
    pub traced: Mutex<HashSet<i32>>,
    /// The System V objects that the session made, by the call that makes them and their id.
    pub ipc_objects: Mutex<HashSet<(libc::c_long, i32)>>,
    pub drafts: Mutex<HashMap<process::Process, Draft>>,
    pub verdicts: Verdicts,
    pub crew: Crew,
}

impl Supervisor {
    pub fn start(
        listener: OwnedFd,
        gate: Arc<Gate>,
        roots: Roots,
        inherited: Inherited,
        keeper: i32,
        exits: Exits,
        pidfd_getfd: bool,
    ) {
        let (tasks, traced, ipc_objects, drafts, verdicts, crew) = Default::default();
        let listener = Listener(listener);
        let sockets = Sockets::new(pidfd_getfd);
        listener.prefer_direct_switch();
        let supervisor = Arc::new(Self {
            listener,
            gate,
            roots,
            inherited,
            keeper,
            exits,
            datagrams: Datagrams::default(),
            resolver_settings: crate::policy::canonical("/etc/resolv.conf".as_ref()),
            sockets,
            tasks,
            traced,
            ipc_objects,
            drafts,
            verdicts,
            crew,
        });
        std::thread::spawn(move || supervisor.keep_staffed());
    }

    pub fn answer(&self, notice: libc::seccomp_notif) -> Result<Reply> {
        self.shortcut(&notice).unwrap_or_else(|| {
            await_handovers();
            Request::new(self, notice)?.dispatch()
        })
    }

    /// Whether a process or thread belongs to the sandbox.
    pub fn contains(&self, pid: i32) -> bool {
        process::descends_from(pid, self.keeper)
    }
}

impl Request<'_> {
    #[allow(non_upper_case_globals)]
    fn dispatch(&self) -> Result<Reply> {
        use libc::*;
        let [a, b, c, d, e, f] = self.args;
        let int = |index: usize| self.args[index] as c_int;
        let at = |folder: usize| self.path_at(int(folder), self.args[folder + 1]);
        let cwd = |address| self.path_at(AT_FDCWD, address);
        let named = |address, flags| Ok::<_, Errno>(Subject::Path(cwd(address)?, flags));
        let open_file = || Subject::Descriptor(int(0));
        let set_attribute = || self.attribute(b, Some((c, d, int(4))));
        self.install_pointer().or_else(|errno| {
            if self.call == SYS_exit_group {
                Ok(())
            } else {
                Err(errno)
            }
        })?;
        match self.call {
            SYS_openat => self.open(at(0)?, int(2), d as u32),
            SYS_mkdirat => self.make_folder(at(0)?, c as u32),
            SYS_mknodat => self.make_node(at(0)?, c as u32),
            SYS_unlinkat => self.remove(at(0)?, int(2)),
            SYS_symlinkat => self.make_symlink(a, at(1)?),
            SYS_linkat => self.link(at(0)?, at(2)?, int(4)),
            SYS_RENAMEAT => self.rename(at(0)?, at(2)?, 0),
            SYS_renameat2 => self.rename(at(0)?, at(2)?, e as u32),

            SYS_truncate => self.change(named(a, 0)?, Change::Length(b.cast_signed())),
            SYS_fchmod => self.change(open_file(), Change::Mode(b as u32)),
            SYS_fchmodat => self.change(Subject::Path(at(0)?, 0), Change::Mode(c as u32)),
            SYS_FCHMODAT2 => self.change(Subject::Path(at(0)?, int(3)), Change::Mode(c as u32)),
            SYS_fchown => self.change(open_file(), Change::Owner(b as u32, c as u32)),
            SYS_fchownat => self.change(
                Subject::Path(at(0)?, int(4)),
                Change::Owner(c as u32, d as u32),
            ),
            SYS_utimensat => self.change(
                self.path_or_descriptor(int(3))?,
                self.times(c, TimeFormat::Nanoseconds)?,
            ),
            SYS_setxattr => self.change(named(a, 0)?, set_attribute()?),
            SYS_lsetxattr => self.change(named(a, AT_SYMLINK_NOFOLLOW)?, set_attribute()?),
            SYS_fsetxattr => self.change(open_file(), set_attribute()?),
            SYS_removexattr => self.change(named(a, 0)?, self.attribute(b, None)?),
            SYS_lremovexattr => {
                self.change(named(a, AT_SYMLINK_NOFOLLOW)?, self.attribute(b, None)?)
            }
            SYS_fremovexattr => self.change(open_file(), self.attribute(b, None)?),

            SYS_execve => self.exec(cwd(a)?, b, 0),
            SYS_execveat => self.exec(at(0)?, c, int(4)),
            SYS_exit_group => {
                self.gate.exiting(self.task.process, int(0));
                Ok(Reply::Continue)
            }

            SYS_socket => self.socket(int(0), int(1), int(2)),
            SYS_socketpair => self.datagram_pair(int(1), d),
            SYS_connect => self.connect(int(0), &self.address(b, int(2))?),
            SYS_bind => self.bind(int(0), &self.address(b, int(2))?),
            SYS_listen => self.listen(int(0), int(1)),
            SYS_sendto => self.send_to(int(0), &self.address(e, int(5))?),

            SYS_recvfrom => self.receive(int(0), &[(b, c)], int(3), (e, f)),
            SYS_recvmsg => self.receive_message(int(0), b, int(2)),
            SYS_getsockname => self.own_address(int(0), b, c),
            SYS_getpeername => self.peer_address(int(0), b, c),
            SYS_setsockopt => Ok(self.set_option(int(0), int(1))),

            SYS_kill => self.kill(int(0), int(1)),
            SYS_pidfd_send_signal => self.signal_by_descriptor(int(0), int(1)),
            SYS_tkill | SYS_tgkill | SYS_rt_sigqueueinfo | SYS_rt_tgsigqueueinfo => {
                self.only_inside(int(0))
            }
            SYS_prlimit64 if c == 0 => Ok(Reply::Continue),
            SYS_prlimit64 | SYS_sched_setaffinity | SYS_sched_setscheduler => {
                self.only_inside(int(0))
            }
            SYS_sched_setparam | SYS_sched_setattr => self.only_inside(int(0)),
            SYS_fcntl => self.only_inside(int(2)),
            // Their first argument says whether the second is a process, a group or a user.
            SYS_setpriority => self.reprioritize(int(0), int(1)),
            SYS_ioprio_set => self.reprioritize(int(0).wrapping_sub(1), int(1)),

            SYS_shmget | SYS_semget => self.get_ipc_object(2),
            SYS_msgget => self.get_ipc_object(1),
            SYS_shmat | SYS_shmctl => self.use_ipc_object(SYS_shmget),
            SYS_semop | SYS_semtimedop | SYS_semctl => self.use_ipc_object(SYS_semget),
            SYS_msgsnd | SYS_msgrcv | SYS_msgctl => self.use_ipc_object(SYS_msgget),

            #[cfg(target_arch = "x86_64")]
            older => match older {
                SYS_open => self.open(cwd(a)?, int(1), c as u32),
                SYS_creat => self.open(cwd(a)?, O_CREAT | O_WRONLY | O_TRUNC, b as u32),
                SYS_mkdir => self.make_folder(cwd(a)?, b as u32),
                SYS_mknod => self.make_node(cwd(a)?, b as u32),
                SYS_unlink => self.remove(cwd(a)?, 0),
                SYS_rmdir => self.remove(cwd(a)?, AT_REMOVEDIR),
                SYS_symlink => self.make_symlink(a, cwd(b)?),
                SYS_link => self.link(cwd(a)?, cwd(b)?, 0),
                SYS_rename => self.rename(cwd(a)?, cwd(b)?, 0),
                SYS_chmod => self.change(named(a, 0)?, Change::Mode(b as u32)),
                SYS_chown => self.change(named(a, 0)?, Change::Owner(b as u32, c as u32)),
                SYS_lchown => self.change(
                    named(a, AT_SYMLINK_NOFOLLOW)?,
                    Change::Owner(b as u32, c as u32),
                ),
                SYS_utime => self.change(named(a, 0)?, self.times(b, TimeFormat::Seconds)?),
                SYS_utimes => self.change(named(a, 0)?, self.times(b, TimeFormat::Microseconds)?),
                SYS_futimesat => self.change(
                    self.path_or_descriptor(0)?,
                    self.times(c, TimeFormat::Microseconds)?,
                ),
                _ => Err(Errno::NOSYS),
            },
            #[cfg(not(target_arch = "x86_64"))]
            _ => Err(Errno::NOSYS),
        }
    }
}
