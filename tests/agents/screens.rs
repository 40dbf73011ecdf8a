//! The bytes that each real agent sends give the same screen in chiton as in tmux.

use alacritty_terminal::term::cell::{Cell, Flags};
use alacritty_terminal::vte::ansi::{Color, NamedColor};
use serde_json::json;

use super::Agent;
use super::each::project;
use super::model::Step;
use crate::harness::{Terminal, patiently};

const ANSWER: &str = "# Result\n\nSome **bold** and `code`, 日本語 and café, with a [link](https://example.test/).\n\n```rust\nfn main() {}\n```\n\n";

/// What can be seen of each cell of the agent's rows.
fn seen(terminal: &Terminal) -> Vec<String> {
    let colour = |colour| match colour {
        Color::Named(name) if name <= NamedColor::BrightWhite => Color::Indexed(name as u8),
        colour => colour,
    };
    let cell = |cell: &Cell| match cell
        .flags
        .intersection(Flags::BOLD | Flags::DIM | Flags::ITALIC | Flags::UNDERLINE | Flags::INVERSE)
    {
        _ if cell.flags.contains(Flags::WIDE_CHAR_SPACER) => String::new(),
        flags if cell.c == ' ' && !flags.intersects(Flags::INVERSE | Flags::UNDERLINE) => {
            format!("{:?}", colour(cell.bg))
        }
        flags => format!(
            "{} {flags:?} {:?} {:?}",
            cell.c,
            colour(cell.fg),
            colour(cell.bg)
        ),
    };
    terminal
        .cells()
        .iter()
        .take(30)
        .flatten()
        .map(cell)
        .collect()
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn recorded_bytes_give_the_grid_that_tmux_gives() {
    for agent in [
        Agent::Claude,
        Agent::Codex,
        Agent::Gemini,
        Agent::Opencode,
        Agent::Aider,
    ] {
        let mut world = project();
        world.set("COLORTERM", "truecolor");
        world.set("npm_config_offline", "true");
        let items: String = (1..40).map(|n| format!("- item {n}\n")).collect();
        let _model = agent.log_in(
            &mut world,
            vec![Step::Say(format!("{items}\n{ANSWER}That is all."))],
            json!({}),
        );
        let mut argv = agent.on_screen()[1..].to_vec();
        argv.extend((agent == Agent::Codex).then_some("--no-daemon"));
        let mut bare = world.terminal((100, 30), &argv);
        if agent == Agent::Aider {
            bare.shows("\n>").press("Go.\r");
        }
        let output = bare.shows("That is all.").output();
        drop(bare);
        // The last sequence may not have come whole.
        world.write(
            "recorded",
            &format!(
                "{}\x1b[?2026l",
                &output[..output
                    .rfind('\x1b')
                    .unwrap()
                    .max(output.rfind("That is all.").map_or(0, |at| at + 12))]
            ),
        );

        world.write(
            "tmux.conf",
            "set -g status off\nset -as terminal-features '*:RGB'",
        );
        let play = "stty raw -echo; cat recorded; exec sleep 600";
        let mut in_tmux = world.terminal(
            (100, 30),
            &[
                "tmux",
                "-S",
                "socket",
                "-f",
                "tmux.conf",
                "new",
                play,
                ";",
                "set",
                "destroy-unattached",
                "on",
            ],
        );
        let mut in_chiton = world.terminal((100, 32), &["chiton", "bash", "-c", play]);
        for terminal in [&mut in_tmux, &mut in_chiton] {
            _ = terminal.shows("That is all.");
        }
        patiently(|| (seen(&in_tmux) == seen(&in_chiton)).then_some(()));
        let difference = seen(&in_tmux)
            .into_iter()
            .zip(seen(&in_chiton))
            .enumerate()
            .find(|(_, (a, b))| a != b);
        assert_eq!(
            difference,
            None,
            "{agent:?}\n{}{}",
            in_tmux.screen(),
            in_chiton.screen()
        );
    }
}
