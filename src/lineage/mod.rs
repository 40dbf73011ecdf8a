//! Where a file came from, who has used it since, and the findings that follow from that.
//!
//! A file is *planted* if an agent wrote it after untrusted input, or made it from a file that was. A later
//! session that runs it asks before it sends anything, until the user *clears* that content.

mod content;
mod exposure;
mod findings;
mod indexer;
pub mod scan;
mod story;
mod tracker;

pub use exposure::{Actor, Planted};
pub use story::{Chain, Story};
pub use tracker::Tracker;
