//! The panes, the keymap, themes, and what is said at the start and the end.

use alacritty_terminal::term::cell::Flags;
use alacritty_terminal::vte::ansi::{Color, NamedColor};

use crate::harness::{Server, Terminal, World, as_starter, eventually, patiently};
use crate::screen::{LARGE, SMALL, shell};
use crate::undo::numbered;

const CODE: &str = "fn main() {\n    let name = \"world\";\n    println!(\"Helo, {name}\");\n}\n";

/// A session with two turns and all kinds of change, which has come to rest.
pub fn worked(world: &World, server: &Server, size: (u16, u16)) -> Terminal {
    world.write("src/main.rs", CODE);
    world.write("poem", &numbered(30));
    world.write("~/notes", "private");
    world
        .bare("echo tool >tool; echo kept >old-name; printf '\\0' >blob; seq 300000 >huge")
        .ok();
    let hook = r#"hook() { echo "{\"hook_event_name\":\"$1\",$2}" >$TMPDIR/m; $(command -v chiton) __hook $CHITON_HOOK_SOCKET <$TMPDIR/m >/dev/null; }"#;
    let script = format!(
        r#"{hook}; turn() {{ hook UserPromptSubmit "\"prompt\":\"$1\""; }}
        call() {{ m="\"tool_name\":\"Bash\",\"tool_use_id\":\"$1\",\"tool_input\":{{\"command\":\"$1\"}}"; hook PreToolUse "$m"; sh -c "$1"; hook PostToolUse "$m"; }}
        turn 'Fix the greeting.'
        call 'sed -i s/Helo/Hello/ src/main.rs'
        call 'chmod +x tool; mv old-name new-name; head -c9 /dev/zero >blob; echo >>huge'
        turn 'Fetch the page.'
        call 'sh fetch.sh'
        call 'sed -i -e 2s/line/top/ -e 29s/line/end/ poem'
        echo at rest; read -r"#
    );
    world.write(
        "fetch.sh",
        &format!(
            "curl -s {}\ncurl -s http://denied.test/\ncat ../notes 2>&-\n",
            server.url("/page")
        ),
    );
    world.write("agent.sh", &script);
    world.config(&(std::fs::read_to_string(world.path("~/.config/chiton/config.toml")).unwrap_or_default()
        + "\n[[rule]]\nhost = 'denied.test'\naction = 'deny'\n[[rule]]\npath = '~/notes'\naction = 'deny'"));
    let mut terminal = world.terminal(
        size,
        &[
            "chiton",
            "--profile",
            "demo",
            "--mode",
            "auto",
            "--allow-host",
            &server.host(),
            "bash",
            "agent.sh",
        ],
    );
    terminal.shows("at rest");
    terminal
}

/// The screen, with what differs from run to run made the same.
pub fn steady(screen: &str, server: &Server) -> String {
    let mut screen: Vec<char> = screen
        .replace(&server.port.to_string(), "#####")
        .chars()
        .collect();
    for at in 0..screen.len().saturating_sub(4) {
        if let [digit, '.', _, 's'] | [digit, ':', '0'..='5', '0'..='9'] = screen[at..at + 4]
            && digit.is_ascii_digit()
        {
            for digit in screen[at..at + 4].iter_mut().filter(|c| c.is_ascii_digit()) {
                *digit = '0';
            }
        }
    }
    screen.into_iter().collect()
}

#[track_caller]
pub fn looks_like(name: &str, mut screen: impl FnMut() -> String) {
    let file = format!("{}/tests/snapshots/{name}.txt", env!("CARGO_MANIFEST_DIR"));
    if std::env::var_os("CHITON_TEST_UPDATE").is_some() {
        std::thread::sleep(std::time::Duration::from_secs(1));
        let screen = screen();
        return as_starter(|| std::fs::write(&file, screen).unwrap());
    }
    let expected = as_starter(|| std::fs::read_to_string(&file).unwrap());
    patiently(|| (screen() == expected).then_some(()));
    assert!(
        screen() == expected,
        "{name} has changed; if that is meant, set CHITON_TEST_UPDATE\n{}",
        similar::TextDiff::from_lines(&expected, screen()).unified_diff()
    );
}

#[test]
fn the_panes_look_as_they_did_at_each_size() {
    for size in [SMALL, (120, 30), (170, 45)] {
        let world = World::new();
        let server = Server::start();
        let mut terminal = worked(&world, &server, size);
        for (name, keys) in [
            ("agent", ""),
            ("timeline", "\x1dtkkk\r"),
            ("diffs", "\x1ddssz"),
            ("network", "\x1dw"),
        ] {
            terminal.press(keys);
            looks_like(&format!("{name}-{}x{}", size.0, size.1), || {
                steady(&terminal.screen(), &server)
            });
            terminal.command("\x1b[27u");
        }
    }
}

#[test]
fn an_ask_the_popup_and_the_help_look_as_they_did() {
    for size in [SMALL, (120, 30)] {
        let world = World::new();
        let server = Server::start();
        let mut terminal =
            world.terminal(size, &["chiton", "bash", "-c", "seq 40; rm -r notes; :"]);
        terminal.asked("rm -r notes");
        for (name, keys) in [("ask", ""), ("popup", "\x1d"), ("help", "?")] {
            terminal.press(keys);
            looks_like(&format!("{name}-{}x{}", size.0, size.1), || {
                steady(&terminal.screen(), &server)
            });
        }
    }
}

#[test]
fn a_diff_has_syntax_colour_and_word_emphasis_and_goes_by_call_turn_or_session() {
    let world = World::new();
    let server = Server::start();
    let mut terminal = worked(&world, &server, LARGE);
    terminal
        .command("d")
        .shows("+top 2")
        .press("\x1b[D")
        .shows("old-name → new-name renamed")
        .shows("tool mode 644 to 755");
    terminal
        .shows("blob binary, 1 B to 9 B")
        .shows("huge too large")
        .press("\x1b[D")
        .shows("+    println!");
    assert!(
        terminal.cell("Hello, {").flags.contains(Flags::INVERSE)
            && !terminal.cell("println").flags.contains(Flags::INVERSE)
    );
    eventually("colour", || {
        (terminal.cell("let name").fg == Color::Named(NamedColor::Magenta)).then_some(())
    });
    terminal
        .press("s")
        .shows("turn · 5 files +1 -1")
        .press("s")
        .shows("session · 6 files +3 -3");
    terminal
        .press("/poem\r")
        .shows("1 file +2 -2")
        .press("nh")
        .shows("| -end 29")
        .press("y")
        .shows("@@ reverted");
    assert_eq!(
        world.read("poem"),
        numbered(30).replace("line 2\n", "top 2\n")
    );
    terminal
        .escape()
        .press("/name\r")
        .shows("renamed")
        .press("f")
        .shows("restore  old-name")
        .press("y");
    eventually("the old name", || {
        (world.exists("old-name") && !world.exists("new-name")).then_some(())
    });
}

#[test]
fn the_timeline_is_searched_and_filtered_and_opens_by_the_mouse() {
    let world = World::new();
    let server = Server::start();
    let mut terminal = worked(&world, &server, LARGE);
    terminal
        .click("#3 Bash")
        .shows("▸ Timeline")
        .click("#3 Bash")
        .shows("allowed: auto mode")
        .shows("  └ curl -s http://denied.test/")
        .shows("read fetch.sh");
    terminal
        .press("z/NEW-name\r")
        .drops("#3 Bash")
        .shows("#2 Bash")
        .escape()
        .shows("#3 Bash");
    terminal
        .press("f")
        .drops("#3 Bash")
        .shows("#4 Bash")
        .press("f")
        .drops("#4 Bash")
        .shows("#3 Bash");
}

#[test]
fn a_host_is_blocked_and_allowed_from_its_row_and_its_bytes_are_counted() {
    let world = World::new();
    let server = Server::start();
    let mut terminal = shell(
        &world,
        LARGE,
        &["--mode", "auto", "--allow-host", &server.host()],
    );
    let fetch = |n: u8| format!("curl -s {} -d @body; echo end $(({n}))\r", server.url("/"));
    world.write("body", &"x".repeat(3950));
    terminal
        .press(&fetch(1))
        .shows("end 1")
        .shows("↑4.0 KiB ↓7 B")
        .command("wb")
        .shows("is blocked")
        .escape();
    terminal
        .press(&fetch(2))
        .shows("end 2")
        .shows("the user blocked this host");
    assert_eq!(server.connections(), 1);
    terminal
        .command("wg")
        .shows("now allowed")
        .escape()
        .press(&fetch(3))
        .shows("end 3");
    assert_eq!(server.connections(), 2);
}

#[test]
fn panes_hide_and_stack_and_the_agent_gets_the_room() {
    let world = World::new();
    let mut terminal = shell(&world, LARGE, &["--mode", "auto"]);
    terminal
        .command("h")
        .drops("Timeline")
        .press("stty size\r")
        .shows("48 200");
    terminal
        .command("s")
        .shows("Timeline")
        .press("stty size\r")
        .shows("29 200");
    terminal
        .command("h")
        .drops("Timeline")
        .command("h")
        .shows("Timeline")
        .press("stty size\r")
        .shows("49 120");
}

#[test]
fn a_rebound_key_works_and_shows_everywhere_and_a_bad_one_is_refused() {
    let world = World::new();
    world.config("[ui]\nprefix = 'ctrl+g'\n[ui.keys]\nallow = 'enter'\ndiffs = 'D'");
    let mut terminal = shell(&world, LARGE, &[]);
    terminal
        .shows("Ctrl+G ? help  D diffs")
        .press("\x07")
        .shows("│   D diffs")
        .press("?")
        .shows("D  show the diffs")
        .escape();
    terminal
        .press("touch made\r")
        .shows("Ctrl+G Enter allow")
        .press("\x07y")
        .shows("No such key");
    eventually("the approval", || {
        terminal
            .press("\x07\r")
            .screen()
            .contains("✓ #1")
            .then_some(())
    });
    for (keys, message) in [
        ("alow = 'x'", "`allow`"),
        ("deny = 'y'", "both allow and deny"),
        ("deny = 'f13'", "is no key"),
    ] {
        world.config(&format!("[ui.keys]\n{keys}"));
        world
            .terminal(LARGE, &["chiton", "touch", "ran"])
            .shows(message)
            .exits(125);
    }
    assert!(!world.exists("ran"));
}

#[test]
fn each_theme_loads_and_no_color_leaves_none() {
    let mut world = World::new();
    world.write("~/.config/chiton/themes/own.toml", "bar = 'on #010203'");
    let colours = |world: &World, theme: &str| {
        world.config(&format!("ui.theme = '{theme}'"));
        let mut terminal = world.terminal(
            LARGE,
            &[
                "chiton",
                "--mode",
                "auto",
                "bash",
                "-c",
                "echo $RANDOM | tee made; read -r",
            ],
        );
        let colours = terminal
            .shows("made +1")
            .cells()
            .concat()
            .into_iter()
            .flat_map(|cell| [cell.fg, cell.bg]);
        let is_plain = |colour: &Color| {
            matches!(
                colour,
                Color::Named(NamedColor::Foreground | NamedColor::Background)
            )
        };
        colours
            .filter(|colour| !is_plain(colour))
            .collect::<Vec<_>>()
    };
    let has_own_colours = ["terminal", "dark", "light", "high-contrast", "own"].map(|theme| {
        colours(&world, theme)
            .iter()
            .any(|colour| matches!(colour, Color::Spec(_)))
    });
    assert_eq!(has_own_colours, [false, true, true, true, true]);
    world.set("NO_COLOR", "1");
    world.set("COLORTERM", "truecolor");
    assert_eq!(
        [colours(&world, "terminal"), colours(&world, "dark")],
        [[]; 2]
    );
}

#[test]
fn the_start_says_what_is_open_and_the_end_what_happened() {
    let world = World::new();
    let server = Server::start();
    world.write("~/notes", "private");
    world.config("files.hide = ['secrets/**']");
    let mut terminal = shell(
        &world,
        LARGE,
        &[
            "--mode",
            "auto",
            "--write",
            "../out",
            "--allow-host",
            &server.host(),
        ],
    );
    terminal
        .shows("writable: this folder, ~/out")
        .shows("hidden: secrets/**, ~/.ssh")
        .shows(&format!("reachable: {}", server.host()));
    terminal
        .press(&format!(
            "curl -so page {}; cat ~/notes; exit 0\r",
            server.url("/")
        ))
        .asked("notes")
        .command("n");
    terminal
        .shows(&format!(
            "2 calls, 1 file changed, reached {}",
            server.host()
        ))
        .shows("denied: read ~/notes (allow it with --read /");
    terminal
        .shows("next: chiton log, chiton diff, chiton undo, chiton replay")
        .shows("chiton: writable: this folder")
        .exits(0);
}
