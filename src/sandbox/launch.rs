//! What chiton and the keeper send each other over their channel, a unix socket pair.
//!
//! chiton sends one line of JSON with the [`Orders`], and then one byte for each signal to pass on.
//! The keeper's side sends [`CONFINED`] and a pid, then [`STOPPED`] at each stop. An error, as JSON,
//! can take the place of either, and is the last thing sent.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The hidden subcommand that runs the keeper.
pub const KEEPER_COMMAND: &str = "__keep";
/// Not "chiton", so that `killall -9 chiton` leaves the keeper alive to clean up.
pub const KEEPER_NAME: &str = "sandbox-keeper";
/// Comes before the command's pid. No JSON starts with it.
pub const CONFINED: u8 = 0;
/// Sent each time that the command stops. It is white space, so a later error still parses as JSON.
pub const STOPPED: u8 = b' ';

/// What to run.
#[derive(Clone, Serialize, Deserialize)]
pub struct Launch {
    pub program: OsString,
    pub argv: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    /// The PTY to run on. Without one, the command uses chiton's own standard streams.
    pub terminal: Option<PathBuf>,
    /// A folder to delete once nothing runs, even if chiton is gone by then.
    pub temp: PathBuf,
}

/// How the keeper's child confines itself before it executes the command.
#[derive(Serialize, Deserialize)]
pub enum Restriction {
    Supervised {
        /// The trees that the kernel lets it read without the supervisor.
        roots: Vec<OsString>,
        abi: u8,
        traps_walks: bool,
        moves_ports: bool,
    },
    Landlock {
        read: Vec<OsString>,
        write: Vec<OsString>,
        ports: Vec<u16>,
        abi: u8,
    },
    /// The command is a wrapper, such as `sandbox-exec`, that confines the agent itself.
    Delegated,
}

#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub launch: Launch,
    pub restriction: Restriction,
}

/// A folder for a back end's own files, out of the agent's reach. It is deleted along with `temp`.
pub fn private_folder(temp: &Path) -> PathBuf {
    temp.with_extension("private")
}
