//! The screen and the log say what really happened, and have the room to.

use serde_json::json;

use super::{AUTO, REVIEW, project};
use crate::harness::{Script, Server};

#[test]
fn a_call_ends_as_its_command_did_whatever_the_agent_reports() {
    let world = project();
    let script = Script::default()
        .shell("no-such-program")
        .shell("kill -9 $$")
        .background("touch a; sleep 600", "a");
    let mut terminal = world.terminal(
        (120, 35),
        &script.shell("true").pause("idle").argv(&world, AUTO),
    );
    terminal
        .shows("idle")
        .shows("✓ #4")
        .shows("exit 127")
        .shows("killed")
        .shows("▸ #3")
        .press("\r")
        .exits(0);
    let log = world
        .chiton(&["log"])
        .prints("no-such-program  [failed (exit 127)]");
    log.prints("kill -9 $$  [killed]")
        .prints("sleep 600  [killed]")
        .prints("true  [done]");
    assert_eq!(world.events("call_end")[0]["failed"], true);
    world.inside("exec sh -c 'echo x >f; exit 3'").exits(3);
    world.chiton(&["log"]).prints("[failed (exit 3)]");
}

#[test]
fn a_host_that_was_not_reached_is_not_called_reached() {
    let world = project();
    let closed = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let host = format!("a-rather-long-name.internal.example.test:{closed}");
    let flags = [
        "--mode",
        "auto",
        "--allow-host",
        &host,
        "--resolve",
        "a-rather-long-name.internal.example.test=127.0.0.1",
    ];
    let script = Script::default()
        .shell(&format!("curl -s https://{host}/"))
        .pause("idle");
    let mut terminal = world.terminal((120, 35), &script.argv(&world, &flags));
    terminal
        .shows(&format!(".test:{closed} failed ×1"))
        .shows("idle")
        .press("\r")
        .shows("reached no host")
        .exits(0);
    world
        .chiton(&["log"])
        .prints(&format!("could not reach {host}"));
}

#[test]
fn the_agents_own_traffic_is_one_line_until_it_is_opened() {
    let world = project();
    let [own, wanted] = [Server::start(), Server::start()];
    let hosts = [own.host(), wanted.host()];
    let script = Script::default().raw(&format!("exec 3<>/dev/tcp/{}", hosts[0].replace(':', "/")));
    let script = script
        .shell(&format!("curl -so /dev/null {}", wanted.url("/")))
        .pause("idle");
    let argv = script.argv(
        &world,
        &[
            "--mode",
            "auto",
            "--allow-host",
            &hosts[0],
            "--allow-host",
            &hosts[1],
        ],
    );
    let mut terminal = world.terminal((200, 50), &argv);
    terminal
        .shows(&format!("✓ {}", hosts[1]))
        .shows("▸ the agent's own: 1 host")
        .drops(&format!("✓ {}", hosts[0]));
    terminal
        .click("the agent's own")
        .press("\r")
        .shows(&format!("✓ {}", hosts[0]));
}

#[test]
fn a_wide_ask_gets_the_whole_width_and_a_long_path_keeps_its_name() {
    let world = project();
    let line = "export const greeting = (name) => `Hello, ${name}, and welcome to this rather long line`;\n";
    let file = "src/components/forms/fields/inputs/DatePicker.tsx";
    world.write(file, "");
    let script = Script::default().write(file, &line.repeat(3)).pause("idle");
    let mut terminal = world.terminal((120, 35), &script.argv(&world, REVIEW));
    terminal
        .asked(line.trim_end())
        .command("y")
        .shows("idle")
        .shows("Write …")
        .shows("/DatePicker.tsx +3");
}

#[test]
fn why_knows_of_chitons_own_undo() {
    let world = project();
    world.inside("echo more >>notes.txt").ok();
    world.chiton(&["undo", "--yes"]).ok();
    world
        .chiton(&["why", "notes.txt"])
        .says("what an undo of session")
        .lacks("yours");
    world.write("notes.txt", "rewritten");
    world.chiton(&["why", "notes.txt"]).says("it is yours");
}

#[test]
fn arguments_are_not_taken_for_paths() {
    let world = project();
    world.write("~/real", "");
    let command = r#"tool daemon run 200 50 '{"a": "b/c"}' real ./made"#;
    let call = json!({"tool_name": "Bash", "tool_input": {"command": command}, "cwd": world.home});
    let _session = world.start(&Script::default().call(call, ":").argv(&world, REVIEW));
    let reason = world.next_ask()["reason"].to_string();
    assert!(
        reason.contains("also opens ~/real, ~/made to it"),
        "{reason}"
    );
}

#[test]
fn deletions_binary_files_and_unversioned_ones_are_told_in_few_words() {
    let world = project();
    world.inside(r"rm notes.txt; printf 'x\1\234\3' >packed; mkdir -p target/debug; touch target/debug/{a..m}").ok();
    world
        .chiton(&["log"])
        .prints("deleted notes.txt")
        .lacks("(deleted)");
    world
        .chiton(&["diff", "--stat"])
        .prints("packed  new, binary, 4 B");
    let preview = world
        .chiton(&["undo", "--to", "0", "--dry-run"])
        .prints("13 paths in target/debug stay as they are");
    assert!(preview.out.matches("note:").count() <= 2, "{preview}");
}

#[test]
fn a_key_of_the_users_own_wins_over_a_newer_default() {
    let world = project();
    world.config("[ui.keys]\ntimeline = 'T'\nnext = 'space'");
    let mut terminal = world.terminal(
        (80, 24),
        &Script::default().pause("idle").argv(&world, AUTO),
    );
    terminal.shows("idle").command("T").shows("▸ Timeline");
}
