//! HTTP requests, one by one: checked, decided, given their credentials, sent on and recorded.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderValue};
use hyper::server::conn::{http1, http2};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::body::Counted;
use super::link::{Link, Target};
use super::meter::{carry, rewind, until_cut};
use super::scrub::Scrubber;
use super::{Client, Failure, HANDSHAKE_TIME, MAX_CONNECTIONS, MAX_HEAD_BYTES, Stream};
use crate::event::{Body, Host, HttpRequest};
use crate::gate::{Flow, Gate, Refusal};

const MAX_STREAMS: u32 = 128;
const METHOD_OVERRIDES: [&str; 3] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
];

type Reply = Response<Either<Counted, Full<Bytes>>>;

impl Failure {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Malformed(_) => StatusCode::BAD_REQUEST,
            Self::Denied(_) => StatusCode::FORBIDDEN,
            Self::Unreachable(_) => StatusCode::BAD_GATEWAY,
            Self::Busy => StatusCode::SERVICE_UNAVAILABLE,
        }
    }

    pub fn reason(&self) -> String {
        match self {
            Self::Malformed(reason) | Self::Denied(reason) | Self::Unreachable(reason) => {
                reason.clone()
            }
            Self::Busy => format!("chiton carries at most {MAX_CONNECTIONS} connections at once"),
        }
    }

    /// Of a refused CONNECT, most clients show the status line alone.
    fn reply(&self) -> Reply {
        let reason = self.reason();
        log::debug!("answering with {}: {reason}", self.status());
        let reason = if reason.starts_with("chiton") {
            reason
        } else {
            format!("chiton: {reason}")
        };
        let phrase = format!(
            "{} ({reason:.400})",
            self.status().canonical_reason().unwrap_or_default()
        );
        let mut reply = Response::new(Either::Right(Full::from(reason + "\n")));
        *reply.status_mut() = self.status();
        reply.headers_mut().insert(
            header::CONTENT_TYPE,
            HeaderValue::from_static("text/plain; charset=utf-8"),
        );
        ReasonPhrase::try_from(phrase)
            .map(|phrase| reply.extensions_mut().insert(phrase))
            .ok();
        reply
    }
}

/// The requests of one connection from the sandbox.
struct Relay {
    client: Arc<Client>,
    /// None where the client knows that it talks to a proxy, and names a host in each request.
    target: Option<Target>,
    is_h2: bool,
    /// The latest way to a server, or why there is none, and whether it has been used.
    link: tokio::sync::Mutex<Option<(Result<Link, Failure>, bool)>>,
}

pub async fn serve_proxy(stream: Stream, client: Arc<Client>) {
    Relay {
        client,
        target: None,
        is_h2: false,
        link: tokio::sync::Mutex::default(),
    }
    .serve(stream)
    .await;
}

pub async fn serve_tunnel(
    stream: Stream,
    client: Arc<Client>,
    target: Target,
    link: Result<Link, Failure>,
) {
    let is_h2 = link.as_ref().is_ok_and(Link::is_h2);
    Relay {
        client,
        target: Some(target),
        is_h2,
        link: Some((link, false)).into(),
    }
    .serve(stream)
    .await;
}

impl Relay {
    async fn serve(self, stream: Stream) {
        let relay = Arc::new(self);
        let service = hyper::service::service_fn(|request| {
            let relay = relay.clone();
            async move {
                relay
                    .answer(request)
                    .await
                    .unwrap_or_else(|failure| Ok(failure.reply()))
            }
        });
        if relay.is_h2 {
            let mut server = http2::Builder::new(TokioExecutor::new());
            server
                .max_concurrent_streams(MAX_STREAMS)
                .max_header_list_size(MAX_HEAD_BYTES as u32)
                .auto_date_header(false);
            let _ = server.serve_connection(TokioIo::new(stream), service).await;
        } else if let Some(stream) = first_head(stream).await {
            let mut server = http1::Builder::new();
            server
                .max_buf_size(MAX_HEAD_BYTES)
                .preserve_header_case(true)
                .title_case_headers(true)
                .auto_date_header(false);
            let _ = server
                .serve_connection(TokioIo::new(stream), service)
                .with_upgrades()
                .await;
        }
    }

    /// The inner error closes the connection, after which a client tries again on a new one.
    async fn answer(
        &self,
        mut request: Request<Incoming>,
    ) -> Result<std::io::Result<Reply>, Failure> {
        if !self.is_logged_in(&request) {
            let mut reply =
                Failure::Denied("use the proxy as HTTP_PROXY names it, with its password".into())
                    .reply();
            *reply.status_mut() = StatusCode::PROXY_AUTHENTICATION_REQUIRED;
            reply.headers_mut().insert(
                header::PROXY_AUTHENTICATE,
                HeaderValue::from_static("Basic realm=\"chiton\""),
            );
            return Ok(Ok(reply));
        }
        let target = self.target_of(&request)?;
        if request.method() == Method::CONNECT {
            let tunnel = self
                .client
                .open_tunnel(target.host.clone(), self.client.admit(&target.host).await?)
                .await?;
            start_tunnel(tunnel, hyper::upgrade::on(request), self.client.clone());
            return Ok(Ok(Response::new(Either::Right(Full::default()))));
        }
        let (link, is_reused) = self.link(&target).await?;
        let gate = &self.client.proxy.gate;
        let call = link.flow.call;
        let wanted = self.check(&request, &link).await?;
        // Before a credential is drawn, and while the client can still be told why not.
        super::guard::vet(gate.clone(), link.flow.clone()).await?;
        let path = request
            .uri()
            .path_and_query()
            .map_or("/", |path| path.as_str())
            .to_owned();
        let url = target.origin() + &path;
        *request.uri_mut() = path
            .parse()
            .map_err(|_| Failure::Malformed("the request has no path".into()))?;
        for name in [header::PROXY_AUTHORIZATION.as_str(), "proxy-connection"] {
            request.headers_mut().remove(name);
        }
        let swapped = self.client.swap(&mut request, &wanted, &link).await?;

        let flow = gate.open_flow(call, &target.host, &self.client.origin, Some(url));
        let head = request
            .headers()
            .iter()
            .map(|(name, value)| name.as_str().len() + value.len())
            .sum::<usize>();
        let mut record = Record {
            gate,
            flow: &flow,
            method: request.method().to_string(),
            status: None,
            head: head + path.len(),
        };
        let upgrade = hyper::upgrade::on(&mut request);
        let mut response = match link
            .send(request.map(|body| Counted::sent(body, flow.clone())))
            .await
        {
            Ok(response) => response,
            Err(fault) if is_reused => return Ok(Err(std::io::Error::other(fault))),
            Err(fault) => return Err(Failure::Unreachable(format!("{}: {fault}", target.host))),
        };
        record.status = Some(response.status().as_u16());
        drop(record);
        let withhold = |failure: &Failure| {
            self.client.refuse(
                format!("read the reply from {}", target.host),
                &failure.reason(),
            );
        };
        let scrubber = swapped
            .map(|swapped| swapped.clean(&mut response))
            .transpose()
            .inspect_err(withhold)?
            .flatten();
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let ends = (upgrade, hyper::upgrade::on(&mut response));
            tokio::spawn(carry_upgraded(
                ends,
                scrubber.clone(),
                flow.clone(),
                self.client.clone(),
            ));
        }
        Ok(Ok(response.map(|body| {
            Either::Left(Counted::received(body, flow, scrubber))
        })))
    }

    fn is_logged_in(&self, request: &Request<Incoming>) -> bool {
        let given = request
            .headers()
            .get(header::PROXY_AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '));
        let given = given.and_then(|(_, encoded)| {
            base64::Engine::decode(&base64::engine::general_purpose::STANDARD, encoded).ok()
        });
        let is_right = |password: &String| {
            blake3::hash(&given.unwrap_or_default())
                == blake3::hash(format!("chiton:{password}").as_bytes())
        };
        self.target.is_some() || self.client.proxy.password.as_ref().is_none_or(is_right)
    }

    fn target_of(&self, request: &Request<Incoming>) -> Result<Target, Failure> {
        let uri = request.uri();
        let is_connect = request.method() == Method::CONNECT;
        let host = match &self.target {
            Some(_) if is_connect => {
                return Err(self.client.refuse(
                    format!("open a tunnel to {uri}"),
                    "it is inside another tunnel",
                ));
            }
            Some(target) => return Ok(target.clone()),
            None if is_connect => uri
                .host()
                .zip(uri.port_u16())
                .and_then(|(name, port)| Host::new(name, port)),
            None => Host::of_url(&uri.to_string()),
        };
        let host = host.ok_or(Failure::Malformed(
            "send CONNECT HOST:PORT, or a request for a full URL".into(),
        ))?;
        Ok(Target {
            host: self.client.proxy.gate.names.meant_by(host),
            is_tls: uri.scheme_str() == Some("https"),
        })
    }

    async fn link(&self, target: &Target) -> Result<(Link, bool), Failure> {
        let mut latest = self.link.lock().await;
        // A client of a proxy may keep one connection through many calls, so each request is admitted anew.
        let link = match latest.take().filter(|_| self.target.is_some()) {
            Some((Ok(link), is_used)) if link.is_ready().await => (link, is_used),
            Some((Err(failure), _)) => return Err(failure),
            _ => (
                self.client
                    .link(
                        target.clone(),
                        self.client.admit(&target.host).await?,
                        None,
                        self.is_h2,
                    )
                    .await?,
                false,
            ),
        };
        *latest = self.target.as_ref().map(|_| (Ok(link.0.clone()), true));
        Ok(link)
    }

    /// Returns the request as the server may read it, under each of its methods.
    async fn check(
        &self,
        request: &Request<Incoming>,
        link: &Link,
    ) -> Result<Vec<HttpRequest>, Failure> {
        let client = &self.client;
        let host = &link.target.host;
        let call = link.flow.call;
        let header = |name| {
            request
                .headers()
                .get_all(name)
                .iter()
                .map(|value| String::from_utf8_lossy(value.as_bytes()))
        };
        let in_uri = request
            .uri()
            .host()
            .filter(|_| self.target.is_some())
            .map(Into::into);
        let is_own_server = client.is_own_server(host, link.place);
        for name in header("host").chain(in_uri).filter(|_| !is_own_server) {
            client.check_name(
                Host::split_port(&name).map_or(&name, |(name, _)| name),
                host,
                call,
            )?;
        }
        let methods = [request.method().as_str().into()]
            .into_iter()
            .chain(METHOD_OVERRIDES.into_iter().flat_map(header));
        let as_method = |method: std::borrow::Cow<str>| HttpRequest {
            method: method.into(),
            host: host.clone(),
            target: request.uri().path().into(),
        };
        let readings: Vec<_> = methods.map(as_method).collect();
        for wanted in if client.proxy.gate.policy.inspects(host) {
            &readings[..]
        } else {
            &[]
        } {
            let origin = client.origin.clone();
            let asked = wanted.clone();
            let decided = super::decide(&client.proxy.gate, move |gate, waiting| {
                gate.request(&origin, call, &asked, waiting)
            });
            decided.await.map_err(|refusal| {
                let reason = if let Refusal::Denied(reason) = refusal {
                    reason
                } else {
                    "the session is ending".into()
                };
                Failure::Denied(format!(
                    "chiton denied {} {} to {host}: {reason}",
                    wanted.method, wanted.target
                ))
            })?;
        }
        Ok(readings)
    }
}

/// A function of its own, as the future of a tunnel holds that of a relay.
fn start_tunnel(
    tunnel: super::tunnel::Tunnel,
    upgrade: hyper::upgrade::OnUpgrade,
    client: Arc<Client>,
) {
    tokio::spawn(async move {
        if let Ok(stream) = upgrade.await {
            tunnel.run(Box::new(TokioIo::new(stream)), client).await;
        }
    });
}

/// Waits for the first request's head, but not for ever. A limit in hyper would close idle connections too.
async fn first_head(mut stream: Stream) -> Option<Stream> {
    let mut head = Vec::with_capacity(4096);
    let is_unfinished = |head: &[u8]| {
        let parsed = httparse::Request::new(&mut [httparse::EMPTY_HEADER; 100]).parse(head);
        head.len() < MAX_HEAD_BYTES && parsed.is_ok_and(|status| status.is_partial())
    };
    stream.read_buf(&mut head).await.ok()?;
    let read = async {
        while is_unfinished(&head) && matches!(stream.read_buf(&mut head).await, Ok(1..)) {}
    };
    if tokio::time::timeout(HANDSHAKE_TIME, read).await.is_err() {
        let _ = stream
            .write_all(
                b"HTTP/1.1 408 Request Timeout\r\nConnection: close\r\nContent-Length: 0\r\n\r\n",
            )
            .await;
        return None;
    }
    Some(rewind(head, stream))
}

/// Records a request that has left, also if its client hangs up before the answer.
struct Record<'a> {
    gate: &'a Gate,
    flow: &'a Flow,
    method: String,
    status: Option<u16>,
    head: usize,
}

impl Drop for Record<'_> {
    fn drop(&mut self) {
        let url = self.flow.url.clone().unwrap_or_default();
        let program = self.flow.origin.program();
        // If it cannot be recorded now, it stays in the gate's backlog.
        let _ = self.gate.record(
            self.flow.call,
            Body::Request {
                method: self.method.clone(),
                url,
                status: self.status,
                program,
            },
        );
        self.flow.sent.fetch_add(self.head as u64, Relaxed);
    }
}

async fn carry_upgraded(
    (client, server): (hyper::upgrade::OnUpgrade, hyper::upgrade::OnUpgrade),
    scrubber: Option<Scrubber>,
    flow: Arc<Flow>,
    _keeps_its_slot: Arc<Client>,
) {
    let (Ok(client), Ok(server)) = tokio::join!(client, server) else {
        return;
    };
    let client = Box::new(TokioIo::new(client));
    let server = TokioIo::new(server);
    let Some(mut scrubber) = scrubber.map(Scrubber::for_frames) else {
        return carry(client, Box::new(server), flow).await;
    };
    let (mut from_server, to_server) = tokio::io::split(server);
    let (scrubbed, mut to_client) = tokio::io::duplex(32 << 10);
    let scrub = async move {
        let mut piece = vec![0; 16 << 10];
        while let Ok(length @ 1..) = from_server.read(&mut piece).await {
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
