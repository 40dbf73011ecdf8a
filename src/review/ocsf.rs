//! Events in the Open Cybersecurity Schema Framework. Each keeps its own form whole, under `unmapped`.

use serde_json::{Value, json};

const VERSION: &str = "1.6.0";
const FILE: u32 = 1001;
const PROCESS: u32 = 1007;
const FINDING: u32 = 2004;
const NETWORK: u32 = 4001;
const HTTP: u32 = 4002;
const LIFECYCLE: u32 = 6002;
const API: u32 = 6003;
const OTHER: u32 = 99;
/// In the order of their activity ids.
const METHODS: [&str; 9] = [
    "CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT", "TRACE", "PATCH",
];

fn product() -> Value {
    json!({"name": "chiton", "vendor_name": "chiton", "version": env!("CARGO_PKG_VERSION")})
}

fn endpoint(event: &Value) -> Value {
    let is_address = event["host"]
        .as_str()
        .is_some_and(|host| host.parse::<std::net::IpAddr>().is_ok());
    json!({if is_address { "ip" } else { "hostname" }: event["host"], "port": event["port"]})
}

fn file(event: &Value) -> Value {
    let state = if event["after"]["type"] == "absent" {
        &event["before"]
    } else {
        &event["after"]
    };
    let kind = [("file", 1), ("folder", 2), ("symlink", 7)]
        .into_iter()
        .find(|(name, _)| state["type"] == *name);
    let name = event["path"]
        .as_str()
        .and_then(|path| path.rsplit('/').next());
    json!({"file": {"path": event["path"], "name": name, "type_id": kind.map_or(0, |(_, id)| id), "size": state["size"]}})
}

/// Its class, its activity there, and the fields of that class.
fn classify(event: &Value, host: &str) -> (u32, u32, Value) {
    match event["kind"].as_str().unwrap_or_default() {
        "start" => (LIFECYCLE, 3, json!({"app": product()})),
        "end" => (
            LIFECYCLE,
            4,
            json!({"app": product(), "status_code": event["status"].to_string()}),
        ),
        "read" => (FILE, 2, file(event)),
        "write" if event["before"]["type"] == "absent" => (FILE, 1, file(event)),
        "write" if event["after"]["type"] == "absent" => (FILE, 4, file(event)),
        "write" => (FILE, 3, file(event)),
        "exec" => {
            let argv =
                serde_json::from_value::<Vec<String>>(event["argv"].clone()).unwrap_or_default();
            let name = argv
                .first()
                .map(|program| crate::policy::base_name(program));
            (
                PROCESS,
                1,
                json!({"process": {"pid": event["pid"], "name": name, "cmd_line": crate::event::text::command_line(&argv)}}),
            )
        }
        "connect" => (
            NETWORK,
            if event["action"] == "deny" { 5 } else { 1 },
            json!({"dst_endpoint": endpoint(event)}),
        ),
        "transfer" => (
            NETWORK,
            6,
            json!({"dst_endpoint": endpoint(event), "traffic": {"bytes_out": event["sent"], "bytes_in": event["received"]}}),
        ),
        "request" => {
            let method = METHODS
                .iter()
                .zip(1..)
                .find(|(method, _)| event["method"] == **method);
            let request = json!({"http_method": method.map(|(name, _)| name), "url": {"url_string": event["url"]}});
            let response = event["status"].as_u64().map(|code| json!({"code": code}));
            (
                HTTP,
                method.map_or(OTHER, |(_, id)| id),
                json!({"http_request": request, "http_response": response}),
            )
        }
        "finding" => {
            let uid = &event["hash"];
            let analytic = json!({"name": event["rule"], "type_id": 1});
            (
                FINDING,
                1,
                json!({"finding_info": {"uid": uid, "title": event["rule"], "desc": event["detail"], "analytic": analytic}}),
            )
        }
        kind => (
            API,
            OTHER,
            json!({"api": {"operation": event["tool"].as_str().unwrap_or(kind)}, "src_endpoint": {"hostname": host}}),
        ),
    }
}

fn without_nulls(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.retain(|_, field| !field.is_null());
        for field in fields.values_mut() {
            without_nulls(field);
        }
    }
}

/// `start` is the first event of its session.
pub fn convert(event: Value, start: &Value) -> Value {
    let about = |key: &str| {
        start[key]
            .as_str()
            .filter(|text| !text.is_empty())
            .unwrap_or("unknown")
    };
    let (class, activity, mut converted) = classify(&event, about("host"));
    let severity = ["low", "medium", "high"]
        .iter()
        .zip(2..)
        .find(|(name, _)| event["severity"] == **name);
    let time = event["time"]
        .as_str()
        .and_then(|time| time.parse::<jiff::Timestamp>().ok())
        .unwrap_or_default();
    let session = event["session"].as_str().unwrap_or_default();
    let common = json!({
        "class_uid": class, "category_uid": class / 1000, "activity_id": activity, "type_uid": class * 100 + activity,
        "activity_name": event["kind"].as_str().filter(|_| activity == OTHER),
        "time": time.as_millisecond(),
        "severity_id": severity.map_or(1, |(_, id)| id),
        "message": (["summary", "detail", "reason", "prompt"].iter().find_map(|key| event[key].as_str())),
        "action_id": (["allow", "deny"].iter().zip(1..).find(|(name, _)| event["action"] == **name).map(|(_, id)| id)),
        "actor": {"user": {"name": about("user")}, "app_name": about("agent"), "session": {"uid": session}},
        "device": {"type_id": 0, "hostname": about("host")},
        "policy": {"name": about("profile"), "uid": about("policy_hash")},
        "metadata": {
            "version": VERSION, "product": product(), "profiles": ["host", "security_control"], "uid": event["hash"],
            "sequence": event["seq"], "correlation_uid": event["call"].as_u64().map(|call| format!("{session}/{call}")),
        },
    });
    for (key, value) in common.as_object().into_iter().flatten() {
        converted[key] = value.clone();
    }
    without_nulls(&mut converted);
    converted["unmapped"] = event;
    converted
}
