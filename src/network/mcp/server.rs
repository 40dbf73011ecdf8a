//! One remote MCP server: its open requests, and what the guard says of each message.

use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::event::CallId;
use crate::gate::mcp::deferred::{Deferred, OpenRequest};
use crate::gate::mcp::messages::{self, CALL, CANCELLED, LIST_TOOLS, error_reply, key};
use crate::gate::mcp::report::{Reply, Report};
use crate::gate::{Gate, McpServer};
use crate::policy::remote_servers::RemoteServer;
use crate::sync::lock;

/// Beyond this many, the oldest is forgotten, and its reply dropped.
const MAX_OPEN: usize = 4096;
const MAX_REDIRECTED: usize = 64;

/// The HTTP request that a message came by, or in reply to.
#[derive(Clone)]
pub struct Carrier {
    pub number: u64,
    /// Its `Mcp-Session-Id`, within which a reply may also come by another stream. Empty if it has none.
    pub session: Vec<u8>,
}

pub struct Server {
    pub remote: RemoteServer,
    identity: McpServer,
    gate: Arc<Gate>,
    open: Mutex<Vec<(Carrier, OpenRequest)>>,
    /// The latest calls that the server has told the client to send again, to another path.
    redirected: Mutex<Vec<OpenRequest>>,
    deferred: Mutex<Deferred>,
}

impl Server {
    pub fn new(remote: &RemoteServer, gate: &Arc<Gate>) -> Self {
        // A server on this machine often gets another port at each start.
        let program = format!("{}{}", remote.url.host.name(), remote.url.path);
        Self {
            identity: McpServer {
                name: remote.name.clone(),
                program,
            },
            remote: remote.clone(),
            gate: gate.clone(),
            open: Mutex::default(),
            redirected: Mutex::default(),
            deferred: Mutex::default(),
        }
    }

    async fn report(&self, report: Report) -> Reply {
        let server = self.identity.clone();
        let heard = crate::network::decide(&self.gate, move |gate, waiting| {
            Ok(gate.mcp.hear(&server, report, waiting))
        });
        heard
            .await
            .unwrap_or_else(|_| Reply::Refused("the session is ending".into()))
    }

    async fn tell(&self, report: Option<Report>) {
        if let Some(report) = report {
            self.report(report).await;
        }
    }

    pub async fn report_fault(&self, fault: &str) {
        self.report(Report::Fault(fault.into())).await;
    }

    /// Prefers the request that came by this very carrier, as two clients with no session may use one id.
    fn take_open(&self, carrier: &Carrier, id: &Value) -> Option<OpenRequest> {
        let mut open = lock(&self.open);
        let id = key(id);
        let is_it = |(own, request): &(Carrier, OpenRequest)| {
            own.session == carrier.session && key(&request.id) == id
        };
        let by_carrier = open
            .iter()
            .position(|entry| entry.0.number == carrier.number && is_it(entry));
        let index = by_carrier.or_else(|| open.iter().position(is_it))?;
        Some(open.remove(index).1)
    }

    /// An error is the client's answer, and the message does not go on.
    pub async fn on_client_message(&self, carrier: &Carrier, message: &Value) -> Result<(), Value> {
        let mut call = None;
        match message["method"].as_str() {
            Some(CALL) => call = Some(self.decide(message).await?),
            Some(CANCELLED) => {
                let cancelled = self.take_open(carrier, &message["params"]["requestId"]);
                let call = cancelled.and_then(|request| request.call);
                self.tell(call.map(|call| Report::failure(call, "the client cancelled it")))
                    .await;
            }
            _ => {}
        }
        if let Some(request) = OpenRequest::of(message, call) {
            let mut open = lock(&self.open);
            if open.len() == MAX_OPEN {
                open.remove(0);
            }
            open.push((carrier.clone(), request));
        }
        Ok(())
    }

    async fn decide(&self, message: &Value) -> Result<CallId, Value> {
        let (id, parameters) = (&message["id"], &message["params"]);
        let Some(tool) = parameters["name"].as_str().filter(|_| !id.is_null()) else {
            return Err(error_reply(
                id,
                "",
                "chiton: a call needs an id and the name of a tool",
            ));
        };
        let resumed = self
            .take_redirected(message)
            .or_else(|| lock(&self.deferred).resume(parameters));
        if let Some(call) = resumed {
            self.tell(Report::interim(resumed, &parameters["inputResponses"]))
                .await;
            return Ok(call);
        }
        let report = Report::Call {
            tool: tool.into(),
            arguments: parameters["arguments"].clone(),
        };
        self.report(report).await.about_call(id)
    }

    /// What the client gets in place of `bytes`. None if that is nothing.
    pub async fn on_server_message(&self, carrier: &Carrier, bytes: Vec<u8>) -> Option<Vec<u8>> {
        let Some(mut message) = messages::parse(&bytes).filter(messages::is_message) else {
            self.report_fault("sent something that is not one JSON-RPC message")
                .await;
            return None;
        };
        let Some(id) = messages::answered_id(&message).cloned() else {
            let report = lock(&self.deferred).on_notification(&message);
            self.tell(report).await;
            return Some(bytes);
        };
        let Some(request) = self.take_open(carrier, &id) else {
            self.report_fault("answered a request that was not open")
                .await;
            return None;
        };
        let Some(tools) = message["result"]["tools"]
            .as_array()
            .filter(|_| request.method == LIST_TOOLS)
        else {
            let report = lock(&self.deferred).on_reply(&request, &message);
            self.tell(report).await;
            return Some(bytes);
        };
        match self
            .report(Report::Tools(tools.clone()))
            .await
            .about_tools(&id)
        {
            Ok(withheld) if withheld.is_empty() => return Some(bytes),
            Ok(withheld) => messages::withhold(&mut message, &withheld),
            Err(error) => message = error,
        }
        Some(message.to_string().into())
    }

    fn take_carried(&self, carrier: &Carrier) -> Option<OpenRequest> {
        let mut open = lock(&self.open);
        let index = open
            .iter()
            .position(|(own, _)| own.number == carrier.number)?;
        Some(open.remove(index).1)
    }

    /// The same call will come again, and is not decided twice.
    pub fn redirect(&self, carrier: &Carrier) {
        let mut redirected = lock(&self.redirected);
        if redirected.len() == MAX_REDIRECTED {
            redirected.remove(0);
        }
        redirected.extend(
            self.take_carried(carrier)
                .filter(|request| request.call.is_some()),
        );
    }

    fn take_redirected(&self, message: &Value) -> Option<CallId> {
        let again = OpenRequest::of(message, None)?;
        let mut redirected = lock(&self.redirected);
        let index = redirected.iter().position(|request| *request == again)?;
        redirected.remove(index).call
    }

    /// Ends the request that came by `carrier`, if it is still open. Returns an answer in the server's place.
    pub fn give_up(&self, carrier: &Carrier, fault: &str) -> Option<Value> {
        let request = self.take_carried(carrier)?;
        let reason = format!("chiton: the MCP server {} {fault}", self.remote.name);
        if let Some(call) = request.call {
            let (gate, server, report) = (
                self.gate.clone(),
                self.identity.clone(),
                Report::failure(call, &reason),
            );
            tokio::task::spawn_blocking(move || gate.mcp.hear(&server, report, &|| false));
        }
        Some(error_reply(&request.id, &request.method, &reason))
    }
}
