//! The files that are guarded by what they say. What the user has had passes, and anything else asks.

pub mod by_content;
mod commits;
pub mod content;
pub mod removals;
