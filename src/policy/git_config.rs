//! The files, hooks and programs that the user's git config names.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::document::{MAX_BYTES, read_small};
use super::find_program::find_on_host;
use super::git::Repository;
use super::installations;
use super::known::KNOWN;
use super::paths::{Places, canonical, is_beneath};
use super::plain::has_secret_word;
use crate::event::redact;

const MAX_FILES: usize = 64;
const MAX_HOOKS: usize = 256;
/// A program may come after an interpreter and its flags.
const MAX_WORDS: usize = 4;

#[derive(Default)]
pub struct Named {
    pub readable: Vec<PathBuf>,
    /// Included files that hold a token.
    pub with_tokens: Vec<PathBuf>,
    /// Included files and hooks that the agent could change.
    pub run_on_host: Vec<PathBuf>,
    pub templates: Vec<PathBuf>,
}

struct Follower<'a> {
    repository: &'a Repository,
    places: &'a Places,
    is_writable: &'a dyn Fn(&Path) -> bool,
    seen: Vec<PathBuf>,
    named: Named,
}

/// Follows every include, whatever its condition: that may come true while the session runs.
pub fn follow(
    repository: &Repository,
    places: &Places,
    is_writable: &dyn Fn(&Path) -> bool,
) -> Named {
    let mut follower = Follower {
        repository,
        places,
        is_writable,
        seen: Vec::new(),
        named: Named::default(),
    };
    let users = KNOWN
        .git_config
        .files
        .iter()
        .filter_map(|file| places.expand(file));
    let repositorys = repository
        .folders
        .first()
        .map(|folder| folder.join("config"));
    for file in users.chain(repositorys) {
        follower.follow_file(&file, false);
    }
    follower.named
}

impl Follower<'_> {
    fn follow_file(&mut self, file: &Path, is_included: bool) {
        if self.seen.len() == MAX_FILES || self.seen.iter().any(|seen| seen == file) {
            return;
        }
        let Ok(text) = read_small(file, MAX_BYTES) else {
            return;
        };
        self.seen.push(file.into());
        if !is_included && !may_name_something(&text) {
            return;
        }
        let settings = self.settings_in(file).unwrap_or_default();
        let is_secret = |(key, value): &(String, String)| {
            let name = key.rsplit('.').next().unwrap_or_default();
            has_secret_word(name) && name != "signingkey"
                || redact(key) != *key
                || redact(value) != *value
        };
        if is_included && settings.iter().any(is_secret) {
            self.named.with_tokens.push(file.into());
        } else if is_included {
            self.open(file.into());
        }
        for (key, value) in &settings {
            self.follow_setting(file, key, value);
        }
    }

    /// As git itself reads them.
    fn settings_in(&self, file: &Path) -> Option<Vec<(String, String)>> {
        let listing = Command::new(find_on_host("git".as_ref(), self.is_writable)?)
            .args(["config", "--null", "--list", "--file"])
            .arg(file)
            .current_dir("/")
            .stdin(Stdio::null())
            .output()
            .ok()?;
        let listing = String::from_utf8_lossy(&listing.stdout);
        let settings = listing
            .split('\0')
            .filter_map(|setting| setting.split_once('\n'));
        Some(
            settings
                .map(|(key, value)| (key.to_lowercase(), value.into()))
                .collect(),
        )
    }

    fn follow_setting(&mut self, file: &Path, key: &str, value: &str) {
        let known = &KNOWN.git_config;
        if known.commands.contains(key) {
            return self.follow_command(value);
        }
        let is_include = known.includes.contains(key);
        let start = if is_include {
            file.parent()
        } else {
            self.repository.top.as_deref()
        };
        let Some(path) = self.expand(value).or_else(|| Some(start?.join(value))) else {
            return;
        };
        if (self.is_writable)(&canonical(&path)) {
            // What a file says that came with the project, or from the agent, widens nothing.
            let is_code = is_include || known.hook_folders.contains(key);
            if is_code && !self.places.workspace.starts_with(canonical(&path)) {
                self.named.run_on_host.push(path);
            }
        } else if is_include {
            self.follow_file(&path, true);
        } else if known.hook_folders.contains(key) {
            self.open_hooks(path);
        } else if known.templates.contains(key) {
            self.open_hooks(path.join("hooks"));
            self.named.templates.push(path.clone());
            self.open(path);
        } else if known.paths.contains(key) || key == "user.signingkey" && value.ends_with(".pub") {
            self.open(path);
        }
    }

    /// Only a word that stands for a program counts. Other arguments may be files that hold secrets.
    fn follow_command(&mut self, command: &str) {
        let words = command
            .trim_start_matches('!')
            .split_whitespace()
            .take(MAX_WORDS);
        for word in words.filter(|word| !word.starts_with('-')) {
            let word = word.replace(['"', '\''], "");
            let name = super::patterns::base_name(&word);
            if let Some(file) = self.expand(&word).filter(|file| file.is_file()) {
                self.open_program(&file);
            }
            if !KNOWN.shells.contains(name) && !KNOWN.readers.interpreters.contains(name) {
                break;
            }
        }
    }

    fn open_hooks(&mut self, folder: PathBuf) {
        let hooks = folder
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .take(MAX_HOOKS);
        for link in hooks
            .map(|hook| hook.path())
            .filter(|hook| hook.is_symlink())
        {
            self.open_program(&link);
        }
        self.open(folder);
    }

    fn open_program(&mut self, file: &Path) {
        if self.is_beyond_the_agent(file) {
            self.named
                .readable
                .extend(installations::package_of(file, self.places));
        }
    }

    fn open(&mut self, path: PathBuf) {
        if self.is_beyond_the_agent(&path) && !is_beneath(&self.places.home, &canonical(&path)) {
            self.named.readable.push(path);
        }
    }

    /// A link that the agent planted on the way must not widen its next session.
    fn is_beyond_the_agent(&self, path: &Path) -> bool {
        let is_named_plainly = |step: &Path| {
            !step.is_symlink()
                || !step
                    .parent()
                    .is_some_and(|folder| (self.is_writable)(&canonical(folder)))
        };
        !(self.is_writable)(&canonical(path)) && path.ancestors().all(is_named_plainly)
    }

    /// None for a relative path.
    fn expand(&self, written: &str) -> Option<PathBuf> {
        let mut homes = ["~/", "$HOME/", "${HOME}/"].into_iter();
        match homes.find_map(|home| written.strip_prefix(home)) {
            Some(rest) => Some(self.places.home.join(rest)),
            None => written.starts_with('/').then(|| written.into()),
        }
    }
}

/// Most repositories' own config names nothing, and starting git would delay each session.
fn may_name_something(text: &[u8]) -> bool {
    let text = String::from_utf8_lossy(text).to_lowercase();
    let is_usual = |line: &&str| {
        let key = line.split('=').next().unwrap_or_default().trim();
        ["url", "fetch", "merge", "filemode"].contains(&key)
            || key.starts_with('[') && key.ends_with(']')
    };
    let mut lines = text.lines().filter(|line| !is_usual(line));
    lines.any(|line| {
        KNOWN
            .git_config
            .signs
            .iter()
            .any(|sign| line.contains(sign))
    })
}
