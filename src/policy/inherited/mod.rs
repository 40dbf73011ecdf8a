//! What the user told the agent, in its own flags and settings: limits that must hold, and permissions
//! that spare asks. One file reads each agent's formats into the same few effects.

mod calls;
mod claude;
mod codex;
mod codex_rules;
mod gemini;
mod opencode;
pub mod options;
mod reader;
mod setting;
mod walls;

use std::path::{Path, PathBuf};

pub use calls::{Attempt, Object};
pub use gemini::GeminiPolicy;
pub use opencode::{CONFIG_VARIABLE as OPENCODE_CONFIG, rules_in_force as opencode_rules};
use options::Options;
use reader::Reader;
pub use setting::{AgentMode, Setting};
use setting::{Effect, Side};

use super::rules::Use;
use super::{Adapter, Places};
use crate::error::Result;

pub const AGENTS: [Adapter; 4] = [
    Adapter::Claude,
    Adapter::Codex,
    Adapter::Gemini,
    Adapter::Opencode,
];

/// Whose permissions count. Limits always do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Trusted {
    Nobody,
    User,
    UserAndProject,
}

/// The agent's names for the tools that `chiton policy check` asks about.
#[derive(Debug, Clone, Copy, Default)]
pub struct ToolNames {
    pub shell: &'static str,
    pub edit: &'static str,
    pub read: &'static str,
    pub fetch: &'static str,
}

/// A file of rules as the agent gets it, with those that ask left to chiton.
#[derive(Debug)]
struct Amendment {
    file: PathBuf,
    original: String,
    copy: String,
}

/// The permissions that a project's files give.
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
    settings: Vec<Setting>,
    /// The agent's own sandbox. Here too the last match decides.
    walls: Vec<Setting>,
    /// Whether that sandbox holds the agent's file tools, and not only its commands.
    walls_hold_edits: bool,
    amendments: Vec<Amendment>,
    /// Whether a mode that the user switches to may spare asks.
    takes_permissions: bool,
    pub tools: ToolNames,
    /// At the start.
    pub mode: AgentMode,
    /// Whether the agent refuses in place of a prompt, whichever mode it reports.
    pub never_prompts: bool,
    /// Whether hooks of the user's answer Claude Code's prompts, which must then still come about.
    pub has_prompt_hooks: bool,
    pub gemini: GeminiPolicy,
    pub project: Option<ProjectTrust>,
    pub warnings: Vec<String>,
}

impl Inherited {
    /// `arguments` are the agent's. With `is_fixed`, only limits are taken.
    pub fn read(
        adapter: Adapter,
        arguments: &[String],
        places: &Places,
        is_fixed: bool,
    ) -> Result<Self> {
        let read_with = |trusted| {
            let mut reader = Reader::new(places, trusted);
            let options = Options(arguments);
            match adapter {
                Adapter::Claude => claude::read(&mut reader, options)?,
                Adapter::Codex => codex::read(&mut reader, options)?,
                Adapter::Gemini => gemini::read(&mut reader, options),
                Adapter::Opencode => opencode::read(&mut reader),
                Adapter::Demo | Adapter::None => {}
            }
            Ok(reader.finish())
        };
        if is_fixed {
            return read_with(Trusted::Nobody);
        }
        let whole: Self = read_with(Trusted::UserAndProject)?;
        let Some(project) = whole.project_trust(adapter, places) else {
            return Ok(whole);
        };
        let inherited = if project.is_trusted {
            whole
        } else {
            read_with(Trusted::User)?
        };
        Ok(Self {
            project: Some(project),
            ..inherited
        })
    }

    /// Only the permissions are hashed, so that a new model or theme does not ask again.
    fn project_trust(&self, adapter: Adapter, places: &Places) -> Option<ProjectTrust> {
        let given = self
            .all()
            .filter(|setting| setting.source.is_project && setting.widens)
            .collect::<Vec<_>>();
        let permissions = given
            .iter()
            .map(|one| format!("{} = {:?}", one.key, one.value))
            .collect::<Vec<_>>();
        let fingerprint = blake3::hash(permissions.join("\n").as_bytes()).to_string();
        let record = places.agent_trust_record(adapter);
        let trusted = std::fs::read_to_string(&record).ok();
        let is_trusted = trusted.as_ref() == Some(&fingerprint);
        let files = given
            .iter()
            .map(|one| one.source.name.clone())
            .collect::<std::collections::BTreeSet<_>>();
        (!given.is_empty()).then(|| ProjectTrust {
            is_trusted,
            has_changed: trusted.is_some() && !is_trusted,
            permissions,
            files: files.into_iter().collect(),
            record,
            fingerprint,
        })
    }

    pub fn all(&self) -> impl Iterator<Item = &Setting> {
        self.settings.iter().chain(&self.walls)
    }

    fn in_force(&self) -> impl Iterator<Item = &Effect> {
        self.settings
            .iter()
            .filter(|setting| !setting.is_ignored)
            .map(|setting| &setting.effect)
    }

    /// The setting that chose the mode.
    pub fn mode_setting(&self) -> Option<String> {
        let is_it = |one: &&Setting| matches!(one.effect, Effect::Mode(mode) if mode == self.mode);
        self.settings.iter().rfind(is_it).map(Setting::name)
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
    pub fn hosts(&self) -> impl Iterator<Item = &super::hosts::HostPattern> {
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
        let now = super::document::Document::read(path).ok()??;
        (now.text == amendment.original).then(|| amendment.copy.clone().into())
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
