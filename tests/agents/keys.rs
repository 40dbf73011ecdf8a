//! Each agent trusts the session's CA, and reaches its model with a key that it never holds.

use serde_json::json;

use super::each::project;
use super::model::{Model, Step};
use super::{Agent, KEY};
use crate::harness::Authority;

fn over_tls(agent: Agent) {
    let mut world = project();
    let step = match agent {
        Agent::Aider => Step::Say("Nothing to do.".into()),
        _ => agent.shell("cat /proc/[0-9]*/environ > seen; env >> seen"),
    };
    let model = Model::start(Authority::of(&mut world).server("model.test"), vec![step]);
    agent.point_at("https://model.test", &mut world, json!({}));
    let resolve = format!("model.test={}", model.0.host()).leak();
    world
        .start(&agent.headless(&["--resolve", resolve]))
        .wait()
        .ok();

    let requests = model.0.requests();
    let turns: Vec<_> = requests
        .iter()
        .filter(|request| request.method == "POST")
        .collect();
    assert!(!turns.is_empty() && !world.events("credential").is_empty());
    for turn in turns {
        assert!(
            turn.headers.iter().any(|header| header.ends_with(KEY)),
            "{:?}",
            turn.headers
        );
    }
    if agent != Agent::Aider {
        let seen = world.read("seen");
        assert!(seen.contains("_stand_in_for_chiton") && !seen.contains(KEY));
    }
}

macro_rules! tests {
    ($($name:ident $agent:ident),*) => {$(
        #[test]
        #[ignore = "needs what .ci/isolated installs"]
        fn $name() {
            over_tls(Agent::$agent);
        }
    )*};
}

tests!(claude Claude, codex Codex, gemini Gemini, opencode Opencode, aider Aider);
