//! Finds the counts of tokens in one JSON message of a model's reply, in any of the providers' formats.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::Value;

use crate::event::Usage;
use crate::event::text::start;

const MAX_MODEL_CHARS: usize = 100;
/// Each format has some of these, and they add up. OpenAI's and Gemini's first count includes what was cached.
const INPUT: [&str; 10] = [
    "input_tokens",
    "cache_creation_input_tokens",
    "cache_read_input_tokens",
    "prompt_tokens",
    "promptTokenCount",
    "toolUsePromptTokenCount",
    "prompt_eval_count",
    "inputTokens",
    "cacheReadInputTokens",
    "cacheWriteInputTokens",
];
const OUTPUT: [&str; 6] = [
    "output_tokens",
    "completion_tokens",
    "candidatesTokenCount",
    "thoughtsTokenCount",
    "outputTokens",
    "eval_count",
];
/// The last parts of the paths at which a model answers.
const ENDPOINTS: [&str; 13] = [
    "messages",
    "responses",
    "completions",
    "generateContent",
    "streamGenerateContent",
    "rawPredict",
    "streamRawPredict",
    "invoke",
    "invoke-with-response-stream",
    "chat",
    "generate",
    "converse",
    "converse-stream",
];
/// After one of these a WebSocket carries the next reply.
const LAST_EVENTS: [&str; 3] = [
    "response.completed",
    "response.incomplete",
    "response.failed",
];

pub fn asks_a_model(path: &str) -> bool {
    let last = path
        .trim_end_matches('/')
        .rsplit(['/', ':'])
        .next()
        .unwrap_or_default();
    // Vertex counts tokens at the same kind of path.
    ENDPOINTS.contains(&last) && !path.contains("/count-tokens:")
}

/// The model's name where the path has it, as Gemini's and Bedrock's do.
pub fn model_in(path: &str) -> String {
    let mut parts = path
        .split('/')
        .skip_while(|part| !["model", "models"].contains(part));
    let part = parts.nth(1).unwrap_or_default();
    let name = part
        .rsplit_once(':')
        .filter(|(_, verb)| ENDPOINTS.contains(verb))
        .map_or(part, |(name, _)| name);
    start(
        &percent_encoding::percent_decode_str(name).decode_utf8_lossy(),
        MAX_MODEL_CHARS,
    )
    .into()
}

#[derive(Default)]
pub struct Said {
    /// The counts so far in this reply, with an empty model if it names none.
    pub usage: Option<Usage>,
    pub is_last: bool,
    pub is_error: bool,
}

pub fn read(message: &Value) -> Said {
    // Bedrock wraps each of the model's own events.
    if let Some(wrapped) = message["bytes"].as_str() {
        let inner = BASE64
            .decode(wrapped)
            .ok()
            .and_then(|bytes| serde_json::from_slice(&bytes).ok());
        return inner
            .filter(|inner: &Value| inner["bytes"].is_null())
            .as_ref()
            .map(read)
            .unwrap_or_default();
    }
    let kind = message["type"].as_str().unwrap_or_default();
    Said {
        usage: [message, &message["message"], &message["response"]]
            .into_iter()
            .find_map(usage_in),
        is_last: LAST_EVENTS.contains(&kind),
        is_error: kind == "error" || kind == "response.failed" || message["error"].is_object(),
    }
}

fn usage_in(holder: &Value) -> Option<Usage> {
    // Ollama has them in the message itself.
    let counts = [&holder["usage"], &holder["usageMetadata"], holder]
        .into_iter()
        .find_map(Value::as_object)?;
    // Gateways that translate between formats may send OpenAI's counts beside the other's.
    let sum = |keys: &[&str], whole: &str| match counts.get(whole).and_then(Value::as_u64) {
        None => keys
            .iter()
            .filter_map(|key| counts.get(*key)?.as_u64())
            .reduce(u64::saturating_add),
        count => count,
    };
    let (input, output) = (
        sum(&INPUT, "prompt_tokens"),
        sum(&OUTPUT, "completion_tokens"),
    );
    input.or(output)?;
    let model = holder["model"].as_str().or(holder["modelVersion"].as_str());
    Some(Usage {
        model: start(model.unwrap_or_default(), MAX_MODEL_CHARS).into(),
        input_tokens: input.unwrap_or(0),
        output_tokens: output.unwrap_or(0),
    })
}
