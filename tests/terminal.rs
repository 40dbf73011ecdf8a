//! The agent has the terminal that it would have had without chiton, and nothing more.

use alacritty_terminal::term::TermMode;
use alacritty_terminal::term::cell::Flags;

use crate::harness::{Terminal, World, eventually};
use crate::screen::{LARGE, SMALL, shell};

fn agent(world: &World, size: (u16, u16), script: &str) -> Terminal {
    world.terminal(size, &["chiton", "--mode", "auto", "bash", "-c", script])
}

/// An agent that sends `codes`, and then writes down all that it is sent.
fn listener(world: &World, size: (u16, u16), codes: &str) -> Terminal {
    let mut terminal = agent(
        world,
        size,
        &format!("stty raw -echo; printf '{codes}re%s' ady; exec cat >heard"),
    );
    terminal.until("the agent", |screen| screen.starts_with("ready"));
    terminal
}

#[track_caller]
fn hears(world: &World, bytes: &str) {
    let heard = || std::fs::read_to_string(world.path("heard")).ok();
    assert_eq!(
        eventually(bytes, || heard().filter(|heard| heard.len() >= bytes.len())),
        bytes
    );
}

#[test]
fn keys_arrive_as_they_were_sent() {
    let world = World::new();
    let keys = "\x1b[13;2u\x1b[27;2;13~\x03\x1a\x1bb\x1b";
    listener(&world, SMALL, "").press(keys).until("Esc", |_| {
        world.exists("heard") && world.read("heard") == keys
    });
}

#[test]
fn the_kitty_protocol_is_spoken_on_both_sides() {
    let world = World::new();
    let mut terminal = listener(&world, SMALL, r"\e[>3u\e[>4;2m\e[?u");
    assert!(
        terminal
            .mode()
            .contains(TermMode::DISAMBIGUATE_ESC_CODES | TermMode::REPORT_EVENT_TYPES)
    );
    terminal
        .is_sent("\x1b[>4;2m")
        .press("\x1b[13;2u\x1b[13;2:3u\x1b[27;2;13~");
    // The prefix and what follows it are chiton's, with their releases.
    terminal
        .press("\x1b[93;5u\x1b[93;5:3u\x1b[57442;1:3u?\x1b[47;2:3u")
        .shows("Keys, after Ctrl+]");
    terminal
        .press("\x1b[27u\x1b[27;1:3u")
        .drops("Keys, after")
        .press("a\x1b[97;1:3u");
    hears(
        &world,
        "\x1b[?3u\x1b[13;2u\x1b[13;2:3u\x1b[13;2ua\x1b[97;1:3u",
    );
    terminal.command("qy").exits(129);
    eventually("the flags to go", || {
        (terminal.mode() == TermMode::default()).then_some(())
    });
}

#[test]
fn ctrl_z_gives_the_shell_back_and_fg_the_agent() {
    let world = World::new();
    let mut terminal = world.terminal(SMALL, &["bash", "--norc"]);
    terminal.press("chiton --mode auto bash -c 'kill -STOP $$; echo it goes $((1 + 1)); read -r; echo got $REPLY; exit 4'\r");
    // An agent that stops unbidden does not get the user typing into their own shell.
    terminal.shows("it goes 2").press("\x1a").shows("Stopped");
    assert!(!terminal.mode().contains(TermMode::ALT_SCREEN));
    terminal
        .press("fg; echo status $?\r")
        .shows("0 asks")
        .shows("it goes 2")
        .press("more\r")
        .shows("got more")
        .shows("status 4");
}

#[test]
fn a_drag_copies_the_agents_text_and_no_border() {
    let world = World::new();
    let long = "wrapped ".repeat(20);
    let mut terminal = agent(
        &world,
        LARGE,
        &format!("echo first; echo {long}; echo 日本; read -r"),
    );
    terminal
        .shows("本")
        .drag((2, 0), (190, 3))
        .copies(&format!("rst\n{}\n日本", long.trim()))
        .shows("Copied");
}

#[test]
fn what_leaves_a_scroll_region_is_in_the_scrollback_and_stays_in_the_recording() {
    let world = World::new();
    let script = r"printf '\e[1;10r\e[10H'; seq -f 'line %g.' 300; read -r; printf '\e[3Jclea%s' red; read -r";
    let mut terminal = agent(&world, SMALL, script);
    terminal
        .shows("line 300.")
        .command("[/line 7.\r")
        .shows("line 7.")
        .press("0Vjy")
        .copies("line 7.\nline 8.\n");
    terminal
        .shows("line 300.")
        .press("\x1b[<64;1;1M")
        .shows("scrollback 3/300")
        .press("\r")
        .shows("cleared");
    terminal
        .command("[/line 7.\r")
        .shows("Not found")
        .escape()
        .press("\r")
        .exits(0);
    let cast = world.chiton(&["export", "--format", "asciicast"]).ok().out;
    assert!((1..=300).all(|n| cast.contains(&format!("line {n}."))));
}

#[test]
fn queries_are_answered_with_the_real_colours_while_the_agent_is_hidden() {
    let world = World::new();
    let script = r"stty raw -echo; until [ -e go ]; do read -rt0.02; done; printf '\e[6n\e[c\e]11;?\a\e]4;3;?\a'; exec cat >heard";
    let mut terminal = agent(&world, SMALL, script);
    terminal.shows("0 asks").command("t").shows("Timeline");
    world.write("go", "");
    hears(
        &world,
        "\x1b[1;1R\x1b[?62;22;52c\x1b]11;rgb:fdfd/f6f6/0101\x07\x1b]4;3;rgb:fdfd/f6f6/0303\x07",
    );
}

#[test]
fn lines_reflow_and_a_wide_character_at_the_edge_survives_any_size() {
    let world = World::new();
    let mut terminal = agent(&world, SMALL, "printf '%079d日本\n' 0; read -r; read -r");
    terminal
        .shows("0\n日")
        .resize((1, 1))
        .press("\r")
        .resize((3, 2))
        .resize((100, 24))
        .command("[")
        .press("<")
        .shows("0日");
    terminal.escape().press("\r").exits(0);
}

#[test]
fn large_synchronized_frames_never_tear_and_take_little_room() {
    let world = World::new();
    for letter in ["Q", "Z"] {
        let cells = format!("\x1b[38;2;100;100;100;48;2;200;200;200;1;3;4;22;23;24m{letter}")
            .repeat(80 * 22);
        world.write(
            letter,
            &format!("\x1b[?2026h\x1b[H\x1b[J{cells}\x1b[?2026l"),
        );
    }
    let mut terminal = agent(
        &world,
        SMALL,
        "for n in {1..50}; do cat Q Z; done; printf '\\e[Hover'; read -r",
    );
    terminal.until("the end", |screen| {
        let counts = ['Q', 'Z'].map(|letter| {
            screen
                .lines()
                .take(22)
                .flat_map(|line| line.matches(letter))
                .count()
        });
        assert!(
            screen.contains("over") || counts.iter().all(|count| [0, 80 * 22].contains(count)),
            "{screen}"
        );
        screen.contains("over")
    });
    terminal.press("\r").exits(0);
    let size = world
        .bare("cat ~/.local/share/chiton/recordings/* | wc -c")
        .ok()
        .out;
    assert!(
        size.trim().parse::<usize>().unwrap() < world.read("Q").len() / 4,
        "{size}"
    );
}

#[test]
fn the_mouse_and_focus_reach_an_agent_that_asks_and_only_from_its_pane() {
    for config in ["", "ui.mouse = false"] {
        let world = World::new();
        world.config(config);
        let mut terminal = listener(&world, LARGE, r"\e[?1000;1006;1004h");
        terminal
            .press("\x1b[<64;190;2M\x1b[<35;5;5M\x1b[O")
            .drag((2, 3), (4, 3));
        hears(&world, "\x1b[O\x1b[<0;3;4M\x1b[<0;5;4m");
    }
    let world = World::new();
    let mut terminal = listener(&world, SMALL, r"\e[?1049;1007;1h");
    terminal.press("\x1b[<65;1;1M");
    hears(&world, "\x1bOB\x1bOB\x1bOB");
    world.config("ui.mouse = false");
    assert!(
        !shell(&world, SMALL, &[])
            .mode()
            .intersects(TermMode::MOUSE_MODE)
    );
}

#[test]
fn links_underlines_the_cursors_shape_the_title_and_the_bell_come_through() {
    let world = World::new();
    let script = r"printf '\e]8;;https://a.test/x\a\e[4:3mlink\e[m\e]8;;run:evil\a odd\e]8;;\a\e[5 q\e]0;Working\a'; read -r; printf '\a'; read -r";
    let mut terminal = agent(&world, SMALL, script);
    let link = terminal.cell("link odd");
    assert_eq!(
        (link.hyperlink().unwrap().uri(), link.flags),
        ("https://a.test/x", Flags::UNDERCURL)
    );
    assert_eq!(terminal.cell("odd").hyperlink(), None);
    let bells = terminal
        .is_sent("\x1b[5 q")
        .is_sent("\x1b]2;chiton: project · Working")
        .output()
        .matches('\x07')
        .count();
    terminal.press("\r");
    eventually("the bell", || {
        (terminal.output().matches('\x07').count() > bells).then_some(())
    });
}

#[test]
fn the_agent_cannot_read_the_clipboard_and_its_copy_is_shown() {
    let world = World::new();
    let codes = r"\e]52;c;aGk=\a\e]52;c;?\a\ePtmux;\e\e]52;c;?\a\e[5n";
    let mut terminal = listener(&world, SMALL, codes);
    terminal
        .shows("The agent copied 2 characters: hi")
        .copies("hi")
        .press(".");
    hears(&world, "\x1b[0n.");
    let _bare = world.terminal(
        SMALL,
        &[
            "bash",
            "-c",
            &format!("stty raw; printf '{codes}'; exec cat >heard"),
        ],
    );
    eventually("the control to read it", || {
        world.read("heard").contains("aGk=").then_some(())
    });
}

#[test]
fn no_bytes_reach_chitons_own_rows_and_a_flood_holds_up_neither_an_ask_nor_a_key() {
    let world = World::new();
    let mut noise = vec![0; 1 << 18];
    blake3::Hasher::new()
        .update(b"seed 1")
        .finalize_xof()
        .fill(&mut noise);
    let escapes = b"\x1b[99;1HApproval needed\x1b[99;99r\x1b[2J\x1b#8\x1bc\x1b[?2026hx\x1b[65535b"
        .repeat(100);
    std::fs::write(world.path("noise"), [noise, escapes].concat()).unwrap();
    let script = "stty -echo; while :; do cat noise; done & sleep 0.2; touch made; until [[ $REPLY = *typed ]]; do read -r; done; exit 5";
    let mut terminal = world.terminal(SMALL, &["chiton", "bash", "-c", script]);
    terminal
        .asked("touch made")
        .until("an ask that reaches the status line", |screen| {
            let rows: Vec<_> = screen.lines().collect();
            rows[22].starts_with("╰") && rows[23].contains("1 ask waiting")
        });
    for size in [(33, 7), LARGE, (2, 90), SMALL] {
        terminal.resize(size);
    }
    terminal.command("y").until("the status line", |screen| {
        screen
            .lines()
            .last()
            .unwrap()
            .starts_with(" base · review · supervised · 0 asks")
    });
    eventually("the key to arrive", || {
        terminal
            .press("\x15typed\r")
            .screen()
            .contains("next: chiton log")
            .then_some(())
    });
    terminal.exits(5);
}

#[test]
fn the_recording_holds_no_keystrokes() {
    let world = World::new();
    agent(&world, SMALL, "stty -echo; echo pass$((1 + 1)):; read -r")
        .shows("pass2:")
        .press("hunter2\r")
        .exits(0);
    world
        .chiton(&["export", "--format", "asciicast"])
        .ok()
        .prints("pass2:")
        .lacks("hunter2");
}
