//! Calls whose result comes later: after the client has given more input, or at the end of a task.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::report::Report;
use crate::event::CallId;

/// Of each kind. The oldest is given up on.
const MAX_DEFERRED: usize = 256;
/// A call that is taken up later than this is decided anew.
const TIME_FOR_INPUT: Duration = Duration::from_secs(3600);

/// What an allowed call was about: a hash of its tool and arguments.
#[derive(Clone, Copy, PartialEq)]
struct Subject(blake3::Hash);

impl Subject {
    fn of(parameters: &Value) -> Self {
        Self(blake3::hash(
            format!("{} {}", parameters["name"], parameters["arguments"]).as_bytes(),
        ))
    }
}

struct Round {
    call: CallId,
    subject: Subject,
    /// What the client must send back as it is.
    state: Value,
    since: Instant,
}

struct Task {
    id: String,
    /// None for one that another gateway saw start.
    call: Option<CallId>,
    is_over: bool,
}

#[derive(Default)]
pub struct Deferred {
    rounds: VecDeque<Round>,
    tasks: VecDeque<Task>,
}

/// A request of the client's that the server has yet to answer.
pub struct OpenRequest {
    pub id: Value,
    pub method: String,
    pub call: Option<CallId>,
    subject: Subject,
    /// The task that it asks about.
    task: Option<String>,
}

impl OpenRequest {
    /// None if the message expects no reply.
    pub fn of(message: &Value, call: Option<CallId>) -> Option<Self> {
        Some(Self {
            id: Some(&message["id"]).filter(|id| !id.is_null())?.clone(),
            method: message["method"].as_str()?.into(),
            call,
            subject: Subject::of(&message["params"]),
            task: message["params"]["taskId"].as_str().map(Into::into),
        })
    }
}

impl PartialEq for OpenRequest {
    fn eq(&self, other: &Self) -> bool {
        (&self.id, &self.method, self.subject) == (&other.id, &other.method, other.subject)
    }
}

impl Deferred {
    /// What the guard must hear of a reply before the client has it.
    pub fn on_reply(&mut self, request: &OpenRequest, reply: &Value) -> Option<Report> {
        let is_error = reply.get("result").is_none();
        let result = reply.get("result").unwrap_or(&reply["error"]);
        if let Some(call) = request.call {
            if self.defer(call, request.subject, result) {
                return Report::interim(Some(call), result);
            }
            let failed = is_error || result["isError"] == true;
            return Some(Report::Result {
                call,
                result: result.clone(),
                failed,
            });
        }
        let Some(task) = &request.task else {
            return Some(Report::Instructions(
                result["instructions"].as_str()?.into(),
            ));
        };
        let ending = match &*request.method {
            "tasks/result" => self.end_task(task, result, is_error),
            _ => self.hear_of_task(result),
        };
        // A task's outcome is recorded once. All else that is said of it is scanned each time, as it may differ.
        ending.or_else(|| Report::interim(None, result))
    }

    /// The same for a message of the server's that answers nothing.
    pub fn on_notification(&mut self, message: &Value) -> Option<Report> {
        if !message["method"]
            .as_str()?
            .starts_with("notifications/tasks")
        {
            return None;
        }
        self.hear_of_task(&message["params"])
            .or_else(|| Report::interim(None, &message["params"]))
    }

    /// Whether `result` leaves its call open. The task is in `task` before revision 2026-07-28.
    fn defer(&mut self, call: CallId, subject: Subject, result: &Value) -> bool {
        let task = if result["resultType"] == "task" {
            result
        } else {
            &result["task"]
        };
        if result["resultType"] == "input_required" {
            let state = result["requestState"].clone();
            push(
                &mut self.rounds,
                Round {
                    call,
                    subject,
                    state,
                    since: Instant::now(),
                },
            );
        } else if let Some(id) = task["taskId"]
            .as_str()
            .filter(|_| result["content"].is_null())
        {
            self.tasks.retain(|task| task.id != id);
            push(
                &mut self.tasks,
                Task {
                    id: id.into(),
                    call: Some(call),
                    is_over: false,
                },
            );
        } else {
            return false;
        }
        true
    }

    /// The call that a request with these parameters goes on with. Each round is taken up once.
    pub fn resume(&mut self, parameters: &Value) -> Option<CallId> {
        let state = &parameters["requestState"];
        if state.is_null() && parameters["inputResponses"].is_null() {
            return None;
        }
        let subject = Subject::of(parameters);
        let is_it = |round: &Round| {
            round.subject == subject
                && round.state == *state
                && round.since.elapsed() < TIME_FOR_INPUT
        };
        let index = self.rounds.iter().position(is_it)?;
        self.rounds.remove(index).map(|round| round.call)
    }

    /// Some the first time that a report on a task has its outcome.
    fn hear_of_task(&mut self, report: &Value) -> Option<Report> {
        let id = report["taskId"].as_str()?;
        match report["status"].as_str()? {
            "completed" => self.end_task(id, report.get("result")?, false),
            "failed" | "cancelled" => {
                self.end_task(id, report.get("error").unwrap_or(report), true)
            }
            _ => None,
        }
    }

    fn end_task(&mut self, id: &str, result: &Value, failed: bool) -> Option<Report> {
        if !self.tasks.iter().any(|task| task.id == id) {
            push(
                &mut self.tasks,
                Task {
                    id: id.into(),
                    call: None,
                    is_over: false,
                },
            );
        }
        let task = self
            .tasks
            .iter_mut()
            .find(|task| task.id == id && !task.is_over)?;
        task.is_over = true;
        Some(Report::TaskResult {
            call: task.call,
            result: result.clone(),
            failed: failed || result["isError"] == true,
        })
    }

    /// The calls that never had a result.
    pub fn abandon(&mut self) -> Vec<CallId> {
        let running = self
            .tasks
            .drain(..)
            .filter(|task| !task.is_over)
            .filter_map(|task| task.call);
        self.rounds
            .drain(..)
            .map(|round| round.call)
            .chain(running)
            .collect()
    }
}

fn push<T>(queue: &mut VecDeque<T>, item: T) {
    if queue.len() == MAX_DEFERRED {
        queue.pop_front();
    }
    queue.push_back(item);
}
