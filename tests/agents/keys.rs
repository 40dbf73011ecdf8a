//! Each agent trusts the session's CA, and reaches its model with a key that it never holds.

use serde_json::json;

use super::each::project;
use super::model::{Model, Step};
use super::{Agent, KEY};
use crate::harness::{Authority, Request, Server, eventually};
use crate::network::aws;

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

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn claude_on_bedrock_is_signed_for_with_the_keys_of_a_profile() {
    const HOST: &str = "bedrock-runtime.eu-west-3.amazonaws.com";
    let mut world = project();
    let server = Server::secure(Authority::of(&mut world).server(HOST));
    let env = json!({"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "eu-west-3", "AWS_PROFILE": "work", "CLAUDE_CODE_MAX_RETRIES": "0"});
    world.write("~/.claude/settings.json", &json!({"env": env}).to_string());
    world.write(
        "~/.aws/credentials",
        &format!(
            "[work]\naws_access_key_id = {}\naws_secret_access_key = {}",
            aws::ID,
            aws::KEY
        ),
    );
    let resolve = format!("{HOST}={}", server.host()).leak();
    let _session = world.start(&Agent::Claude.headless(&["--resolve", resolve]));
    let is_turn = |request: &Request| request.path.ends_with("invoke-with-response-stream");
    let turn = eventually("a turn", || server.requests().into_iter().find(is_turn));
    assert!(aws::is_signed(&turn), "{} {:?}", turn.path, turn.headers);
    assert!(!turn.headers.concat().contains("stand_in") && world.events("ask").is_empty());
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
