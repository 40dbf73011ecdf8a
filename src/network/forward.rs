//! Sends on one request that the gate has allowed: with its credentials, counted and recorded.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http_body_util::{BodyExt, Either};
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::aws::{self, Signing};
use super::body::{Content, Counted, ReplyBody, read_whole, whole};
use super::dial::Place;
use super::link::Link;
use super::mcp::Admitted;
use super::meter::{carry, until_cut};
use super::oauth::fields::TokenRequest;
use super::scrub::Scrubber;
use super::swap::Swapped;
use super::usage::UsageMeter;
use super::{Client, Failure, token_endpoints};
use crate::event::{Body, HttpRequest};
use crate::gate::{Flow, Gate};

pub type Reply = Response<ReplyBody>;

pub struct Forwarding<'a> {
    pub client: &'a Arc<Client>,
    pub link: Link,
    /// Whether an earlier request has used the link.
    pub is_reused: bool,
    /// The request under each method that the server might take it for. Never empty.
    pub readings: Vec<HttpRequest>,
}

impl Forwarding<'_> {
    /// The inner error closes the connection, after which a client tries again on a new one.
    pub async fn run(
        self,
        mut request: Request<Incoming>,
    ) -> Result<std::io::Result<Reply>, Failure> {
        let proxy = &self.client.proxy;
        // Vetting now comes before any credential is fetched, and a refusal can still be explained.
        super::vetting::vet(proxy.gate.clone(), self.link.flow.clone()).await?;
        let url = self.link.target.origin() + &strip_proxy_parts(&mut request)?;
        let mut request = request.map(Either::Left);

        if token_endpoints::is_watched(proxy, &self.readings[0]) {
            let (head, body) = request.into_parts();
            let bytes = read_whole(body, token_endpoints::MAX_BODY_BYTES).await?;
            let asked = TokenRequest::new(&url, &head, &bytes);
            if let Some(reply) =
                token_endpoints::answer(self.client, asked, &self.readings, &self.link).await?
            {
                self.record_answered(url, reply.status());
                return Ok(Ok(reply.map(whole)));
            }
            request = Request::from_parts(head, Either::Right(bytes.into()));
        }

        let (request, exchange) = match proxy
            .mcp_servers
            .admit(&self.link.target.host, request)
            .await?
        {
            Admitted::Request(request, exchange) => (*request, exchange),
            Admitted::Answer(message) => {
                let mut reply = Response::new(whole(message.to_string().into()));
                reply.headers_mut().insert(
                    header::CONTENT_TYPE,
                    HeaderValue::from_static("application/json"),
                );
                return Ok(Ok(reply));
            }
        };
        match (self.send(request, url).await?, exchange) {
            (Ok(response), Some(exchange)) => exchange.filter(response).await.map(Ok),
            (sent, _) => Ok(sent.map(|response| response.map(BodyExt::boxed_unsync))),
        }
    }

    fn open_flow(&self, url: String) -> Arc<Flow> {
        let flows = &self.client.proxy.gate.flows;
        flows.open(
            self.link.flow.call,
            &self.link.target.host,
            &self.client.origin,
            Some(url),
        )
    }

    /// For a request that did not go by the link.
    fn record_answered(&self, url: String, status: StatusCode) {
        drop(Record {
            gate: &self.client.proxy.gate,
            flow: &self.open_flow(url),
            method: self.readings[0].method.clone(),
            status: Some(status.as_u16()),
            head_bytes: 0,
        });
    }

    /// Waits while the budget of tokens is spent.
    async fn usage_meter(
        &self,
        request: &mut Request<Content>,
    ) -> Result<Option<UsageMeter>, Failure> {
        let gate = &self.client.proxy.gate;
        // A project's own server may have the port of a local model.
        if self.link.place == Place::Sandbox {
            return Ok(None);
        }
        let meter = UsageMeter::for_request(gate, &self.link.target.host, request);
        if meter.is_some() && gate.budgets.has_spent_tokens() {
            let waited = super::decide(gate, |gate, waiting| gate.budgets.await_tokens(waiting));
            waited
                .await
                .map_err(|_| Failure::Denied("the budget of tokens is spent".into()))?;
        }
        Ok(meter)
    }

    async fn send(
        &self,
        mut request: Request<Content>,
        url: String,
    ) -> Result<std::io::Result<Response<Counted>>, Failure> {
        let Self { client, link, .. } = self;
        let path_bytes = url.len() - link.target.origin().len();
        let meter = self.usage_meter(&mut request).await?;
        let swapped = client.swap(&mut request, &self.readings, link).await?;
        if let Some(signing) = swapped
            .as_ref()
            .and_then(|swapped| swapped.signing.as_ref())
        {
            request = signed(request, signing, &url).await?;
        }

        let flow = self.open_flow(url);
        let mut record = Record {
            gate: &client.proxy.gate,
            flow: &flow,
            method: request.method().to_string(),
            status: None,
            head_bytes: header_bytes(&request) + path_bytes,
        };
        let upgrade = hyper::upgrade::on(&mut request);
        let request = request.map(|body| Counted::sent(body, flow.clone()));
        let mut response = match link.send(request).await {
            Ok(response) => response,
            Err(error) if self.is_reused => return Ok(Err(std::io::Error::other(error))),
            Err(error) => {
                return Err(Failure::Unreachable(format!(
                    "{}: {error}",
                    link.target.host
                )));
            }
        };
        record.status = Some(response.status().as_u16());
        drop(record);

        let scrubber = match swapped {
            Some(swapped) => self.clean_reply(swapped, &mut response)?,
            None => None,
        };
        let mut meter = meter.and_then(|meter| meter.for_response(&response));
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let ends = (upgrade, hyper::upgrade::on(&mut response));
            tokio::spawn(carry_upgraded(
                ends,
                scrubber.clone(),
                meter.take(),
                flow.clone(),
                Arc::clone(client),
            ));
        }
        Ok(Ok(response.map(|body| {
            Counted::received(body, flow, scrubber, meter)
        })))
    }

    fn clean_reply(
        &self,
        swapped: Swapped,
        response: &mut Response<Incoming>,
    ) -> Result<Option<Scrubber>, Failure> {
        swapped.clean(response).inspect_err(|failure| {
            let what = format!("read the reply from {}", self.link.target.host);
            self.client.refuse(what, &failure.reason());
        })
    }
}

/// Leaves only the path and query in the URI, and returns them. Removes the headers meant for a
/// proxy.
fn strip_proxy_parts(request: &mut Request<Incoming>) -> Result<String, Failure> {
    let path = request
        .uri()
        .path_and_query()
        .map_or("/", |path| path.as_str())
        .to_owned();
    *request.uri_mut() = path
        .parse()
        .map_err(|_| Failure::Malformed("the request has no path".into()))?;
    for name in [header::PROXY_AUTHORIZATION.as_str(), "proxy-connection"] {
        request.headers_mut().remove(name);
    }
    Ok(path)
}

async fn signed(
    request: Request<Content>,
    signing: &Signing,
    url: &str,
) -> Result<Request<Content>, Failure> {
    let (head, mut body) = request.into_parts();
    let mut bytes = Bytes::new();
    if aws::needs_body(&head.headers) {
        bytes = read_whole(body, aws::MAX_BODY_BYTES).await?;
        body = Either::Right(bytes.clone().into());
    }
    let mut request = Request::from_parts(head, body);
    signing.sign(&mut request, url, &bytes)?;
    Ok(request)
}

fn header_bytes(request: &Request<Content>) -> usize {
    let headers = request.headers().iter();
    headers
        .map(|(name, value)| name.as_str().len() + value.len())
        .sum()
}

/// Records a request that has left, also if its client hangs up before the answer.
struct Record<'a> {
    gate: &'a Gate,
    flow: &'a Flow,
    method: String,
    status: Option<u16>,
    head_bytes: usize,
}

impl Drop for Record<'_> {
    fn drop(&mut self) {
        let url = self.flow.url.clone().unwrap_or_default();
        let program = self.flow.origin.program();
        // If it cannot be recorded now, it stays in the gate's backlog.
        let _ = self.gate.context.recorder.record(
            self.flow.call,
            Body::Request {
                method: self.method.clone(),
                url,
                status: self.status,
                program,
            },
        );
        self.flow.sent.fetch_add(self.head_bytes as u64, Relaxed);
    }
}

/// Carries a connection that has left HTTP, as for a WebSocket.
async fn carry_upgraded(
    (client, server): (OnUpgrade, OnUpgrade),
    scrubber: Option<Scrubber>,
    mut meter: Option<UsageMeter>,
    flow: Arc<Flow>,
    _keeps_its_slot: Arc<Client>,
) {
    let (Ok(client), Ok(server)) = tokio::join!(client, server) else {
        return;
    };
    let client = Box::new(TokioIo::new(client));
    let server = TokioIo::new(server);
    if scrubber.is_none() && meter.is_none() {
        return carry(client, Box::new(server), flow).await;
    }
    let mut scrubber = scrubber.unwrap_or_default().for_frames();
    let (mut from_server, to_server) = tokio::io::split(server);
    let (scrubbed, mut to_client) = tokio::io::duplex(32 << 10);
    let scrub = async move {
        let mut piece = vec![0; 16 << 10];
        while let Ok(length @ 1..) = from_server.read(&mut piece).await {
            if let Some(meter) = &mut meter {
                meter.feed(&piece[..length]);
            }
            to_client
                .write_all(&scrubber.feed(&piece[..length]))
                .await?;
        }
        to_client.write_all(&scrubber.finish()).await
    };
    tokio::join!(
        until_cut(flow.clone(), scrub),
        carry(client, Box::new(tokio::io::join(scrubbed, to_server)), flow)
    );
}
