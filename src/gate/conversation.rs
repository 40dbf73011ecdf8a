//! What links a session to the agent's conversation: the sessions that had it before, and the user's comments.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::context::Context;
use super::files::secrets::Secrets;
use crate::event::text::{abridge, short_path};
use crate::event::{Body, Comment};
use crate::policy::{Level, is_beneath};
use crate::sync::lock;
use crate::timeline::{Input, Note};

const MAX_CONVERSATIONS: usize = 64;
const MAX_ID_BYTES: usize = 200;
/// Of the sessions before this one, the latest count.
const MAX_EARLIER: usize = 10;
/// Claude Code passes on 10,000 characters of a hook's output. Further comments go with the next tool results.
const MAX_TOLD_CHARS: usize = 8000;
const MAX_QUOTE_CHARS: usize = 300;

/// What a later session needs of this one.
#[derive(Default, Clone, PartialEq, Serialize, Deserialize)]
struct Record {
    began: Timestamp,
    /// The agent's own ids for its conversations.
    ids: Vec<String>,
    inputs: Vec<Input>,
}

pub struct Conversation {
    context: Arc<Context>,
    secrets: Arc<Secrets>,
    record: Mutex<Record>,
    /// Whether some comments did not fit with the last prompt.
    has_more_comments: AtomicBool,
}

impl Conversation {
    pub(super) fn new(context: Arc<Context>, secrets: Arc<Secrets>) -> Self {
        let record = Record {
            began: Timestamp::now(),
            ..Record::default()
        };
        Self {
            context,
            secrets,
            record: Mutex::new(record),
            has_more_comments: AtomicBool::default(),
        }
    }

    /// A hook names the conversation. If earlier sessions had it, what the model saw then counts now.
    pub fn hear(&self, id: &str) {
        let Context {
            store,
            session,
            lineage,
            recorder,
            ..
        } = &*self.context;
        let mut record = lock(&self.record);
        let is_new = !id.is_empty() && !record.ids.iter().any(|known| known == id);
        if !is_new || id.len() > MAX_ID_BYTES || record.ids.len() == MAX_CONVERSATIONS {
            return;
        }
        record.ids.push(id.into());
        let mut earlier = store.side_files().all_notes::<Record>(Note::Conversations);
        earlier.retain(|(other, theirs)| {
            other != session && theirs.ids.iter().any(|known| known == id)
        });
        earlier.sort_by_key(|(_, theirs)| theirs.began);
        earlier.drain(..earlier.len().saturating_sub(MAX_EARLIER));
        let mut sessions = Vec::new();
        for (other, theirs) in earlier {
            for input in theirs.inputs {
                lineage.take_in(
                    Input {
                        call: None,
                        ..input
                    },
                    true,
                );
            }
            sessions.push(other);
        }
        if !sessions.is_empty() {
            // If it cannot be stored now, the next commit tries again.
            let _ = recorder.record(None, Body::Continues { sessions });
        }
        record.inputs = lineage.seen_inputs();
        self.write(&record);
    }

    /// Saves the untrusted inputs, if there are new ones.
    pub(super) fn save(&self) {
        let mut record = lock(&self.record);
        if record.ids.is_empty() {
            return;
        }
        let inputs = self.context.lineage.seen_inputs();
        if inputs != record.inputs {
            record.inputs = inputs;
            self.write(&record);
        }
    }

    fn write(&self, record: &Record) {
        let Context {
            store,
            session,
            recorder,
            ..
        } = &*self.context;
        if let Err(error) = store
            .side_files()
            .save_note(session, Note::Conversations, record)
        {
            let text = format!(
                "if this conversation is resumed, chiton will not know its past: {}",
                error.cause
            );
            if recorder.is_first(&text) {
                recorder.note(None, Body::Notice { text });
            }
        }
    }

    /// The comments that wait in this workspace, as the model gets them. Only a prompt starts the handing over.
    pub fn take_comments(&self, is_prompt: bool) -> Option<String> {
        let Context {
            policy,
            store,
            recorder,
            ..
        } = &*self.context;
        if !self.has_more_comments.swap(false, Relaxed) && !is_prompt {
            return None;
        }
        let mut chars = 0;
        let comments = store.side_files().take_comments(|comment| {
            if !is_beneath(&comment.path, &policy.places.workspace)
                && !policy.files.is_for_worktrees(&comment.path)
            {
                return false;
            }
            chars += self.word(comment).chars().count();
            self.has_more_comments
                .store(chars > MAX_TOLD_CHARS, Relaxed);
            chars <= MAX_TOLD_CHARS
        });
        let mut text =
            String::from("The user has reviewed the code, and left these comments for you:");
        for comment in &comments {
            text += &self.word(comment);
            recorder.note(None, Body::Comment(self.without_secret(comment)));
        }
        (!comments.is_empty()).then_some(text)
    }

    /// A line is quoted only from a file that the agent may read.
    fn without_secret(&self, comment: &Comment) -> Comment {
        let judgement = self
            .context
            .policy
            .judge_read(&comment.path, self.secrets.is_secret(&comment.path));
        let quote = comment
            .quote
            .as_deref()
            .filter(|_| judgement.level < Level::Ask);
        Comment {
            quote: quote.map(|line| abridge(line, MAX_QUOTE_CHARS).into()),
            ..comment.clone()
        }
    }

    fn word(&self, comment: &Comment) -> String {
        let Comment {
            path,
            line,
            quote,
            removed,
            text,
        } = self.without_secret(comment);
        let mut words = format!(
            "\n\n{}",
            short_path(&path, &self.context.policy.places.workspace)
        );
        if let Some(line) = line {
            words += &format!(
                ":{line}{}",
                if removed {
                    " (a line that was removed)"
                } else {
                    ""
                }
            );
        }
        if let Some(quote) = quote {
            words += &format!("\n> {quote}");
        }
        words + "\n" + &text
    }
}
