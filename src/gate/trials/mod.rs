//! A call that runs on trial: with all that undo cannot reverse still held, and then kept or taken back.
//!
//! The guards do the holding. Here it is decided when the run is over, and what comes of it.

mod report;
mod verdict;

pub use verdict::Trials;
