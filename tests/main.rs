//! End-to-end tests. Each runs the real binary as an ordinary user, and judges it from outside.

mod agents;
mod harness;

mod approvals;
mod asks;
mod boundary;
mod calls;
mod demo;
mod desktop;
mod doctor;
mod everyday;
mod fidelity;
mod policy;
mod profiles;
mod rules;
mod run;
mod screen;
mod timeline;
mod tools;
