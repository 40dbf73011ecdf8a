//! Holds new content for a guarded file until it is decided, and puts back one that was deleted.
//!
//! A program writes such a file into a *draft*, which has no name until its content has passed. It deletes
//! one freely, and the ask comes if its call leaves it so.

pub mod install;
pub mod open;
pub mod settle;
