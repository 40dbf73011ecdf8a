//! Trials, turns, comments and resumed conversations, with each agent that has hooks.

use serde_json::json;

use super::Agent;
use super::each::project;
use super::model::{LAST_WORDS, Model, Step};

crate::for_each_agent!(
    the_model_hears_comments_and_why_a_trial_was_taken_back,
    a_resumed_conversation_is_known
);

/// How many tool results the first request had that holds `text`.
fn heard_after(model: &Model, text: &str) -> Option<usize> {
    let requests = model.0.requests();
    let first = requests
        .iter()
        .find(|request| request.body.contains(text))?;
    Some(super::model::tool_results(&serde_json::from_str(&first.body).ok()?).len())
}

fn the_model_hears_comments_and_why_a_trial_was_taken_back(agent: Agent) {
    let mut world = project();
    world
        .chiton(&["comment", "notes.txt:1", "Mind these."])
        .ok();
    let steps = vec![
        agent.shell("rm notes.txt"),
        agent.shell("touch half; no-such-program"),
        agent.create(&world, "tried.txt", "x"),
        agent.shell("touch a"),
        agent.create(&world, "b", "x"),
    ];
    let model = agent.log_in(&mut world, steps, json!({}));
    let session = world.start(&agent.headless(&["--mode", "review", "--ask-timeout", "600"]));
    let reasons = [
        ("rm notes", "They are mine."),
        ("half", "It is broken."),
        ("tried.txt", "Not that file."),
    ];
    for (about, reason) in reasons {
        world.answer(about, &["approve", "--try"]);
        world.answer("on trial", &["deny", "--reason", reason]);
    }
    world.answer("touch a", &["approve", "--for", "turn"]);
    session.wait().ok().prints(LAST_WORDS);
    assert_eq!(world.bare("ls").out, "a\nb\nnotes.txt\n");
    let heard = reasons.map(|(_, reason)| heard_after(&model, reason));
    assert_eq!(heard, [Some(1), Some(2), Some(3)]);
    assert_eq!(heard_after(&model, r"notes.txt:1\n"), Some(0));
    assert_eq!(heard_after(&model, r"the only copy\nMind these."), Some(0));
    assert_eq!(
        (world.events("turn").len(), world.events("turn_end").len()),
        (1, 1)
    );
    assert!(
        world
            .events("call_end")
            .iter()
            .any(|end| end["status"] == 127)
    );
}

fn a_resumed_conversation_is_known(agent: Agent) {
    let mut world = project();
    let _model = agent.log_in(&mut world, vec![agent.shell("touch a")], json!({}));
    world.start(&agent.headless(&[])).wait().ok();
    let first = world.chiton(&["sessions", "--json"]).json()[0]["id"].clone();
    let again: &[_] = match agent {
        Agent::Claude => &["claude", "--continue", "-p", "More."],
        Agent::Codex => &[
            "codex",
            "exec",
            "--skip-git-repo-check",
            "resume",
            "--last",
            "More.",
        ],
        Agent::Gemini => &["gemini", "--resume", "latest", "-p", "More."],
        _ => &["opencode", "run", "--continue", "More."],
    };
    world.chiton(again).ok();
    assert_eq!(world.events("continues")[0]["sessions"], json!([first]));
    if agent == Agent::Claude {
        // Claude Code's own list leaves out the conversations of `-p`.
        let saved = world.bare("basename -s .jsonl ~/.claude/projects/*/*.jsonl");
        let conversation = saved.out.trim().to_string();
        let mut terminal =
            world.terminal((200, 50), &["chiton", "claude", "--resume", &conversation]);
        terminal
            .shows("#1 Bash touch a")
            .command("u")
            .shows("delete   a")
            .press("y")
            .shows("↶ #1");
        assert!(!world.exists("a"));
    }
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn a_background_sub_agent_is_named_and_begins_no_turn() {
    let mut world = project();
    let task = json!({"description": "A task", "subagent_type": "general-purpose", "run_in_background": true, "prompt": "SUBTASK touch late END"});
    let model = Agent::Claude.log_in(&mut world, vec![Step::call("Agent", task)], json!({}));
    let mut terminal = world.terminal((200, 50), Agent::Claude.on_screen());
    terminal
        .shows(LAST_WORDS)
        .asked("claude (sub-agent general-purpose) wants")
        .command("y");
    crate::harness::eventually("the notification", || heard_after(&model, "<task-id>"));
    terminal
        .shows("Turn 1 is over")
        .shows("1 file changed: late");
    assert_eq!(world.events("turn").len(), 1);
}
