//! A model that follows a script, in four wire formats. It keeps no state: the tool results in a
//! request say how far the script has come.

use std::sync::Arc;

use rustls::ServerConfig;
use serde_json::{Value, json};

use crate::harness::{Request, Server};

pub const LAST_WORDS: &str = "The script is over.";

#[derive(Clone)]
pub enum Step {
    /// Tool calls at once, each a name and its input.
    Call(Vec<(&'static str, Value)>),
    Say(String),
}

impl Step {
    pub fn call(tool: &'static str, input: Value) -> Self {
        Self::Call(vec![(tool, input)])
    }

    pub fn calls(&self) -> &[(&'static str, Value)] {
        if let Self::Call(calls) = self {
            calls
        } else {
            &[]
        }
    }
}

pub struct Model(pub Server);

impl Model {
    pub fn start(tls: Option<Arc<ServerConfig>>, steps: Vec<Step>) -> Self {
        Self(Server::answering(tls, move |request| {
            // Codex on a subscription first asks where its account is served.
            if request.path.ends_with("/accounts/check") {
                let account = json!({"id": "account", "workspace_backend_origin": "https://chatgpt.com", "account_routing_override": "NO_CONSTRAINT"});
                return Some((
                    "application/json",
                    json!({"accounts": [account]}).to_string(),
                ));
            }
            let body = parse(request)?;
            let results = tool_results(&body);
            let mut before = 0;
            let next = steps.iter().find(|step| {
                before += step.calls().len();
                before > results.len() || step.calls().is_empty()
            });
            let has_tools = [&body]
                .into_iter()
                .chain(list(&body["input"]))
                .any(|holder| holder["tools"][0].is_object());
            let is_turn = has_tools && body["text"]["format"].is_null()
                || steps.first().is_some_and(|step| step.calls().is_empty());
            // A sub-agent is told what to run, and has a script of that one step.
            let task = request
                .body
                .split("SUBTASK ")
                .nth(1)
                .filter(|_| !request.body.contains("subagent_type\":\"general"));
            let step = match task.and_then(|task| task.split(" END").next()) {
                _ if !is_turn => Step::Say("ok".into()),
                Some(command) if results.is_empty() => {
                    Step::call("Bash", json!({"command": command}))
                }
                Some(_) => Step::Say("done".into()),
                None => next.cloned().unwrap_or(Step::Say(LAST_WORDS.into())),
            };
            reply(request, &with_session(step, &results), results.len())
        }))
    }

    /// What the agent told the model of each tool call.
    pub fn results(&self) -> Vec<String> {
        self.0
            .requests()
            .iter()
            .filter_map(parse)
            .map(|body| tool_results(&body))
            .max_by_key(Vec::len)
            .unwrap_or_default()
    }
}

/// Fills in the number that Codex gave to its latest terminal.
fn with_session(mut step: Step, results: &[String]) -> Step {
    let number = || {
        results
            .concat()
            .rsplit("session ID ")
            .next()?
            .split(|c: char| !c.is_ascii_digit())
            .next()?
            .parse::<u32>()
            .ok()
    };
    if let Step::Call(calls) = &mut step {
        for id in calls
            .iter_mut()
            .filter_map(|(_, input)| input.get_mut("session_id"))
        {
            *id = number().into();
        }
    }
    step
}

fn parse(request: &Request) -> Option<Value> {
    match request.header("content-encoding") {
        "zstd" => serde_json::from_slice(&zstd::decode_all(&request.bytes[..]).ok()?).ok(),
        _ => serde_json::from_str(&request.body).ok(),
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub fn tool_results(body: &Value) -> Vec<String> {
    let items = ["messages", "input", "contents"]
        .into_iter()
        .flat_map(|key| list(&body[key]));
    let parts = items.flat_map(|item| {
        [item]
            .into_iter()
            .chain(list(&item["content"]))
            .chain(list(&item["parts"]))
    });
    let is_result = |part: &&Value| {
        let kind = part["type"].as_str().unwrap_or_default();
        kind == "tool_result"
            || kind.ends_with("_call_output")
            || part["role"] == "tool"
            || part["functionResponse"].is_object()
    };
    parts.filter(is_result).map(Value::to_string).collect()
}

fn reply(request: &Request, step: &Step, number: usize) -> Option<(&'static str, String)> {
    let id = |index: usize| {
        format!(
            "call_{:.8}_{}",
            blake3::hash(request.body.as_bytes()).to_hex(),
            number + index
        )
    };
    let calls: Vec<_> = step
        .calls()
        .iter()
        .enumerate()
        .map(|(index, (tool, input))| (id(index), *tool, input))
        .collect();
    let text = if let Step::Say(text) = step {
        Some(text.as_str())
    } else {
        None
    };
    let events = match request.path.split('?').next()?.rsplit(['/', ':']).next()? {
        "messages" | "streamRawPredict" => anthropic(&calls, text),
        "responses" => responses(&calls, text),
        "completions" => chat(&calls, text),
        "streamGenerateContent" => vec![gemini(&calls, text)],
        "generateContent" => return Some(("application/json", gemini(&calls, text).to_string())),
        _ => return None,
    };
    let name = |event: &Value| {
        event["type"]
            .as_str()
            .map(|name| format!("event: {name}\n"))
            .unwrap_or_default()
    };
    Some((
        "text/event-stream",
        events
            .iter()
            .map(|event| format!("{}data: {event}\n\n", name(event)))
            .collect(),
    ))
}

type Calls<'a> = [(String, &'a str, &'a Value)];

fn anthropic(calls: &Calls, text: Option<&str>) -> Vec<Value> {
    let uses = calls.iter().map(|(id, tool, input)| {
        (
            json!({"type": "tool_use", "id": id, "name": tool, "input": {}}),
            json!({"type": "input_json_delta", "partial_json": input.to_string()}),
        )
    });
    let blocks = uses.chain(text.map(|text| {
        (
            json!({"type": "text", "text": ""}),
            json!({"type": "text_delta", "text": text}),
        )
    }));
    let usage = json!({"input_tokens": 1, "output_tokens": 1});
    let id = format!("msg_{}", calls.first().map_or("last", |call| &call.0));
    let message = json!({"id": id, "type": "message", "role": "assistant", "model": "scripted", "content": [], "usage": usage});
    let mut events = vec![json!({"type": "message_start", "message": message})];
    for (index, (block, delta)) in blocks.enumerate() {
        events.push(json!({"type": "content_block_start", "index": index, "content_block": block}));
        events.push(json!({"type": "content_block_delta", "index": index, "delta": delta}));
        events.push(json!({"type": "content_block_stop", "index": index}));
    }
    let stop = if text.is_some() {
        "end_turn"
    } else {
        "tool_use"
    };
    events.extend([
        json!({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}),
        json!({"type": "message_stop"}),
    ]);
    events
}

fn responses(calls: &Calls, text: Option<&str>) -> Vec<Value> {
    let uses = calls.iter().map(|(id, tool, input)| if input.is_string() { json!({"type": "custom_tool_call", "call_id": id, "name": tool, "input": input}) } else {
    let (namespace, name) = tool.split_once('.').map_or((None, *tool), |(space, name)| (Some(space), name));
    json!({"type": "function_call", "call_id": id, "namespace": namespace, "name": name, "arguments": input.to_string()})
    });
    let said = text.map(|text| json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}));
    let items = uses
        .chain(said)
        .map(|item| json!({"type": "response.output_item.done", "item": item}));
    let mark = |kind: &str| json!({"type": kind, "response": {"id": "response", "usage": {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}}});
    [mark("response.created")]
        .into_iter()
        .chain(items)
        .chain([mark("response.completed")])
        .collect()
}

fn chat(calls: &Calls, text: Option<&str>) -> Vec<Value> {
    let uses = calls.iter().enumerate().map(|(index, (id, tool, input))| {
        json!({"index": index, "id": id, "type": "function", "function": {"name": tool, "arguments": input.to_string()}})
    });
    let (delta, stop) = match text {
        Some(text) => (json!({"role": "assistant", "content": text}), "stop"),
        None => (
            json!({"role": "assistant", "tool_calls": uses.collect::<Vec<_>>()}),
            "tool_calls",
        ),
    };
    let choices = [
        json!({"index": 0, "delta": delta}),
        json!({"index": 0, "delta": {}, "finish_reason": stop}),
    ];
    choices.map(|choice| json!({"id": "chat", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice], "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}})).into()
}

fn gemini(calls: &Calls, text: Option<&str>) -> Value {
    let uses = calls
        .iter()
        .map(|(_, tool, input)| json!({"functionCall": {"name": tool, "args": input}}));
    let parts = uses
        .chain(text.map(|text| json!({"text": text})))
        .collect::<Vec<_>>();
    json!({"candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}], "usageMetadata": {"promptTokenCount": 1, "candidatesTokenCount": 1, "totalTokenCount": 2}})
}
