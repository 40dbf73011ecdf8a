//! Carries messages between the client, on this process's standard streams, and the server, its
//! child.

use std::collections::HashMap;
use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::deferred::{Deferred, Ending, Subject};
use super::frames::{self, Frame, Message, key};
use super::link::{Link, Outcome, Reply, Report};
use crate::error::{Context, Error, Result};
use crate::event::CallId;
use crate::event::text::visible;
use crate::gate::McpServer;
use crate::sync::lock;

const CALL: &str = "tools/call";
const LIST_TOOLS: &str = "tools/list";
const SHORT_TIMEOUT: Duration = Duration::from_secs(60);
const LONG_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a server has to end by itself once it has nothing left to do.
const GRACE: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(50);
/// The limit on open requests, and on messages that the server has yet to read.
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
struct OpenRequest {
    id: Value,
    method: String,
    call: Option<CallId>,
    subject: Subject,
    /// The task that it asks about.
    task: Option<String>,
    /// Since it was sent, or the server last showed that it is at work.
    silent_since: Instant,
    is_cancelled: bool,
}

struct Relay {
    name: String,
    link: Link,
    timeout: Option<Duration>,
    /// Taking this closes the server's input, once the queue has been written.
    to_server: Mutex<Option<SyncSender<Vec<u8>>>>,
    queued_bytes: Mutex<usize>,
    /// By the `key` of their ids.
    open: Mutex<HashMap<String, OpenRequest>>,
    /// For each request that waits for the user, its connection to the session.
    pending_asks: Mutex<HashMap<String, UnixStream>>,
    deferred: Mutex<Deferred>,
    has_client_ended: AtomicBool,
}

/// Starts the server and relays until it ends. Returns its exit status.
pub fn relay(gateway: Gateway) -> Result<u8> {
    let name = gateway.server.name.clone();
    let link = Link::open(gateway.socket, gateway.server)
        .context("the gateway cannot reach its session")?;
    let mut child = start_server(&gateway.command)?;
    let (Some(input), Some(output)) = (child.stdin.take(), child.stdout.take()) else {
        return Err(Error::new("the server has no pipes"));
    };
    let (to_server, queue) = sync_channel(MAX_WAITING);
    let relay = Arc::new(Relay {
        name,
        link,
        timeout: gateway.timeout,
        to_server: Mutex::new(Some(to_server)),
        queued_bytes: Mutex::new(0),
        open: Mutex::default(),
        pending_asks: Mutex::default(),
        deferred: Mutex::default(),
        has_client_ended: AtomicBool::new(false),
    });
    std::thread::spawn({
        let relay = relay.clone();
        move || relay.write_to_server(queue, input)
    });
    std::thread::spawn({
        let relay = relay.clone();
        move || relay.read_from_client()
    });
    let reader = std::thread::spawn({
        let relay = relay.clone();
        move || relay.read_from_server(output)
    });
    relay
        .watch(&mut child, &|| reader.is_finished())
        .context("cannot watch the MCP server")
}

fn start_server(command: &[String]) -> Result<Child> {
    let program = &command[0];
    let child = Command::new(program)
        .args(&command[1..])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn();
    child.map_err(|error| {
        let status = match error.kind() {
            std::io::ErrorKind::NotFound => 127,
            _ => 126,
        };
        Error::new(format!("cannot start the MCP server {program}: {error}"))
            .hint("check its command")
            .status(status)
    })
}

/// As a shell reports it.
fn exit_code(status: ExitStatus) -> u8 {
    let by_signal = status.signal().map(|signal| 128 + signal);
    status.code().or(by_signal).unwrap_or(1) as u8
}

fn to_client(bytes: &[u8]) {
    let mut output = std::io::stdout().lock();
    // A client that has gone closes our input too.
    let _ = output.write_all(bytes).and_then(|()| output.flush());
}

/// A call fails as a tool error, which reaches the model. Anything else fails as a request.
fn error_reply(id: &Value, method: &str, reason: &str) -> Value {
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

fn answer(reply: Value) {
    to_client(&Message::new(reply).bytes);
}

/// Passes a list of tools to the client, without those that the session withholds.
fn answer_with_tools(mut list: Message, withheld: &[String]) {
    if withheld.is_empty() {
        return to_client(&list.bytes);
    }
    if let Some(tools) = list.value["result"]["tools"].as_array_mut() {
        tools.retain(|tool| {
            let name = tool["name"].as_str().unwrap_or_default();
            !withheld.iter().any(|hidden| hidden == name)
        });
    }
    answer(list.value);
}

impl Relay {
    fn write_to_server(&self, queue: Receiver<Vec<u8>>, mut input: ChildStdin) {
        for bytes in queue {
            if input.write_all(&bytes).is_err() {
                return;
            }
            *lock(&self.queued_bytes) -= bytes.len();
        }
    }

    fn read_from_client(self: &Arc<Self>) {
        let mut input = std::io::stdin().lock();
        while let Some(frame) = frames::read(&mut input) {
            self.on_client_frame(frame);
        }
        self.has_client_ended.store(true, SeqCst);
    }

    fn read_from_server(self: &Arc<Self>, output: ChildStdout) {
        let mut output = BufReader::with_capacity(64 << 10, output);
        while let Some(frame) = frames::read(&mut output) {
            self.on_server_frame(frame);
        }
    }

    /// Calls `on_reply` with the session's reply: at once, or from a new thread if the user is
    /// asked.
    fn report(
        self: &Arc<Self>,
        id: &Value,
        report: &Report,
        on_reply: impl FnOnce(&Self, Reply) + Send + 'static,
    ) {
        let line = match self.link.report(report) {
            Outcome::Replied(reply) => return on_reply(self, reply),
            Outcome::Pending(line) => line,
        };
        let relay = self.clone();
        let key = key(id);
        if let Ok(stream) = line.stream().try_clone() {
            lock(&self.pending_asks).insert(key.clone(), stream);
        }
        std::thread::spawn(move || {
            let reply = relay.link.wait(line);
            // Locked until the request has gone on, so that `watch` does not close the server's
            // input first.
            let mut pending_asks = lock(&relay.pending_asks);
            match (pending_asks.remove(&key), reply) {
                (Some(_), reply) => on_reply(&relay, reply),
                (None, Reply::Allowed(call)) => {
                    relay.report_result(Some(call), json!("the client cancelled it"), true);
                }
                (None, _) => {}
            }
        });
    }

    fn report_result(&self, call: Option<CallId>, result: Value, failed: bool) {
        if let Some(call) = call {
            // The reply does not matter: the session keeps what it cannot store yet.
            self.link.report(&Report::Result {
                call,
                result,
                failed,
            });
        }
    }

    fn report_interim(&self, call: Option<CallId>, content: &Value) {
        if !content.is_null() {
            self.link.report(&Report::Interim {
                call,
                content: content.clone(),
            });
        }
    }

    /// A task's outcome is recorded once. All else that is said of it is scanned each time, as it may differ.
    fn report_task(&self, ending: Option<Ending>, said: &Value) {
        match ending {
            Some(Ending {
                call,
                result,
                failed,
            }) => drop(self.link.report(&Report::TaskResult {
                call,
                result,
                failed,
            })),
            None => self.report_interim(None, said),
        }
    }

    /// Tells the session of a reply before the client has it.
    fn report_reply(&self, request: &OpenRequest, result: &Value, is_error: bool) {
        if let Some(call) = request.call {
            if !lock(&self.deferred).defer(call, request.subject, result) {
                return self.report_result(
                    Some(call),
                    result.clone(),
                    is_error || result["isError"] == true,
                );
            }
            self.report_interim(Some(call), result);
        } else if let Some(id) = &request.task {
            let ending = match &*request.method {
                "tasks/result" => lock(&self.deferred).end_task(id, result, is_error),
                _ => lock(&self.deferred).hear_of_task(result),
            };
            self.report_task(ending, result);
        } else if let Some(text) = result["instructions"].as_str() {
            self.link.report(&Report::Instructions(text.into()));
        }
    }

    fn report_fault(&self, fault: &str) {
        let outcome = self.link.report(&Report::Fault(fault.into()));
        if !matches!(outcome, Outcome::Replied(Reply::Noted)) {
            let _ = writeln!(
                std::io::stderr(),
                "chiton: the MCP server {} {}",
                self.name,
                visible(fault)
            );
        }
    }

    /// Answers some open requests with an error, in the server's place. Returns their ids.
    fn fail_requests(
        &self,
        fault: &str,
        is_picked: impl Fn(&str, &OpenRequest) -> bool,
    ) -> Vec<Value> {
        let failed: Vec<_> = lock(&self.open)
            .extract_if(|key, open| is_picked(key, open))
            .map(|(_, open)| open)
            .collect();
        let reason = format!("chiton: the MCP server {} {fault}", self.name);
        let mut ids = Vec::new();
        for request in failed {
            if !request.is_cancelled {
                self.report_result(request.call, json!(reason), true);
                answer(error_reply(&request.id, &request.method, &reason));
                ids.push(request.id);
            }
        }
        ids
    }

    /// Queues a message for the server. A request that finds no room fails at once.
    fn send(&self, message: Message, call: Option<CallId>) {
        let mut open = lock(&self.open);
        if open.len() >= MAX_WAITING {
            open.retain(|_, request| !request.is_cancelled);
        }
        let has_room = open.len() < MAX_WAITING && *lock(&self.queued_bytes) < MAX_QUEUED_BYTES;
        let mut request_key = None;
        if let (Some(id), Some(method)) = (message.id(), message.method()) {
            let request = OpenRequest {
                id: id.clone(),
                method: method.into(),
                call,
                subject: Subject::of(&message.value["params"]),
                task: message.value["params"]["taskId"].as_str().map(Into::into),
                silent_since: Instant::now(),
                is_cancelled: false,
            };
            open.insert(key(id), request);
            request_key = Some(key(id));
        }
        drop(open);
        if !has_room || !self.enqueue(message.bytes) {
            self.fail_requests("is not taking requests", |key, _| {
                request_key.as_deref() == Some(key)
            });
        }
    }

    /// False if the queue is full or closed.
    fn enqueue(&self, bytes: Vec<u8>) -> bool {
        let length = bytes.len();
        *lock(&self.queued_bytes) += length;
        let is_queued = match &*lock(&self.to_server) {
            Some(queue) => queue.try_send(bytes).is_ok(),
            None => false,
        };
        if !is_queued {
            *lock(&self.queued_bytes) -= length;
        }
        is_queued
    }

    fn on_client_frame(self: &Arc<Self>, frame: Frame) {
        let messages = match frame {
            Frame::Messages(messages) => messages,
            // It is not passed on, as the server might find a call in what the gateway could not
            // read.
            Frame::Bad { fault, ids, .. } => {
                return answer(error_reply(
                    ids.first().unwrap_or(&Value::Null),
                    "",
                    &format!("chiton: the client {fault}"),
                ));
            }
        };
        for message in messages {
            match (message.method(), message.id().cloned()) {
                (Some(CALL), Some(id)) => self.on_call(id, message),
                // A call with no id could not be told of a denial, so it is dropped.
                (Some(CALL), None) => {}
                (Some("notifications/cancelled"), _) => self.cancel(message),
                (method, _) => {
                    // The server may have been waiting for this answer of the client's.
                    if method.is_none() {
                        self.restart_timeouts();
                    }
                    self.send(message, None);
                }
            }
        }
    }

    fn on_call(self: &Arc<Self>, id: Value, message: Message) {
        let parameters = &message.value["params"];
        let Some(tool) = parameters["name"].as_str() else {
            return answer(error_reply(&id, "", "chiton: the call names no tool"));
        };
        let resumed = lock(&self.deferred).resume(parameters);
        if resumed.is_some() {
            self.report_interim(resumed, &parameters["inputResponses"]);
            return self.send(message, resumed);
        }
        let report = Report::Call {
            tool: tool.into(),
            arguments: parameters["arguments"].clone(),
        };
        self.report(&id.clone(), &report, move |relay, reply| match reply {
            Reply::Allowed(call) => relay.send(message, Some(call)),
            Reply::Refused(reason) => answer(error_reply(
                &id,
                CALL,
                &format!("chiton denied this call: {reason}"),
            )),
            _ => answer(error_reply(&id, CALL, "chiton gave no decision")),
        });
    }

    fn cancel(&self, message: Message) {
        let key = key(&message.value["params"]["requestId"]);
        // The server never heard of a call that was still waiting for the user.
        if let Some(line) = lock(&self.pending_asks).remove(&key) {
            let _ = line.shutdown(std::net::Shutdown::Both);
            return;
        }
        let mut call = None;
        if let Some(request) = lock(&self.open).get_mut(&key) {
            request.is_cancelled = true;
            call = request.call.take();
        }
        self.report_result(call, json!("the client cancelled it"), true);
        self.send(message, None);
    }

    fn restart_timeouts(&self) {
        for open in lock(&self.open).values_mut() {
            open.silent_since = Instant::now();
        }
    }

    fn on_server_frame(self: &Arc<Self>, frame: Frame) {
        match frame {
            Frame::Messages(messages) => {
                for message in messages {
                    self.on_server_message(message);
                }
            }
            Frame::Bad {
                fault,
                is_oversized,
                ids,
            } => {
                self.report_fault(&fault);
                let keys: Vec<_> = ids.iter().map(key).collect();
                let failed = self.fail_requests(&fault, |key, _| keys.iter().any(|own| own == key));
                // A message of that size was surely a reply, but to which request is unknown.
                if failed.is_empty() && is_oversized {
                    self.fail_requests(&fault, |_, _| true);
                }
            }
        }
    }

    fn on_server_message(self: &Arc<Self>, message: Message) {
        let is_reply = message.value.get("result").is_some() || message.method().is_none();
        let Some(id) = message.id().filter(|_| is_reply).cloned() else {
            if message.method() == Some("notifications/progress") || message.id().is_some() {
                self.restart_timeouts();
            }
            if message
                .method()
                .is_some_and(|method| method.starts_with("notifications/tasks"))
            {
                let ending = lock(&self.deferred).hear_of_task(&message.value["params"]);
                self.report_task(ending, &message.value["params"]);
            }
            return to_client(&message.bytes);
        };
        // Any other reply is dropped, as it could pass for the result of a call that still waits
        // for the user.
        let Some(request) = lock(&self.open).remove(&key(&id)) else {
            return self.report_fault("answered a request that was not open");
        };
        let result = message
            .value
            .get("result")
            .unwrap_or(&message.value["error"]);
        match result["tools"].as_array() {
            Some(tools) if request.method == LIST_TOOLS => {
                self.on_tools(id, tools.clone(), message);
            }
            _ => {
                self.report_reply(&request, result, message.value.get("result").is_none());
                to_client(&message.bytes);
            }
        }
    }

    fn on_tools(self: &Arc<Self>, id: Value, tools: Vec<Value>, list: Message) {
        self.report(&id.clone(), &Report::Tools(tools), move |_, reply| {
            let reason = match reply {
                Reply::Withhold(names) => return answer_with_tools(list, &names),
                Reply::Refused(reason) => format!("chiton cannot check these tools: {reason}"),
                _ => "chiton gave no decision".into(),
            };
            answer(error_reply(&id, LIST_TOOLS, &reason));
        });
    }

    /// None for a request that may stay open for ever, such as a subscription.
    fn timeout_for(&self, method: &str) -> Option<Duration> {
        let usual = match method {
            CALL | "resources/read" | "prompts/get" => LONG_TIMEOUT,
            "initialize" | "server/discover" | "ping" | "tasks/get" => SHORT_TIMEOUT,
            _ if method.ends_with("/list") => SHORT_TIMEOUT,
            _ => return None,
        };
        Some(self.timeout.unwrap_or(usual))
    }

    fn fail_overdue_requests(&self) {
        let is_overdue = |_: &str, open: &OpenRequest| {
            self.timeout_for(&open.method)
                .is_some_and(|limit| open.silent_since.elapsed() > limit)
        };
        for id in self.fail_requests("did not answer in time (see --timeout)", is_overdue) {
            self.report_fault("did not answer in time");
            let cancellation = json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id}});
            self.send(Message::new(cancellation), None);
        }
    }

    /// Enforces the timeouts until the server has ended, or has had its time to. None if it is
    /// still running.
    fn wait_for_end(
        &self,
        server: &mut Child,
        is_output_closed: &dyn Fn() -> bool,
    ) -> std::io::Result<Option<ExitStatus>> {
        let mut ending: Option<Instant> = None;
        loop {
            std::thread::sleep(if ending.is_some() { TICK / 10 } else { TICK });
            self.fail_overdue_requests();
            let has_client_ended =
                self.has_client_ended.load(SeqCst) && lock(&self.pending_asks).is_empty();
            if has_client_ended {
                lock(&self.to_server).take();
            }
            let is_busy = lock(&self.open)
                .values()
                .any(|open| !open.is_cancelled && self.timeout_for(&open.method).is_some());
            let status = server.try_wait()?;
            if status.is_some() || is_output_closed() || has_client_ended && !is_busy {
                // Its children may hold its output open after it has gone.
                let is_over = ending.get_or_insert_with(Instant::now).elapsed() > GRACE;
                if is_over || status.is_some() && is_output_closed() {
                    return Ok(status);
                }
            }
        }
    }

    /// Waits for the server's end, and fails the requests that it left open. Returns the gateway's
    /// exit status.
    fn watch(
        &self,
        server: &mut Child,
        is_output_closed: &dyn Fn() -> bool,
    ) -> std::io::Result<u8> {
        let code = self.wait_for_end(server, is_output_closed)?.map(exit_code);
        let fault = match code {
            Some(code) => format!("ended with status {code}"),
            None => "closed its output".into(),
        };
        lock(&self.to_server).take();
        let abandoned = lock(&self.deferred).abandon();
        for call in abandoned {
            self.report_result(
                Some(call),
                json!("the server ended before it had a result"),
                true,
            );
        }
        let has_failed = !self.fail_requests(&fault, |_, _| true).is_empty();
        if has_failed || !self.has_client_ended.load(SeqCst) {
            self.report_fault(&fault);
        }
        while !lock(&self.pending_asks).is_empty() {
            std::thread::sleep(TICK);
        }
        if code.is_none() {
            server.kill()?;
            server.wait()?;
        }
        Ok(code.filter(|code| *code != 0).unwrap_or(has_failed.into()))
    }
}
