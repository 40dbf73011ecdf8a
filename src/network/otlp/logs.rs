//! Events as OpenTelemetry log records. The messages have only the fields that chiton uses.

use prost::Message;
use serde_json::Value;

use crate::event::text::start;

/// The rest of an event that is longer stays in the store.
pub const MAX_BODY_CHARS: usize = 1 << 20;
/// Well under the 20 MiB that the specification recommends as a limit.
const MAX_REQUEST_BYTES: usize = 4 << 20;
const INFO: i32 = 9;
const WARN: i32 = 13;

#[derive(Message)]
struct ExportLogsServiceRequest {
    #[prost(message, repeated, tag = "1")]
    resource_logs: Vec<ResourceLogs>,
}

#[derive(Message)]
struct ResourceLogs {
    #[prost(message, required, tag = "1")]
    resource: Resource,
    #[prost(message, repeated, tag = "2")]
    scope_logs: Vec<ScopeLogs>,
}

#[derive(Message)]
struct Resource {
    #[prost(message, repeated, tag = "1")]
    attributes: Vec<KeyValue>,
}

#[derive(Message)]
struct ScopeLogs {
    #[prost(message, repeated, tag = "2")]
    log_records: Vec<LogRecord>,
}

#[derive(Message)]
struct LogRecord {
    #[prost(fixed64, tag = "1")]
    time_unix_nano: u64,
    #[prost(int32, tag = "2")]
    severity_number: i32,
    #[prost(message, required, tag = "5")]
    body: AnyValue,
    #[prost(message, repeated, tag = "6")]
    attributes: Vec<KeyValue>,
    #[prost(string, tag = "12")]
    event_name: String,
}

#[derive(Message)]
struct KeyValue {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(message, required, tag = "2")]
    value: AnyValue,
}

#[derive(Message)]
struct AnyValue {
    #[prost(string, optional, tag = "1")]
    string_value: Option<String>,
    #[prost(int64, optional, tag = "3")]
    int_value: Option<i64>,
}

#[derive(Message)]
struct ExportLogsServiceResponse {
    #[prost(message, optional, tag = "1")]
    partial_success: Option<PartialSuccess>,
}

#[derive(Message)]
struct PartialSuccess {
    #[prost(int64, tag = "1")]
    rejected_log_records: i64,
    #[prost(string, tag = "2")]
    error_message: String,
}

fn attributes<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a Value)>) -> Vec<KeyValue> {
    let attribute = |(key, value): (&str, &Value)| KeyValue {
        key: key.into(),
        value: AnyValue {
            string_value: value.as_str().map(Into::into),
            int_value: value.as_i64(),
        },
    };
    pairs
        .into_iter()
        .filter(|(_, value)| !value.is_null())
        .map(attribute)
        .collect()
}

fn log_record(event: &Value) -> LogRecord {
    let time = event["time"]
        .as_str()
        .and_then(|time| time.parse::<jiff::Timestamp>().ok())
        .unwrap_or_default();
    LogRecord {
        time_unix_nano: time.as_nanosecond() as u64,
        severity_number: if event["kind"] == "finding" || event["action"] == "deny" {
            WARN
        } else {
            INFO
        },
        body: AnyValue {
            string_value: Some(start(&event.to_string(), MAX_BODY_CHARS).into()),
            int_value: None,
        },
        attributes: attributes([
            ("session.id", &event["session"]),
            ("log.record.uid", &event["hash"]),
            ("chiton.seq", &event["seq"]),
            ("chiton.call", &event["call"]),
        ]),
        event_name: format!("chiton.{}", event["kind"].as_str().unwrap_or_default()),
    }
}

/// Encodes as many of `events` as fit in one request, but at least one. Returns the request and
/// their number. `start` is the session's first event.
pub fn request(start: &Value, events: &[Value]) -> (Vec<u8>, usize) {
    let mut bytes = 0;
    let fits = |record: &LogRecord| {
        let is_first = bytes == 0;
        bytes += record.encoded_len();
        is_first || bytes <= MAX_REQUEST_BYTES
    };
    let log_records: Vec<_> = events.iter().map(log_record).take_while(fits).collect();
    let taken = log_records.len();
    let name = "chiton".into();
    let version = env!("CARGO_PKG_VERSION").into();
    let attributes = attributes([
        ("service.name", &name),
        ("service.version", &version),
        ("host.name", &start["host"]),
        ("user.name", &start["user"]),
        ("chiton.agent", &start["agent"]),
        ("chiton.policy_hash", &start["policy_hash"]),
    ]);
    let logs = ResourceLogs {
        resource: Resource { attributes },
        scope_logs: vec![ScopeLogs { log_records }],
    };
    let request = ExportLogsServiceRequest {
        resource_logs: vec![logs],
    };
    (request.encode_to_vec(), taken)
}

/// What a reply of success says that it left out, if anything.
pub fn rejection(reply: &[u8]) -> Option<String> {
    let partial = ExportLogsServiceResponse::decode(reply)
        .ok()?
        .partial_success
        .filter(|partial| partial.rejected_log_records > 0)?;
    Some(format!(
        "rejected {} of the events: {:.200}",
        partial.rejected_log_records, partial.error_message
    ))
}
