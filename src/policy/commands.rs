//! Judges commands. These rules are a convenience: files and the network are the boundary.

use std::path::Path;

use super::command_facts::FACTS;
use super::judgement::{Judgement, Level};
use super::offers;
use super::patterns::{CommandPattern, base_name};
use super::programs::{self, Inner};
use super::rules::{RuleAction, Rules, Subject};
use super::shell::{self, Word};
use crate::event::text::{command_line, quote};
use crate::event::{Access, Host, Reason};

const MAX_NESTING: u8 = 8;
const SYSTEM_FOLDERS: [&str; 3] = ["/bin", "/usr/bin", "/usr/local/bin"];

#[derive(Clone, Copy)]
pub struct Judge<'a> {
    pub rules: &'a Rules,
    pub read_only: &'a [CommandPattern],
    /// Judges the target of a redirect. The flag is set for output.
    pub redirect: &'a dyn Fn(&Word, bool) -> Judgement,
    pub workspace: &'a Path,
    /// Whether each program, write and signal is judged again when it happens.
    pub is_supervised: bool,
    /// Whether a connection to this host would stay within the session.
    pub stays_inside: &'a dyn Fn(&Host) -> bool,
}

impl Judge<'_> {
    pub fn script(&self, source: &str) -> Judgement {
        self.or_exact_rule(source, self.nested_script(source, MAX_NESTING))
    }

    /// A program that is about to run. `file` is what the kernel loaded for it. With `look_inside`, what
    /// it will run in turn is judged now; otherwise when that happens.
    pub fn exec(
        &self,
        argv: &[String],
        file: &Path,
        is_trusted: bool,
        look_inside: bool,
    ) -> Judgement {
        let mut words: Vec<Word> = argv.iter().map(|word| Word::literal(word)).collect();
        let Some(first) = words.first_mut() else {
            return Judgement::new(Level::Ordinary, Reason::RunsCommand);
        };
        if is_trusted {
            first.text = base_name(&first.text).into();
        } else if !first.text.contains('/') {
            first.text = file.to_string_lossy().into();
        }
        let mut judgement = self.command(&words, if look_inside { MAX_NESTING } else { 0 });
        // The kernel will show each part of it.
        if judgement.reasons == [Reason::Unparsed] {
            judgement = Judgement::new(Level::Ordinary, Reason::RunsCommand);
        }
        // argv[0] is whatever the caller likes.
        if base_name(&words[0].text) != base_name(&file.to_string_lossy()) {
            words[0].text = file.to_string_lossy().into();
            judgement = Some(self.command(&words, 0))
                .into_iter()
                .filter(|by_file| by_file.level >= Level::Ask)
                .fold(judgement, Judgement::and);
        }
        self.or_exact_rule(&command_line(argv), judgement)
    }

    fn or_exact_rule(&self, command: &str, by_parts: Judgement) -> Judgement {
        let access = Access::Command {
            command: command.trim().into(),
        };
        match self
            .rules
            .deciding(|rule| rule.names(&access))
            .filter(|_| by_parts.level != Level::Deny)
        {
            Some(rule) => {
                let mut judgement = Judgement::from(&*rule);
                // Its parts are not asked about again when they run.
                judgement.reasons.extend(
                    by_parts
                        .reasons
                        .into_iter()
                        .filter(|_| by_parts.level == Level::Ask),
                );
                judgement
            }
            None => by_parts,
        }
    }

    fn nested_script(&self, source: &str, nesting_left: u8) -> Judgement {
        let Some(nesting_left) = nesting_left.checked_sub(1) else {
            return Judgement::new(Level::Ask, Reason::Unparsed);
        };
        let Some(script) = shell::parse(source) else {
            let is_judged_later = self.is_supervised && !shell::is_broken(source);
            let level = if is_judged_later {
                Level::Ordinary
            } else {
                Level::Ask
            };
            return Judgement::new(level, Reason::Unparsed);
        };
        let commands = script
            .commands
            .iter()
            .map(|words| self.command(words, nesting_left));
        commands
            .fold(Self::variables(&script), Judgement::and)
            .and(self.redirects(&script))
    }

    pub(super) fn variables(script: &shell::Script) -> Judgement {
        let changed = script
            .assigned
            .iter()
            .filter(|name| programs::changes_what_runs(name));
        changed
            .map(|name| Judgement::new(Level::Ordinary, Reason::SetsVariable(name.clone())))
            .fold(Judgement::read_only(), Judgement::and)
    }

    pub(super) fn redirects(&self, script: &shell::Script) -> Judgement {
        let outputs = script
            .outputs
            .iter()
            .map(|target| (self.redirect)(target, true));
        let inputs = script
            .inputs
            .iter()
            .map(|target| (self.redirect)(target, false));
        outputs
            .chain(inputs)
            .fold(Judgement::read_only(), Judgement::and)
    }

    pub(super) fn command(&self, words: &[Word], nesting_left: u8) -> Judgement {
        let Some(first) = words.first() else {
            return Judgement::read_only();
        };
        let name = base_name(&first.text);
        let is_known_program = is_known_program(first);
        let (arguments, has_plain_flags) = programs::past_global_flags(name, &words[1..]);
        let as_written: Vec<&str> = words.iter().map(|word| &*word.text).collect();
        let argv = programs::plain_argv(words);

        let rule = self
            .rules
            .deciding(|rule| match (&rule.subject, rule.action()) {
                (Subject::Command(pattern), RuleAction::Allow) => {
                    has_plain_flags
                        && (pattern.matches(&as_written)
                            || is_known_program && pattern.matches(&argv))
                }
                (Subject::Command(pattern), _) => {
                    pattern.matches(&as_written) || pattern.matches_loosely(&argv)
                }
                _ => false,
            });
        let offer = |words: usize| {
            let subcommand = argv.iter().skip(1).take(words - 1).map(|word| quote(word));
            let pattern: Vec<_> = [quote(&first.text)]
                .into_iter()
                .chain(subcommand)
                .chain(["*".into()])
                .collect();
            (first.literal && has_plain_flags).then(|| pattern.join(" "))
        };
        let own = rule.map(|rule| match (&rule.subject, rule.action()) {
            (Subject::Command(pattern), RuleAction::Ask) => {
                Judgement::from(&*rule).offering(offer((pattern.words().len() - 1).max(1)))
            }
            _ => Judgement::from(&*rule),
        });
        let inner = self
            .inner(name, arguments, nesting_left)
            .map(|(inner, is_transparent)| (inner, is_transparent && is_known_program));
        let ordinary = || Judgement {
            offers: offers::for_command(words),
            ..Judgement::new(Level::Ordinary, Reason::RunsCommand)
        };
        match (own, inner) {
            (Some(own), Some((inner, _))) if inner.level >= Level::Ask => own.and(inner),
            (Some(own), _) => own,
            (None, Some((inner, true))) => inner,
            (None, _) if is_known_program && programs::is_query(name, &words[1..]) => {
                Judgement::read_only()
            }
            (None, Some((inner, false))) if inner.level >= Level::Ask => ordinary().and(inner),
            (None, Some(_)) => ordinary(),
            (None, None) if is_known_program && has_plain_flags => {
                self.by_program(&argv, arguments).unwrap_or_else(ordinary)
            }
            (None, None) => ordinary(),
        }
    }

    /// For a command that no rule names, if what is known of its program lets it pass.
    fn by_program(&self, argv: &[&str], arguments: &[Word]) -> Option<Judgement> {
        let name = argv[0];
        if self.read_only.iter().any(|pattern| pattern.matches(argv))
            && !programs::writes_or_runs(name, arguments)
        {
            return Some(Judgement::read_only());
        }
        if !self.is_supervised {
            return None;
        }
        if programs::only_edits_files(name, arguments) {
            let rule = self.rules.about(&Access::write(self.workspace))?;
            return (rule.action() == RuleAction::Allow).then(|| Judgement::from(&*rule));
        }
        let stays_inside = FACTS.signallers.contains(name)
            || programs::plainly_fetched(name, arguments)?
                .iter()
                .all(self.stays_inside);
        stays_inside.then(|| Judgement::new(Level::Allowed, Reason::StaysInside))
    }

    /// The judgement of what a wrapper runs, and whether the wrapper does nothing besides.
    fn inner(&self, name: &str, arguments: &[Word], nesting_left: u8) -> Option<(Judgement, bool)> {
        let wrapped = programs::wrapped(name, arguments)?;
        let nesting_left = nesting_left.checked_sub(1)?;
        let commands = match wrapped.inner {
            Inner::Script(source) => {
                return Some((
                    self.nested_script(&source, nesting_left),
                    wrapped.is_transparent,
                ));
            }
            Inner::Commands(commands) => commands,
        };
        let each = commands
            .iter()
            .map(|words| self.command(words, nesting_left));
        let judgement = each.fold(Judgement::read_only(), Judgement::and);
        let stays_read_only = judgement.level == Level::ReadOnly
            && programs::only_adds_words(name, arguments, &commands);
        Some((judgement, wrapped.is_transparent || stays_read_only))
    }
}

/// Whether the name says which program it is: `./timeout` could be anything.
pub(super) fn is_known_program(word: &Word) -> bool {
    let folder = Path::new(&word.text)
        .parent()
        .and_then(Path::to_str)
        .unwrap_or_default();
    word.literal && (folder.is_empty() || SYSTEM_FOLDERS.contains(&folder))
}
