//! What one session has been exposed to: untrusted input, and files that other sessions planted.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use jiff::Timestamp;

use super::content::{self, FileStat, record_of};
use super::story::Chain;
use crate::error::Result;
use crate::event::{CallId, ContentId, SessionId, redact};
use crate::os::file_clock;
use crate::policy::Policy;
use crate::sync::lock;
use crate::timeline::{Author, Input, Provenance, Store};

/// The first half of these stay, and the later ones give way to newer.
const MAX_INPUTS: usize = 16;
const MAX_SOURCE_CHARS: usize = 200;
/// How many files each of a session's tables remembers. Beyond it, a read goes unlisted and a run is looked up again.
pub const MAX_FILES: usize = 100_000;

/// Who does something.
#[derive(Debug, Clone)]
pub struct Actor {
    pub call: Option<CallId>,
    pub summary: Arc<str>,
    pub is_uncertain: bool,
}

/// A file that another session wrote after untrusted input, and that this one has read or run.
#[derive(Debug, Clone)]
pub struct Planted {
    pub path: PathBuf,
    pub provenance: Provenance,
    /// None stands for every call, as all descend from the launched command.
    call: Option<CallId>,
    pub(super) was_run: bool,
}

#[derive(Default)]
struct State {
    /// What the model may have seen, and since when.
    inputs: Vec<(Input, Timestamp)>,
    /// For each call, the first download or dependency that only its programs saw.
    unseen_inputs: HashMap<Option<CallId>, (Input, Timestamp)>,
    encountered: Vec<Planted>,
    /// The calls that run whatever they read, as `cat FILE | sh` does.
    running_input: HashSet<Option<CallId>>,
    /// Saves hashing a file again while it stays the same.
    hashes: HashMap<PathBuf, (FileStat, ContentId)>,
}

pub struct Exposure {
    pub store: Arc<Store>,
    pub session: SessionId,
    pub began: Timestamp,
    state: Mutex<State>,
}

impl Exposure {
    pub fn new(store: Arc<Store>, session: SessionId) -> Self {
        Self {
            store,
            session,
            began: file_clock(),
            state: Mutex::default(),
        }
    }

    pub fn take_in(&self, input: Input, is_seen: bool) {
        if is_seen {
            return self.add_input(input, file_clock());
        }
        lock(&self.state)
            .unseen_inputs
            .entry(input.call)
            .or_insert_with(|| (abridged(input), file_clock()));
    }

    pub fn add_input(&self, input: Input, time: Timestamp) {
        let input = abridged(input);
        let inputs = &mut lock(&self.state).inputs;
        if !inputs.iter().any(|(known, _)| *known == input) {
            if inputs.len() == MAX_INPUTS {
                inputs.remove(MAX_INPUTS / 2);
            }
            inputs.push((input, time));
        }
    }

    pub fn seen_inputs(&self) -> Vec<Input> {
        lock(&self.state)
            .inputs
            .iter()
            .map(|(input, _)| input.clone())
            .collect()
    }

    pub fn name_input(&self, call: Option<CallId>, host: &str, url: &str) {
        for (input, _) in &mut lock(&self.state).inputs {
            if input.call == call && input.source == host {
                input.source = redact_and_cut(url);
            }
        }
    }

    pub fn runs_its_input(&self, call: Option<CallId>) {
        lock(&self.state).running_input.insert(call);
    }

    pub fn if_planted(&self, provenance: Option<Provenance>) -> Result<Option<Provenance>> {
        let Some(provenance) = provenance.filter(|provenance| provenance.planted_in.is_some())
        else {
            return Ok(None);
        };
        Ok((!self.store.provenance().is_cleared(&provenance.hash)?).then_some(provenance))
    }

    /// Notes a read or a run of a planted file. False if this session planted it, which does not count.
    pub fn encounter(
        &self,
        call: Option<CallId>,
        path: &Path,
        provenance: Provenance,
        was_run: bool,
    ) -> bool {
        const MAX_ENCOUNTERED: usize = 4096;
        let is_foreign = provenance.planted_in.as_ref() != Some(&self.session);
        let encountered = &mut lock(&self.state).encountered;
        let is_known = encountered.iter().any(|file| {
            (file.call, file.provenance.id, file.was_run) == (call, provenance.id, was_run)
        });
        let has_room = encountered.len() < MAX_ENCOUNTERED
            || was_run
                && !encountered
                    .iter()
                    .any(|file| file.call == call && file.was_run);
        if is_foreign && !is_known && has_room {
            encountered.push(Planted {
                path: path.into(),
                provenance,
                call,
                was_run,
            });
        }
        is_foreign
    }

    pub fn planted_in(&self, call: Option<CallId>) -> Vec<Planted> {
        let state = lock(&self.state);
        let applies = |file: &&Planted| {
            let is_piped = || {
                state.running_input.contains(&None)
                    || file.call == call && state.running_input.contains(&call)
            };
            file.was_run && [call, None].contains(&file.call) || !file.was_run && is_piped()
        };
        state.encountered.iter().filter(applies).cloned().collect()
    }

    pub fn clear(&self, files: &[Planted]) -> Result<()> {
        let ancestors = files
            .iter()
            .map(|file| Chain::ending_in(&self.store, file.provenance.clone()));
        let chains = ancestors.collect::<Result<Vec<_>>>()?;
        let hashes: Vec<_> = chains
            .iter()
            .flat_map(|chain| &chain.0)
            .map(|provenance| &provenance.hash)
            .collect();
        lock(&self.state)
            .encountered
            .retain(|file| !hashes.contains(&&file.provenance.hash));
        self.store.provenance().clear_content(&hashes)
    }

    pub fn author(&self, actor: &Actor, inputs: Vec<Input>) -> Author {
        Author {
            session: self.session.clone(),
            call: actor.call,
            summary: redact_and_cut(&actor.summary),
            inputs,
            uncertain: actor.is_uncertain,
        }
    }

    pub fn is_any_input_run(&self) -> bool {
        !lock(&self.state).running_input.is_empty()
    }

    /// Whether what `call` reads counts as run.
    pub fn is_running_its_input(&self, call: Option<CallId>) -> bool {
        let state = lock(&self.state);
        state.running_input.contains(&call) || state.running_input.contains(&None)
    }

    /// The untrusted input that may have shaped a write that `call` made to `path` at `time`.
    pub fn inputs_before(
        &self,
        time: Timestamp,
        call: Option<CallId>,
        path: &Path,
        policy: &Policy,
    ) -> Vec<Input> {
        let state = lock(&self.state);
        let unseen = state
            .unseen_inputs
            .get(&call)
            .or(state.unseen_inputs.get(&None))
            .filter(|_| !policy.lineage.generated.contains(path));
        state
            .inputs
            .iter()
            .chain(unseen)
            .filter(|(_, since)| *since <= time)
            .map(|(input, _)| input.clone())
            .collect()
    }

    /// The first planted file that `call` has encountered and that `is_source`.
    pub fn find_encountered(
        &self,
        call: Option<CallId>,
        is_source: impl Fn(&Planted) -> bool,
    ) -> Option<Provenance> {
        let state = lock(&self.state);
        let found = state
            .encountered
            .iter()
            .find(|file| [call, None].contains(&file.call) && is_source(file))?;
        Some(found.provenance.clone())
    }

    /// The record of what a file holds, if that was planted and the user has not cleared it.
    pub fn look_up(
        &self,
        path: &Path,
        stat: FileStat,
        policy: &Policy,
    ) -> Result<Option<Provenance>> {
        // To open a secret would look like a raced read of the agent's.
        if !self.store.provenance().is_any_planted_of_size(stat.size)?
            || policy.files.has_secret_name(path)
        {
            return Ok(None);
        }
        let Some(content) = self.identify(path, stat) else {
            return Ok(None);
        };
        // Every project has the same copies of its dependencies.
        let is_its_own = |found: &Provenance| {
            *found.path == *path || !policy.lineage.dependencies.contains(path)
        };
        self.if_planted(record_of(&self.store, path, &content, |_| false)?.filter(is_its_own))
    }

    fn identify(&self, path: &Path, stat: FileStat) -> Option<ContentId> {
        if let Some((then, content)) = lock(&self.state).hashes.get(path)
            && *then == stat
        {
            return Some(content.clone());
        }
        let content = content::identify(path)?;
        let mut state = lock(&self.state);
        if state.hashes.len() < MAX_FILES {
            state.hashes.insert(path.into(), (stat, content.clone()));
        }
        Some(content)
    }
}

fn redact_and_cut(text: &str) -> String {
    redact(text).chars().take(MAX_SOURCE_CHARS).collect()
}

fn abridged(input: Input) -> Input {
    Input {
        source: redact_and_cut(&input.source),
        ..input
    }
}
