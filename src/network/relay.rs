//! Relays HTTP requests one at a time. Each is checked and decided here, and then `forward` sends it on.

use std::pin::Pin;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use hyper::body::{Bytes, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderValue};
use hyper::server::conn::{http1, http2};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::body::whole;
use super::forward::{Forwarding, Reply};
use super::link::{Link, Target};
use super::meter::rewind;
use super::{Client, Failure, HANDSHAKE_TIME, MAX_HEAD_BYTES, Stream};
use crate::event::{Host, HttpRequest};
use crate::gate::Refusal;

const MAX_STREAMS: u32 = 128;
/// Some servers take the method from one of these headers.
const METHOD_OVERRIDES: [&str; 3] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
];

/// Opens the tunnel for a CONNECT request.
pub type OnConnect = fn(Arc<Client>, Host, OnUpgrade) -> Connecting;
pub type Connecting = Pin<Box<dyn Future<Output = Result<(), Failure>> + Send>>;

fn failure_reply(failure: &Failure) -> Reply {
    let status = failure.status();
    let mut reason = failure.reason();
    log::debug!("answering with {status}: {reason}");
    if !reason.starts_with("chiton") {
        reason = format!("chiton: {reason}");
    }
    // The reason goes in the status line too, as most clients show only that of a refused CONNECT.
    let phrase = format!(
        "{} ({reason:.400})",
        status.canonical_reason().unwrap_or_default()
    );
    let mut reply = Response::new(whole((reason + "\n").into()));
    *reply.status_mut() = status;
    reply.headers_mut().insert(
        header::CONTENT_TYPE,
        HeaderValue::from_static("text/plain; charset=utf-8"),
    );
    if let Ok(phrase) = ReasonPhrase::try_from(phrase) {
        reply.extensions_mut().insert(phrase);
    }
    reply
}

fn password_required() -> Reply {
    let reason = "use the proxy as HTTP_PROXY names it, with its password";
    let mut reply = failure_reply(&Failure::Denied(reason.into()));
    *reply.status_mut() = StatusCode::PROXY_AUTHENTICATION_REQUIRED;
    reply.headers_mut().insert(
        header::PROXY_AUTHENTICATE,
        HeaderValue::from_static("Basic realm=\"chiton\""),
    );
    reply
}

/// What the client takes the other end for.
enum Role {
    /// A proxy. The client names a host in each request.
    Proxy(OnConnect),
    /// The server itself, at the end of a tunnel.
    Server(Target),
}

/// The requests of one connection from the sandbox.
struct Relay {
    client: Arc<Client>,
    role: Role,
    is_h2: bool,
    /// In a tunnel, the link for the next request or why there is none, and whether it has been
    /// used.
    link: tokio::sync::Mutex<Option<(Result<Link, Failure>, bool)>>,
}

pub async fn serve_proxy(stream: Stream, client: Arc<Client>, on_connect: OnConnect) {
    let relay = Relay {
        client,
        role: Role::Proxy(on_connect),
        is_h2: false,
        link: tokio::sync::Mutex::new(None),
    };
    relay.serve(stream).await;
}

pub async fn serve_tunnel(
    stream: Stream,
    client: Arc<Client>,
    target: Target,
    link: Result<Link, Failure>,
) {
    let relay = Relay {
        client,
        role: Role::Server(target),
        is_h2: link.as_ref().is_ok_and(Link::is_h2),
        link: tokio::sync::Mutex::new(Some((link, false))),
    };
    relay.serve(stream).await;
}

impl Relay {
    fn is_in_tunnel(&self) -> bool {
        matches!(self.role, Role::Server(_))
    }

    async fn serve(self, stream: Stream) {
        let relay = Arc::new(self);
        let service = hyper::service::service_fn(|request| {
            let relay = relay.clone();
            async move {
                relay
                    .answer(request)
                    .await
                    .unwrap_or_else(|failure| Ok(failure_reply(&failure)))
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

    /// A `Failure` becomes an error reply. The inner error closes the connection instead, after
    /// which a client tries again on a new one.
    async fn answer(&self, request: Request<Incoming>) -> Result<std::io::Result<Reply>, Failure> {
        if !self.is_logged_in(&request) {
            return Ok(Ok(password_required()));
        }
        let target = self.target_of(&request)?;
        if request.method() == Method::CONNECT
            && let Role::Proxy(on_connect) = self.role
        {
            on_connect(
                self.client.clone(),
                target.host,
                hyper::upgrade::on(request),
            )
            .await?;
            return Ok(Ok(Response::new(whole(Bytes::new()))));
        }
        let (link, is_reused) = self.link(&target).await?;
        let readings = self.check(&request, &link).await?;
        let forwarding = Forwarding {
            client: &self.client,
            link,
            is_reused,
            readings,
        };
        forwarding.run(request).await
    }

    fn is_logged_in(&self, request: &Request<Incoming>) -> bool {
        let (Role::Proxy(_), Some(password)) = (&self.role, &self.client.proxy.password) else {
            return true;
        };
        let given = proxy_log_in(request).unwrap_or_default();
        // These hashes are compared in constant time.
        blake3::hash(&given) == blake3::hash(format!("chiton:{password}").as_bytes())
    }

    fn target_of(&self, request: &Request<Incoming>) -> Result<Target, Failure> {
        let uri = request.uri();
        let is_connect = request.method() == Method::CONNECT;
        let host = match &self.role {
            Role::Server(_) if is_connect => {
                return Err(self.client.refuse(
                    format!("open a tunnel to {uri}"),
                    "it is inside another tunnel",
                ));
            }
            Role::Server(target) => return Ok(target.clone()),
            Role::Proxy(_) if is_connect => uri
                .host()
                .zip(uri.port_u16())
                .and_then(|(name, port)| Host::new(name, port)),
            Role::Proxy(_) => Host::of_url(&uri.to_string()),
        };
        let host = host.ok_or(Failure::Malformed(
            "send CONNECT HOST:PORT, or a request for a full URL".into(),
        ))?;
        Ok(Target {
            host: self.client.proxy.gate.network.names.meant_by(host),
            is_tls: uri.scheme_str() == Some("https"),
        })
    }

    /// A link to the target, and whether an earlier request has used it.
    async fn link(&self, target: &Target) -> Result<(Link, bool), Failure> {
        let mut kept = self.link.lock().await;
        let (link, is_reused) = match kept.take() {
            Some((Ok(link), is_used)) if link.is_ready().await => (link, is_used),
            Some((Err(failure), _)) => return Err(failure),
            _ => {
                let call = self.client.admit(&target.host).await?;
                let link = self
                    .client
                    .link(target.clone(), call, None, self.is_h2)
                    .await?;
                (link, false)
            }
        };
        // A client of a proxy may keep one connection through many calls, so there each request is
        // admitted anew.
        if self.is_in_tunnel() {
            *kept = Some((Ok(link.clone()), true));
        }
        Ok((link, is_reused))
    }

    /// Checks the host names in the request, and has the gate decide on it if the host is
    /// inspected. Returns its readings: the request under each method that the server might take it
    /// for.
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
            .filter(|_| self.is_in_tunnel())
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
        if !client.proxy.gate.policy.inspects(host) {
            return Ok(readings);
        }
        for wanted in &readings {
            let origin = client.origin.clone();
            let asked = wanted.clone();
            let decided = super::decide(&client.proxy.gate, move |gate, waiting| {
                gate.network.request(&origin, call, &asked, waiting)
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

/// The decoded `USER:PASSWORD` that a client gives to its proxy.
fn proxy_log_in(request: &Request<Incoming>) -> Option<Vec<u8>> {
    let value = request.headers().get(header::PROXY_AUTHORIZATION)?;
    let (_scheme, encoded) = value.to_str().ok()?.split_once(' ')?;
    BASE64.decode(encoded).ok()
}

/// Waits for the first request's head, but not for ever. A limit in hyper would close idle
/// connections too.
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
