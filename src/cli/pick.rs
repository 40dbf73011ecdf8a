//! Bare `chiton`: a choice of the installed agents, the demo and past sessions.

use super::{Which, demo, open_store, output, replay, run, sessions};
use crate::agents::KNOWN_AGENTS;
use crate::error::Result;
use crate::event::SessionId;
use crate::session::find_program;
use crate::ui::{self, menu};

const MAX_SESSIONS: usize = 200;

enum Choice {
    Agent(&'static str),
    Demo,
    Session(SessionId),
}

pub fn run() -> Result<u8> {
    let agents = KNOWN_AGENTS.into_iter().filter(|name| find_program(name.as_ref()).is_ok());
    let item = |section, label: String, value| menu::Item { section, label, value };
    let mut items: Vec<_> =
        agents.map(|name| item("Run an agent in this folder", name.into(), Choice::Agent(name))).collect();
    items.push(item(
        "Try chiton",
        "demo  a scripted agent in a scratch folder; needs no account".into(),
        Choice::Demo,
    ));
    let past = open_store()?.sessions()?.into_iter().take(MAX_SESSIONS);
    items.extend(
        past.map(|info| item("Replay a session", sessions::describe(&info), Choice::Session(info.id))),
    );
    if !ui::has_terminal() {
        let command = |item: &menu::Item<Choice>| match item.value {
            Choice::Session(_) => format!("chiton replay {}", item.label),
            _ => format!("chiton {}", item.label),
        };
        return output::lines(items.iter().map(command)).map(|()| 0);
    }
    match menu::choose(items)? {
        Some(Choice::Agent(name)) => run::run(run::Args::of(vec![name.into()])),
        Some(Choice::Demo) => demo::run(demo::Args::default()),
        Some(Choice::Session(id)) => replay::run(&Which { session: Some(id.0) }),
        None => Ok(0),
    }
}
