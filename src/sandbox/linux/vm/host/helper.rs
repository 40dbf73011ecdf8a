//! Answers one stream of the helper in the guest.

use std::io::{self, BufReader};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::caller::GuestCaller;
use super::session::Session;
use crate::event::text::visible;
use crate::gate::{Exec, Refusal};
use crate::policy::canonical;
use crate::process::guest::{self, Member};
use crate::sandbox::bridge::copy_stream;
use crate::sandbox::linux::caller::Caller;
use crate::sandbox::linux::divert::{connect_inet, refused};
use crate::sandbox::linux::vm::wire::{
    self, Ancestry, CONSOLE_SOCKET, Census, Job, Order, Program, Purpose, Verdict,
};
use crate::sandbox::linux::{drafts, git_pointers};
use crate::sync::lock;

/// The host stamps the files, and `make` warns of one that is from the future. So the guest's clock is set ahead.
const CLOCK_LEAD: SignedDuration = SignedDuration::from_millis(100);
const MAX_DNS_BYTES: usize = 4096;

type Stream = BufReader<UnixStream>;

pub fn serve(session: &Arc<Session>, stream: UnixStream) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    match wire::receive(&mut stream)? {
        Purpose::Job => wire::send(
            stream.get_ref(),
            &Job {
                now: Timestamp::now() + CLOCK_LEAD,
                ..session.job.clone()
            },
        ),
        Purpose::Orders { command } => {
            let mut orders = lock(&session.orders);
            if orders.is_none() {
                guest::set_command(command);
                wire::send(stream.get_ref(), &0)?;
                *orders = Some(stream);
            }
            Ok(())
        }
        Purpose::Console(kind) => {
            let runner = UnixStream::connect(session.folder.join(CONSOLE_SOCKET))?;
            wire::send(&runner, &kind)?;
            carry(stream, runner.into())
        }
        Purpose::Census => loop {
            let Census { born, gone } = wire::receive(&mut stream)?;
            guest::add(&born);
            guest::remove(&gone);
            if !born.is_empty() && session.gate.policy.budget.processes.is_some() {
                session.gate.budgets.alert();
            }
        },
        Purpose::Exec { by, program } => {
            wire::send(stream.get_ref(), &exec(&caller_of(session, &by), program))
        }
        Purpose::Exit {
            by,
            children,
            status,
        } => wire::send(
            stream.get_ref(),
            &exit(&caller_of(session, &by), &children, status),
        ),
        Purpose::Ports(ports) => {
            session.ports.keep_only(&ports);
            for port in ports {
                forward(session, port)?;
            }
            wire::send(stream.get_ref(), &0)
        }
        Purpose::Connect { by, to } => {
            reply_and_carry(stream, connect(&caller_of(session, &by), to))
        }
        Purpose::Socket { by, name } => {
            reply_and_carry(stream, connect_to_session(&caller_of(session, &by), &name))
        }
        Purpose::Dialed(id) => carry(stream, session.ports.take(id).ok_or(Errno::NOENT)?.into()),
        Purpose::Lookup(query) => {
            let resolver = lock(&session.resolver);
            let mut reply = [0; MAX_DNS_BYTES];
            // An empty datagram would end the stub.
            resolver.send(
                query
                    .get(..query.len().clamp(1, MAX_DNS_BYTES))
                    .ok_or(Errno::INVAL)?,
            )?;
            let length = resolver.recv(&mut reply)?;
            wire::send(stream.get_ref(), &&reply[..length])
        }
    }
}

/// As at each of its file operations, what the process has just written is settled first.
fn caller_of<'a>(session: &'a Session, ancestry: &Ancestry) -> GuestCaller<'a> {
    let caller = GuestCaller {
        session,
        process: session.meet(ancestry),
        thread: ancestry.first().map(|member| member.pid),
        handles: &[],
    };
    // The refusal is on the timeline.
    let _ = git_pointers::install_pointer(&caller);
    drafts::catch_up(&caller);
    caller
}

fn exec(caller: &GuestCaller, program: Program) -> Verdict {
    let path = |text: &str| match Path::new("/").join(text) {
        path if wire::is_guests_own(&path) => PathBuf::from("/dev/null"),
        path => canonical(&path),
    };
    let exec = Exec {
        file: path(&program.file),
        cwd: path(&program.cwd),
        argv: program.argv,
        interpreter: program.interpreter,
        reads_terminal: &|| program.reads_terminal,
        verified: false,
    };
    let guard = &caller.gate().exec;
    match guard.exec(caller.process, &exec, &|| caller.is_waiting()) {
        Ok(()) => Verdict::Run(
            guard
                .needs_of(caller.process)
                .map(|needs| needs.values.clone())
                .unwrap_or_default(),
        ),
        Err(Refusal::DoneOutside) => Verdict::DoneOutside,
        Err(Refusal::Denied(reason)) => Verdict::Denied(visible(&reason).to_string()),
        Err(Refusal::Missing) => Verdict::Denied("nobody approved it".into()),
    }
}

/// Returns what the process is to be told of a trial that was taken back.
fn exit(caller: &GuestCaller, children: &[Member], status: i32) -> String {
    let (gate, process) = (caller.gate(), caller.process);
    let waiting = || caller.is_waiting();
    guest::add(children);
    if gate.context.tree.is_root(process) {
        gate.guarded.end_all(&waiting);
    }
    let mut untold = String::new();
    for call in gate.trials.ending_with(process) {
        gate.trials.judge(call, &waiting);
        if !gate.policy.has_hooks()
            && let Some(news) = gate.trials.take_untold(Some(call))
        {
            untold += &format!("{}\n", visible(&news));
        }
    }
    gate.call_ends.exiting(process, status);
    untold
}

fn forward(session: &Arc<Session>, port: u16) -> io::Result<()> {
    let Some(listener) = session.ports.offer(port, &session.gate)? else {
        return Ok(());
    };
    let session = session.clone();
    let accept = move || {
        for connection in listener.incoming().map_while(Result::ok) {
            let _ = connection.set_nodelay(true);
            if let Some(id) = session.ports.hold(connection) {
                session.order(&Order::Dial { id, port });
            }
        }
    };
    std::thread::Builder::new().spawn(accept).map(drop)
}

fn connect(caller: &GuestCaller, to: SocketAddr) -> rustix::io::Result<OwnedFd> {
    let family = if to.is_ipv6() {
        AddressFamily::INET6
    } else {
        AddressFamily::INET
    };
    let socket = rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    rustix::net::sockopt::set_tcp_nodelay(&socket, true)?;
    connect_inet(caller, &caller.session.exits, &socket, to, family)?;
    Ok(socket)
}

/// No other socket of the host can be reached.
fn connect_to_session(caller: &GuestCaller, name: &str) -> rustix::io::Result<OwnedFd> {
    if !caller.session.job.sockets.iter().any(|own| own == name) {
        return Err(Errno::CONNREFUSED);
    }
    let network = &caller.gate().network;
    network
        .connect_socket(&caller.origin(), format!("@{name}").as_ref(), None, &|| {
            caller.is_waiting()
        })
        .map_err(refused)?;
    let connected = net::SocketAddr::from_abstract_name(name)
        .and_then(|address| UnixStream::connect_addr(&address));
    connected.map(Into::into).or(Err(Errno::CONNREFUSED))
}

fn reply_and_carry(stream: Stream, connected: rustix::io::Result<OwnedFd>) -> io::Result<()> {
    wire::send(
        stream.get_ref(),
        &connected
            .as_ref()
            .err()
            .map_or(0, |errno| errno.raw_os_error()),
    )?;
    carry(stream, connected?)
}

/// Both ways, until both have ended.
fn carry(mut from_guest: Stream, socket: OwnedFd) -> io::Result<()> {
    // Reading, writing and hanging up are the same calls for each kind of socket.
    let socket = UnixStream::from(socket);
    let to_guest = from_guest.get_ref().try_clone()?;
    std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, || {
            copy_stream(&socket, &to_guest);
            to_guest.shutdown(Shutdown::Write)
        })?;
        copy_stream(&mut from_guest, &socket);
        // So that the guest's next write fails, if it is the socket that has ended.
        let _ = to_guest.shutdown(Shutdown::Read);
        socket.shutdown(Shutdown::Write)
    })
}
