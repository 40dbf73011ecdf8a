//! All that has been read from one agent's settings.

use std::path::{Path, PathBuf};

use super::setting::{AgentMode, Effect, Setting, Side};
use crate::policy::document::Document;
use crate::policy::hosts::HostPattern;
use crate::policy::rules::Use;

/// The agent's names for the tools that `chiton policy check` asks about.
#[derive(Debug, Clone, Copy, Default)]
pub struct ToolNames {
    pub shell: &'static str,
    pub edit: &'static str,
    pub read: &'static str,
    pub fetch: &'static str,
}

/// A file of the agent's rules, and the copy that the agent is given. In the copy the rules that ask allow
/// instead, since chiton asks first.
#[derive(Debug)]
pub(super) struct Amendment {
    pub(super) file: PathBuf,
    pub(super) original: String,
    pub(super) copy: String,
}

/// What the adapter needs to have Gemini CLI leave its prompts to chiton.
#[derive(Debug, Default)]
pub struct GeminiPolicy {
    /// The user's own policies, which `--policy` would replace.
    pub paths: Vec<PathBuf>,
    /// Tools that a setting wants confirmed, each with its command if it names one.
    pub confirmed: Vec<(String, Option<String>)>,
}

/// The permissions that a project's files give. They count only once the user has trusted them.
#[derive(Debug)]
pub struct ProjectTrust {
    pub is_trusted: bool,
    pub has_changed: bool,
    /// Each as `KEY = VALUE`.
    pub permissions: Vec<String>,
    pub files: Vec<String>,
    pub record: PathBuf,
    pub fingerprint: String,
}

#[derive(Debug, Default)]
pub struct Inherited {
    /// Of the rules that match a call, the last decides.
    pub(super) settings: Vec<Setting>,
    /// The agent's own sandbox. Here too the last match decides.
    pub(super) walls: Vec<Setting>,
    /// Whether that sandbox holds the agent's file tools, and not only its commands.
    pub(super) walls_hold_edits: bool,
    pub(super) amendments: Vec<Amendment>,
    /// Whether a mode that the user switches to may spare asks.
    pub(super) takes_permissions: bool,
    pub tools: ToolNames,
    /// The mode that the agent starts in.
    pub mode: AgentMode,
    /// Whether the agent refuses in place of a prompt, whichever mode it reports.
    pub never_prompts: bool,
    /// For each hook of the user's that answers the agent's prompts, the pattern for its tools.
    pub prompt_hooks: Vec<String>,
    /// The variables that the agent's own sandbox would keep from commands.
    pub secret_variables: Vec<String>,
    pub gemini: GeminiPolicy,
    pub project: Option<ProjectTrust>,
    pub warnings: Vec<String>,
}

impl Inherited {
    /// The agent takes the first answer to a prompt, so chiton must give none where the user's hook may say no.
    pub fn has_prompt_hook_for(&self, tool: &str) -> bool {
        self.prompt_hooks
            .iter()
            .any(|pattern| match fancy_regex::Regex::new(pattern) {
                Ok(regex) => regex.is_match(tool).unwrap_or(true),
                // Such as `*`.
                Err(_) => true,
            })
    }

    pub fn all(&self) -> impl Iterator<Item = &Setting> {
        self.settings.iter().chain(&self.walls)
    }

    pub(super) fn in_force(&self) -> impl Iterator<Item = &Effect> {
        self.settings
            .iter()
            .filter(|setting| !setting.is_ignored)
            .map(|setting| &setting.effect)
    }

    /// The setting that chose the mode.
    pub fn mode_setting(&self) -> Option<String> {
        let chose_it =
            |setting: &&Setting| matches!(setting.effect, Effect::Mode(mode) if mode == self.mode);
        self.settings.iter().rfind(chose_it).map(Setting::name)
    }

    /// The extra folders that the user opened.
    pub fn folders(&self) -> impl Iterator<Item = (&Path, Use)> {
        self.in_force().filter_map(|effect| match effect {
            Effect::Folder(path, access) => Some((&**path, *access)),
            _ => None,
        })
    }

    /// The folders that permissions reach into. Secret and protected names count there too.
    pub fn reached_folders(&self) -> Vec<&Path> {
        let by_rule = self
            .in_force()
            .flat_map(Effect::allowed_paths)
            .flat_map(|paths| paths.starts());
        by_rule
            .chain(self.folders().map(|(path, _)| path))
            .collect()
    }

    /// The hosts that the user allowed for commands.
    pub fn hosts(&self) -> impl Iterator<Item = &HostPattern> {
        let opened = self
            .walls
            .iter()
            .filter(|wall| wall.widens && !wall.is_ignored);
        opened.filter_map(|wall| match &wall.effect {
            Effect::Wall(Side::Hosts(pattern), _) => pattern.as_ref(),
            _ => None,
        })
    }

    /// The copy counts only while the file is as it was read, since chiton's rules are from then.
    pub fn amended(&self, path: &Path) -> Option<Vec<u8>> {
        let amendment = self
            .amendments
            .iter()
            .find(|amendment| amendment.file == path)?;
        let now = Document::read(path).ok()??;
        if now.text != amendment.original {
            return None;
        }
        Some(amendment.copy.clone().into())
    }
}

impl ProjectTrust {
    pub fn standing(&self) -> String {
        let state = if self.has_changed {
            "have changed since you trusted them"
        } else {
            "are not trusted"
        };
        format!("the permissions in {} {state}", self.files.join(", "))
    }
}
