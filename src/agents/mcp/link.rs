//! What a gateway and its session say to each other.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::agents::socket::{Line, Socket};
use crate::error::Result;
use crate::event::CallId;
use crate::gate::{Gate, McpServer, Refusal};
use crate::sync::lock;

/// From the gateway to the session.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Tools(Vec<Value>),
    Call {
        tool: String,
        arguments: Value,
    },
    Result {
        call: CallId,
        result: Value,
        failed: bool,
    },
    /// What passes, either way, before a call has its result.
    Interim {
        call: Option<CallId>,
        content: Value,
    },
    TaskResult {
        call: Option<CallId>,
        result: Value,
        failed: bool,
    },
    Instructions(String),
    Fault(String),
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// The user is being asked, and another reply follows.
    Asking,
    /// The names of the tools to leave out of a list.
    Withhold(Vec<String>),
    Allowed(CallId),
    Noted,
    Refused(String),
}

pub enum Outcome {
    Replied(Reply),
    /// The user is being asked. The reply will come on this connection, and closing it withdraws
    /// the ask.
    Pending(Line),
}

/// The gateway's end: a pool of connections to the session. A report has one to itself until it is
/// answered.
pub struct Link {
    socket: String,
    server: McpServer,
    idle: Mutex<Vec<Line>>,
}

fn unreachable(error: &io::Error) -> Reply {
    Reply::Refused(format!("the gateway cannot reach its session: {error}"))
}

impl Link {
    pub fn open(socket: String, server: McpServer) -> io::Result<Self> {
        Ok(Self {
            idle: vec![Line::connect(&socket)?].into(),
            socket,
            server,
        })
    }

    pub fn report(&self, report: &Report) -> Outcome {
        self.try_report(report)
            .unwrap_or_else(|error| Outcome::Replied(unreachable(&error)))
    }

    fn try_report(&self, report: &Report) -> io::Result<Outcome> {
        let idle = lock(&self.idle).pop();
        let mut line = match idle {
            Some(line) => line,
            None => Line::connect(&self.socket)?,
        };
        line.send(&(&self.server, report))?;
        match line.receive()? {
            Reply::Asking => Ok(Outcome::Pending(line)),
            reply => {
                lock(&self.idle).push(line);
                Ok(Outcome::Replied(reply))
            }
        }
    }

    /// Waits for the reply to a pending report.
    pub fn wait(&self, mut line: Line) -> Reply {
        // A cancellation may close the connection at any moment, so it does not go back to the
        // pool.
        line.receive().unwrap_or_else(|error| unreachable(&error))
    }
}

/// The session's end.
pub fn serve(socket: Socket, gate: Arc<Gate>) -> Result<()> {
    socket.serve(gate, |mut line, gate| {
        loop {
            let (server, report) = line.receive()?;
            let is_asking = AtomicBool::new(false);
            // The gate calls this only while it asks. The first call tells the gateway so.
            let is_waiting = || {
                (is_asking.swap(true, Relaxed) || line.send(&Reply::Asking).is_ok())
                    && line.is_waiting()
            };
            let reply = match report {
                Report::Tools(tools) => gate
                    .mcp
                    .vet_tools(&server, &tools, &is_waiting)
                    .map(Reply::Withhold),
                Report::Call { tool, arguments } => Ok(
                    match gate.mcp.call(&server, &tool, arguments, &is_waiting) {
                        Ok(call) => Reply::Allowed(call),
                        Err(Refusal::Denied(reason)) => Reply::Refused(reason),
                        Err(_) => Reply::Refused("the session is ending".into()),
                    },
                ),
                Report::Result {
                    call,
                    result,
                    failed,
                } => gate
                    .tool_calls
                    .mcp_result(call, &result, failed)
                    .map(|()| Reply::Noted),
                Report::Interim { call, content } => gate
                    .mcp
                    .scan_interim(&server, call, &content)
                    .map(|()| Reply::Noted),
                Report::TaskResult {
                    call,
                    result,
                    failed,
                } => gate
                    .mcp
                    .task_result(&server, call, &result, failed)
                    .map(|()| Reply::Noted),
                Report::Instructions(text) => {
                    gate.mcp.instructions(&server, &text).map(|()| Reply::Noted)
                }
                Report::Fault(fault) => gate.mcp.fault(&server, &fault).map(|()| Reply::Noted),
            };
            line.send(&reply.unwrap_or_else(|error| Reply::Refused(error.cause)))?;
        }
    })
}
