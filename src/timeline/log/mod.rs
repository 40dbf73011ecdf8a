//! A session's log: the append-only file that takes each record before its effect goes ahead.
//!
//! The agent waits only for that append. `index` moves the events on to the database. The log is a series of
//! segments, `run/recovery/SESSION.N.log`, and each is deleted once it is indexed.

mod index;
mod record;
mod segments;
mod writer;

pub use index::Recovered;
pub use record::{Beginning, EventText, Record};
pub use segments::{Segments, UnderWay};
pub use writer::Log;
