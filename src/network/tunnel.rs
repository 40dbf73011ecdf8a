//! A connection to an admitted host. Its first bytes decide whether it is carried as it is, or
//! relayed one HTTP request at a time.

use std::sync::Arc;
use std::time::Duration;

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::dial::{Place, Upstream};
use super::link::{Link, Target};
use super::meter::{carry, rewind, until_cut};
use super::{Client, Failure, HANDSHAKE_TIME, MAX_HEAD_BYTES, Stream, relay};
use crate::event::{Access, CallId, Host};
use crate::gate::servers::Listener;

/// How long to wait for the rest of what may be an HTTP request line, before taking it for another
/// protocol.
const REST_OF_LINE: Duration = Duration::from_millis(200);
/// A TLS record with the fatal alert `access_denied`.
const ACCESS_DENIED_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];

pub struct Tunnel {
    host: Host,
    call: Option<CallId>,
    /// None if each request is to go to an upstream proxy by its full URL.
    upstream: Option<Upstream>,
}

enum Protocol {
    Tls {
        name: Option<String>,
        offers_h2: bool,
    },
    Http,
    Other,
}

impl Client {
    pub async fn open_tunnel(&self, host: Host, call: Option<CallId>) -> Result<Tunnel, Failure> {
        let is_by_request = host.port() == 80
            && self
                .proxy
                .upstream_proxies
                .for_host(&host, true)
                .is_some_and(|upstream_proxy| upstream_proxy.speaks_http());
        let upstream = if is_by_request {
            None
        } else {
            Some(self.reach(&host, call).await?)
        };
        Ok(Tunnel {
            host,
            call,
            upstream,
        })
    }

    /// Whether a connection that ended up at `place` is to a server of the session, by its loopback
    /// address.
    pub fn is_own_server(&self, host: &Host, place: Place) -> bool {
        place == Place::Sandbox
            && host.is_loopback()
            && self.proxy.gate.network.servers.on_port(host.port()) == Listener::Session
    }

    /// Refuses a TLS name or `Host` header for another host than the admitted one. A server with
    /// several sites picks one by that name, whatever address was connected to.
    pub fn check_name(&self, name: &str, host: &Host, call: Option<CallId>) -> Result<(), Failure> {
        let gate = &self.proxy.gate;
        let is_at_address = |named: &Host| {
            host.address().is_some()
                && gate.network.is_open(call, named)
                && !gate.policy.inspects(named)
        };
        if Host::new(name, host.port()).is_some_and(|named| named == *host || is_at_address(&named))
        {
            return Ok(());
        }
        Err(self.refuse(
            format!("ask {host} for {name:.253}"),
            "the name is not that of the allowed host",
        ))
    }

    /// Puts what the proxy itself refuses on the timeline.
    pub fn refuse(&self, what: String, reason: &str) -> Failure {
        let failure = Failure::Denied(format!("chiton denied the attempt to {what}: {reason}"));
        self.proxy
            .gate
            .blocked(&self.origin, Access::Other { what }, reason);
        failure
    }
}

/// Opens the tunnel that an HTTP CONNECT asks for, and runs it once the client has had its reply.
pub fn on_connect(client: Arc<Client>, host: Host, upgrade: OnUpgrade) -> relay::Connecting {
    Box::pin(async move {
        let call = client.admit(&host).await?;
        let tunnel = client.open_tunnel(host, call).await?;
        tokio::spawn(async move {
            if let Ok(stream) = upgrade.await {
                tunnel.run(Box::new(TokioIo::new(stream)), client).await;
            }
        });
        Ok(())
    })
}

impl Tunnel {
    pub async fn run(self, mut stream: Stream, client: Arc<Client>) {
        let Self {
            host,
            call,
            upstream,
        } = self;
        let target = |is_tls| Target {
            host: host.clone(),
            is_tls,
        };
        let Some(mut upstream) = upstream else {
            let link = client.link(target(false), call, None, false).await;
            return relay::serve_tunnel(stream, client, target(false), link).await;
        };
        if client.is_own_server(&host, upstream.place) {
            return carry(stream, upstream.stream, upstream.flow).await;
        }
        let gate = &client.proxy.gate;
        let is_inspected = gate.policy.inspects(&host);
        let is_web = is_inspected || [80, 443].contains(&host.port());
        let Opening {
            protocol,
            from_client,
            greeting,
        } = read_opening(&mut stream, &mut upstream, is_web).await;
        let may_be_opaque = || {
            (!is_web || greeting.starts_with(b"SSH-"))
                && (!is_inspected || gate.network.is_open(call, &host))
        };
        let mut stream = rewind(from_client.clone(), stream);
        upstream.stream = rewind(greeting.clone(), upstream.stream);
        match protocol {
            Some(Protocol::Tls {
                name: Some(name), ..
            }) if client.check_name(&name, &host, call).is_err() => {
                let _ = stream.write_all(&ACCESS_DENIED_ALERT).await;
            }
            Some(Protocol::Tls { offers_h2, .. }) if is_inspected => {
                let link = client
                    .link(target(true), call, Some(upstream), offers_h2)
                    .await;
                inspect(stream, client, target(true), link).await;
            }
            Some(Protocol::Tls { .. }) => carry(stream, upstream.stream, upstream.flow).await,
            Some(Protocol::Http) => {
                let link = client
                    .link(target(false), call, Some(upstream), false)
                    .await;
                relay::serve_tunnel(stream, client, target(false), link).await;
            }
            Some(Protocol::Other) if may_be_opaque() => {
                carry(stream, upstream.stream, upstream.flow).await;
            }
            _ if from_client.is_empty() => {}
            _ => {
                client.refuse(
                    format!("send to {host}"),
                    "it is neither a TLS hello nor an HTTP request",
                );
            }
        }
    }
}

/// Ends the client's TLS at the proxy, with a certificate from the session's CA, and relays its
/// requests.
async fn inspect(stream: Stream, client: Arc<Client>, target: Target, link: Result<Link, Failure>) {
    let is_h2 = link.as_ref().is_ok_and(Link::is_h2);
    let host = &target.host;
    match client.proxy.authority.accept(host, stream, is_h2).await {
        Ok(stream) => relay::serve_tunnel(stream, client, target, link).await,
        Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
            let reason = "the program does not accept chiton's certificate for this inspected host";
            client.refuse(format!("use TLS with {host}"), reason);
        }
        Err(_) => {}
    }
}

/// The first bytes from each side, which have yet to be passed on.
struct Opening {
    /// None if the client's bytes are malformed, too long or too slow.
    protocol: Option<Protocol>,
    from_client: Vec<u8>,
    /// From a server that speaks first.
    greeting: Vec<u8>,
}

/// `is_web` says that only HTTP, TLS and ssh are expected on this connection.
async fn read_opening(stream: &mut Stream, upstream: &mut Upstream, is_web: bool) -> Opening {
    let mut protocol = None;
    let mut from_client = Vec::with_capacity(4096);
    let mut greeting = Vec::new();
    let read = async {
        protocol = tokio::select! {
            protocol = detect_protocol(stream, &mut from_client, is_web) => protocol,
            // No web server speaks first, but an ssh server on port 443 does.
            read = upstream.stream.read_buf(&mut greeting) => read.ok().map(|_| Protocol::Other),
        };
        if from_client.starts_with(b"SSH-") && greeting.is_empty() && is_web {
            let _ = timeout(HANDSHAKE_TIME, upstream.stream.read_buf(&mut greeting)).await;
        }
    };
    until_cut(upstream.flow.clone(), read).await;
    Opening {
        protocol,
        from_client,
        greeting,
    }
}

/// Reads into `received` until the protocol is known. None if it is malformed, too long or too
/// slow.
async fn detect_protocol(
    stream: &mut Stream,
    received: &mut Vec<u8>,
    is_web: bool,
) -> Option<Protocol> {
    if stream.read_buf(received).await.ok()? == 0 {
        return Some(Protocol::Other);
    }
    // Every kind of TLS record, as a server may skip an alert that comes before the hello.
    let is_tls = matches!(received[..], [22] | [20..=24, 3, ..])
        || is_web && (20..=24).contains(&received[0]);
    if is_tls {
        return timeout(HANDSHAKE_TIME, read_hello(stream, received))
            .await
            .ok()?;
    }
    loop {
        let mut request = httparse::Request::new(&mut []);
        let is_unfinished = request
            .parse(received)
            .is_ok_and(|status| status.is_partial());
        let may_be_ssh = b"SSH-".starts_with(received);
        match request.version {
            _ if received.starts_with(b"SSH-") && is_web => return Some(Protocol::Other),
            _ if is_web && !may_be_ssh => return Some(Protocol::Http),
            Some(_) => return Some(Protocol::Http),
            None if !is_unfinished || received.len() > MAX_HEAD_BYTES => {
                return Some(Protocol::Other);
            }
            None => {}
        }
        let more = timeout(REST_OF_LINE, stream.read_buf(received)).await;
        if !matches!(more, Ok(Ok(1..))) {
            return Some(if is_web {
                Protocol::Http
            } else {
                Protocol::Other
            });
        }
    }
}

async fn read_hello(stream: &mut Stream, received: &mut Vec<u8>) -> Option<Protocol> {
    let mut acceptor = rustls::server::Acceptor::default();
    let mut fed = 0;
    loop {
        if fed == received.len()
            && (fed > MAX_HEAD_BYTES || stream.read_buf(received).await.ok()? == 0)
        {
            return None;
        }
        fed += acceptor
            .read_tls(&mut &received[fed..])
            .ok()
            .filter(|length| *length > 0)?;
        if let Some(accepted) = acceptor.accept().ok()? {
            let hello = accepted.client_hello();
            let offers_h2 = hello
                .alpn()
                .is_some_and(|mut protocols| protocols.any(|name| name == b"h2"));
            return Some(Protocol::Tls {
                name: hello.server_name().map(Into::into),
                offers_h2,
            });
        }
    }
}
