//! The system calls that the helper hears of: to run a program, to exit, to connect and to listen.

use std::collections::HashSet;
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, Mutex};

use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketType, sockopt};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};

use super::connections;
use super::processes::Processes;
use super::stream::Stream;
use crate::calls::Needs;
use crate::event::Host;
use crate::gate::Exec;
use crate::sandbox::linux::address::{Address, parse};
use crate::sandbox::linux::caller::Reply;
use crate::sandbox::linux::sys::{self, Listener, Trace};
use crate::sandbox::linux::task::{Task, read_string};
use crate::sandbox::linux::tracee::{self, CANNOT_EXECUTE};
use crate::sandbox::linux::vm::wire::{self, Program, Purpose, Verdict};
use crate::sync::lock;

struct Traps {
    listener: Listener,
    processes: Arc<Processes>,
    /// Tasks that one of the helper's threads has seized for an exec.
    traced: Mutex<HashSet<i32>>,
}

/// Each call gets a thread, as it may wait for an ask.
pub fn serve(listener: Listener, processes: Arc<Processes>) {
    let traps = Arc::new(Traps {
        listener,
        processes,
        traced: Mutex::default(),
    });
    std::thread::spawn(move || {
        while !traps.listener.has_no_process() {
            let Ok(notice) = traps.listener.receive() else {
                continue;
            };
            let own = traps.clone();
            let answer = move || Reply::send(own.answer(&notice), &own.listener, notice.id);
            if std::thread::Builder::new().spawn(answer).is_err() {
                Reply::send(Err(Errno::AGAIN), &traps.listener, notice.id);
            }
        }
    });
}

fn errno_of(error: &std::io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(Errno::IO)
}

fn descriptor_of(pid: i32, number: u64) -> Result<OwnedFd> {
    let process =
        rustix::process::pidfd_open(Pid::from_raw(pid).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
    rustix::process::pidfd_getfd(process, number as i32, PidfdGetfdFlags::empty())
}

fn tell(pid: i32, message: &str) {
    if let Ok(errors) = descriptor_of(pid, 2) {
        let _ = File::from(errors).write_all(message.as_bytes());
    }
}

impl Traps {
    fn answer(&self, notice: &libc::seccomp_notif) -> Result<Reply> {
        let thread = notice.pid.cast_signed();
        let [a, b, c, ..] = notice.data.args;
        match notice.data.nr.into() {
            libc::SYS_execve => self.exec(notice, Some(a), b),
            libc::SYS_execveat => self.exec(notice, None, c),
            libc::SYS_connect => self.connect(thread, a, b, c),
            libc::SYS_listen => {
                let pid = self
                    .processes
                    .ancestry(thread)
                    .first()
                    .ok_or(Errno::SRCH)?
                    .pid;
                rustix::net::listen(descriptor_of(pid, a)?, b as i32)?;
                self.processes
                    .report_ports()
                    .map_err(|error| errno_of(&error))?;
                Ok(Reply::DONE)
            }
            _ => Ok(self.exit(thread, a as i32)),
        }
    }

    fn exit(&self, thread: i32, status: i32) -> Reply {
        let by = self.processes.ancestry(thread);
        let pid = by.first().map_or(thread, |member| member.pid);
        let children = self.processes.children(pid);
        match Stream::ask::<String>(&Purpose::Exit {
            by,
            children,
            status,
        }) {
            Ok(news) if !news.is_empty() => tell(pid, &news),
            _ => {}
        }
        Reply::Continue
    }

    /// All else is left to the kernel, which has nowhere to send it but in here.
    fn connect(&self, thread: i32, number: u64, address: u64, length: u64) -> Result<Reply> {
        let mut raw = vec![0; (length as usize).min(size_of::<libc::sockaddr_storage>())];
        sys::read_memory(thread, address, &mut raw)?;
        let Address::Inet(to) = parse(&raw) else {
            return Ok(Reply::Continue);
        };
        let by = self.processes.ancestry(thread);
        let socket = descriptor_of(by.first().ok_or(Errno::SRCH)?.pid, number)?;
        let family = if to.is_ipv6() {
            AddressFamily::INET6
        } else {
            AddressFamily::INET
        };
        let is_new = sockopt::socket_type(&socket)? == SocketType::STREAM
            && sockopt::socket_domain(&socket)? == family
            && !rustix::net::getpeername(&socket).is_ok_and(|peer| peer.is_some());
        if !is_new || Host::from(to).is_loopback() && self.processes.listens_on(to.port()) {
            return Ok(Reply::Continue);
        }
        connections::connect(&socket, to, by)
            .map(|()| Reply::DONE)
            .map_err(|error| errno_of(&error))
    }

    fn exec(&self, notice: &libc::seccomp_notif, path: Option<u64>, argv: u64) -> Result<Reply> {
        let thread = notice.pid.cast_signed();
        let path = path
            .map(|path| read_string(thread, path, libc::PATH_MAX as usize))
            .transpose()?
            .unwrap_or_default();
        let path = std::path::Path::new(std::ffi::OsStr::from_bytes(&path));
        // A search of PATH fails many times, and need not be traced.
        if path.is_absolute()
            && !wire::is_guests_own(path)
            && rustix::fs::stat(path).err() == Some(Errno::NOENT)
        {
            return Err(Errno::NOENT);
        }
        // After a failed exec the task may try again before its tracer has let go. That tracer will see the stop.
        if !lock(&self.traced).insert(thread) {
            return Ok(Reply::Continue);
        }
        let untrace = || {
            lock(&self.traced).remove(&thread);
        };
        if sys::trace(thread, Trace::Seize).is_err() {
            untrace();
            return self.judge_under_debugger(thread, path, argv);
        }
        if let Some(pid) = tracee::run_to_exec(&self.listener, notice.id, thread, untrace)
            && self.judge_loaded(pid).is_err()
        {
            tracee::end(pid);
        }
        Ok(Reply::Sent)
    }

    fn judge(&self, thread: i32, exec: Exec) -> Result<Verdict> {
        let program = Program {
            reads_terminal: (exec.reads_terminal)(),
            file: exec.file.to_string_lossy().into(),
            cwd: exec.cwd.to_string_lossy().into(),
            argv: exec.argv,
            interpreter: exec.interpreter,
        };
        Stream::ask(&Purpose::Exec {
            by: self.processes.ancestry(thread),
            program,
        })
        .map_err(|error| errno_of(&error))
    }

    fn judge_loaded(&self, pid: i32) -> Result<()> {
        let (task, _) = Task::open(pid)?;
        let reads_terminal = || tracee::reads_terminal(&task);
        match self.judge(pid, tracee::loaded_program(&task, &reads_terminal)?)? {
            Verdict::Run(values) => {
                if !values.is_empty() {
                    let needs = Needs {
                        values,
                        files: Vec::new(),
                    };
                    tracee::rewrite_words(pid, &task, |words| needs.fill_in(words))?;
                }
                tracee::release(pid, 0);
            }
            Verdict::Denied(reason) => {
                tell(pid, &format!("chiton: denied: {reason}\n"));
                tracee::force_exit(pid, CANNOT_EXECUTE);
            }
            Verdict::DoneOutside => tracee::force_exit(pid, 0),
        }
        Ok(())
    }

    /// Such a task cannot be seized, so its arguments are read while it can still change them.
    fn judge_under_debugger(
        &self,
        thread: i32,
        path: &std::path::Path,
        argv: u64,
    ) -> Result<Reply> {
        let (task, _) = Task::open(thread)?;
        let cwd = task.link("cwd")?;
        let exec = Exec {
            argv: tracee::read_argv(thread, argv)?,
            file: cwd.join(path),
            interpreter: None,
            cwd,
            reads_terminal: &|| tracee::reads_terminal(&task),
            verified: false,
        };
        match self.judge(thread, exec)? {
            Verdict::Run(_) => Ok(Reply::Continue),
            Verdict::Denied(_) | Verdict::DoneOutside => Err(Errno::ACCESS),
        }
    }
}
