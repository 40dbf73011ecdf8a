//! The guard on connections, and what it knows of the session's servers and open connections.

pub mod flows;
pub mod guard;
pub mod names;
pub mod peers;
pub mod ports;
pub mod sends;
pub mod servers;
