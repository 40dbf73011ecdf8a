//! Keeps the dashboard's rows up to date, on threads of their own, so that no session and no store can delay a key.

use std::collections::HashMap;
use std::path::Path;
use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use crate::agents::demo;
use crate::cli::fork::FoundFork;
use crate::cli::fork::list::{Changed, Overlap, Summary};
use crate::error::Result;
use crate::event::SessionId;
use crate::protocol::Remote;
use crate::review::StoredReview;
use crate::sync::{Waker, lock};
use crate::timeline::{SessionInfo, Store};
use crate::ui::dashboard::{ForkRow, SessionRow};

const EVERY: Duration = Duration::from_millis(400);
/// Older sessions are listed without their prompts and their files.
const MAX_DETAILED: usize = 100;

/// What takes long to find out.
#[derive(Default)]
struct Details {
    files: HashMap<SessionId, usize>,
    prompts: HashMap<SessionId, String>,
    /// Each with the number of events that it covers.
    tokens: HashMap<SessionId, (u64, u64)>,
    forks: Vec<Summary>,
}

/// Returns the first rows, and the later ones. The threads end when the receiver is dropped.
pub fn start(
    store: Arc<Store>,
    wake: Waker,
) -> Result<(Vec<SessionRow>, Receiver<Vec<SessionRow>>)> {
    let details = Arc::<Mutex<Details>>::default();
    let first = rows(&store, &details)?;
    let (sender, receiver) = sync_channel(1);
    let (same_store, wanted) = (store.clone(), Arc::downgrade(&details));
    let mut changed = Changed::default();
    std::thread::spawn(move || repeat(|| find_details(&same_store, &wanted, &mut changed)));
    std::thread::spawn(move || {
        repeat(|| {
            let is_wanted = rows(&store, &details).map_or(true, |rows| sender.send(rows).is_ok());
            wake();
            is_wanted
        });
    });
    Ok((first, receiver))
}

/// It rests for at least four times as long as it works.
fn repeat(mut step: impl FnMut() -> bool) {
    loop {
        let began = Instant::now();
        if !step() {
            return;
        }
        std::thread::sleep(EVERY.max(began.elapsed() * 4));
    }
}

/// What cannot be read is left out of the list, and `chiton log` then says why.
fn find_details(store: &Store, details: &Weak<Mutex<Details>>, changed: &mut Changed) -> bool {
    let Some(details) = details.upgrade() else {
        return false;
    };
    if let Ok(forks) = FoundFork::all(store).and_then(|forks| changed.summaries(store, &forks)) {
        lock(&details).forks = forks;
    }
    let mut sessions = store.sessions().unwrap_or_default();
    sessions.sort_by_key(|info| !info.running);
    for info in sessions.iter().take(MAX_DETAILED) {
        let files = StoredReview::count_files(store, info).ok();
        let prompt = store.first_prompt(&info.id).ok().flatten();
        let (counted, tokens) = lock(&details)
            .tokens
            .get(&info.id)
            .copied()
            .unwrap_or_default();
        let (last, more) = store
            .tokens_after(&info.id, counted)
            .unwrap_or((counted, 0));
        let mut details = lock(&details);
        details
            .tokens
            .insert(info.id.clone(), (last, tokens.saturating_add(more)));
        details
            .files
            .extend(files.map(|files| (info.id.clone(), files.source)));
        details
            .prompts
            .extend(prompt.map(|prompt| (info.id.clone(), prompt)));
    }
    true
}

fn rows(store: &Store, details: &Mutex<Details>) -> Result<Vec<SessionRow>> {
    let forks = store.forks().list()?;
    let row = |info: SessionInfo| {
        let session = &info.id;
        let overview = info
            .running
            .then(|| Remote { store, session }.overview().ok())
            .flatten();
        let details = lock(details);
        let fork = forks
            .iter()
            .find(|fork| info.workspace.starts_with(&*fork.root));
        let fork = fork.map(|fork| {
            let summary = details
                .forks
                .iter()
                .filter(|summary| summary.root == fork.root);
            ForkRow {
                name: fork.name(),
                is_merged: summary.clone().any(|summary| summary.merged),
                overlaps: summary
                    .flat_map(|summary| &summary.overlaps)
                    .map(Overlap::describe)
                    .collect(),
            }
        });
        let project: &Path = info.fork_of.as_deref().unwrap_or(&info.workspace);
        SessionRow {
            project: project.into(),
            agent: match &info.identity.agent {
                _ if info.command.contains(demo::COMMAND) => "demo".into(),
                agent if agent.is_empty() => {
                    info.command.split(' ').next().unwrap_or_default().into()
                }
                agent => agent.clone(),
            },
            overview,
            prompt: details.prompts.get(session).cloned(),
            files: details.files.get(session).copied(),
            tokens: details.tokens.get(session).map_or(0, |(_, tokens)| *tokens),
            fork,
            info,
        }
    };
    Ok(store.sessions()?.into_iter().map(row).collect())
}
