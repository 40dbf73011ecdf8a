//! Tells lineage what the session reads, runs, writes and fetches.

use std::path::Path;
use std::sync::Arc;

use super::context::{Context, Refusal};
use super::losses::Losses;
use super::taint::Taint;
use crate::calls::{Chore, Origin};
use crate::changes::Record;
use crate::error::Result;
use crate::event::text::{command_line, short_path};
use crate::event::{Body, CallId, Change, Host};
use crate::lineage::Actor;
use crate::policy::known::KNOWN;
use crate::policy::readers::{Reader, has_code_extension, source_of};
use crate::policy::{Zone, is_beneath, temp_entry};
use crate::timeline::{Input, InputKind};

pub struct Tracer {
    pub(super) context: Arc<Context>,
    pub(super) taint: Arc<Taint>,
    pub(super) losses: Losses,
}

impl Tracer {
    fn actor(&self, call: Option<CallId>, origin: Option<&Origin>) -> Actor {
        let summary = match (call, origin) {
            (Some(call), _) => self.context.calls.title(call),
            (None, Some(origin)) => command_line(&origin.argv).into(),
            (None, None) => "its housekeeping".into(),
        };
        Actor {
            call,
            summary,
            is_uncertain: false,
        }
    }

    /// For a file whose change gets no event.
    pub fn will_write(&self, origin: &Origin, call: Option<CallId>, path: &Path) {
        let Context {
            policy, lineage, ..
        } = &*self.context;
        // What a package manager keeps in its cache is what the registry gave it.
        if origin.reader != Reader::Installer || !is_beneath(path, &policy.places.cache) {
            lineage.will_write(self.actor(call, Some(origin)), path);
        }
    }

    /// Notes the event of a write too.
    pub fn note_write(&self, call: Option<CallId>, change: Change, is_certain: bool) {
        let actor = Actor {
            is_uncertain: !is_certain,
            ..self.actor(call, None)
        };
        self.context.lineage.wrote(actor, &change);
        self.context.recorder.note(call, Body::Write(change));
    }

    pub fn note_records(&self, records: Vec<Record>) {
        let mut shared = Vec::new();
        for record in &records {
            if let Record::Shared(call, path) = record {
                shared.push((Some(*call), path.clone()));
            }
        }
        for record in records {
            match record {
                Record::Write(call, change) => {
                    let is_shared = shared
                        .iter()
                        .any(|(own, path)| *own == call && *path == change.path);
                    if let Some(call) = call {
                        self.losses.note(call, &change);
                    }
                    self.note_write(call, change, !is_shared);
                }
                Record::Shared(call, path) => {
                    self.context.recorder.note(Some(call), Body::shared(path));
                }
            }
        }
    }

    /// Follows a read that was allowed, or with `is_exec` a program that is about to run.
    pub fn used(
        &self,
        origin: &Origin,
        call: Option<CallId>,
        path: &Path,
        is_exec: bool,
    ) -> Result<(), Refusal> {
        let Context {
            policy,
            calls,
            origins,
            lineage,
            recognizer,
            ..
        } = &*self.context;
        let could_be_written =
            policy.files.zone(path) != Zone::Outside || temp_entry(path).is_some();
        if !could_be_written
            || self.context.is_own_business(origin, call)
                && calls.chore(origin) != Some(Chore::Configured)
        {
            return Ok(());
        }
        // An agent's file tools run in its own process, which may be an interpreter.
        let reader = if recognizer.is_some() && origin.is_agent() {
            Reader::Viewer
        } else {
            origin.reader
        };
        if reader == Reader::Git && !is_exec {
            return Ok(());
        }
        if policy.lineage.dependencies.contains(path) {
            let source = short_path(path, &policy.places.workspace);
            lineage.take_in(
                Input {
                    kind: InputKind::Dependency,
                    source,
                    call,
                },
                !is_exec && reader.shows(path),
            );
        }
        // The children of a launched compiler are calls, but the steps of one job.
        let bears_on = call.filter(|_| recognizer.is_some() || origins.is_root_a_shell());
        let is_note = || {
            reader != Reader::Shell
                && policy.lineage.caches.contains(path)
                && !has_code_extension(path)
                && !origin.names(path)
        };
        let is_run = is_exec || reader.runs(path, &origin.argv) && !is_note();
        let source = source_of(path).filter(|_| is_run);
        for file in [path].into_iter().chain(source.as_deref()) {
            if lineage.used(
                self.actor(call, Some(origin)),
                bears_on,
                file,
                is_run,
                policy,
            )? {
                self.taint.advance_epoch();
            }
        }
        Ok(())
    }

    /// A program is about to run whatever is piped into it.
    pub fn runs_its_input(&self, call: Option<CallId>) {
        // With no adapter, the two sides of a pipe are two calls.
        self.context
            .lineage
            .runs_its_input(call.filter(|_| self.context.recognizer.is_some()));
        self.taint.advance_epoch();
    }

    /// An allowed connection may bring text in.
    pub fn fetches(&self, origin: &Origin, call: Option<CallId>, host: &Host) {
        let command = self.actor(call, Some(origin)).summary;
        let is_git = origin.reader == Reader::Git
            || KNOWN.ssh.clients.contains(&origin.program()) && command.contains("git ");
        let is_own_remote = is_git && !command.contains("clone") && !command.contains("://");
        if !is_own_remote && !self.context.is_own_business(origin, call) {
            let input = Input {
                kind: InputKind::Fetch,
                source: host.to_string(),
                call,
            };
            self.context
                .lineage
                .take_in(input, origin.reader != Reader::Installer);
        }
    }

    /// Brings lineage up to date with the writes that have been noted.
    pub fn catch_up(&self) -> Result<()> {
        let Context {
            lineage,
            policy,
            recorder,
            ..
        } = &*self.context;
        let mut has_found = false;
        lineage.catch_up(policy, |call, finding| {
            has_found = true;
            recorder.note(call, Body::Finding(finding));
        })?;
        if has_found { recorder.commit() } else { Ok(()) }
    }
}
