//! The half of the bridge that runs `runsc`. gVisor gets only pipes, as it mishandles terminals and files.

use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH};
use rustix::stdio::stdin;
use rustix::termios::{OptionalActions, tcgetattr, tcgetwinsize, tcsetattr};

use super::{CONTROL, Job, Word, join, pump};
use crate::error::{Context, Error, Result};
use crate::sandbox::SETUP_FAILED;
use crate::sandbox::unix::shell_status;

pub fn outside(runsc: &Path, folder: &Path) -> Result<u8> {
    let bridge = folder.join("bridge");
    let job = Job::read(&bridge)?;
    for port in job.ports {
        let listener = UnixListener::bind(bridge.join(port.to_string())).context(SETUP_FAILED)?;
        let forward = move |socket| {
            for (port, socket) in TcpStream::connect((Ipv4Addr::LOCALHOST, port))
                .into_iter()
                .zip([socket])
            {
                join(port, socket);
            }
        };
        std::thread::spawn(move || listener.incoming().flatten().for_each(forward));
    }
    let cooked = job
        .launch
        .terminal
        .map(|_| tcgetattr(stdin()))
        .transpose()
        .context(SETUP_FAILED)?;
    if let Some(mut modes) = cooked.clone() {
        modes.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &modes).context(SETUP_FAILED)?;
    }
    let restore = || {
        if let Some(modes) = &cooked {
            let _ = tcsetattr(stdin(), OptionalActions::Drain, modes);
        }
    };
    let control = UnixListener::bind(bridge.join(CONTROL)).context(SETUP_FAILED)?;
    let has_started = Arc::new(AtomicBool::new(false));
    let mut signals =
        signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH])
            .context(SETUP_FAILED)?;
    let started = has_started.clone();
    std::thread::spawn(move || {
        let (mut line, _) = control.accept()?;
        started.store(true, SeqCst);
        let word = |signal| match (signal, tcgetwinsize(stdin())) {
            (SIGWINCH, size) => size.map_or(
                Word::Size {
                    rows: 24,
                    columns: 80,
                },
                |size| Word::Size {
                    rows: size.ws_row,
                    columns: size.ws_col,
                },
            ),
            (signal, _) => Word::Signal(signal),
        };
        [SIGWINCH]
            .into_iter()
            .chain(signals.forever())
            .try_for_each(|signal| line.write_all(&serde_json::to_vec(&word(signal))?))
    });

    let mut command = Command::new(runsc);
    // With a cache it keeps closed files open for writing, and undo would take it for a live writer.
    command
        .args([
            "--dcache=0",
            "--rootless",
            "--network=none",
            "--host-uds=open",
            "--ignore-cgroups",
            "--root",
        ])
        .arg(folder.join("state"));
    command
        .args(["run", "--bundle"])
        .arg(folder)
        .arg(folder.file_name().unwrap_or_default());
    // Signals reach the agent by the control line alone.
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .context(SETUP_FAILED)?;
    let input = child.stdin.take();
    let output = child.stdout.take();
    let errors = child.stderr.take();
    std::thread::spawn(move || input.map(|input| pump(std::io::stdin(), input)));
    let status = std::thread::scope(|scope| {
        scope.spawn(|| output.map(|output| pump(output, std::io::stdout())));
        scope.spawn(|| errors.map(|errors| pump(errors, std::io::stderr())));
        child.wait()
    });
    restore();
    let status = shell_status(status.context("cannot wait for runsc")?);
    has_started.load(SeqCst).then_some(status).ok_or_else(|| {
        Error::new(format!("{SETUP_FAILED}: runsc did not start (status {status})"))
            .hint("it needs unprivileged user namespaces, which Docker and Ubuntu's AppArmor refuse; try `runsc --rootless do true`")
            .status(125)
    })
}
