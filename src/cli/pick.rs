//! Bare `chiton`: a choice of the installed agents, the demo and past sessions.

use super::{demo, open_store, output, replay, run, sessions};
use crate::agents::KNOWN_AGENTS;
use crate::error::Result;
use crate::event::SessionId;
use crate::policy::find_program;
use crate::ui::{self, menu};

enum Choice {
    Agent(&'static str),
    Demo,
    Session(SessionId),
}

pub fn run() -> Result<u8> {
    let agents = KNOWN_AGENTS
        .into_iter()
        .filter(|name| find_program(name.as_ref()).is_ok());
    let item = |section, label: String, value| menu::Item {
        section,
        label,
        value,
    };
    let mut items: Vec<_> = agents
        .map(|name| item("run", name.into(), Choice::Agent(name)))
        .collect();
    items.push(item(
        "try",
        "demo  a scripted agent in a scratch folder; needs no account".into(),
        Choice::Demo,
    ));
    let past = open_store()?.sessions()?.into_iter();
    items.extend(past.map(|info| {
        item(
            "replay",
            sessions::describe(&info),
            Choice::Session(info.id),
        )
    }));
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
        Some(Choice::Session(id)) => replay::play(Some(id)),
        None => Ok(0),
    }
}
