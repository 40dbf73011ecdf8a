//! Reads an agent's settings, and takes a project's permissions only if the user has trusted them.

use std::collections::BTreeSet;

use super::model::{Inherited, ProjectTrust};
use super::options::Options;
use super::reader::{Reader, Trusted};
use super::{claude, codex, gemini, opencode};
use crate::error::Result;
use crate::policy::{Adapter, Places};

/// The agents whose settings chiton reads.
pub const AGENTS: [Adapter; 5] = [
    Adapter::Claude,
    Adapter::Codex,
    Adapter::Gemini,
    Adapter::Kilo,
    Adapter::Opencode,
];

impl Inherited {
    /// `arguments` are the agent's. With `is_fixed`, only limits are taken.
    pub fn read(
        adapter: Adapter,
        arguments: &[String],
        places: &Places,
        is_fixed: bool,
    ) -> Result<Self> {
        let read = |trusted| read_trusting(trusted, adapter, Options(arguments), places);
        if is_fixed {
            return read(Trusted::Nobody);
        }
        let mut inherited = read(Trusted::UserAndProject)?;
        if let Some(project) = project_trust(&inherited, adapter, places) {
            if !project.is_trusted {
                inherited = read(Trusted::User)?;
            }
            inherited.project = Some(project);
        }
        Ok(inherited)
    }
}

fn read_trusting(
    trusted: Trusted,
    adapter: Adapter,
    options: Options,
    places: &Places,
) -> Result<Inherited> {
    let mut reader = Reader::new(places, trusted);
    match adapter {
        Adapter::Claude => claude::read(&mut reader, options)?,
        Adapter::Codex => codex::read(&mut reader, options)?,
        Adapter::Gemini => gemini::read(&mut reader, options),
        Adapter::Opencode => opencode::read(&mut reader, &opencode::OPENCODE),
        Adapter::Kilo => opencode::read(&mut reader, &opencode::KILO),
        Adapter::Custom | Adapter::Demo | Adapter::None => {}
    }
    Ok(reader.finish())
}

/// None if the project's files give no permission.
fn project_trust(inherited: &Inherited, adapter: Adapter, places: &Places) -> Option<ProjectTrust> {
    let mut permissions = Vec::new();
    let mut files = BTreeSet::new();
    for setting in inherited.all() {
        if setting.source.is_project && setting.widens {
            permissions.push(format!("{} = {:?}", setting.key, setting.value));
            files.insert(setting.source.name.clone());
        }
    }
    if permissions.is_empty() {
        return None;
    }
    // Only the permissions are hashed, so that a new model or theme does not ask again.
    let fingerprint = blake3::hash(permissions.join("\n").as_bytes()).to_string();
    let record = places.agent_trust_record(adapter);
    let trusted = std::fs::read_to_string(&record).ok();
    let is_trusted = trusted.as_ref() == Some(&fingerprint);
    Some(ProjectTrust {
        is_trusted,
        has_changed: trusted.is_some() && !is_trusted,
        permissions,
        files: files.into_iter().collect(),
        record,
        fingerprint,
    })
}
