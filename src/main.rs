//! chiton: a terminal shell around coding agents. `docs/architecture.md` is the map.

// What only the supervised back end calls is unused elsewhere. Linux checks for dead code.
#![cfg_attr(not(target_os = "linux"), allow(dead_code, unused_imports))]

mod agents;
mod approvals;
mod calls;
mod changes;
mod cli;
mod desktop;
mod error;
mod event;
mod gate;
mod lineage;
mod network;
mod os;
mod policy;
mod process;
mod progress;
mod protocol;
mod review;
mod sandbox;
mod seen;
mod session;
mod sync;
mod terminal;
#[cfg(test)]
mod testing;
mod timeline;
mod ui;
mod wakeup;

fn main() -> std::process::ExitCode {
    // A session with a dead thread cannot be trusted, so any panic ends it. The keeper then ends the agent.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        ui::restore_terminal();
        log::debug!("{panic}");
        report(panic);
        std::process::exit(101);
    }));
    sandbox::keep_to_built_in_lookups();
    cli::main().into()
}
