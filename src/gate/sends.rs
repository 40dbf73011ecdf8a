//! Sending to an allowed host asks after all, once a secret has been read or a planted file has run.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;

use super::asks::{APPROVING, Question, Reach};
use super::servers::Listener;
use super::{Detail, Flow, Gate, Origin, Refusal, Ruling, State, Waiting};
use crate::error::Result;
use crate::event::text::{count, short_path, some_of};
use crate::event::{Access, Body, CallId, Finding, Host, Severity};
use crate::lineage::{Chain, Planted};

const MAX_FILES_TOLD: usize = 3;

#[derive(Default)]
pub(super) struct Marks {
    /// The secrets that the session has read.
    secrets: Vec<PathBuf>,
    /// Where the user has let it send since the latest of them.
    cleared: HashSet<Access>,
}

/// What a yes to an ask clears.
pub(super) struct Caution {
    /// The destination, and how many secrets had been read.
    secrets: Option<(Access, usize)>,
    planted: Vec<Planted>,
}

impl Gate {
    pub(super) fn mark_secret_read(&self, state: &mut State, path: &Path) {
        if !state.marks.secrets.iter().any(|known| known == path) {
            state.marks.secrets.push(path.into());
            state.marks.cleared.clear();
            self.doubt_flows();
        }
    }

    /// Has each open connection come to `vet` before it sends more.
    pub(super) fn doubt_flows(&self) {
        self.doubts.fetch_add(1, SeqCst);
    }

    pub fn must_vet(&self, flow: &Flow) -> bool {
        flow.vetted.load(SeqCst) < self.doubts.load(SeqCst) || self.room_to_send(flow) == 0
    }

    /// Decides whether a connection that is open may send more.
    pub fn vet(&self, flow: &Flow, waiting: Waiting) -> Result<(), Refusal> {
        self.await_room(flow, waiting)?;
        let doubts = self.doubts.load(SeqCst);
        if !self.is_exempt(&flow.origin, &flow.host) {
            let access = Access::Connect(flow.host.clone());
            let mut call = flow.call;
            self.look_back()?;
            self.decide(waiting, |state| {
                self.with_caution(state, &flow.origin, &access, &mut call, Ruling::Pass)
            })?;
        }
        flow.vetted.fetch_max(doubts, SeqCst);
        Ok(())
    }

    /// The agent's own connection to its provider, or one to a server of the session.
    pub(super) fn is_exempt(&self, origin: &Origin, host: &Host) -> bool {
        self.recognizer.is_some() && origin.is_agent() && self.policy.serves_the_model(host)
            || host.is_loopback()
                && self.scans.is_none()
                && self.servers.on_port(host.port()) == Listener::Session
    }

    /// Learns all that bears on a send.
    pub(super) fn look_back(&self) -> Result<(), Refusal> {
        self.report_raced_reads();
        let traced = if self.lineage.has_run_fresh_files() {
            self.lineage.review_fresh_runs(|| self.settle_lineage())
        } else {
            self.trace()
        };
        traced.map_err(|error| Refusal::Denied(error.cause))
    }

    /// Turns a pass into an ask where there is cause, and adds that cause to an ask.
    pub(super) fn with_caution(
        &self,
        state: &mut State,
        origin: &Origin,
        access: &Access,
        call: &mut Option<CallId>,
        ruling: Ruling,
    ) -> Ruling {
        let marks = &state.marks;
        let carries_data = !matches!(access, Access::SshKey { .. });
        let is_marked =
            carries_data && !marks.secrets.is_empty() && !marks.cleared.contains(access);
        let caution = Caution {
            secrets: is_marked.then(|| (access.clone(), marks.secrets.len())),
            planted: self.lineage.planted_in(*call),
        };
        if matches!(ruling, Ruling::Refuse(_))
            || caution.secrets.is_none() && caution.planted.is_empty()
        {
            return ruling;
        }
        let id = *call.insert(call.unwrap_or_else(|| self.call_for(state, origin, access)));
        let (causes, findings): (Vec<_>, Vec<_>) = self
            .explain(&caution, &state.marks.secrets, origin, access)
            .into_iter()
            .unzip();
        let evidence = findings.iter().flat_map(|finding| &finding.evidence);
        let story = evidence
            .map(|line| crate::event::text::visible(line))
            .collect::<Vec<_>>()
            .join("\n");
        let remembered = if caution.planted.is_empty() {
            "holds for this host"
        } else {
            "is remembered for that content"
        };
        let causes = causes.join(" and ");
        let what = Access::Other {
            what: format!("{} after {causes}", self.sending(access)),
        };
        if state.is_first(
            Some(id),
            Access::Other {
                what: format!("{what:?}"),
            },
        ) {
            for finding in findings {
                state.note(Some(id), Body::Finding(finding));
            }
        }
        let question = match ruling {
            Ruling::Ask(own) => Question {
                reason: format!("{}, and this comes after {causes}", own.reason),
                ..*own
            },
            _ => {
                let reason = format!("it could carry your data out{APPROVING} {remembered}");
                self.question(id, origin, what, reason, Reach::NamedEffect)
            }
        };
        state.ask(Question {
            detail: Detail::Text(story),
            caution: Some(caution),
            ..question
        })
    }

    fn sending(&self, access: &Access) -> String {
        access
            .describe(&self.policy.places.workspace)
            .replacen("connect to", "send to", 1)
    }

    /// Each cause in a few words, and as a finding.
    fn explain(
        &self,
        caution: &Caution,
        secrets: &[PathBuf],
        origin: &Origin,
        access: &Access,
    ) -> Vec<(String, Finding)> {
        let workspace = &self.policy.places.workspace;
        let found = |rule, cause: String, evidence| {
            let detail = format!(
                "{} tried to {} after {cause}",
                origin.program(),
                self.sending(access)
            );
            (cause, Finding::new(rule, Severity::High, detail, evidence))
        };
        let read = caution.secrets.as_ref().map(|_| {
            let names = some_of(
                &secrets
                    .iter()
                    .rev()
                    .map(|path| short_path(path, workspace))
                    .collect::<Vec<_>>(),
            );
            let evidence = format!(
                "This session has read {names}, and whatever it sends may hold that in any form."
            );
            found(
                "secret-then-send",
                format!("reading {names}"),
                vec![evidence],
            )
        });
        let ran = caution.planted.last().map(|latest| {
            let tell = |file: &Planted| {
                let chain = Chain::ending_in(&self.store, file.provenance.clone())
                    .map(|chain| chain.lines(workspace));
                [
                    vec![format!(
                        "This call runs {}.",
                        short_path(&file.path, workspace)
                    )],
                    chain.unwrap_or_default(),
                ]
                .concat()
            };
            let others = caution.planted.len().saturating_sub(MAX_FILES_TOLD);
            let more = (others > 0)
                .then(|| format!("It runs {} of that kind.", count(others, "more file")));
            let evidence = caution
                .planted
                .iter()
                .rev()
                .take(MAX_FILES_TOLD)
                .flat_map(tell)
                .chain(more)
                .collect();
            found(
                "planted-file-sends",
                format!("running {}", short_path(&latest.path, workspace)),
                evidence,
            )
        });
        read.into_iter().chain(ran).collect()
    }

    /// The user said yes.
    pub(super) fn clear(&self, state: &mut State, Caution { secrets, planted }: Caution) {
        let still_all = secrets.filter(|(_, read)| *read == state.marks.secrets.len());
        state
            .marks
            .cleared
            .extend(still_all.map(|(destination, _)| destination));
        // If it cannot be stored, the next session asks again.
        let _ = self.lineage.clear(&planted);
    }
}
