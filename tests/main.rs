//! End-to-end tests. Each runs the real binary as an ordinary user, and judges it from outside.

mod agents;
mod harness;

mod approvals;
mod asks;
mod audit;
mod boundary;
mod budgets;
mod calls;
mod crashes;
mod demo;
mod desktop;
mod doctor;
mod everyday;
mod fidelity;
mod forks;
mod lineage;
mod mcp;
mod network;
mod policy;
mod profiles;
mod replay;
mod review;
mod rules;
mod run;
mod screen;
mod store;
mod terminal;
mod timeline;
mod tools;
mod undo;
