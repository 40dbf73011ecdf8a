//! What the user's own helpers and shells get, and tool calls do not.

use std::path::{Path, PathBuf};

use super::{Gate, Origin, State};
use crate::event::Access;
use crate::policy::programs::SHELLS;
use crate::policy::{Verdict, is_beneath, startup};
use crate::process::Process;

/// What the user's settings name for one helper.
#[derive(Debug, Default)]
pub struct Needs {
    pub files: Vec<PathBuf>,
    /// Each stand-in, with the value of the same length that it stands for.
    pub values: Vec<(String, String)>,
}

impl Needs {
    /// Anything shorter could turn up by chance inside other text.
    pub const DISTINCT: usize = 8;

    /// `words` are a program's arguments and variables, each ended by a zero.
    pub fn fill_in(&self, words: &mut [u8]) {
        for (stand_in, value) in self.values.iter().filter(|(_, value)| !value.is_empty()) {
            for start in memchr::memmem::find_iter(words, stand_in).collect::<Vec<_>>() {
                let end = start + value.len();
                let is_whole =
                    start > 0 && b"=\0".contains(&words[start - 1]) && words.get(end) == Some(&0);
                if is_whole || value.len() >= Self::DISTINCT {
                    words[start..end].copy_from_slice(value.as_bytes());
                }
            }
        }
    }
}

impl Gate {
    /// For a helper that has just been loaded, and has variables to get.
    pub fn needs_of(&self, process: Process) -> Option<std::sync::Arc<Needs>> {
        let origin = self.state().processes.origin(process);
        origin
            .needs
            .filter(|needs| !needs.values.is_empty() && origin.branch == Some(process))
    }

    /// A folder that is named does not give away the keys in it.
    pub(super) fn is_named_for(&self, origin: &Origin, is_in_call: bool, path: &Path) -> bool {
        let is_named = |file: &PathBuf| {
            file == path
                || is_beneath(path, file)
                    && !self.policy.files.is_secret_elsewhere(path)
                    && !self.is_secret(path)
        };
        let by_agent = || {
            self.recognizer
                .as_ref()
                .is_some_and(|recognizer| recognizer.is_in_settings(path))
        };
        origin
            .needs
            .as_ref()
            .is_some_and(|needs| needs.files.iter().any(is_named))
            || origin.is_agent() && !is_in_call && by_agent()
    }

    /// Whether this is where `/proc` shows the values that a helper was given.
    pub(super) fn shows_helpers_values(&self, origin: &Origin, path: &Path) -> bool {
        let is_listing =
            path.starts_with("/proc") && (path.ends_with("environ") || path.ends_with("cmdline"));
        is_listing
            && origin.needs.is_none()
            && self
                .recognizer
                .as_ref()
                .is_some_and(|recognizer| recognizer.holds_withheld_value(path))
    }

    /// Whether a shell that opens this gets only its aliases and functions.
    pub(super) fn gets_definitions(&self, state: &State, origin: &Origin, path: &Path) -> bool {
        let access = Access::read(path);
        self.policy.startup.is_users(path)
            && is_shell(origin)
            && matches!(self.policy.files.read(path, true), Verdict::Ask(_))
            && self.limiting_rule(&access).is_none()
            && !self.is_allowed(state, state.calls.owner(origin, &access), &access, false)
    }

    pub(super) fn startup_copy(&self, origin: &Origin, path: &Path) -> Option<String> {
        match &self.policy.startup {
            files if files.is_systems(path) && is_shell(origin) => startup::keeping_path(path),
            files if files.is_users(path) && self.gets_definitions(&self.state(), origin, path) => {
                Some(self.policy.definitions_in(path))
            }
            _ => None,
        }
    }
}

/// A login shell has a `-` before its name.
fn is_shell(origin: &Origin) -> bool {
    SHELLS.contains(&origin.program().trim_start_matches('-'))
}
