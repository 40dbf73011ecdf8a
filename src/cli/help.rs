//! Lists the subcommands in `chiton --help` under headings, which clap cannot do by itself.

use clap::Command;

/// Every visible subcommand belongs to exactly one group. The daily ones come first.
#[rustfmt::skip]
const GROUPS: &[(&str, &[&str])] = &[
    ("Daily commands", &["run", "log", "diff", "comment", "undo", "redo", "replay", "sessions", "doctor"]),
    ("Try things out", &["demo", "fork"]),
    ("Asks and grants", &["pending", "approve", "deny", "grant", "grants", "revoke"]),
    ("Running sessions", &["attach", "freeze", "resume", "kill"]),
    ("Audit", &["why", "search", "export", "verify", "ship"]),
    ("Policy and MCP", &["policy", "backends", "mcp", "pins"]),
    ("Disk space", &["delete", "gc"]),
    ("Reference", &["completions", "man", "help"]),
];

/// Gives `chiton` a help that groups its subcommands. Their own help is unchanged.
pub fn with_groups(chiton: Command) -> Command {
    // clap adds the `help` subcommand only when it builds a command.
    let mut built = chiton.clone();
    built.build();
    let style = chiton.get_styles().get_header();
    let mut template = String::from("{about-with-newline}\n{usage-heading} {usage}\n\n");
    for (heading, names) in GROUPS {
        let list = render_list(&built, names);
        template += &format!("{style}{heading}:{style:#}\n{list}\n");
    }
    template += &format!("{style}Options:{style:#}\n{{options}}{{after-help}}");
    chiton.help_template(template)
}

/// Has clap lay out some of the subcommands, so that they are styled and wrapped as usual.
fn render_list(chiton: &Command, names: &[&'static str]) -> String {
    let mut group = Command::new("group")
        .disable_help_subcommand(true)
        .max_term_width(100)
        .help_template("{subcommands}");
    for name in names {
        if let Some(about) = chiton.find_subcommand(name).and_then(Command::get_about) {
            group = group.subcommand(Command::new(name).about(about.clone()));
        }
    }
    group.render_help().ansi().to_string()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::Cli;

    #[test]
    fn the_help_lists_every_visible_subcommand_exactly_once() {
        let mut chiton = with_groups(Cli::command());
        let help = chiton.render_help().to_string();
        let (commands, _) = help.split_once("\nOptions:").unwrap();
        // A wrapped description is indented further than a name.
        let mut listed: Vec<_> = commands
            .lines()
            .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
            .filter(|name| !name.is_empty())
            .collect();
        let mut visible: Vec<_> = chiton
            .get_subcommands()
            .filter(|command| !command.is_hide_set())
            .map(Command::get_name)
            .collect();
        listed.sort_unstable();
        visible.sort_unstable();
        assert_eq!(listed, visible, "put each subcommand in one of GROUPS");
    }
}
