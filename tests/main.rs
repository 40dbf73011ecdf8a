//! End-to-end tests. Each runs the real binary as an ordinary user, and judges it from outside.

// A test may be one long table or story.
#![allow(clippy::too_many_lines)]
// The helpers of the supervised back end's tests are unused on macOS.
#![cfg_attr(
    not(target_os = "linux"),
    allow(dead_code, unused_imports, unused_macros)
)]

mod backends;
mod harness;

#[cfg(target_os = "linux")]
mod adapters;
#[cfg(target_os = "linux")]
mod agents;
#[cfg(target_os = "linux")]
mod approvals;
#[cfg(target_os = "linux")]
mod asks;
#[cfg(target_os = "linux")]
mod audit;
#[cfg(target_os = "linux")]
mod boundary;
#[cfg(target_os = "linux")]
mod budgets;
#[cfg(target_os = "linux")]
mod calls;
#[cfg(target_os = "linux")]
mod crashes;
#[cfg(target_os = "linux")]
mod demo;
#[cfg(target_os = "linux")]
mod desktop;
#[cfg(target_os = "linux")]
mod doctor;
#[cfg(target_os = "linux")]
mod everyday;
#[cfg(target_os = "linux")]
mod fidelity;
#[cfg(target_os = "linux")]
mod forks;
#[cfg(target_os = "linux")]
mod inherited;
mod layers;
#[cfg(target_os = "linux")]
mod layouts;
#[cfg(target_os = "linux")]
mod lineage;
#[cfg(target_os = "linux")]
mod manual;
#[cfg(target_os = "linux")]
mod mcp;
#[cfg(target_os = "linux")]
mod names;
#[cfg(target_os = "linux")]
mod network;
#[cfg(target_os = "linux")]
mod ownership;
mod policy;
mod profiles;
#[cfg(target_os = "linux")]
mod projects;
#[cfg(target_os = "linux")]
mod providers;
#[cfg(target_os = "linux")]
mod replay;
#[cfg(target_os = "linux")]
mod review;
#[cfg(target_os = "linux")]
mod rules;
#[cfg(target_os = "linux")]
mod run;
#[cfg(target_os = "linux")]
mod screen;
#[cfg(target_os = "linux")]
mod several;
#[cfg(target_os = "linux")]
mod steering;
#[cfg(target_os = "linux")]
mod store;
#[cfg(target_os = "linux")]
mod terminal;
#[cfg(target_os = "linux")]
mod timeline;
#[cfg(target_os = "linux")]
mod tools;
#[cfg(target_os = "linux")]
mod undo;
#[cfg(target_os = "linux")]
mod usage;
