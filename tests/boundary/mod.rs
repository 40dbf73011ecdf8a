//! What the sandbox must stop. Each attempt is also made bare, to show that it would have worked.

mod guarded;
mod processes;
mod races;
mod reads;
mod sockets;
mod writes;
