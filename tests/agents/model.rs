//! A model that follows a script. It keeps no state: the number of tool results in a request picks the step.

use serde_json::{Value, json};

use crate::harness::{Request, Server};

pub const LAST_WORDS: &str = "The script is over.";

pub struct Model(pub Server);

impl Model {
    /// Each step is a tool's name and its input.
    pub fn start(steps: Vec<(&'static str, Value)>) -> Self {
        Self(Server::answering(move |request| {
            let body = parse(request)?;
            let (done, has_tools) = (tool_results(&body).len(), body["tools"][0].is_object());
            let step = steps.get(done).filter(|_| has_tools);
            Some(("text/event-stream", anthropic(step, done, if has_tools { LAST_WORDS } else { "ok" })))
        }))
    }

    /// What the agent told the model of each tool call.
    pub fn results(&self) -> Vec<String> {
        let bodies = self.0.requests().iter().filter_map(parse).collect::<Vec<_>>();
        bodies.iter().map(tool_results).max_by_key(Vec::len).unwrap_or_default()
    }
}

fn parse(request: &Request) -> Option<Value> {
    request
        .path
        .split('?')
        .next()?
        .ends_with("/messages")
        .then(|| serde_json::from_str(&request.body).ok())?
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn tool_results(body: &Value) -> Vec<String> {
    let blocks = list(&body["messages"]).flat_map(|message| list(&message["content"]));
    blocks.filter(|block| block["type"] == "tool_result").map(|block| block["content"].to_string()).collect()
}

fn anthropic(step: Option<&(&str, Value)>, number: usize, text: &str) -> String {
    let (block, delta, stop) = match step {
        Some((tool, input)) => (
            json!({"type": "tool_use", "id": format!("toolu_{number}"), "name": tool, "input": {}}),
            json!({"type": "input_json_delta", "partial_json": input.to_string()}),
            "tool_use",
        ),
        None => {
            (json!({"type": "text", "text": ""}), json!({"type": "text_delta", "text": text}), "end_turn")
        }
    };
    let usage = json!({"input_tokens": 1, "output_tokens": 1});
    let message = json!({"id": format!("msg_{number}"), "type": "message", "role": "assistant", "model": "scripted",
        "content": [], "usage": usage});
    let events = [
        json!({"type": "message_start", "message": message}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}),
        json!({"type": "message_stop"}),
    ];
    events
        .iter()
        .map(|event| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap()))
        .collect()
}
