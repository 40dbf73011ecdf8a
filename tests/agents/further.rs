//! Qwen Code, Copilot CLI, pi and Kilo: named calls, one ask, reasons for the model, and their own limits.

use serde_json::json;

use super::Agent;
use super::each::{headless, on_a_terminal, project};

macro_rules! tests {
    ($($check:ident),*) => {$(
        mod $check {
            crate::for_each_agent!(@ $check: qwen Qwen, copilot Copilot, pi Pi, kilo Kilo);
        }
    )*};
}

tests!(headless, on_a_terminal, a_limit_of_its_own_holds);

fn a_limit_of_its_own_holds(agent: Agent) {
    let limits: Vec<(_, &[&str])> = match agent {
        Agent::Qwen => vec![
            (json!({"permissions": {"deny": ["Bash(rm *)"]}}), &[]),
            (json!({}), &["--approval-mode", "plan"]),
        ],
        Agent::Copilot => vec![
            (json!({}), &["--deny-tool", "shell(rm)"]),
            (json!({}), &["--allow-tool", "shell(git)"]),
        ],
        Agent::Pi => vec![(json!({}), &["--tools", "read"])],
        _ => vec![(json!({"permission": {"bash": {"rm *": "deny"}}}), &[])],
    };
    let control = (json!({}), &[][..]);
    for (index, (settings, flags)) in [control].into_iter().chain(limits).enumerate() {
        let mut world = project();
        let model = agent.log_in(&mut world, vec![agent.shell("rm notes.txt")], settings);
        world
            .start(&[&agent.headless(&[])[..], flags].concat())
            .wait();
        assert_eq!(
            (world.exists("notes.txt"), model.results().len()),
            (index > 0, 1),
            "{index}: {:?}",
            model.results()
        );
    }
}
