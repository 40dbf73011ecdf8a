//! Detaching, attaching, and a terminal that hangs up.

use std::time::Duration;

use rustix::process::Signal;

use super::{SIZE, await_end, detached, session};
use crate::harness::{Terminal, World, eventually};

/// It writes its pid, and then keeps a file growing.
const TICKER: &str = "echo $$ >pid; echo ready; while :; do echo >>ticks; read -rt 0.02 <> <(:); done & read -r; exit 7";

fn ticking(world: &World) -> (Terminal, String) {
    let mut terminal = world.terminal(SIZE, &["chiton", "--mode", "auto", "bash", "-c", TICKER]);
    terminal.shows("ready");
    eventually("a tick", || world.exists("ticks").then_some(()));
    (
        terminal,
        world.events("start")[0]["session"].as_str().unwrap().into(),
    )
}

fn await_tick(world: &World) {
    let before = world.read("ticks");
    eventually("a tick", || (world.read("ticks") != before).then_some(()));
}

fn await_freeze(world: &World) {
    eventually("the freeze", || {
        let last = world.events("control").pop()?;
        (last["order"] == "freeze").then_some(())
    });
    std::thread::sleep(Duration::from_millis(100));
    let before = world.read("ticks");
    std::thread::sleep(Duration::from_millis(300));
    assert_eq!(world.read("ticks"), before);
}

fn await_no_agent(world: &World) {
    let folder = format!("/proc/{}", world.read("pid").trim());
    eventually("the agent to end", || {
        (!world.exists(&folder)).then_some(())
    });
}

#[test]
fn the_screen_its_scrollback_its_panes_and_its_ask_come_back_at_any_size() {
    let world = World::new();
    let script = "printf 'line %s\\n' {1..200}; touch made; read -r; echo size $(stty size); read -r; exit 5";
    let mut first = world.terminal(SIZE, &["chiton", "bash", "-c", script]);
    first
        .asked("$ touch made")
        .command("s")
        .command("d")
        .shows("Esc back");
    std::thread::sleep(Duration::from_millis(300));
    let before = first.screen();
    first.command("D").shows("chiton attach").exits(0);

    let mut same = world.terminal(SIZE, &["chiton", "attach"]);
    same.until("the same screen", |screen| screen == before)
        .command("D")
        .exits(0);

    let mut smaller = world.terminal((80, 24), &["chiton", "attach"]);
    smaller
        .asked("$ touch made")
        .escape()
        .command("[")
        .press("<")
        .shows("line 1\n")
        .press("q");
    smaller
        .command("y")
        .drops("Approval needed")
        .press("\r")
        .shows(" 80\n")
        .press("\r")
        .shows("next: chiton log")
        .exits(5);
    assert!(world.exists("made"));
}

#[test]
fn a_session_starts_with_no_client_and_the_first_of_two_answers_wins() {
    let world = World::new();
    let id = detached(
        &world,
        &[],
        "touch one; touch two; echo over; read -r; exit 3",
    );
    assert_eq!(session(&world, &id)["running"], true);
    world.chiton(&["attach"]).exits(1).says("needs a terminal");
    let [mut left, mut right] =
        [SIZE, (100, 30)].map(|size| world.terminal(size, &["chiton", "attach", &id]));
    left.asked("touch one");
    right.asked("touch one").command("y");
    left.asked("touch two").command("n").shows("over");
    right
        .shows("over")
        .command("y")
        .shows("No ask is waiting")
        .press("\r")
        .exits(3);
    left.exits(3);
    assert_eq!((world.exists("one"), world.exists("two")), (true, false));
    world
        .chiton(&["attach", &id])
        .exits(1)
        .says("is not running");
    world
        .chiton(&["attach"])
        .exits(1)
        .says("no session is running");
}

#[test]
fn what_cannot_start_or_has_no_screen_says_so() {
    let world = World::new();
    let failed = world
        .chiton(&["run", "--detach", "no-such-agent"])
        .exits(127)
        .says("no-such-agent");
    assert_eq!(failed.out, "");
    world
        .chiton(&["run", "--detach", "--headless", "true"])
        .exits(125);
    let _headless = world.attended(&["--mode", "review"], "touch a; :");
    world.next_ask();
    world
        .terminal(SIZE, &["chiton", "attach"])
        .shows("is headless")
        .exits(1);
}

#[test]
fn a_hang_up_freezes_it_until_the_next_terminal_comes() {
    let world = World::new();
    let (mut terminal, _) = ticking(&world);
    terminal.signal(Signal::HUP).exits(129);
    await_freeze(&world);
    let mut again = world.terminal(SIZE, &["chiton", "attach"]);
    again.shows("ready");
    await_tick(&world);

    // It is still watched while one of two terminals is left.
    let mut other = world.terminal(SIZE, &["chiton", "attach"]);
    other.shows("ready");
    again.signal(Signal::TERM).exits(143);
    await_tick(&world);
    other.signal(Signal::KILL);
    await_freeze(&world);
    world
        .terminal(SIZE, &["chiton", "attach"])
        .shows("ready")
        .press("\r")
        .exits(7);
    assert_eq!(world.events("control").len(), 4);
}

#[test]
fn a_hang_up_may_also_let_it_go_on_or_end_it() {
    let world = World::new();
    world.config("[ui]\non_hangup = 'continue'");
    let (mut terminal, _) = ticking(&world);
    terminal.signal(Signal::HUP).exits(129);
    std::thread::sleep(Duration::from_millis(200));
    await_tick(&world);

    let world = World::new();
    world.config("[ui]\non_hangup = 'end'");
    let (mut terminal, id) = ticking(&world);
    terminal.signal(Signal::HUP).exits(129);
    assert_eq!(await_end(&world, &id), 129);
}

#[test]
#[cfg(debug_assertions)]
fn a_frozen_session_that_nobody_comes_back_to_ends() {
    let mut world = World::new();
    world.set("CHITON_TEST_FROZEN_SECONDS", "1");
    let (mut terminal, id) = ticking(&world);
    terminal.signal(Signal::HUP).exits(129);
    assert_eq!(await_end(&world, &id), 137);
    await_no_agent(&world);
}

#[test]
fn killing_the_launching_command_or_the_session_leaves_no_process() {
    let world = World::new();
    let (mut terminal, id) = ticking(&world);
    terminal.signal(Signal::KILL);
    await_end(&world, &id);
    await_no_agent(&world);

    let world = World::new();
    let (mut terminal, _) = ticking(&world);
    let mut other = world.terminal(SIZE, &["chiton", "attach"]);
    other.shows("ready");
    world
        .bare(&format!(
            "kill -9 $(ps -o pid= --ppid {})",
            terminal.pid().as_raw_pid()
        ))
        .ok();
    terminal.exits(137);
    other.shows("has died").exits(1);
    assert_eq!(
        terminal.mode(),
        alacritty_terminal::term::TermMode::default()
    );
    await_no_agent(&world);
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert!(!world.exists("ticks"));
}

#[test]
fn clients_that_are_killed_at_any_moment_cost_nothing() {
    let world = World::new();
    let script =
        "for n in {1..60}; do echo $n >>count; echo step $n; sleep 0.02; done; echo over; read -r";
    let id = detached(&world, &["--mode", "auto"], script);
    for round in 0..24_u64 {
        let mut client = world.terminal((60 + 7 * round as u16, 30), &["chiton", "attach", &id]);
        std::thread::sleep(Duration::from_millis(round * 37 % 150));
        client.signal([Signal::KILL, Signal::HUP, Signal::TERM][round as usize % 3]);
    }
    world
        .terminal(SIZE, &["chiton", "attach", &id])
        .shows("step 60")
        .shows("over")
        .press("\r")
        .exits(0);
    assert_eq!(world.read("count").lines().count(), 60);
    world.chiton(&["verify"]).ok().prints("intact");
}

#[test]
fn nothing_inside_can_attach() {
    let world = World::new();
    let id = detached(&world, &["--mode", "auto"], "echo private; read -r");
    let socket = format!("~/.local/share/chiton/run/{id}.sock");
    let knock = format!("curl -sm 1 --unix-socket {socket} http://x; echo curl $?");
    assert!(!world.bare(&knock).out.contains("curl 7"));
    let script = format!("chiton attach {id}; echo attach $?; {knock}; read -r");
    let mut terminal = world.terminal(SIZE, &["chiton", "--mode", "auto", "bash", "-c", &script]);
    assert!(
        !terminal
            .shows("attach 1")
            .shows("curl 7")
            .screen()
            .contains("private")
    );
}

#[test]
fn the_socket_of_a_program_that_chiton_runs_under_is_denied_whatever_it_is_called() {
    let world = World::new();
    world.config("[network]\nsockets = ['~/*.sock']");
    let fetch = "curl -s --unix-socket ~/typist.sock http://x; echo status $?";
    let socket = world.path("~/typist.sock");
    let under = |command: &[&str]| {
        world.start(&[&["serve", socket.to_str().unwrap(), "typed"], command].concat())
    };
    under(&["chiton", "run", "bash", "-c", fetch])
        .wait()
        .prints("status 7")
        .says("could answer asks");

    std::fs::remove_file(&socket).unwrap();
    let beside = under(&[]);
    eventually("the socket", || socket.exists().then_some(()));
    world.inside(fetch).prints("typed");
    drop(beside);

    std::fs::remove_file(&socket).unwrap();
    let id = detached(
        &world,
        &["--mode", "auto"],
        &format!("echo ready; read -r; {fetch}; read -r"),
    );
    let client = [
        "serve",
        socket.to_str().unwrap(),
        "typed",
        "chiton",
        "attach",
        &id,
    ];
    world
        .terminal(SIZE, &client)
        .shows("ready")
        .press("\r")
        .shows("status 7");
}
