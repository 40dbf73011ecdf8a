//! How a client talks to a session: it sends commands, and subscribes to events and the session's status.
//!
//! The screen is a client in the session's own process (`link`). The other commands of chiton reach it over
//! a socket (`socket`).

mod handle;
mod link;
mod message;
mod socket;

pub use handle::Handle;
pub use link::{Connection, Link, Service, Subscription, Woken};
pub use message::{Command, Reply, RequestId, Status, Update};
pub use socket::{Remote, Server};
