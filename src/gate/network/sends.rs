//! Sending to an allowed host asks after all, once a secret has been read or a planted file has run.

use std::path::PathBuf;
use std::sync::Arc;

use crate::approvals::{Detail, Question};
use crate::calls::Origin;
use crate::error::Result;
use crate::event::text::{count, short_path, some_of, visible};
use crate::event::{Access, Body, CallId, Finding, Reason, Severity};
use crate::gate::changes::Changes;
use crate::gate::context::{Context, Stop};
use crate::gate::taint::Taint;
use crate::lineage::{Chain, Planted};
use crate::policy::effects::AskScope;
use crate::policy::grants;

const MAX_FILES_TOLD: usize = 3;

/// What a project has to be granted for these secrets to go to `destination` with no ask.
fn grants_for(secrets: &[PathBuf], destination: &Access) -> Vec<Access> {
    let reads = secrets.iter().map(|secret| Access::read(secret));
    reads.chain([destination.clone()]).collect()
}

/// One cause to ask before a send.
struct Risk {
    /// The finding's name.
    rule: &'static str,
    /// Completes "after …".
    cause: String,
    evidence: Vec<String>,
}

pub struct SendCheck {
    pub(in crate::gate) context: Arc<Context>,
    pub(in crate::gate) taint: Arc<Taint>,
    pub(in crate::gate) changes: Arc<Changes>,
}

impl SendCheck {
    /// Learns all that bears on a send.
    pub fn catch_up(&self) -> Result<()> {
        let lineage = &self.context.lineage;
        self.changes.secrets.report_raced_reads();
        if lineage.has_run_fresh_files() {
            lineage.review_fresh_runs(|| self.changes.settle_lineage())
        } else if lineage.is_any_input_run() {
            self.changes.tracer.catch_up()
        } else {
            Ok(())
        }
    }

    /// Asks if there is a risk. If the send has a `question` of its own, the risk is added to that.
    pub fn check(
        &self,
        origin: &Origin,
        access: &Access,
        call: &mut Option<CallId>,
        question: Option<Question>,
    ) -> Result<(), Stop> {
        let context = &self.context;
        let secrets = self.secrets_toward(access);
        let planted = context.lineage.planted_in(*call);
        let risks: Vec<Risk> = self
            .secrets_risk(&secrets, access)
            .into_iter()
            .chain(self.planted_risk(&planted))
            .collect();
        if risks.is_empty() {
            return question.map_or(Ok(()), |question| context.ask(question));
        }

        let id = *call.get_or_insert_with(|| context.call_for(origin, access));
        let causes = risks
            .iter()
            .map(|risk| &*risk.cause)
            .collect::<Vec<_>>()
            .join(" and ");
        let sending =
            access
                .describe(&context.policy.places.workspace)
                .replacen("connect to", "send to", 1);
        let what = format!("{sending} after {causes}");
        if context.recorder.is_first((id, &what)) {
            for risk in &risks {
                let detail = format!(
                    "{} tried to {sending} after {}",
                    origin.program(),
                    risk.cause
                );
                let finding =
                    Finding::new(risk.rule, Severity::High, detail, risk.evidence.clone());
                context.recorder.note(Some(id), Body::Finding(finding));
            }
        }
        let mut question = match question {
            Some(own) => Question {
                reason: Reason::AfterRisk(own.reason.into(), causes),
                ..own
            },
            None => {
                let consequence = if planted.is_empty() {
                    "holds for this host"
                } else {
                    "is remembered for that content"
                };
                Question {
                    consequence: Some(consequence.into()),
                    ..context.question(
                        id,
                        origin,
                        Access::Other { what },
                        Reason::CouldLeak,
                        AskScope::NamedEffect,
                    )
                }
            }
        };
        let evidence = risks.iter().flat_map(|risk| &risk.evidence);
        question.detail = Detail::Text(
            evidence
                .map(|line| visible(line))
                .collect::<Vec<_>>()
                .join("\n"),
        );
        if !secrets.is_empty() && grants::exactly(access).is_some() {
            question.lasting = grants_for(&secrets, access);
            let lasting = "for the project also lets later sessions read that and send here";
            question.consequence = Some(match question.consequence {
                Some(own) => format!("{own}; approving {lasting}"),
                None => lasting.into(),
            });
        }
        question.on_approval = Some(self.clearing(access.clone(), secrets.len(), planted));
        context.ask(question)
    }

    /// The secrets that the session has read, unless the user has let them all go to this destination.
    fn secrets_toward(&self, access: &Access) -> Vec<PathBuf> {
        if matches!(access, Access::SshKey { .. } | Access::GpgKey { .. }) {
            return Vec::new();
        }
        let policy = &self.context.policy;
        let mut secrets = self.taint.secrets_toward(access);
        let is_granted = |secret: &PathBuf| policy.is_granted_for_project(&Access::read(secret));
        if !secrets.is_empty()
            && secrets.iter().all(is_granted)
            && policy.is_granted_for_project(access)
        {
            secrets.clear();
        }
        secrets
    }

    /// What a yes does.
    fn clearing(
        &self,
        destination: Access,
        secrets: usize,
        planted: Vec<Planted>,
    ) -> Arc<dyn Fn() + Send + Sync> {
        let context = self.context.clone();
        let taint = self.taint.clone();
        Arc::new(move || {
            if secrets > 0 {
                taint.clear(destination.clone(), secrets);
            }
            // If it cannot be stored, the next session asks again.
            let _ = context.lineage.clear(&planted);
        })
    }

    fn secrets_risk(&self, secrets: &[PathBuf], destination: &Access) -> Option<Risk> {
        if secrets.is_empty() {
            return None;
        }
        let workspace = &self.context.policy.places.workspace;
        let latest_first: Vec<String> = secrets
            .iter()
            .rev()
            .map(|path| short_path(path, workspace))
            .collect();
        let names = some_of(&latest_first);
        let mut evidence = vec![format!(
            "This session has read {names}, and whatever it sends may hold that in any form."
        )];
        if let Some(flags) = grants_for(secrets, destination)
            .iter()
            .map(Access::flag)
            .collect::<Option<Vec<_>>>()
        {
            evidence.push(format!(
                "To allow that from now on: chiton grant {} --for project",
                flags.join(" ")
            ));
        }
        Some(Risk {
            rule: "secret-then-send",
            cause: format!("reading {names}"),
            evidence,
        })
    }

    fn planted_risk(&self, planted: &[Planted]) -> Option<Risk> {
        let workspace = &self.context.policy.places.workspace;
        let cause = format!("running {}", short_path(&planted.last()?.path, workspace));
        let mut evidence = Vec::new();
        for file in planted.iter().rev().take(MAX_FILES_TOLD) {
            evidence.push(format!(
                "This call runs {}.",
                short_path(&file.path, workspace)
            ));
            if let Ok(chain) = Chain::ending_in(&self.context.store, file.provenance.clone()) {
                evidence.extend(chain.lines(workspace));
            }
        }
        if planted.len() > MAX_FILES_TOLD {
            evidence.push(format!(
                "It runs {} of that kind.",
                count(planted.len() - MAX_FILES_TOLD, "more file")
            ));
        }
        if !self.context.approvals.has_listener() {
            evidence.push(
                "To allow that from now on, approve it once: with --ask-timeout, or in a terminal."
                    .into(),
            );
        }
        Some(Risk {
            rule: "planted-file-sends",
            cause,
            evidence,
        })
    }
}
