//! People's projects work as they are, and what the guards are for is still stopped.

mod alarms;
mod caches;
mod environment;
mod git_config;
mod guarded;
mod kernel;
mod monorepos;
mod reports;
mod toolchains;
