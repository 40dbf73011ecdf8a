//! The guards on reading and changing files.

pub mod classifier;
pub mod copies;
pub mod folder_moves;
pub mod guarded;
pub mod intent;
pub mod reads;
pub mod secrets;
pub mod temp;
pub mod tree_lock;
pub mod writes;
