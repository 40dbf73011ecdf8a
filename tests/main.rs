//! End-to-end tests. Each runs the real binary as an ordinary user, and judges it from outside.

mod agents;
mod harness;

mod approvals;
mod demo;
mod profiles;
mod run;
mod screen;
mod timeline;
