//! The `[[toolchain.*]]` tables of a profile.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use super::paths::PathPattern;

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ToolchainText {
    pub cache: Vec<CacheText>,
    pub root: Vec<RootText>,
    pub environment: Vec<EnvironmentText>,
    pub daemon: Vec<Daemon>,
    pub variables: Vec<VariablesText>,
}

/// Variables that would disturb another tool, and so are set only where this one may be used.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VariablesText {
    pub set: BTreeMap<String, String>,
    /// They are set in a project that has one of these files.
    pub with_files: Vec<Below>,
    /// They are also set if this program is installed, unless the project has one of `unless_files`.
    pub with_program: String,
    pub unless_files: Vec<Below>,
}

/// A tool's cache or home. The agent has a private one, which also shows what yours holds.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CacheText {
    /// Where yours is. The first whose variable is set counts. One in `~/Library` counts only on macOS.
    pub yours: Vec<PathPattern>,
    /// Where the private one is, below `{cache}`.
    pub private: Below,
    /// The links are made when the first of these programs runs. With none, any program counts.
    #[serde(default)]
    pub programs: Vec<String>,
    /// Folders in it whose files are linked one by one, so that the tool can add to them.
    #[serde(default)]
    pub link_files: Vec<Below>,
    /// Whether those files are copied instead, for a tool that takes no link.
    #[serde(default)]
    pub copies: bool,
    /// Folders in it whose entries are linked whole, but for hidden ones.
    #[serde(default)]
    pub link_entries: Vec<Below>,
    /// Folders in it that are linked whole, so that what the tool makes there goes to yours.
    #[serde(default)]
    pub link_whole: Vec<Below>,
    /// Files, or folders of files, in it that are copied at the start, without their tokens.
    #[serde(default)]
    pub settings: Vec<Below>,
    /// If given, only these tables of those TOML files are copied.
    #[serde(default)]
    pub tables: Vec<String>,
    /// Files of a project that record where the cache is. Inside, they name the private one.
    #[serde(default)]
    pub recorded_in: Vec<String>,
}

/// What may be written in a folder between the workspace and the top of its repository.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RootText {
    /// One of these files shows that the folder is the root of a project.
    pub manifests: Vec<Below>,
    pub write: Vec<PathPattern>,
}

/// A virtual environment that a tool keeps for this project, but outside it. It may be changed.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EnvironmentText {
    /// `HASH` stands for the first 8 characters of a SHA-256, in the Base64 of URLs.
    pub paths: Vec<PathPattern>,
    /// The path in the workspace that is hashed.
    pub hash_of: Below,
}

/// A program that works for its clients. One that was started outside the sandbox is never reached.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Daemon {
    pub name: String,
    /// Patterns for its whole command line.
    pub commands: Vec<String>,
    /// On these ports, it is looked for even if they are allowed.
    #[serde(default)]
    pub ports: Vec<u16>,
}

/// A relative path with no `..` in it.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Below(PathBuf);

impl TryFrom<String> for Below {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parts = Path::new(&text)
            .components()
            .filter(|part| *part != Component::CurDir);
        let path: PathBuf = parts.collect();
        if path
            .components()
            .all(|part| matches!(part, Component::Normal(_)))
        {
            Ok(Self(path))
        } else {
            Err(format!("`{text}` must be a relative path with no `..`"))
        }
    }
}

impl Below {
    pub fn within(&self, folder: &Path) -> PathBuf {
        folder.iter().chain(&self.0).collect()
    }
}

impl ToolchainText {
    pub fn merge(&mut self, upper: Self) {
        self.cache.extend(upper.cache);
        self.root.extend(upper.root);
        self.environment.extend(upper.environment);
        self.daemon.extend(upper.daemon);
        self.variables.extend(upper.variables);
    }

    pub fn is_empty(&self) -> bool {
        self.cache.is_empty()
            && self.root.is_empty()
            && self.environment.is_empty()
            && self.daemon.is_empty()
            && self.variables.is_empty()
    }
}
