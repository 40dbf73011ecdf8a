//! The live screen, on a PTY.

use alacritty_terminal::term::TermMode;
use alacritty_terminal::term::cell::Flags;
use alacritty_terminal::vte::ansi::{Color, Rgb};

use crate::harness::{PREFIX, Server, Terminal, World, eventually};

pub const SMALL: (u16, u16) = (80, 24);
pub const LARGE: (u16, u16) = (200, 50);

pub fn shell(world: &World, size: (u16, u16), flags: &[&str]) -> Terminal {
    let mut terminal = world.terminal(
        size,
        &[&["chiton"], flags, &["--", "bash", "--norc"]].concat(),
    );
    terminal.shows("bash-");
    terminal
}

#[test]
fn typing_colour_resize_and_ctrl_c_work() {
    let world = World::new();
    let mut terminal = shell(&world, SMALL, &[]);
    terminal.shows("base · review · supervised · 0 asks");
    let cell = terminal
        .press("printf '\\e[1;38;2;1;2;3mpain%s\\e[m\\n' ted\r")
        .cell("painted");
    assert_eq!(
        (cell.fg, cell.flags),
        (Color::Spec(Rgb { r: 1, g: 2, b: 3 }), Flags::BOLD)
    );
    terminal.press("stty size\r").shows("22 80");
    terminal
        .resize(LARGE)
        .shows("Diffs")
        .press("stty size\r")
        .shows("49 120");
    terminal
        .press("sleep 600\r")
        .shows("▸ #3 exec sleep 600")
        .press("\x03echo status $?\r")
        .shows("status 130");
    terminal
        .resize((1, 1))
        .resize(SMALL)
        .press("exit 7\r")
        .exits(7);
}

#[test]
fn a_paste_arrives_whole_and_the_prefix_twice_arrives_once() {
    let world = World::new();
    let paste = format!("\x1b[200~{}{PREFIX}q\x1b[201~", "a line\r".repeat(200));
    let script = format!(
        r"stty raw -echo; printf '\e[?2004hready'; head -c {} >typed",
        paste.len() + 1
    );
    let mut terminal = world.terminal(SMALL, &["chiton", "--mode", "auto", "bash", "-c", &script]);
    terminal
        .until("ready", |screen| screen.starts_with("ready"))
        .press(&paste)
        .command(PREFIX)
        .exits(0);
    assert_eq!(world.read("typed"), paste + PREFIX);
}

#[test]
fn the_terminal_is_restored_on_every_way_out() {
    let mut world = World::new();
    world.set("CHITON_TEST_PANIC", "1");
    let agent = r#"printf "\e[?1000h\e[?1006h\e[?25lready"; read -r; exit 3"#;
    let script = format!(
        "a=$(stty -g); chiton bash -c '{agent}' </dev/tty & echo $! >../pid; wait $!; s=$?
         [ $a = $(stty -g) ] && echo restored $s; sleep 600"
    );
    type Way<'a> = &'a dyn Fn(&mut Terminal);
    let mut ways: Vec<(Way, u8)> = vec![(&|terminal| _ = terminal.press("\r"), 3)];
    let terminate = |_: &mut Terminal| drop(world.bare("kill $(cat ../pid)").ok());
    ways.push((&terminate, 143));
    ways.push((&|terminal| _ = terminal.command("qy"), 129));
    if cfg!(debug_assertions) {
        ways.push((&|terminal| _ = terminal.command("!"), 101));
    }
    for (leave, status) in ways {
        let mut terminal = world.terminal(SMALL, &["bash", "-c", &script]);
        terminal.shows("ready");
        assert!(
            terminal
                .mode()
                .contains(TermMode::ALT_SCREEN | TermMode::SGR_MOUSE)
        );
        leave(&mut terminal);
        assert_eq!(
            terminal.shows(&format!("restored {status}")).mode(),
            TermMode::default()
        );
    }
}

#[test]
fn an_ask_is_allowed_denied_or_allowed_for_the_session() {
    let world = World::new();
    let mut terminal = shell(&world, SMALL, &[]);
    terminal
        .press("touch made\r")
        .asked("$ touch made")
        .shows("1 ask waiting");
    assert!(!world.exists("made"));
    terminal.command("y").shows("wrote made");
    terminal
        .press("rm made\r")
        .asked("$ rm made")
        .command("n")
        .shows("the user said no");
    terminal
        .press("rm made\r")
        .asked("$ rm made")
        .command("ar")
        .press("keep it\r")
        .shows("denied: keep it");
    assert!(world.exists("made"));
    terminal
        .press("rm made\r")
        .asked("$ rm made")
        .command("as")
        .drops("Approval needed");
    terminal.press("rm made\r").shows("No such file");
}

#[test]
fn an_ask_takes_no_key_that_was_meant_for_the_agent() {
    let world = World::new();
    let script = r#"stty raw -echo; touch made & read -rN 9 keys; printf 'got %q' "$keys"; wait"#;
    let mut terminal = world.terminal(SMALL, &["chiton", "bash", "-c", script]);
    terminal
        .asked("touch made")
        .press("y1\nans\x1b[200~yes\x1b[201~")
        .shows(r"got $'y1\nansyes'");
    assert!(!world.exists("made"));
    terminal.command("y").exits(0);
    assert!(world.exists("made"));
}

#[test]
fn an_answer_that_was_meant_for_one_ask_does_not_answer_the_next() {
    let world = World::new();
    let mut terminal = world.terminal(SMALL, &["chiton", "bash", "-c", "touch a & touch b & wait"]);
    terminal
        .shows("2 asks waiting")
        .asked("touch")
        .command("y")
        .shows("1 ask waiting")
        .command("y");
    terminal
        .shows("This ask is new")
        .asked("touch")
        .command("n")
        .exits(0);
    assert_ne!(world.exists("a"), world.exists("b"));
}

#[test]
fn the_mode_is_switched_while_running() {
    let world = World::new();
    let mut terminal = shell(&world, SMALL, &[]);
    terminal
        .command("m")
        .shows("asks only for")
        .press("touch made\r")
        .shows("wrote made");
    terminal
        .command("m")
        .shows("strict")
        .press("ls\r")
        .asked("$ ls");
}

/// An agent that prints each line that it reads. For `write`, it first starts to make a file.
fn echoing_agent(world: &World) -> Terminal {
    let script = r#"echo ready; while read -r line; do
        [ "$line" = write ] && { echo "writing now"; echo new >made; } &
        echo "got $line"
    done"#;
    let mut terminal = world.terminal(LARGE, &["chiton", "--mode", "auto", "bash", "-c", script]);
    terminal.until("ready", |screen| screen.starts_with("ready"));
    terminal
}

#[test]
fn a_locked_store_delays_no_key_no_write_and_no_ask() {
    let world = World::new();
    let mut terminal = echoing_agent(&world);
    terminal.shows("│ hidden: ");
    let database = world.database();
    database.execute_batch("BEGIN IMMEDIATE").unwrap();
    terminal.press("write\r").shows("writing now");
    eventually("the write", || world.exists("made").then_some(()));
    terminal.command("m").shows("asks for every call");
    terminal.press("write\r").shows("Approval needed");
    database.execute_batch("ROLLBACK").unwrap();
    terminal.shows("made");
}

/// Has an undo wait for the store, and with it the screen's later commands.
fn stall_commands(world: &World, terminal: &mut Terminal) -> rusqlite::Connection {
    terminal.press("write\r").shows("+new");
    let database = world.database();
    database.execute_batch("BEGIN IMMEDIATE").unwrap();
    terminal.command("m").shows("· strict ·");
    terminal.command("u").shows("Esc cancels");
    database
}

#[test]
fn the_status_line_shows_no_mode_before_it_is_in_force() {
    let world = World::new();
    let mut terminal = echoing_agent(&world);
    let database = stall_commands(&world, &mut terminal);
    terminal
        .escape()
        .drops("Esc cancels")
        .command("m")
        .command("t")
        .shows("▸ Timeline")
        .escape()
        .drops("▸ Timeline");
    terminal.shows("· strict ·");
    database.execute_batch("ROLLBACK").unwrap();
    terminal.shows("· review ·");
}

#[test]
fn a_dialog_that_waits_for_the_store_says_so_and_can_be_cancelled() {
    let world = World::new();
    let mut terminal = echoing_agent(&world);
    let _database = stall_commands(&world, &mut terminal);
    terminal.escape().press("after\r").shows("got after");
}

#[test]
fn keys_typed_ahead_of_a_dialog_reach_it_in_order() {
    let world = World::new();
    let mut terminal = echoing_agent(&world);
    terminal.command("gj\x1b[27uone\r").shows("got one");
    terminal
        .command("g")
        .shows("revoke")
        .press("j\x1b[27utwo\r")
        .shows("got two");
    terminal.command(&format!("gq{PREFIX}qy")).exits(129);
}

#[test]
fn diffs_and_requests_show_beside_the_agent_with_their_calls() {
    let world = World::new();
    let server = Server::start();
    world.write("file", "old text\n");
    for size in [LARGE, SMALL] {
        let mut terminal = shell(
            &world,
            size,
            &["--mode", "auto", "--allow-host", &server.host()],
        );
        terminal
            .press(&format!(
                "sed -i s/old/new/ file; curl -s {}\r",
                server.url("/page")
            ))
            .shows("served");
        if size == SMALL {
            terminal.command("d");
        }
        terminal
            .shows("#1 exec sed")
            .shows("-old text")
            .shows("+new text");
        terminal
            .command("w")
            .shows(&server.host())
            .shows("#2 curl GET 200 /page");
        terminal.command("u").shows("revert   file");
        assert_eq!(world.read("file"), "new text\n");
        terminal.press("y");
        eventually("the undo", || {
            (world.read("file") == "old text\n").then_some(())
        });
        terminal
            .command("t")
            .shows("undone")
            .press("\x1bexit\r")
            .exits(0);
    }
}

#[test]
fn text_from_the_agent_is_never_taken_for_escape_codes() {
    let world = World::new();
    world
        .inside(r"echo $'\e]0;title\a' | tee $'\e]0;name\a\u009b'; :")
        .ok();
    assert!(!world.chiton(&["log", "--json"]).out.contains('\u{9b}'));
    for (command, shown) in [
        ("log", r"\e]0;name"),
        ("diff", r"\e]0;title"),
        ("replay", r"+\e]0;title"),
    ] {
        let mut terminal = world.terminal(LARGE, &["chiton", command]);
        assert!(
            !terminal.shows(shown).output().contains("\x1b]0;"),
            "{command}"
        );
    }
}
