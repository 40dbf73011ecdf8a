//! How a client talks to a session: it sends commands, and subscribes to events and the session's status.
//!
//! Each screen is a client in the session's own process (`link`), and draws on a terminal that another process has
//! handed over (`attach`). The other commands of chiton reach the session over a socket (`socket`).

mod attach;
mod handle;
mod link;
mod message;
mod socket;

pub use attach::{Errand, Farewell, FromClient, Line, ToClient, Tty, Variables};
pub use handle::Handle;
pub use link::{Connection, Link, Service, Subscription, Woken};
pub use message::{Activity, Command, Overview, Reply, RequestId, Status, Update};
pub use socket::{Remote, Server};
