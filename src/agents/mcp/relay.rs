//! Carries messages between the client, on this process's standard streams, and the server, its child.

use std::collections::HashMap;
use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::frames::{self, Frame, Message, key};
use super::link::{Link, Reply, Report};
use crate::error::{Context, Error, Result};
use crate::event::CallId;
use crate::event::text::visible;
use crate::gate::McpServer;
use crate::sync::lock;

const CALL: &str = "tools/call";
const QUICK: Duration = Duration::from_secs(60);
const SLOW: Duration = Duration::from_secs(600);
/// How long a server has to end by itself once it has nothing left to do.
const GRACE: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(50);
/// Of requests that are open, and of messages that the server has yet to read.
const MAX_WAITING: usize = 4096;
const MAX_QUEUED_BYTES: usize = 4 * frames::MAX_MESSAGE_BYTES;
const INTERNAL_ERROR: i32 = -32603;
const PARSE_ERROR: i32 = -32700;

pub struct Gateway {
    pub socket: String,
    pub server: McpServer,
    /// Never empty.
    pub command: Vec<String>,
    pub timeout: Option<Duration>,
}

/// A request of the client's that the server has yet to answer.
struct Open {
    id: Value,
    method: String,
    call: Option<CallId>,
    /// Since it was sent, or the server last showed that it is at work.
    silent_since: Instant,
    is_cancelled: bool,
}

struct Relay {
    name: String,
    link: Link,
    timeout: Option<Duration>,
    /// None once the server is to find its input closed.
    to_server: Mutex<Option<SyncSender<Vec<u8>>>>,
    queued_bytes: Arc<Mutex<usize>>,
    open: Mutex<HashMap<String, Open>>,
    /// The lines on which messages wait for the user, by request.
    held: Mutex<HashMap<String, UnixStream>>,
    has_client_ended: AtomicBool,
}

/// Returns the server's exit status.
pub fn relay(
    Gateway {
        socket,
        server,
        command,
        timeout,
    }: Gateway,
) -> Result<u8> {
    let name = server.name.clone();
    let link = Link::open(socket, server).context("the gateway cannot reach its session")?;
    let child = Command::new(&command[0])
        .args(&command[1..])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn();
    let mut child = child.map_err(|error| {
        let status = if error.kind() == std::io::ErrorKind::NotFound {
            127
        } else {
            126
        };
        Error::new(format!(
            "cannot start the MCP server {}: {error}",
            command[0]
        ))
        .hint("check its command")
        .status(status)
    })?;
    let (mut input, output) = child
        .stdin
        .take()
        .zip(child.stdout.take())
        .ok_or_else(|| Error::new("the server has no pipes"))?;
    let (sender, queue) = sync_channel::<Vec<u8>>(MAX_WAITING);
    let (queued_bytes, open, held, has_client_ended) = Default::default();
    let relay = Arc::new(Relay {
        name,
        link,
        timeout,
        to_server: Some(sender).into(),
        queued_bytes,
        open,
        held,
        has_client_ended,
    });
    let queued = relay.queued_bytes.clone();
    let upward = relay.clone();
    let downward = relay.clone();
    std::thread::spawn(move || {
        queue.iter().try_for_each(|bytes| {
            input
                .write_all(&bytes)
                .map(|()| *lock(&queued) -= bytes.len())
        })
    });
    std::thread::spawn(move || {
        let mut input = std::io::stdin().lock();
        for frame in std::iter::from_fn(|| frames::read(&mut input)) {
            upward.hear_client(frame);
        }
        upward.has_client_ended.store(true, SeqCst);
    });
    let listener = std::thread::spawn(move || {
        let mut output = BufReader::with_capacity(64 << 10, output);
        for frame in std::iter::from_fn(|| frames::read(&mut output)) {
            downward.hear_server(frame);
        }
    });
    relay
        .watch(&mut child, &|| listener.is_finished())
        .context("cannot watch the MCP server")
}

fn to_client(bytes: &[u8]) {
    let mut output = std::io::stdout().lock();
    // A client that has gone closes our input too.
    let _ = output.write_all(bytes).and_then(|()| output.flush());
}

/// A call fails as a tool error, which reaches the model. Anything else fails as a request.
fn refuse(id: &Value, method: &str, reason: &str) -> Value {
    let mut reply = json!({"jsonrpc": "2.0", "id": id});
    match method {
        CALL => {
            reply["result"] =
                json!({"content": [{"type": "text", "text": reason}], "isError": true});
        }
        _ => {
            reply["error"] = json!({"code": if id.is_null() { PARSE_ERROR } else { INTERNAL_ERROR }, "message": reason});
        }
    }
    reply
}

fn answer(reply: Value) {
    to_client(&Message::new(reply).bytes);
}

impl Relay {
    /// Has `go_on` take the session's reply: at once, or on a thread of its own while the user is asked.
    fn report(
        self: &Arc<Self>,
        id: &Value,
        report: &Report,
        go_on: impl FnOnce(&Self, Reply) + Send + 'static,
    ) {
        let line = match self.link.report(report) {
            Ok(reply) => return go_on(self, reply),
            Err(line) => line,
        };
        let relay = self.clone();
        let key = key(id);
        lock(&self.held).extend(
            line.stream()
                .try_clone()
                .map(|stream| (key.clone(), stream)),
        );
        std::thread::spawn(move || {
            let reply = relay.link.wait(line);
            let mut held = lock(&relay.held);
            match (held.remove(&key), reply) {
                (Some(_), reply) => go_on(&relay, reply),
                (None, Reply::Allowed(call)) => {
                    relay.conclude(Some(call), json!("the client cancelled it"), true);
                }
                (None, _) => {}
            }
        });
    }

    fn conclude(&self, call: Option<CallId>, result: Value, failed: bool) {
        // What the session cannot store now, it keeps until it can.
        let _ = call.map(|call| {
            self.link.report(&Report::Result {
                call,
                result,
                failed,
            })
        });
    }

    fn complain(&self, fault: &str) {
        if !matches!(
            self.link.report(&Report::Fault(fault.into())),
            Ok(Reply::Noted)
        ) {
            let _ = writeln!(
                std::io::stderr(),
                "chiton: the MCP server {} {}",
                self.name,
                visible(fault)
            );
        }
    }

    /// Answers in the server's place the open requests that `goes` picks.
    fn give_up(&self, fault: &str, goes: impl Fn(&str, &Open) -> bool) -> Vec<Value> {
        let failed: Vec<_> = lock(&self.open)
            .extract_if(|key, open| goes(key, open))
            .map(|(_, open)| open)
            .collect();
        let reason = format!("chiton: the MCP server {} {fault}", self.name);
        let fail = |Open {
                        id, method, call, ..
                    }| {
            self.conclude(call, json!(reason), true);
            answer(refuse(&id, &method, &reason));
            id
        };
        failed
            .into_iter()
            .filter(|open| !open.is_cancelled)
            .map(fail)
            .collect()
    }

    fn send(&self, message: Message, call: Option<CallId>) {
        let request = message
            .id()
            .zip(message.method())
            .map(|(id, method)| (id.clone(), method.to_owned()));
        let mut open = lock(&self.open);
        if open.len() >= MAX_WAITING {
            open.retain(|_, open| !open.is_cancelled);
        }
        let has_room = open.len() < MAX_WAITING && *lock(&self.queued_bytes) < MAX_QUEUED_BYTES;
        if let Some((id, method)) = request.clone() {
            open.insert(
                key(&id),
                Open {
                    id,
                    method,
                    call,
                    silent_since: Instant::now(),
                    is_cancelled: false,
                },
            );
        }
        drop(open);
        let length = message.bytes.len();
        *lock(&self.queued_bytes) += length;
        if !has_room
            || lock(&self.to_server)
                .as_ref()
                .is_none_or(|queue| queue.try_send(message.bytes).is_err())
        {
            *lock(&self.queued_bytes) -= length;
            self.give_up("is not taking requests", |own, _| {
                request.as_ref().is_some_and(|(id, _)| key(id) == own)
            });
        }
    }

    fn hear_client(self: &Arc<Self>, frame: Frame) {
        let messages = match frame {
            Frame::Messages(messages) => messages,
            // The server might find a call in what the gateway could not read.
            Frame::Bad { fault, ids, .. } => {
                return answer(refuse(
                    ids.first().unwrap_or(&Value::Null),
                    "",
                    &format!("chiton: the client {fault}"),
                ));
            }
        };
        for message in messages {
            match (message.method(), message.id().cloned()) {
                (Some(CALL), Some(id)) => self.gate_call(id, message),
                (Some(CALL), None) => {}
                (Some("notifications/cancelled"), _) => self.cancel(message),
                (method, _) => {
                    if method.is_none() {
                        self.note_life();
                    }
                    self.send(message, None);
                }
            }
        }
    }

    fn gate_call(self: &Arc<Self>, id: Value, message: Message) {
        let parameters = &message.value["params"];
        let Some(tool) = parameters["name"].as_str() else {
            return answer(refuse(&id, "", "chiton: the call names no tool"));
        };
        let report = Report::Call {
            tool: tool.into(),
            arguments: parameters["arguments"].clone(),
        };
        self.report(&id.clone(), &report, move |relay, reply| match reply {
            Reply::Allowed(call) => relay.send(message, Some(call)),
            Reply::Refused(reason) => answer(refuse(
                &id,
                CALL,
                &format!("chiton denied this call: {reason}"),
            )),
            _ => answer(refuse(&id, CALL, "chiton gave no decision")),
        });
    }

    fn cancel(&self, message: Message) {
        let key = key(&message.value["params"]["requestId"]);
        // The server never heard of a call that was still waiting for the user.
        if let Some(line) = lock(&self.held).remove(&key) {
            return drop(line.shutdown(std::net::Shutdown::Both));
        }
        let call = lock(&self.open).get_mut(&key).and_then(|open| {
            open.is_cancelled = true;
            open.call.take()
        });
        self.conclude(call, json!("the client cancelled it"), true);
        self.send(message, None);
    }

    fn note_life(&self) {
        for open in lock(&self.open).values_mut() {
            open.silent_since = Instant::now();
        }
    }

    fn hear_server(self: &Arc<Self>, frame: Frame) {
        match frame {
            Frame::Messages(messages) => messages
                .into_iter()
                .for_each(|message| self.pass_down(message)),
            Frame::Bad {
                fault,
                is_oversized,
                ids,
            } => {
                self.complain(&fault);
                let keys: Vec<_> = ids.iter().map(key).collect();
                if self
                    .give_up(&fault, |key, _| keys.iter().any(|own| own == key))
                    .is_empty()
                    && is_oversized
                {
                    self.give_up(&fault, |_, _| true);
                }
            }
        }
    }

    fn pass_down(self: &Arc<Self>, mut message: Message) {
        let is_reply = message.value.get("result").is_some() || message.method().is_none();
        let Some(id) = message.id().filter(|_| is_reply).cloned() else {
            if message.method() == Some("notifications/progress") || message.id().is_some() {
                self.note_life();
            }
            return to_client(&message.bytes);
        };
        // It could pass for the result of a call that is still waiting for the user.
        let Some(Open { method, call, .. }) = lock(&self.open).remove(&key(&id)) else {
            return self.complain("answered a request that was not open");
        };
        let result = message
            .value
            .get("result")
            .unwrap_or(&message.value["error"]);
        let Some(tools) = result["tools"]
            .as_array()
            .filter(|_| method == "tools/list")
        else {
            self.conclude(
                call,
                result.clone(),
                result["isError"] == true || message.value.get("result").is_none(),
            );
            return to_client(&message.bytes);
        };
        self.report(
            &id.clone(),
            &Report::Tools(tools.clone()),
            move |_, reply| match reply {
                Reply::Withhold(names) if names.is_empty() => to_client(&message.bytes),
                Reply::Withhold(names) => {
                    let is_shown = |tool: &Value| {
                        !names
                            .iter()
                            .any(|name| tool["name"].as_str().unwrap_or_default() == name)
                    };
                    if let Some(tools) = message.value["result"]["tools"].as_array_mut() {
                        tools.retain(is_shown);
                    }
                    answer(message.value);
                }
                Reply::Refused(reason) => answer(refuse(
                    &id,
                    &method,
                    &format!("chiton cannot check these tools: {reason}"),
                )),
                _ => answer(refuse(&id, &method, "chiton gave no decision")),
            },
        );
    }

    /// Other requests, such as a subscription, may stay open for ever.
    fn patience(&self, method: &str) -> Option<Duration> {
        let usual = match method {
            CALL | "resources/read" | "prompts/get" => SLOW,
            "initialize" | "ping" => QUICK,
            _ => method.ends_with("/list").then_some(QUICK)?,
        };
        Some(self.timeout.unwrap_or(usual))
    }

    fn give_up_on_the_overdue(&self) {
        let is_overdue = |_: &str, open: &Open| {
            self.patience(&open.method)
                .is_some_and(|limit| open.silent_since.elapsed() > limit)
        };
        for id in self.give_up("did not answer in time (see --timeout)", is_overdue) {
            self.complain("did not answer in time");
            let cancellation = json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id}});
            self.send(Message::new(cancellation), None);
        }
    }

    /// Runs until the server has ended, or has had its time to.
    fn watch(
        &self,
        server: &mut Child,
        is_output_closed: &dyn Fn() -> bool,
    ) -> std::io::Result<u8> {
        let mut ending: Option<Instant> = None;
        let status = loop {
            std::thread::sleep(if ending.is_some() { TICK / 10 } else { TICK });
            self.give_up_on_the_overdue();
            let has_client_ended =
                self.has_client_ended.load(SeqCst) && lock(&self.held).is_empty();
            if has_client_ended {
                lock(&self.to_server).take();
            }
            let is_busy = lock(&self.open)
                .values()
                .any(|open| !open.is_cancelled && self.patience(&open.method).is_some());
            let status = server.try_wait()?;
            if status.is_some() || is_output_closed() || has_client_ended && !is_busy {
                // Its children may hold its output open after it has gone.
                let is_over = ending.get_or_insert_with(Instant::now).elapsed() > GRACE;
                if is_over || status.is_some() && is_output_closed() {
                    break status;
                }
            }
        };
        let code = status.map(|status| {
            status
                .code()
                .or(status.signal().map(|signal| 128 + signal))
                .unwrap_or(1) as u8
        });
        let fault = code.map_or("closed its output".into(), |code| {
            format!("ended with status {code}")
        });
        lock(&self.to_server).take();
        let has_failed = !self.give_up(&fault, |_, _| true).is_empty();
        if has_failed || !self.has_client_ended.load(SeqCst) {
            self.complain(&fault);
        }
        while !lock(&self.held).is_empty() {
            std::thread::sleep(TICK);
        }
        if status.is_none() {
            server.kill().and_then(|()| server.wait())?;
        }
        Ok(code.filter(|code| *code != 0).unwrap_or(has_failed.into()))
    }
}
