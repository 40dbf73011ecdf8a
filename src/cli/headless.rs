//! A session with no UI: asks and refusals are reported on standard error.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::output;
use crate::event::{Action, Body, CallId, Control, Decider, Decision, Event, ReasonCode};
use crate::gate::Gate;
use crate::protocol::{Connection, Woken};
use crate::session::{Ending, Session};

/// The rest are in `chiton log`.
const MAX_REFUSALS_SHOWN: usize = 20;

#[derive(Default)]
struct Reporter {
    last_seq: u64,
    has_trouble: bool,
    refusals: usize,
    /// Refusals of the agent's own doings, which are worth a word only if it fails.
    quiet: Vec<String>,
    /// The summaries of the calls that have not ended.
    calls: HashMap<Option<CallId>, String>,
}

pub fn attend(mut session: Session) -> (Arc<Gate>, Ending) {
    let gate = session.gate.clone();
    let mut reporter = Reporter::default();
    while session.wait(None, None) != Woken::Ended {
        reporter.catch_up(&gate);
        // A busy agent wakes us for every event; this lets them gather.
        session.rest(None, Duration::from_millis(50));
    }
    let ending = session.finish();
    reporter.catch_up(&gate);
    for line in reporter.quiet.iter().filter(|_| ending.status != 0) {
        output::say(line);
    }
    (gate, ending)
}

impl Reporter {
    fn catch_up(&mut self, gate: &Gate) {
        let trouble = gate.context.recorder.trouble();
        if let Some(cause) = trouble.as_ref().filter(|_| !self.has_trouble) {
            output::say(&format!(
                "the agent waits until its events can be recorded: {cause}"
            ));
        }
        self.has_trouble = trouble.is_some();
        if let Ok((events, last_seq)) = gate
            .context
            .store
            .news_after(&gate.context.session, self.last_seq)
        {
            self.last_seq = last_seq;
            for event in &events {
                self.report(event, gate);
            }
        }
    }

    fn report(&mut self, event: &Event, gate: &Gate) {
        match &event.body {
            Body::Ask {
                id,
                summary,
                reason,
            } => {
                output::say(&format!("approval needed: {summary}: {reason}"));
                output::say(&format!(
                    "  answer with `chiton approve {id}` or `chiton deny {id}`"
                ));
            }
            Body::Call { tool, summary, .. } if tool.is_mcp() => {
                drop(self.calls.insert(event.call, format!("{tool} {summary}")));
            }
            Body::Call { summary, .. } => drop(self.calls.insert(event.call, summary.clone())),
            Body::Control {
                action: Control::Kill,
            } => output::say("the session was killed"),
            Body::CallEnd { .. } => drop(self.calls.remove(&event.call)),
            Body::Finding(finding) => {
                output::say(&format!("warning: {finding}"));
                for line in &finding.evidence {
                    output::say(&format!("  {line}"));
                }
            }
            Body::Decision(Decision {
                action: Action::Deny,
                by,
                reason,
                code,
                access,
            }) => {
                let call = || {
                    self.calls
                        .get(&event.call)
                        .cloned()
                        .unwrap_or("a command".into())
                };
                let what = access.as_ref().map_or_else(call, |access| {
                    access.describe(&gate.policy.places.workspace)
                });
                let flag = access
                    .as_ref()
                    .and_then(|access| access.flag())
                    .filter(|_| *by == Decider::Timeout || *code == ReasonCode::Unasked);
                let is_for_review = *code == ReasonCode::ChangesFile;
                let advice = flag
                    .map(|flag| {
                        if is_for_review {
                            "--mode auto".into()
                        } else {
                            flag
                        }
                    })
                    .map(|flag| format!(" (allow it with {flag})"))
                    .unwrap_or_default();
                let line = format!("denied: {what}: {reason}{advice}");
                if event.call.is_none() && gate.policy.adapter.is_some() {
                    return self
                        .quiet
                        .extend((self.quiet.len() < MAX_REFUSALS_SHOWN).then_some(line));
                }
                self.refusals += 1;
                match self.refusals.cmp(&MAX_REFUSALS_SHOWN) {
                    std::cmp::Ordering::Less => output::say(&line),
                    std::cmp::Ordering::Equal => {
                        output::say("more was denied; `chiton log` lists it");
                    }
                    std::cmp::Ordering::Greater => {}
                }
            }
            _ => {}
        }
    }
}
