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

use super::frames::{self, Frame, Message};
use super::link::{Link, Outcome};
use crate::error::{Context, Error, Result};
use crate::event::CallId;
use crate::event::text::visible;
use crate::gate::McpServer;
use crate::gate::mcp::deferred::{Deferred, OpenRequest};
use crate::gate::mcp::messages::{self, CALL, CANCELLED, LIST_TOOLS, error_reply, key};
use crate::gate::mcp::report::{Reply, Report};
use crate::sync::lock;

const SHORT_TIMEOUT: Duration = Duration::from_secs(60);
const LONG_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a server has to end by itself once it has nothing left to do.
const GRACE: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(50);
/// The limit on open requests, and on messages that the server has yet to read.
const MAX_WAITING: usize = 4096;
const MAX_QUEUED_BYTES: usize = 4 * messages::MAX_MESSAGE_BYTES;
pub struct Gateway {
    pub socket: String,
    pub server: McpServer,
    /// Never empty.
    pub command: Vec<String>,
    pub timeout: Option<Duration>,
}

struct Waiting {
    request: OpenRequest,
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
    open: Mutex<HashMap<String, Waiting>>,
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

fn answer(reply: Value) {
    to_client(&Message::new(reply).bytes);
}

/// Passes a list of tools to the client, without those that the session withholds.
fn answer_with_tools(mut list: Message, withheld: &[String]) {
    if withheld.is_empty() {
        return to_client(&list.bytes);
    }
    messages::withhold(&mut list.value, withheld);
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
                    relay.fail_call(Some(call), "the client cancelled it");
                }
                (None, _) => {}
            }
        });
    }

    fn tell(&self, report: Option<Report>) {
        if let Some(report) = report {
            // The reply does not matter: the session keeps what it cannot store yet.
            self.link.report(&report);
        }
    }

    fn fail_call(&self, call: Option<CallId>, reason: &str) {
        self.tell(call.map(|call| Report::failure(call, reason)));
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
    fn fail_requests(&self, fault: &str, is_picked: impl Fn(&str, &Waiting) -> bool) -> Vec<Value> {
        let failed: Vec<_> = lock(&self.open)
            .extract_if(|key, open| is_picked(key, open))
            .map(|(_, open)| open)
            .collect();
        let reason = format!("chiton: the MCP server {} {fault}", self.name);
        let mut ids = Vec::new();
        for Waiting {
            request,
            is_cancelled,
            ..
        } in failed
        {
            if !is_cancelled {
                self.fail_call(request.call, &reason);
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
        if let Some(request) = OpenRequest::of(&message.value, call) {
            let key = key(&request.id);
            request_key = Some(key.clone());
            open.insert(
                key,
                Waiting {
                    request,
                    silent_since: Instant::now(),
                    is_cancelled: false,
                },
            );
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
                (Some(CANCELLED), _) => self.cancel(message),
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
            self.tell(Report::interim(resumed, &parameters["inputResponses"]));
            return self.send(message, resumed);
        }
        let report = Report::Call {
            tool: tool.into(),
            arguments: parameters["arguments"].clone(),
        };
        self.report(&id.clone(), &report, move |relay, reply| {
            match reply.about_call(&id) {
                Ok(call) => relay.send(message, Some(call)),
                Err(denial) => answer(denial),
            }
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
        if let Some(open) = lock(&self.open).get_mut(&key) {
            open.is_cancelled = true;
            call = open.request.call.take();
        }
        self.fail_call(call, "the client cancelled it");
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
        let Some(id) = messages::answered_id(&message.value).cloned() else {
            if message.method() == Some("notifications/progress") || message.id().is_some() {
                self.restart_timeouts();
            }
            let report = lock(&self.deferred).on_notification(&message.value);
            self.tell(report);
            return to_client(&message.bytes);
        };
        // Any other reply is dropped, as it could pass for the result of a call that still waits
        // for the user.
        let Some(Waiting { request, .. }) = lock(&self.open).remove(&key(&id)) else {
            return self.report_fault("answered a request that was not open");
        };
        match message.value["result"]["tools"].as_array() {
            Some(tools) if request.method == LIST_TOOLS => {
                self.on_tools(id, tools.clone(), message);
            }
            _ => {
                let report = lock(&self.deferred).on_reply(&request, &message.value);
                self.tell(report);
                to_client(&message.bytes);
            }
        }
    }

    fn on_tools(self: &Arc<Self>, id: Value, tools: Vec<Value>, list: Message) {
        self.report(
            &id.clone(),
            &Report::Tools(tools),
            move |_, reply| match reply.about_tools(&id) {
                Ok(names) => answer_with_tools(list, &names),
                Err(error) => answer(error),
            },
        );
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
        let is_overdue = |_: &str, open: &Waiting| {
            self.timeout_for(&open.request.method)
                .is_some_and(|limit| open.silent_since.elapsed() > limit)
        };
        for id in self.fail_requests("did not answer in time (see --timeout)", is_overdue) {
            self.report_fault("did not answer in time");
            let cancellation =
                json!({"jsonrpc": "2.0", "method": CANCELLED, "params": {"requestId": id}});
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
                .any(|open| !open.is_cancelled && self.timeout_for(&open.request.method).is_some());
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
            self.fail_call(Some(call), "the server ended before it had a result");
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
