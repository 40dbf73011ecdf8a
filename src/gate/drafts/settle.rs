//! Decides drafts once they are written, and deletions once their call is over.

use std::collections::{BTreeMap, HashSet};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, RwLock};
use std::time::{Duration, Instant};

use rustix::fs::RenameFlags;

use super::install::{install_copy, install_itself};
use super::open::{Draft, Drafts};
use crate::approvals::{Detail, Question};
use crate::calls::Origin;
use crate::event::text::{bytes, short_path, some_of};
use crate::event::{Access, CallId, Finding, Reason, Severity};
use crate::gate::budgets::BudgetGuard;
use crate::gate::changes::Changes;
use crate::gate::context::{Context, Refusal, Stop};
use crate::gate::files::guarded::content::{MAX_VETTED_BYTES, Version};
use crate::gate::files::guarded::removals::Removal;
use crate::gate::files::intent::Intent;
use crate::gate::files::tree_lock::{Admission, TreeLock};
use crate::gate::files::writes::WriteGuard;
use crate::os::{self, FileId, Probe, Writers};
use crate::policy::Edit;
use crate::policy::document::read_small;
use crate::policy::effects::AskScope;
use crate::process::Process;
use crate::sync::{Waiting, lock};

/// Each command of a script is a call of its own, and the next may put the file back.
const GRACE: Duration = Duration::from_secs(2);
const MAX_UNTOLD: usize = 16;

pub struct GuardedFiles {
    context: Arc<Context>,
    writes: Arc<WriteGuard>,
    budgets: Arc<BudgetGuard>,
    changes: Arc<Changes>,
    probe: Probe,
    pub drafts: Drafts,
    state: State,
}

#[derive(Default)]
struct State {
    /// Drafts that got a name. A descriptor of one still shows the draft's path.
    installed: Mutex<HashSet<FileId>>,
    /// What the model has yet to hear. The operations seemed to succeed.
    untold: Mutex<Vec<String>>,
    /// Held for reading by whoever is deciding something.
    at_work: RwLock<()>,
    is_over: AtomicBool,
}

impl GuardedFiles {
    pub(in crate::gate) fn new(
        writes: &Arc<WriteGuard>,
        budgets: &Arc<BudgetGuard>,
        changes: &Arc<Changes>,
        probe: Probe,
    ) -> Arc<Self> {
        Arc::new(Self {
            context: writes.context.clone(),
            writes: writes.clone(),
            budgets: budgets.clone(),
            changes: changes.clone(),
            probe,
            drafts: Drafts::default(),
            state: State::default(),
        })
    }

    pub fn was_a_draft(&self, file: FileId) -> bool {
        lock(&self.state.installed).contains(&file)
    }

    /// Settles the finished drafts that `process` may be about to use.
    pub fn catch_up(&self, process: Process, waiting: Waiting) {
        for draft in self.drafts.all() {
            if draft.writers(self.probe) == Writers::None && draft.is_awaited_by(process) {
                self.settle(&draft, waiting);
            }
        }
    }

    /// A hook reports that a call is over, or with none that the turn is.
    pub fn end_call(&self, call: Option<CallId>, waiting: Waiting) {
        for draft in self.drafts.all() {
            if draft.writers(self.probe) != Writers::Some {
                self.settle(&draft, waiting);
            }
        }
        let is_due = |removal: &mut Removal| call.is_none() || removal.call == call;
        let _at_work = self.state.at_work.read();
        self.ask_about(self.writes.content.removals.take(is_due), waiting);
    }

    /// The launched command is ending, and with it every other process.
    pub fn end_all(&self, waiting: Waiting) {
        for draft in self.drafts.all() {
            self.settle(&draft, waiting);
        }
        drop(self.state.at_work.write());
        self.ask_about(self.writes.content.removals.take(|_| true), waiting);
    }

    /// No process is left, so nothing waits for an answer.
    pub(in crate::gate) fn finish(&self) {
        self.state.is_over.store(true, SeqCst);
        self.end_all(&|| false);
        self.writes.content.known.finish();
    }

    /// Takes up what no process and no hook has come back for.
    pub(in crate::gate) fn sweep(self: &Arc<Self>) {
        if self.drafts.is_empty() && self.writes.content.removals.is_empty() {
            return;
        }
        let is_left = |draft: &Arc<Draft>| {
            draft.is_settled.try_lock().is_ok() && draft.writers(self.probe) == Writers::None
        };
        let drafts: Vec<_> = self.drafts.all().into_iter().filter(is_left).collect();
        let open = self.context.calls.open_calls();
        let is_due = move |removal: &mut Removal| {
            if open.iter().any(|call| Some(call.id) == removal.call) {
                removal.since = Instant::now();
            }
            removal.since.elapsed() > GRACE
        };
        let files = self.clone();
        // An ask can take long, so it gets a thread.
        let _ = std::thread::Builder::new().spawn(move || {
            let waiting = || !files.state.is_over.load(SeqCst);
            for draft in drafts {
                files.settle(&draft, &waiting);
            }
            let _at_work = files.state.at_work.read();
            if waiting() && files.drafts.is_empty() {
                files.ask_about(files.writes.content.removals.take(is_due), &waiting);
            }
        });
    }

    pub fn take_untold(&self) -> Option<String> {
        let untold = std::mem::take(&mut *lock(&self.state.untold));
        (!untold.is_empty()).then(|| untold.join("\n"))
    }

    fn tell(&self, path: &Path, what: &str, refusal: &Refusal) {
        let name = short_path(path, &self.context.policy.places.workspace);
        let mut untold = lock(&self.state.untold);
        if let Refusal::Denied(reason) = refusal
            && untold.len() < MAX_UNTOLD
        {
            untold.push(format!(
                "chiton denied {what} {name}, which is as it was before: {reason}"
            ));
        }
    }

    /// Decides content that is about to get a guarded name. If it is refused, the operation still goes on.
    pub fn vet(
        &self,
        origin: &Origin,
        path: &Path,
        new: &[u8],
        mode: u32,
        waiting: Waiting,
    ) -> bool {
        // Many programs delete a file before they write it anew.
        let old = read_small(path, MAX_VETTED_BYTES).ok();
        let old = old
            .or_else(|| self.writes.content.removals.content_of(path))
            .unwrap_or_default();
        let intent = Intent {
            mode: Some(mode),
            ..Intent::new(path, Edit::Replace { old: &old, new })
        };
        let decided = self
            .context
            .decide(waiting, || self.writes.check(origin, &intent, false));
        if let Err(refusal) = &decided {
            self.tell(path, "the change to", refusal);
            for removal in self
                .writes
                .content
                .removals
                .take(|removal| removal.path == path)
            {
                self.put_back(&removal);
            }
        }
        decided.is_ok()
    }

    fn settle(&self, draft: &Draft, waiting: Waiting) {
        let mut is_settled = lock(&draft.is_settled);
        if *is_settled {
            return;
        }
        let copies = &self.writes.reads.copies;
        let written = draft.read().map(|version| Version {
            bytes: copies.unamended(&draft.path, version.bytes),
            ..version
        });
        let failure = match written {
            None => Err(format!(
                "a guarded file can hold at most {}",
                bytes(MAX_VETTED_BYTES)
            )),
            Some(new) if is_untouched(draft, &new) => Ok(()),
            Some(new) => self.put_in_place(draft, &new, waiting),
        };
        if let Err(cause) = failure {
            let access = Access::write(&draft.path);
            let call = self.context.calls.owner(&draft.origin, &access);
            let reason = Reason::Unsupported(cause);
            self.context.recorder.note_refusal(call, access, &reason);
            self.tell(&draft.path, "the change to", &reason.into());
        }
        *is_settled = true;
        self.drafts.remove(draft);
    }

    fn put_in_place(&self, draft: &Draft, new: &Version, waiting: Waiting) -> Result<(), String> {
        if let Some(login) = self.writes.reads.copies.logins.in_file(&draft.path) {
            return login.save(&new.bytes).map_err(|error| error.cause);
        }
        if self.vet(&draft.origin, &draft.path, &new.bytes, new.mode, waiting) {
            self.install(draft, new, waiting)?;
        }
        Ok(())
    }

    fn lock_tree(&self) -> TreeLock<'_> {
        TreeLock::new(&self.writes, &self.budgets, &self.changes)
    }

    fn install(&self, draft: &Draft, new: &Version, waiting: Waiting) -> Result<(), String> {
        let path = &draft.path;
        let tree = loop {
            let tree = self.lock_tree();
            let old = read_small(path, MAX_VETTED_BYTES).unwrap_or_default();
            let intent = Intent {
                mode: Some(new.mode),
                ..Intent::new(
                    path,
                    Edit::Replace {
                        old: &old,
                        new: &new.bytes,
                    },
                )
            };
            match tree.admit(&draft.origin, &[intent], waiting) {
                Ok(Admission::Go(tree)) => break tree,
                Ok(Admission::Again) => {}
                Err(_) => return Ok(()),
            }
        };
        let cannot = |errno| format!("it cannot be put in place: {errno}");
        let folder = os::open_folder_of(path).map_err(cannot)?;
        let name = path.file_name().unwrap_or_default();
        // Under the tree's lock, nothing can open it for writing or give it a name.
        let is_as_vetted = draft.writers(self.probe) == Writers::None
            && draft.file.metadata().is_ok_and(|found| found.nlink() == 0)
            && draft
                .read()
                .is_some_and(|now| now.bytes == new.bytes && now.mode == new.mode);
        if is_as_vetted && install_itself(folder.as_fd(), name, &draft.file).is_ok() {
            lock(&self.state.installed).insert(draft.id);
        } else {
            install_copy(
                folder.as_fd(),
                name,
                &new.bytes,
                new.mode,
                RenameFlags::empty(),
            )
            .map_err(cannot)?;
        }
        tree.done();
        Ok(())
    }

    /// One ask for each call.
    fn ask_about(&self, removals: Vec<Removal>, waiting: Waiting) {
        let mut by_call = BTreeMap::<_, Vec<_>>::new();
        for removal in removals {
            by_call.entry(removal.call).or_default().push(removal);
        }
        for removals in by_call.into_values() {
            let question = self.question(&removals);
            let asked = Stop::Ask(question.into());
            let Err(refusal) = self.context.wait_out(asked, waiting) else {
                continue;
            };
            for removal in &removals {
                self.put_back(removal);
                self.tell(&removal.path, "the deletion of", &refusal);
            }
        }
    }

    fn question(&self, removals: &[Removal]) -> Question {
        let context = &self.context;
        let first = &removals[0];
        let name = |removal: &Removal| short_path(&removal.path, &context.policy.places.workspace);
        let names: Vec<String> = removals.iter().map(name).collect();
        let write = Access::write(&first.path);
        let call = first
            .call
            .unwrap_or_else(|| context.call_for(&first.origin, &write));
        let access = match removals {
            [_] => write,
            _ => Access::Other {
                what: format!("delete {}", some_of(&names)),
            },
        };
        let reason = context.policy.files.guard(&first.path, Edit::Remove);
        Question {
            detail: Detail::Text(format!(
                "Deleted or moved away, and put back if you deny this: {}",
                names.join(", ")
            )),
            is_about_content: true,
            ..context.question(
                call,
                &first.origin,
                access,
                reason.unwrap_or(Reason::Protected),
                AskScope::NamedEffect,
            )
        }
    }

    fn put_back(&self, removal: &Removal) {
        let mut tree = self.lock_tree();
        if removal.path.is_file() {
            return;
        }
        if restore(&mut tree, removal).is_none() {
            let name = short_path(&removal.path, &self.context.policy.places.workspace);
            let detail = format!("{name} was deleted, and cannot be put back");
            let evidence = vec!["`chiton undo` restores it.".into()];
            let finding = Finding::new("protected-file-changed", Severity::High, detail, evidence);
            self.context
                .recorder
                .note_finding_once(removal.call, finding);
        }
        tree.done();
    }
}

/// It was opened to be changed, and was not. The user may have changed the file meanwhile.
fn is_untouched(draft: &Draft, new: &Version) -> bool {
    draft.copied == Some(blake3::hash(&new.bytes))
        && os::metadata(&draft.path).is_ok_and(|found| found.mode() == new.mode)
}

fn restore(tree: &mut TreeLock, removal: &Removal) -> Option<()> {
    let Removal {
        path,
        version,
        origin,
        call,
        ..
    } = removal;
    let missing: Vec<&Path> = path
        .ancestors()
        .take_while(|above| os::metadata(above).is_err())
        .collect();
    for place in missing.iter().rev() {
        let folder = os::open_folder_of(place).ok()?;
        let name = place.file_name()?;
        if place == path {
            tree.save_own(
                origin,
                place,
                Edit::Replace {
                    old: &[],
                    new: &version.bytes,
                },
                *call,
            )?;
            return install_copy(
                folder.as_fd(),
                name,
                &version.bytes,
                version.mode,
                RenameFlags::NOREPLACE,
            )
            .ok();
        }
        tree.save_own(origin, place, Edit::Folder, *call)?;
        rustix::fs::mkdirat(&folder, name, os::mode(0o755)).ok()?;
    }
    None
}
