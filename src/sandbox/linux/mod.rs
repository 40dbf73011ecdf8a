//! The two back ends that are built on Landlock and seccomp.
//!
//! In `supervised`, Landlock lets the agent read a few trees and write nothing. A seccomp filter traps
//! its other calls, and the supervisor performs those that the gate allows. In `static`, Landlock and
//! a filter without traps do everything.

mod address;
mod backends;
mod cache_links;
mod caller;
mod datagrams;
mod descriptors;
mod dispatch;
mod divert;
mod draft_numbers;
mod drafts;
mod entries;
mod exec;
mod fast_path;
mod filter;
mod git_pointers;
mod ipc;
mod kernel;
mod landlock_rules;
mod metadata;
mod metadata_calls;
mod object;
mod open;
mod openat2;
mod own_files;
mod processes;
mod rename;
mod request;
mod resolve;
mod restrict;
mod sockets;
mod streams;
mod supervisor;
mod sys;
mod task;
mod tcp_ports;
mod tracee;
mod trapped_caller;
mod udp_ports;
pub mod vm;
mod workers;

pub use backends::{Landlock, Supervised};
pub use kernel::protection;
pub use restrict::{restrict, shed_capabilities};

use crate::os::Probe;

/// Asks the kernel, by way of file leases, who else has a file open.
pub const PROBE: Probe = Probe {
    writers: sys::writers,
    is_alone: sys::is_open_only_here,
};
