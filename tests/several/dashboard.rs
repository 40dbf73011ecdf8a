//! Bare `chiton`, and the asks that wait in other sessions.

use std::time::Duration;

use super::{SIZE, await_end, detached};
use crate::everyday::repository;
use crate::harness::{Script, Terminal, World};

fn row_shows(terminal: &mut Terminal, id: &str, text: &str) {
    let is_shown = |screen: &str| {
        screen
            .lines()
            .any(|row| row.contains('│') && row.contains(id) && row.contains(text))
    };
    terminal.until(&format!("{text} in the row of {id}"), is_shown);
}

fn select(terminal: &mut Terminal, id: &str) {
    terminal.press(&format!("/{id}")).press("\x1b[B");
    row_shows(terminal, id, "›");
}

#[test]
fn the_state_comes_from_asks_hooks_and_what_the_agent_reports() {
    let world = World::new();
    let report = |state: &str| format!(r"printf '\e]7501;state={state}:app=test\e\\'");
    let query = r"stty -icanon -echo; printf '\e]7501;?\e\\'; read -rn 10 reply; [[ $reply == *'7501;?'* ]]";
    let script = format!(
        "{query} && {}; read -r; {}; read -r; {}; read -r",
        report("working"),
        report("blocked"),
        report("done")
    );
    let reporting = detached(&world, &["--mode", "auto"], &script);
    let turns = Script::default()
        .pause("idle")
        .prompt("Tidy the shop.")
        .pause("thinking")
        .shell("read -r line")
        .stop()
        .pause("over");
    let hooked = world
        .start(&turns.argv(&world, &["--detach", "--mode", "auto"]))
        .wait()
        .ok()
        .out
        .trim()
        .to_owned();
    let mut board = world.terminal((160, 40), &["chiton"]);

    let mut agent = world.terminal(SIZE, &["chiton", "attach", &reporting]);
    for (shown, passed_on) in [
        ("working", "working"),
        ("waiting for you", "blocked"),
        ("idle", "idle"),
    ] {
        row_shows(&mut board, &reporting, shown);
        agent
            .is_sent(&format!("\x1b]7501;state={passed_on}"))
            .press("\r");
    }
    row_shows(&mut board, &reporting, "done");
    agent.is_sent("\x1b]7501;state=clear");

    let mut agent = world.terminal(SIZE, &["chiton", "attach", &hooked]);
    for (sign, shown) in [
        ("idle\u{20}", "idle"),
        ("thinking", "working"),
        ("#1", "Bash read -r"),
    ] {
        agent.shows(sign);
        row_shows(&mut board, &hooked, shown);
        agent.press("\r");
    }
    row_shows(&mut board, &hooked, "idle");
    select(&mut board, &hooked);
    board.shows("Tidy the shop.").press("f");
    row_shows(&mut board, &hooked, "frozen");
}

#[test]
fn an_ask_is_read_in_full_and_answered_and_its_session_attached() {
    let world = World::new();
    let lines: String = (1..=60).map(|n| format!("line {n}\n")).collect();
    let id = detached(
        &world,
        &[],
        &format!("sh -c 'touch made; : \"{lines}\"'; rm made; echo over; read -r"),
    );
    world.next_ask();
    let mut board = world.terminal((80, 24), &["chiton"]);
    board
        .shows("1 ask waiting")
        .shows("waiting for you")
        .asked("touch made");
    board
        .press("a>")
        .shows("line 60")
        .press("y")
        .asked("rm made")
        .shows("1 file")
        .press("rIt stays.\r")
        .drops("Approval needed");
    board
        .press("\r")
        .shows("over")
        .command("D")
        .shows("1 running")
        .press("d")
        .shows("made")
        .shows("Enter goes back")
        .press("\r");
    board.shows("1 running").press("q").exits(0);
    assert!(world.exists("made"));
    assert_eq!(world.denials()[0]["reason"], "It stays.");
    assert_eq!(super::session(&world, &id)["running"], true);
}

#[test]
fn the_status_line_counts_asks_elsewhere_and_a_key_goes_there_and_back() {
    let world = World::new();
    let mut terminal = world.terminal(
        SIZE,
        &["chiton", "bash", "-c", "echo mine; read -r; exit 4"],
    );
    terminal.shows("mine");
    let other = world.attended(&["--mode", "review"], "touch made; :");
    terminal
        .shows("1 ask elsewhere")
        .command("o")
        .asked("touch made")
        .press("y");
    other.wait().ok();
    terminal
        .press("q")
        .shows("mine")
        .shows("0 asks")
        .drops("elsewhere")
        .press("\r")
        .exits(4);
    assert!(world.exists("made"));
}

#[test]
fn forks_are_started_marked_merged_and_discarded() {
    let world = repository();
    world.write("../../bin/aider", "#!/bin/bash\necho $PWD >same\n");
    world.bare("chmod +x ../../bin/aider").ok();
    world.config("[[rule]]\npath = './**'\naction = 'allow'");
    let mut board = world.terminal((160, 40), &["chiton"]);
    board
        .shows("run     aider")
        .press("c")
        .shows("Start aider in the fork")
        .press("one\r")
        .shows("project:one");
    board
        .press("c")
        .shows("Start aider in the fork")
        .press("two\r")
        .shows("project:two ⚠")
        .shows("project:one ⚠")
        .shows("one also changed same");
    let forks = world.chiton(&["fork", "list", "--json"]).json();
    let ids = forks
        .iter()
        .map(|fork| fork["sessions"][0].as_str().unwrap());
    for id in ids {
        await_end(&world, id);
    }
    std::thread::sleep(Duration::from_millis(600));
    board
        .press("M")
        .shows("Merge fork two")
        .shows("Go ahead?")
        .press("y\r")
        .shows("Enter goes back")
        .press("\r")
        .shows("done, merged");
    assert!(world.read("same").contains("-two/"));
    board
        .press("jX")
        .shows("-one/project for good")
        .shows("Go ahead?")
        .press("y\r")
        .shows("Enter goes back")
        .press("\r")
        .shows("0 running")
        .drops("project:one");
    board
        .press("R")
        .shows("Space play")
        .press("q")
        .shows("0 running");
}
