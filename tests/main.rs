//! End-to-end tests. Each runs the real binary as an ordinary user, and judges it from outside.

mod agents;
mod harness;

mod approvals;
mod boundary;
mod demo;
mod doctor;
mod everyday;
mod fidelity;
mod profiles;
mod run;
mod screen;
mod timeline;
mod tools;
