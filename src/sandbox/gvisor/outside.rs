//! The outer half of the bridge, which runs `runsc`. gVisor gets only pipes, as it mishandles terminals
//! and files.

use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::stdio::stdin;
use rustix::termios::{OptionalActions, tcsetattr};

use super::{CONTROL_SOCKET, Job};
use crate::error::{Context, Error, Result};
use crate::sandbox::SETUP_FAILED;
use crate::sandbox::bridge::{catch_signals, copy_stream, enter_raw_mode, relay, send_controls};
use crate::sandbox::unix::shell_status;

pub fn outside(runsc: &Path, folder: &Path) -> Result<u8> {
    let bridge = folder.join("bridge");
    let job = Job::read(&bridge)?;
    for port in job.ports {
        forward_to_host(&bridge, port)?;
    }
    let saved_modes = match job.launch.terminal {
        Some(_) => Some(enter_raw_mode().context(SETUP_FAILED)?),
        None => None,
    };
    let has_started = forward_signals(&bridge)?;
    let child = runsc_command(runsc, folder).spawn().context(SETUP_FAILED)?;
    let status = relay_streams(child);
    if let Some(modes) = &saved_modes {
        let _ = tcsetattr(stdin(), OptionalActions::Drain, modes);
    }
    let status = shell_status(status.context("cannot wait for runsc")?);
    if !has_started.load(SeqCst) {
        let hint = "it needs unprivileged user namespaces, which Docker and Ubuntu's AppArmor refuse; \
            try `runsc --rootless do true`";
        return Err(Error::new(format!(
            "{SETUP_FAILED}: runsc did not start (status {status})"
        ))
        .hint(hint)
        .status(125));
    }
    Ok(status)
}

/// Offers one of chiton's loopback ports as a unix socket in the bridge folder.
fn forward_to_host(bridge: &Path, port: u16) -> Result<()> {
    let listener = UnixListener::bind(bridge.join(port.to_string())).context(SETUP_FAILED)?;
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            if let Ok(stream) = TcpStream::connect((Ipv4Addr::LOCALHOST, port)) {
                relay(stream, socket);
            }
        }
    });
    Ok(())
}

/// Sends the inner half the terminal's size, and then each signal. The flag is set once it has connected.
fn forward_signals(bridge: &Path) -> Result<Arc<AtomicBool>> {
    let listener = UnixListener::bind(bridge.join(CONTROL_SOCKET)).context(SETUP_FAILED)?;
    let signals = catch_signals().context(SETUP_FAILED)?;
    let has_connected = Arc::new(AtomicBool::new(false));
    let flag = has_connected.clone();
    std::thread::spawn(move || -> std::io::Result<()> {
        let (socket, _) = listener.accept()?;
        flag.store(true, SeqCst);
        send_controls(signals, socket)
    });
    Ok(has_connected)
}

fn runsc_command(runsc: &Path, folder: &Path) -> Command {
    let mut command = Command::new(runsc);
    // With a cache it keeps closed files open for writing, and undo would take it for a live writer.
    command.arg("--dcache=0");
    command.args([
        "--rootless",
        "--network=none",
        "--host-uds=open",
        "--ignore-cgroups",
    ]);
    command.arg("--root").arg(folder.join("state"));
    command.args(["run", "--bundle"]).arg(folder);
    // The container's id.
    command.arg(folder.file_name().unwrap_or_default());
    // So that signals reach the agent only by the control socket.
    command.process_group(0);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

/// Copies the standard streams to and from `runsc`, until it has ended and its output is drained.
fn relay_streams(mut child: Child) -> std::io::Result<ExitStatus> {
    if let Some(input) = child.stdin.take() {
        std::thread::spawn(move || copy_stream(std::io::stdin(), input));
    }
    std::thread::scope(|scope| {
        if let Some(output) = child.stdout.take() {
            scope.spawn(|| copy_stream(output, std::io::stdout()));
        }
        if let Some(errors) = child.stderr.take() {
            scope.spawn(|| copy_stream(errors, std::io::stderr()));
        }
        child.wait()
    })
}
