//! `chiton completions` and `chiton man`

use std::io::Write;

use clap::CommandFactory;

use super::{Cli, output};
use crate::error::{Context, Result};

/// The command line without its hidden commands, which the generators would otherwise offer.
fn public() -> clap::Command {
    let whole = Cli::command();
    let shown = whole
        .get_subcommands()
        .filter(|command| !command.is_hide_set())
        .cloned();
    clap::Command::new("chiton")
        .version(env!("CARGO_PKG_VERSION"))
        .about(whole.get_about().cloned().unwrap_or_default())
        .override_usage(super::USAGE)
        .after_help(whole.get_after_help().cloned().unwrap_or_default())
        .disable_help_subcommand(true)
        .subcommands(shown)
}

pub fn completions(shell: clap_complete::Shell) -> Result<u8> {
    // `run` may be left out, so its options and the agents' names complete at the top level too.
    let mut script = Vec::new();
    let whole = public();
    let of_run = whole
        .find_subcommand("run")
        .into_iter()
        .flat_map(clap::Command::get_opts);
    let options = of_run.cloned().collect::<Vec<_>>();
    let agents =
        crate::agents::KNOWN_AGENTS.map(|name| clap::Command::new(name).disable_help_flag(true));
    clap_complete::generate(
        shell,
        &mut whole.args(options).subcommands(agents),
        "chiton",
        &mut script,
    );
    output::write(&script).map(|()| 0)
}

/// One page, with a section for each command.
pub fn man() -> Result<u8> {
    let page = man_page().context("cannot write the manual")?;
    output::write(&page).map(|()| 0)
}

fn man_page() -> std::io::Result<Vec<u8>> {
    let mut whole = public();
    whole.build();
    let top = clap_mangen::Man::new(whole.clone());
    let synopsis = verbatim(&super::USAGE.replace("\n       ", "\n"));
    let examples = verbatim(
        &whole
            .get_after_help()
            .cloned()
            .unwrap_or_default()
            .to_string(),
    );

    let mut page = Vec::new();
    top.render_title(&mut page)?;
    top.render_name_section(&mut page)?;
    write!(page, ".SH SYNOPSIS\n{synopsis}")?;
    write!(page, ".SH DESCRIPTION\n{DESCRIPTION}\n.PP\n{examples}")?;
    writeln!(page, ".SH COMMANDS")?;
    for command in whole.get_subcommands() {
        write_section(&mut page, command)?;
    }
    writeln!(page, ".SH \"EXIT STATUS\"\n{STATUSES}")?;
    write!(page, ".SH ENVIRONMENT\n{}", verbatim(ENVIRONMENT))?;
    top.render_version_section(&mut page)?;
    Ok(page)
}

const DESCRIPTION: &str = "chiton runs an agent in a kernel sandbox, with the current folder as its workspace. It shows each tool \
    call for approval, and records it so that it can be undone. Every key goes to the agent but Ctrl+], after which ? lists the keys.";
const STATUSES: &str = "A session exits with the status of its command, with 125 if it could not start, or with 123 for \\-\\-fail\\-on. \
    Other commands exit with 1 on a failure, and with 2 on bad usage.";
const ENVIRONMENT: &str = "CHITON_LOG       a file to append a debug log to
XDG_CONFIG_HOME  holds chiton/config.toml [default: ~/.config]
XDG_DATA_HOME    holds the store, chiton/ [default: ~/.local/share]";

/// The help of a command, and then that of its own subcommands.
fn write_section(page: &mut Vec<u8>, command: &clap::Command) -> std::io::Result<()> {
    let name = command.get_bin_name().unwrap_or_default();
    let help = command
        .clone()
        .term_width(72)
        .render_long_help()
        .to_string();
    write!(page, ".SS \"{name}\"\n{}", verbatim(&help))?;
    for subcommand in command.get_subcommands() {
        write_section(page, subcommand)?;
    }
    Ok(())
}

/// As roff that keeps the lines as they are.
fn verbatim(text: &str) -> String {
    let lines = text.trim_end().lines().map(|line| {
        format!(
            "\\&{}\n",
            line.replace('\\', "\\e")
                .replace('-', "\\-")
                .replace('\'', "\\(aq")
        )
    });
    format!(".nf\n{}.fi\n", lines.collect::<String>())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::policy::shell;

    #[test]
    fn each_help_has_an_example_that_parses() {
        let mut pending = vec![public()];
        while let Some(command) = pending.pop() {
            let help = command
                .get_after_help()
                .cloned()
                .unwrap_or_default()
                .to_string();
            let examples = help
                .split_once("Example")
                .unwrap_or_else(|| panic!("{} has no example", command.get_name()))
                .1;
            let lines = examples
                .lines()
                .skip(1)
                .map(|line| line.trim().split("  ").next().unwrap());
            let mut uses: Vec<_> = lines
                .flat_map(|line| shell::parse(line).unwrap().commands)
                .collect();
            uses.retain(|words| {
                words[0].text == "chiton" && !words.iter().any(|word| word.text.contains('$'))
            });
            assert!(!uses.is_empty(), "{help}");
            for words in uses {
                let words = crate::cli::with_implied_run(
                    words.iter().map(|word| word.text.clone().into()).collect(),
                );
                assert!(Cli::try_parse_from(&words).is_ok(), "{words:?}");
            }
            pending.extend(command.get_subcommands().cloned());
        }
    }
}
