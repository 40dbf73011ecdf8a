//! Says in plain words what kind of thing a command is, and finds the text of the project's scripts that it runs.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::command_facts::{FACTS, ScriptRunner};
use super::offers::Code;
use super::patterns::base_name;
use super::programs::{self, Inner};
use super::settings;
use super::shell::{self, Word};

const MAX_NESTING: u8 = 4;
const MAX_COMMANDS: usize = 256;
const MAX_SCRIPTS: usize = 8;
const MAX_SCRIPT_LINES: usize = 40;
const MAX_LINE_CHARS: usize = 400;
const RUNS_A_SCRIPT: &str = "runs a project script";

/// The text of a script that a command runs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ProjectScript {
    /// As in `test in package.json`.
    pub name: String,
    pub text: String,
}

#[derive(Debug, Default, Clone)]
pub struct Outline {
    /// Each completes "it …".
    pub does: Vec<&'static str>,
    pub scripts: Vec<ProjectScript>,
}

/// Gives the text and the short name of a file of the project's. None for one that may not be shown.
pub type ReadProjectFile<'a> = &'a dyn Fn(&Path) -> Option<(String, String)>;

impl Outline {
    pub fn of(source: &str, cwd: &Path, read: ReadProjectFile) -> Self {
        let mut walk = Walk {
            outline: Self::default(),
            read,
            commands_left: MAX_COMMANDS,
        };
        walk.script(source, Some(cwd), MAX_NESTING);
        walk.outline
    }
}

struct Walk<'a> {
    outline: Outline,
    read: ReadProjectFile<'a>,
    commands_left: usize,
}

impl Walk<'_> {
    fn note(&mut self, does: &'static str) {
        if !self.outline.does.contains(&does) {
            self.outline.does.push(does);
        }
    }

    /// `cwd` is None where it is not known.
    fn script(&mut self, source: &str, cwd: Option<&Path>, nesting_left: u8) {
        let Some(script) = shell::parse(source) else {
            for words in shell::split_roughly(source) {
                self.command(&words, None, 0);
            }
            return;
        };
        for (words, folder) in script.commands.iter().zip(&script.folders) {
            let cwd = cwd.filter(|_| folder.literal && !folder.text.starts_with('~'));
            let cwd = cwd.map(|cwd| cwd.join(&folder.text));
            self.command(words, cwd.as_deref(), nesting_left);
        }
        if !script.outputs.iter().all(|to| to.text.starts_with("/dev/")) {
            self.note("writes a file");
        }
    }

    fn command(&mut self, words: &[Word], cwd: Option<&Path>, nesting_left: u8) {
        let (Some((first, arguments)), Some(left)) =
            (words.split_first(), self.commands_left.checked_sub(1))
        else {
            return;
        };
        self.commands_left = left;
        let argv = programs::plain_argv(words);
        for kind in FACTS.kind.iter().filter(|kind| kind.matches(&argv)) {
            self.note(&kind.does);
        }
        let Some(nesting_left) = nesting_left.checked_sub(1) else {
            return;
        };
        let name = base_name(&first.text);
        let changes_folder =
            |word: &Word| word.text.starts_with("-C") || word.text.starts_with("--chdir");
        let cwd = cwd.filter(|_| name != "env" || !arguments.iter().any(changes_folder));
        match programs::wrapped(name, arguments).map(|wrapped| wrapped.inner) {
            Some(Inner::Script(source)) => self.script(&source, cwd, nesting_left),
            Some(Inner::Commands(commands)) => {
                for words in commands {
                    self.command(words, cwd, nesting_left);
                }
            }
            None => self.find_script(first, arguments, cwd, nesting_left),
        }
    }

    fn find_script(&mut self, first: &Word, arguments: &[Word], cwd: Option<&Path>, nesting: u8) {
        let name = base_name(&first.text);
        let mut runners = FACTS.scripts.iter();
        if let Some(runner) = runners.find(|runner| runner.programs.contains(name)) {
            self.named_script(runner, arguments, cwd, nesting);
        } else if programs::is_interpreter(name) {
            match Code::of(arguments) {
                Code::File(at) => self.script_file(&arguments[at], cwd, name, nesting),
                Code::Inline => self.note("runs code that is part of the command"),
                Code::Module(_) | Code::None => {}
            }
        } else if first.text.contains('/') {
            self.script_file(first, cwd, "", nesting);
        }
    }

    fn script_file(&mut self, file: &Word, cwd: Option<&Path>, interpreter: &str, nesting: u8) {
        let Some(cwd) = cwd.filter(|_| file.literal) else {
            return;
        };
        let Some((name, text)) = (self.read)(&cwd.join(&file.text)) else {
            return;
        };
        let first_line = text.lines().next().unwrap_or_default();
        let is_shell = programs::is_shell(interpreter)
            || first_line.starts_with("#!") && first_line.split([' ', '/']).any(programs::is_shell);
        if self.show(name, &text) && is_shell {
            self.script(&text, Some(cwd), nesting);
        }
    }

    fn named_script(
        &mut self,
        runner: &ScriptRunner,
        arguments: &[Word],
        cwd: Option<&Path>,
        nesting: u8,
    ) {
        let (folder, operands) = folder_and_operands(runner, arguments, cwd);
        let wanted = match operands[..] {
            [run, name, ..] if runner.after.contains(run) => {
                self.note(RUNS_A_SCRIPT);
                name
            }
            [name, ..] => runner.aliases.get(name).map_or(name, String::as_str),
            [] => "",
        };
        let is_after_run = operands
            .first()
            .is_some_and(|word| runner.after.contains(word));
        let Some(folder) = folder.filter(|_| is_after_run || runner.directly.contains(wanted))
        else {
            return;
        };
        let mut files = runner.file.iter().map(|name| folder.join(name));
        let Some((file, content)) = files.find_map(|path| (self.read)(&path)) else {
            return;
        };
        let found = if file.ends_with(".json") {
            json_scripts(&file, &content, wanted)
        } else {
            super::recipes::of(&content, &operands)
        };
        for (name, text) in found {
            if self.show(format!("{name} in {file}"), &text) {
                self.script(&text, Some(&folder), nesting);
            }
        }
    }

    /// False if it is on show already, or there is no more room.
    fn show(&mut self, name: String, text: &str) -> bool {
        self.note(RUNS_A_SCRIPT);
        let scripts = &mut self.outline.scripts;
        if scripts.len() == MAX_SCRIPTS || scripts.iter().any(|script| script.name == name) {
            return false;
        }
        let cut = |line: &str| crate::event::text::abridge(line, MAX_LINE_CHARS).into_owned();
        let mut lines: Vec<String> = text.lines().take(MAX_SCRIPT_LINES).map(cut).collect();
        if let more @ 1.. = text.lines().count() - lines.len() {
            lines.push(format!("… and {more} more lines"));
        }
        let text = lines.join("\n");
        scripts.push(ProjectScript { name, text });
        true
    }
}

/// The folder that holds the runner's file, if that is known, and the arguments that are no flags.
fn folder_and_operands<'a>(
    runner: &ScriptRunner,
    arguments: &'a [Word],
    cwd: Option<&Path>,
) -> (Option<PathBuf>, Vec<&'a str>) {
    let mut folder = cwd.map(PathBuf::from);
    let mut operands = Vec::new();
    let mut words = arguments.iter().map(|word| word.text.as_str());
    while let Some(word) = words.next().filter(|word| *word != "--") {
        let (flag, value) = word.split_once('=').unzip();
        if runner.folder_flags.contains(flag.unwrap_or(word)) {
            let below = value.or_else(|| words.next()).unwrap_or_default();
            folder = folder.map(|folder| folder.join(below));
        } else if let Some((flag, below)) = word.split_at_checked(2)
            && runner.folder_flags.contains(flag)
        {
            folder = folder.map(|folder| folder.join(below));
        } else if runner.elsewhere_flags.contains(word) {
            folder = None;
        } else if !word.starts_with('-') && flag.is_none() && word.parse::<u32>().is_err() {
            operands.push(word);
        }
    }
    (folder, operands)
}

/// The script, with those that run before and after it.
fn json_scripts(file: &str, content: &str, wanted: &str) -> Vec<(String, String)> {
    let manifest = settings::parse(file.as_ref(), content.as_bytes()).unwrap_or_default();
    let Some(scripts) = manifest.get("scripts").or(manifest.get("tasks")) else {
        return Vec::new();
    };
    let with_text = |name: String| {
        let script = scripts.get(&name)?;
        Some((name, script.as_str().map_or(script.to_string(), Into::into)))
    };
    if wanted.is_empty() || scripts.get(wanted).is_none() {
        return Vec::new();
    }
    let names = ["pre", "", "post"].map(|prefix| format!("{prefix}{wanted}"));
    names.into_iter().filter_map(with_text).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outline(source: &str) -> Outline {
        let read = |path: &Path| {
            let path: PathBuf = path.components().collect();
            let text = match path.to_str()? {
                "/p/package.json" => {
                    "\u{feff}{\"scripts\": {\"pretest\": \"npm run clean\", \"test\": \"vitest\", \"clean\": \"rm -r data\"}}"
                }
                "/p/web/package.json" => r#"{"scripts": {"test": "jest"}}"#,
                "/p/Makefile" => {
                    "CC := cc\r\n.PHONY: all\r\nall: app\r\n\techo built\r\nwipe:\r\n\tgit clean -fd\r\n"
                }
                "/p/go.sh" => "#!/bin/sh\nnpm ci\n",
                _ => return None,
            };
            Some((path.strip_prefix("/p").ok()?.to_str()?.into(), text.into()))
        };
        Outline::of(source, "/p".as_ref(), &read)
    }

    #[test]
    fn each_command_is_named_for_what_it_does() {
        let rows = [
            ("git -C . reset --hard HEAD~1", "discards uncommitted work"),
            ("git checkout -- a", "discards uncommitted work"),
            ("git restore --staged a", ""),
            ("git clean -fd", "deletes the files that git does not track"),
            ("git clean -nx", ""),
            ("ls | xargs rm", "deletes files"),
            ("find . -name x -delete", "deletes files"),
            ("timeout 9 sh -c 'pnpm add x'", "installs packages"),
            ("python3 -m pip install x", "installs packages"),
            ("cargo publish", "publishes"),
            ("mkdir publish", "makes files or folders"),
            ("sed -i s/^2$/two/ a", "changes files"),
            ("sed -n /i/p a 2>/dev/null", ""),
            ("echo x >f", "writes a file"),
            ("./go.sh", "runs a project script; installs packages"),
            ("npm run -w web x", "runs a project script"),
            ("frobnicate", ""),
        ];
        for (command, expected) in rows {
            assert_eq!(outline(command).does.join("; "), expected, "{command}");
        }
    }

    #[test]
    fn a_script_is_shown_from_the_folder_in_which_it_runs() {
        let rows: [(_, &[_]); 9] = [
            ("env -C web npm test", &[]),
            ("make -Cweb wipe", &[]),
            (
                "(cd web); npm t",
                &[
                    "pretest in package.json: npm run clean",
                    "clean in package.json: rm -r data",
                    "test in package.json: vitest",
                ],
            ),
            ("cd web && yarn test", &["test in web/package.json: jest"]),
            ("npm --prefix=web test", &["test in web/package.json: jest"]),
            ("cd $x && npm test", &[]),
            ("npm install", &[]),
            ("make -j 4", &["all in Makefile: all: app\n\techo built"]),
            ("make wipe", &["wipe in Makefile: wipe:\n\tgit clean -fd"]),
        ];
        for (command, expected) in rows {
            let scripts = outline(command).scripts.into_iter();
            let shown: Vec<_> = scripts
                .map(|one| format!("{}: {}", one.name, one.text))
                .collect();
            assert_eq!(shown, expected, "{command}");
        }
        assert!(outline("npm test").does.contains(&"deletes files"));
    }
}
