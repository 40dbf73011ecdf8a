//! A session with no UI: asks and refusals are reported on standard error.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::output;
use crate::event::text::{short_path, some_of};
use crate::event::{Action, Body, CallId, Control, Decider, Decision, ReasonCode, Withheld};
use crate::gate::Gate;
use crate::policy::flag_for;
use crate::sandbox::News;
use crate::session::{Ending, Session};

/// The rest are in `chiton log`.
const MAX_REFUSALS_SHOWN: usize = 20;

#[derive(Default)]
struct Reporter {
    has_trouble: bool,
    refusals: usize,
    /// Refusals outside any call, such as of the agent's telemetry. They are printed only if it fails.
    quiet: Vec<String>,
    /// The summaries of the calls that have not ended.
    calls: HashMap<Option<CallId>, String>,
}

/// Reports on the session until it ends.
pub fn wait(mut session: Session) -> (Arc<Gate>, Ending) {
    let gate = session.gate.clone();
    let mut reporter = Reporter::default();
    while session.wait(None) != News::Ended {
        reporter.catch_up(&gate);
        // A busy agent wakes us for every event; this lets them gather.
        session.rest(Duration::from_millis(50));
    }
    let ending = session.finish();
    reporter.catch_up(&gate);
    if ending.status != 0 {
        for line in &reporter.quiet {
            output::say(line);
        }
        let withheld = &gate.policy.env.withheld;
        let suspects = withheld.partition_point(|variable| variable.cause.may_matter());
        if let Some(summary) = Withheld::summary(&withheld[..suspects]) {
            output::say(&summary);
        }
    }
    (gate, ending)
}

impl Reporter {
    fn catch_up(&mut self, gate: &Gate) {
        let trouble = gate.context.recorder.trouble();
        if let Some(cause) = &trouble
            && !self.has_trouble
        {
            output::say(&format!(
                "the agent waits until its events can be recorded: {cause}"
            ));
        }
        self.has_trouble = trouble.is_some();
        for (call, body) in gate.context.recorder.take_news() {
            self.report(call, &body, gate);
        }
    }

    fn report(&mut self, call: Option<CallId>, body: &Body, gate: &Gate) {
        match body {
            Body::Ask {
                id,
                summary,
                reason,
                ..
            } => {
                output::say(&format!("approval needed: {summary}: {reason}"));
                output::say(&format!(
                    "  answer with `chiton approve {id}` or `chiton deny {id}`"
                ));
            }
            Body::Call { tool, summary, .. } if tool.is_mcp() => {
                drop(self.calls.insert(call, format!("{tool} {summary}")));
            }
            Body::Call { summary, .. } => drop(self.calls.insert(call, summary.clone())),
            Body::Control {
                action: Control::Kill,
            } => output::say("the session was killed"),
            Body::Notice { text } if call.is_none() && gate.policy.adapter.is_some() => {
                self.quiet.push(text.clone());
            }
            Body::Notice { text } => output::say(text),
            Body::Loss { paths } => {
                let workspace = &gate.policy.places.workspace;
                let names: Vec<_> = paths
                    .iter()
                    .map(|path| short_path(path, workspace))
                    .collect();
                let call = call.unwrap_or(CallId(0));
                output::say(&format!(
                    "call {call} lost {}, of which git has no copy; `chiton undo {} --call {call}` brings that back",
                    some_of(&names),
                    gate.context.session
                ));
            }
            Body::CallEnd(_) => drop(self.calls.remove(&call)),
            Body::Finding(finding) => {
                output::say(&format!("warning: {finding}"));
                for line in &finding.evidence {
                    output::say(&format!("  {line}"));
                }
            }
            Body::Decision(decision) if decision.action == Action::Deny => {
                self.report_denial(call, decision, gate);
            }
            _ => {}
        }
    }

    fn report_denial(&mut self, call: Option<CallId>, decision: &Decision, gate: &Gate) {
        let what = match &decision.access {
            Some(access) => access.describe(&gate.policy.places.workspace),
            None => self.calls.get(&call).cloned().unwrap_or("a command".into()),
        };
        let mut line = format!("denied: {what}: {}", decision.reason);
        if let Some(flag) = flag_that_allows(decision, &gate.policy.places.workspace) {
            line += &format!(" (allow it with {flag})");
        }
        if call.is_none() && gate.policy.adapter.is_some() {
            if self.quiet.len() < MAX_REFUSALS_SHOWN {
                self.quiet.push(line);
            }
            return;
        }
        self.refusals += 1;
        if self.refusals < MAX_REFUSALS_SHOWN {
            output::say(&line);
        } else if self.refusals == MAX_REFUSALS_SHOWN {
            output::say("more was denied; `chiton log` lists it");
        }
    }
}

/// Only for what was denied because nobody was there to allow it.
fn flag_that_allows(decision: &Decision, workspace: &Path) -> Option<String> {
    if decision.by != Decider::Timeout && decision.code != ReasonCode::Unasked {
        return None;
    }
    let flag = flag_for(decision.access.as_ref()?, workspace)?;
    if decision.code == ReasonCode::ChangesFile {
        return Some("--mode auto".into());
    }
    Some(flag)
}
