//! The session's side of a virtual machine. Nothing that comes from the guest is trusted.
//!
//! `device` takes requests from the machine's queues, and `share` answers each: about files with the same
//! operations as the supervised back end, and about `streams` for the `helper`.

mod attributes;
mod caller;
mod device;
mod helper;
mod nodes;
mod ports;
mod session;
mod share;
mod streams;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use vhost::vhost_user::Listener;

use self::session::Session;
use self::share::Share;
use super::wire::{FILES_SOCKET, Job, Order};
use crate::error::{Context, Result};
use crate::gate::Gate;
use crate::process::guest;
use crate::sandbox::SETUP_FAILED;
use crate::sandbox::backend::Exits;
use crate::sandbox::launch::Launch;

pub struct Server {
    listener: Listener,
    folder: PathBuf,
}

impl Server {
    pub fn bind(folder: &Path) -> std::io::Result<Self> {
        let listener =
            Listener::new(folder.join(FILES_SOCKET), false).map_err(std::io::Error::other)?;
        Ok(Self {
            listener,
            folder: folder.into(),
        })
    }

    /// Serves in the background. Returns what closes all that was held for the guest.
    pub fn start(
        self,
        launch: Launch,
        gate: Arc<Gate>,
        exits: Exits,
        keeper: i32,
    ) -> Result<Box<dyn FnOnce() + Send>> {
        let size = launch.terminal.as_ref().and_then(|device| {
            let terminal =
                rustix::fs::open(device, OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty()).ok()?;
            rustix::termios::tcgetwinsize(terminal).ok()
        });
        let job = Job {
            launch,
            size: size.map_or((24, 80), |size| (size.ws_row, size.ws_col)),
            cwd: std::env::current_dir().context(SETUP_FAILED)?.into(),
            user: rustix::process::geteuid().as_raw(),
            group: rustix::process::getegid().as_raw(),
            groups: rustix::process::getgroups()
                .context(SETUP_FAILED)?
                .iter()
                .map(|group| group.as_raw())
                .collect(),
            // The guest's kernel applies it.
            umask: rustix::process::umask(Mode::empty()).as_raw_mode(),
            hostname: rustix::system::uname().nodename().to_bytes().into(),
            now: jiff::Timestamp::UNIX_EPOCH,
            sockets: exits.session_sockets.clone(),
        };
        let session = Arc::new(Session::new(gate, exits, job, self.folder).context(SETUP_FAILED)?);
        let for_signals = session.clone();
        guest::begin(keeper, move |pid, signal| {
            let session = for_signals.clone();
            // A frozen machine answers only once it runs again.
            std::thread::spawn(move || {
                session.order(&Order::Signal {
                    pid,
                    signal: signal.as_raw(),
                })
            });
        });
        let share = Arc::new(Share::new(session).context(SETUP_FAILED)?);
        device::serve(self.listener, share.clone()).context(SETUP_FAILED)?;
        Ok(Box::new(move || share.close()))
    }
}
