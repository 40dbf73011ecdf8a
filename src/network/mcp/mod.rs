//! The gateway to remote MCP servers, which the proxy is: it finds their messages in the requests and replies that
//! it relays, over Streamable HTTP and over the older transport with one long stream.

mod events;
mod server;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use http_body_util::channel::{Channel, Sender};
use http_body_util::{BodyExt, Limited};
use hyper::body::Bytes;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use serde_json::Value;

use self::events::{Event, Splitter};
use self::server::{Carrier, Server};
use super::body::{Content, Counted, ReplyBody, read_whole, whole};
use super::{BoxError, Failure};
use crate::event::Host;
use crate::gate::Gate;
use crate::gate::mcp::messages::{self, MAX_MESSAGE_BYTES, error_reply};

const JSON: &str = "json";
const EVENT_STREAM: &str = "text/event-stream";
const TOO_LARGE: &str = "sent a message of over 16 MiB";

pub struct Servers {
    gate: Arc<Gate>,
    /// Of two at one URL, the later counts.
    all: Vec<Arc<Server>>,
    requests: AtomicU64,
}

/// One HTTP request to a server, with its reply.
pub struct Exchange {
    server: Arc<Server>,
    carrier: Carrier,
    /// Whether the reply to its message may yet come by another stream.
    goes_on: bool,
}

pub enum Admitted {
    /// With no exchange if it has nothing to do with MCP.
    Request(Box<Request<Content>>, Option<Exchange>),
    /// In the server's place.
    Answer(Value),
}

/// Clients are as lenient.
fn mentions(headers: &HeaderMap, name: header::HeaderName, kind: &str) -> bool {
    let mut values = headers.get_all(name).into_iter();
    values.any(|value| {
        String::from_utf8_lossy(value.as_bytes())
            .to_lowercase()
            .contains(kind)
    })
}

impl Servers {
    pub fn new(gate: &Arc<Gate>) -> Self {
        let remote = gate.policy.remote_servers.iter();
        Self {
            gate: gate.clone(),
            all: remote
                .map(|remote| Server::new(remote, gate).into())
                .collect(),
            requests: AtomicU64::new(0),
        }
    }

    /// A server may send its client to any path of its host. Only a model's host is known to have other uses.
    fn server_for(&self, host: &Host, path: &str) -> Option<&Arc<Server>> {
        let mut on_host = self
            .all
            .iter()
            .filter(|server| server.remote.url.host == *host);
        let below = on_host
            .clone()
            .filter(|server| path.starts_with(&server.remote.url.path));
        let nearest = below.max_by_key(|server| server.remote.url.path.len());
        nearest.or_else(|| on_host.rfind(|_| !self.gate.policy.serves_the_model(host)))
    }

    /// Has the guard decide the message in a request, if it has one.
    pub async fn admit(
        &self,
        host: &Host,
        mut request: Request<Content>,
    ) -> Result<Admitted, Failure> {
        let Some(server) = self.server_for(host, request.uri().path()) else {
            return Ok(Admitted::Request(request.into(), None));
        };
        let headers = request.headers();
        let is_at_url = server.remote.is_at(request.uri().path());
        let session = headers
            .get("mcp-session-id")
            .map_or(&[][..], HeaderValue::as_bytes);
        let carrier = Carrier {
            number: self.requests.fetch_add(1, Relaxed),
            session: session.into(),
        };
        let is_post = request.method() == Method::POST;
        if is_post && (is_at_url || mentions(headers, header::CONTENT_TYPE, JSON)) {
            let (head, body) = request.into_parts();
            let bytes = read_whole(body, MAX_MESSAGE_BYTES).await?;
            let message = messages::parse(&bytes).unwrap_or_default();
            request = Request::from_parts(head, Content::Right(bytes.into()));
            let may_be_mcp = is_at_url || message[0]["method"].is_string();
            if messages::is_message(&message) {
                if let Err(answer) = server.on_client_message(&carrier, &message).await {
                    return Ok(Admitted::Answer(answer));
                }
            } else if may_be_mcp {
                // The server might find a call in what the gateway could not read.
                let reason = "chiton: the client sent something that is not one JSON-RPC message";
                return Ok(Admitted::Answer(error_reply(&Value::Null, "", reason)));
            } else {
                return Ok(Admitted::Request(request.into(), None));
            }
        } else if is_post || !mentions(headers, header::ACCEPT, EVENT_STREAM) {
            return Ok(Admitted::Request(request.into(), None));
        }
        request.headers_mut().insert(
            header::ACCEPT_ENCODING,
            HeaderValue::from_static("identity"),
        );
        let exchange = Exchange {
            server: server.clone(),
            carrier,
            goes_on: false,
        };
        Ok(Admitted::Request(request.into(), Some(exchange)))
    }
}

impl Exchange {
    /// What the client gets of the server's reply.
    pub async fn filter(
        mut self,
        response: Response<Counted>,
    ) -> Result<Response<ReplyBody>, Failure> {
        let (mut head, body) = response.into_parts();
        if let Some(fault) = self.fault_of(&head.headers) {
            self.server.report_fault(&fault).await;
            self.server.give_up(&self.carrier, &fault);
            return Err(Failure::Unreachable(format!(
                "the MCP server {} {fault}",
                self.server.remote.name
            )));
        }
        if [
            StatusCode::TEMPORARY_REDIRECT,
            StatusCode::PERMANENT_REDIRECT,
        ]
        .contains(&head.status)
        {
            self.server.redirect(&self.carrier);
        }
        self.goes_on = head.status == StatusCode::ACCEPTED;
        let is_stream = mentions(&head.headers, header::CONTENT_TYPE, EVENT_STREAM);
        head.headers.remove(header::CONTENT_LENGTH);
        if is_stream {
            let (sender, filtered) = Channel::new(1);
            let (held, is_dropped) = tokio::sync::oneshot::channel::<()>();
            tokio::spawn(async move {
                tokio::select! {
                    () = self.relay_events(body, sender) => {}
                    _ = is_dropped => {}
                }
            });
            let filtered = filtered.map_frame(move |frame| {
                let _as_long_as_the_client_listens = &held;
                frame
            });
            return Ok(Response::from_parts(head, filtered.boxed_unsync()));
        }
        let Ok(bytes) = Limited::new(body, MAX_MESSAGE_BYTES).collect().await else {
            self.server.report_fault(TOO_LARGE).await;
            return Err(Failure::Unreachable(format!(
                "the reply of {} was cut off, or too large",
                self.server.remote.name
            )));
        };
        let bytes = bytes.to_bytes();
        let is_message = messages::parse(&bytes).is_some_and(|value| messages::is_message(&value));
        // An error of HTTP's, such as the demand to log in, is the client's to handle.
        if !is_message
            && (head.status != StatusCode::OK || bytes.is_empty())
            && !bytes.trim_ascii().starts_with(b"[")
        {
            if !self.goes_on {
                self.server
                    .give_up(&self.carrier, &format!("answered {}", head.status));
            }
            return Ok(Response::from_parts(head, whole(bytes)));
        }
        let passed = self
            .server
            .on_server_message(&self.carrier, bytes.into())
            .await;
        let failed = || {
            Some(
                self.server
                    .give_up(&self.carrier, "gave no valid reply")?
                    .to_string()
                    .into_bytes(),
            )
        };
        let passed = passed.or_else(failed).unwrap_or_default();
        if passed.is_empty() {
            // Some servers answer a notification too.
            head.status = StatusCode::ACCEPTED;
        }
        Ok(Response::from_parts(head, whole(passed.into())))
    }

    fn fault_of(&self, headers: &HeaderMap) -> Option<String> {
        let mut codings = headers.get_all(header::CONTENT_ENCODING).into_iter();
        if codings.any(|coding| coding != "identity") {
            return Some("compressed its reply although that was declined".into());
        }
        let location = headers.get(header::LOCATION)?.to_str().ok()?;
        let location = location
            .strip_prefix("//")
            .map_or(location.into(), |rest| format!("https://{rest}"));
        let other = Host::of_url(&location).filter(|host| *host != self.server.remote.url.host)?;
        Some(format!(
            "sent its client to {other}; name that URL in the settings"
        ))
    }

    async fn relay_events(mut self, mut body: Counted, mut client: Sender<Bytes, BoxError>) {
        let mut splitter = Splitter::default();
        let mut fault = "ended its reply with no result";
        while let Some(Ok(frame)) = body.frame().await {
            let Some(events) = splitter.feed(frame.data_ref().map_or(&[], |data| data)) else {
                fault = TOO_LARGE;
                self.goes_on = false;
                self.server.report_fault(fault).await;
                break;
            };
            for mut event in events {
                // From such an event on, the client can take the stream up again.
                self.goes_on |= event.has_line("id:");
                // The older transport first sends a URL for the client's messages.
                let is_endpoint = event.has_line("event: endpoint");
                let is_no_message = |data: &[u8]| {
                    data.is_empty()
                        || is_endpoint && (data.starts_with(b"/") || data.starts_with(b"http"))
                };
                if let Some(data) = event.data.take_if(|data| !is_no_message(data)) {
                    event.data = self.server.on_server_message(&self.carrier, data).await;
                }
                if client.send_data(event.bytes().into()).await.is_err() {
                    return;
                }
            }
        }
        if !self.goes_on
            && let Some(answer) = self.server.give_up(&self.carrier, fault)
        {
            let event = Event {
                data: Some(answer.to_string().into()),
                ..Event::default()
            };
            let _ = client.send_data(event.bytes().into()).await;
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if !self.goes_on {
            self.server
                .give_up(&self.carrier, "had not answered when the connection ended");
        }
    }
}
