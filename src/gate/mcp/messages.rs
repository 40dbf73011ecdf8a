//! The JSON-RPC messages of MCP, whichever way they travel.

use serde_json::{Value, json};

pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
pub const CALL: &str = "tools/call";
pub const LIST_TOOLS: &str = "tools/list";
pub const CANCELLED: &str = "notifications/cancelled";
const INTERNAL_ERROR: i32 = -32603;
const PARSE_ERROR: i32 = -32700;

/// An id in the form for comparing it. Clients take `"7"` and `7` for the same id.
pub fn key(id: &Value) -> String {
    let number = id.as_f64().or_else(|| id.as_str()?.trim().parse().ok());
    number
        .filter(|number| number.abs() < 1e15)
        .map_or_else(|| id.to_string(), |number| number.to_string())
}

/// JavaScript writes half of a surrogate pair where it has cut a string, which is no reason to drop
/// a message.
pub fn parse(line: &[u8]) -> Option<Value> {
    serde_json::from_slice(line)
        .or_else(|_| serde_json::from_str(&mend_surrogates(&String::from_utf8_lossy(line))))
        .ok()
}

/// Turns each `\uDxxx` that is half of a pair with no other half into the valid `\uFxxx`.
fn mend_surrogates(json: &str) -> String {
    /// The length of `\uXXXX`.
    const ESCAPE: usize = 6;
    let mut mended = String::with_capacity(json.len());
    let mut rest = json;
    while let Some(backslash) = rest.find('\\') {
        mended.push_str(&rest[..backslash]);
        rest = &rest[backslash..];
        let unit_at = |at: usize| {
            let digits = rest.get(at..at + ESCAPE)?.strip_prefix("\\u")?;
            u16::from_str_radix(digits, 16).ok()
        };
        let (replacement, length) = match (unit_at(0), unit_at(ESCAPE)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => (&rest[..2 * ESCAPE], 2 * ESCAPE),
            (Some(0xd800..0xe000), _) => ("\\uf", 3),
            _ if rest.starts_with("\\\\") => ("\\\\", 2),
            _ => ("\\", 1),
        };
        mended.push_str(replacement);
        rest = &rest[length..];
    }
    mended + rest
}

pub fn is_message(value: &Value) -> bool {
    value["method"].is_string() || value.get("result").is_some() || value.get("error").is_some()
}

/// The id of the request that this answers, if it is a reply.
pub fn answered_id(message: &Value) -> Option<&Value> {
    let is_reply = message.get("result").is_some() || !message["method"].is_string();
    Some(&message["id"]).filter(|id| is_reply && !id.is_null())
}

/// A call fails as a tool error, which reaches the model. Anything else fails as a request.
pub fn error_reply(id: &Value, method: &str, reason: &str) -> Value {
    let mut reply = json!({"jsonrpc": "2.0", "id": id});
    match method {
        CALL => {
            reply["result"] = json!({"resultType": "complete", "content": [{"type": "text", "text": reason}], "isError": true});
        }
        _ => {
            let code = if id.is_null() {
                PARSE_ERROR
            } else {
                INTERNAL_ERROR
            };
            reply["error"] = json!({"code": code, "message": reason});
        }
    }
    reply
}

/// Takes tools out of the reply to `LIST_TOOLS`.
pub fn withhold(list: &mut Value, names: &[String]) {
    if let Some(tools) = list["result"]["tools"].as_array_mut() {
        tools.retain(|tool| {
            let name = tool["name"].as_str().unwrap_or_default();
            !names.iter().any(|hidden| hidden == name)
        });
    }
}
