//! What happened to files: saved before each write, shown as diffs, and taken back.

mod by_path;
mod capture;
mod cursor;
pub mod diff;
pub mod fork;
pub mod git;
mod held;
mod in_use;
mod journal;
mod links;
mod listing;
mod locked;
mod net;
mod planned;
mod planner;
mod proposal;
mod recovery;
mod restore;
mod restorer;
pub mod scan;
mod sqlite;
mod tally;
mod text_merge;
mod tree;
pub mod undo;
mod version;
mod write_log;

pub use by_path::ByPath;
pub use capture::reader_of;
pub use in_use::{Holder, InUse};
pub use journal::{Journal, Keep, Record, SaveError};
pub use listing::Listing;
pub use net::{net, own_net};
pub use proposal::Conflict;
pub use recovery::{CrashReporter, RecoverySpec, recover, recover_all};
pub use write_log::Effect;
