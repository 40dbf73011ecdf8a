//! Where a file came from, who has used it since, and the findings that follow from that.

mod content;
mod findings;
mod readers;
mod recorder;
pub mod scan;
mod story;
mod tracker;

pub use readers::{Reader, runs_its_input};
pub use story::{Chain, Story};
pub use tracker::{Actor, Planted, Tracker};
