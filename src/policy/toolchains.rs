//! What a toolchain needs besides files and variables. Each has a profile in `profiles/toolchains`.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE;

use super::backend::Capabilities;
use super::files::{FileRules, Zone};
use super::find_program::find_program;
use super::paths::{PathSet, Places, canonical, is_beneath};
use super::patterns::{base_name, wildcard_matches};
use super::toolchain_text::{
    Below, CacheText, Daemon, EnvironmentText, RootText, ToolchainText, VariablesText,
};
use crate::error::Result;

#[derive(Debug)]
pub struct Cache {
    /// As the tool spells it, and with no symlink in it.
    pub yours: PathBuf,
    pub yours_resolved: PathBuf,
    pub private: PathBuf,
    pub text: CacheText,
}

#[derive(Debug)]
pub struct Toolchains {
    /// What `{cache}` stands for.
    pub private: PathBuf,
    pub caches: Vec<Cache>,
    daemons: Vec<Daemon>,
}

impl Toolchains {
    /// Opens in `files` what they need.
    pub fn new(
        text: ToolchainText,
        files: &mut FileRules,
        capabilities: Capabilities,
        places: &Places,
    ) -> Result<Self> {
        // Only a supervisor can turn a link into a copy before it is written.
        let private = if capabilities.acts_on_paths() {
            places.cache.clone()
        } else {
            places.cache.join("unlinked")
        };
        let mut caches = Vec::new();
        for text in text.cache {
            let Some(yours) = text
                .yours
                .iter()
                .filter(|path| {
                    cfg!(target_os = "macos") || !path.as_ref().starts_with("~/Library/")
                })
                .find_map(|path| places.expand(path.as_ref().as_ref()))
            else {
                continue;
            };
            let private = text.private.within(&private);
            let cache = Cache {
                yours_resolved: places.canonical(&yours),
                yours,
                private,
                text,
            };
            // A link that the agent planted there must not widen its next session.
            if [&cache.yours, &cache.yours_resolved]
                .iter()
                .all(|yours| files.zone(yours) == Zone::Outside)
            {
                cache.open(files);
                caches.push(cache);
            }
        }
        for root in &text.root {
            root.open(files, places)?;
        }
        for environment in &text.environment {
            environment.open(files, places)?;
        }
        Ok(Self {
            private,
            caches,
            daemons: text.daemon,
        })
    }

    /// The name of the daemon that has this command line.
    pub fn daemon(&self, command: &str) -> Option<&str> {
        let is_it = |daemon: &&Daemon| {
            daemon
                .commands
                .iter()
                .any(|pattern| wildcard_matches(pattern, command))
        };
        Some(&self.daemons.iter().find(is_it)?.name)
    }

    pub fn is_daemons_port(&self, port: u16) -> bool {
        self.daemons
            .iter()
            .any(|daemon| daemon.ports.contains(&port))
    }

    /// New content for a file, with the user's cache in place of the private one if it records that.
    pub fn kept_on_disk(&self, file: &Path, content: Vec<u8>) -> Vec<u8> {
        match (self.recorded_in(file), std::str::from_utf8(&content)) {
            (Some(cache), Ok(text)) => text
                .replace(
                    &*cache.private.to_string_lossy(),
                    &cache.yours.to_string_lossy(),
                )
                .into(),
            _ => content,
        }
    }

    /// The cache whose place this file records.
    pub fn recorded_in(&self, file: &Path) -> Option<&Cache> {
        let has_end = |end: &String| {
            file.as_os_str()
                .as_encoded_bytes()
                .ends_with(end.as_bytes())
        };
        self.caches
            .iter()
            .find(|cache| cache.text.recorded_in.iter().any(has_end))
    }
}

impl Cache {
    fn open(&self, files: &mut FileRules) {
        if !self.yours.exists() {
            return;
        }
        for folder in [
            &self.text.link_files,
            &self.text.link_entries,
            &self.text.link_whole,
        ]
        .into_iter()
        .flatten()
        {
            files.open_to_read(&folder.within(&self.yours));
        }
        for file in &self.text.settings {
            files.leave_out_tokens(&file.within(&self.yours));
        }
    }

    /// A tool may be run through an interpreter, as in `python -m pip`.
    pub fn is_used_by(&self, argv: &[String]) -> bool {
        let is_named = |word: &String| {
            let mut programs = self.text.programs.iter();
            programs.any(|pattern| wildcard_matches(pattern, base_name(word)))
        };
        self.text.programs.is_empty() || argv.iter().take(3).any(is_named)
    }

    /// The text of a file in `recorded_in`, as programs inside see it.
    pub fn shown_inside(&self, text: &str) -> String {
        text.replace(
            &*self.yours.to_string_lossy(),
            &self.private.to_string_lossy(),
        )
    }
}

impl RootText {
    fn open(&self, files: &mut FileRules, places: &Places) -> Result<()> {
        let Some(top) = files.repository_top().map(Path::to_owned) else {
            return Ok(());
        };
        let above = places.workspace.ancestors().skip(1);
        for folder in above.take_while(|folder| is_beneath(folder, &top)) {
            if self
                .manifests
                .iter()
                .any(|name| name.within(folder).is_file())
            {
                let there = Places {
                    workspace: folder.into(),
                    ..places.clone()
                };
                // The agent may make a link there, so where one leads is not opened.
                files.open_to_write(PathSet::of_names(&self.write, &there)?);
            }
        }
        Ok(())
    }
}

impl VariablesText {
    pub fn apply_in(&self, workspace: &Path, top: Option<&Path>) -> bool {
        let has_any = |names: &[Below]| {
            let mut folders = workspace
                .ancestors()
                .take_while(|folder| is_beneath(folder, top.unwrap_or(workspace)));
            folders.any(|folder| names.iter().any(|name| name.within(folder).exists()))
        };
        has_any(&self.with_files)
            || find_program(self.with_program.as_ref()).is_ok() && !has_any(&self.unless_files)
    }
}

impl EnvironmentText {
    fn open(&self, files: &mut FileRules, places: &Places) -> Result<()> {
        let hashed = canonical(&self.hash_of.within(&places.workspace));
        let digest =
            ring::digest::digest(&ring::digest::SHA256, hashed.as_os_str().as_encoded_bytes());
        let hash = URL_SAFE.encode(&digest.as_ref()[..6]);
        let patterns = self
            .paths
            .iter()
            .map(|pattern| pattern.as_ref().replace("HASH", &hash));
        files.open_to_write(PathSet::new(patterns, places)?);
        Ok(())
    }
}
