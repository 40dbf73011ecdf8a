//! A connection to an allowed host. Its first bytes decide: carried as it is, or relayed request by request.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::dial::{Place, Upstream};
use super::link::{Link, Target};
use super::meter::{carry, rewind};
use super::{Client, Failure, HANDSHAKE_TIME, MAX_HEAD_BYTES, Stream, relay};
use crate::event::{Access, CallId, Host};
use crate::gate::servers::Listener;

/// On a port that is not the web's, what stops short of a request line is taken for another protocol.
const REST_OF_LINE: Duration = Duration::from_millis(200);
const ACCESS_DENIED_ALERT: [u8; 7] = [21, 3, 3, 0, 2, 2, 49];

pub struct Tunnel {
    host: Host,
    call: Option<CallId>,
    /// None where each request goes to a company's proxy.
    upstream: Option<Upstream>,
}

enum Opening {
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
                .company
                .gateway(&host, true)
                .is_some_and(|gateway| gateway.speaks_http());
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

    /// Whether a connection that ended up at `place` is to a server of the session, by its loopback address.
    pub fn is_own_server(&self, host: &Host, place: Place) -> bool {
        place == Place::Sandbox
            && host.is_loopback()
            && self.proxy.gate.servers.on_port(host.port()) == Listener::Session
    }

    /// A server that holds several sites picks one by this name, whatever address was connected to.
    pub fn check_name(&self, name: &str, host: &Host, call: Option<CallId>) -> Result<(), Failure> {
        let gate = &self.proxy.gate;
        let is_at_address = |named: &Host| {
            host.address().is_some() && gate.is_open(call, named) && !gate.policy.inspects(named)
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
        let mut said = Vec::with_capacity(4096);
        let mut greeting = Vec::new();
        let mut opening = None;
        let listen = async {
            opening = tokio::select! {
                opening = listen(&mut stream, &mut said, is_web) => opening,
                // No web server speaks first, but for ssh the port may be the web's.
                heard = upstream.stream.read_buf(&mut greeting) => heard.ok().map(|_| Opening::Other),
            };
            if said.starts_with(b"SSH-") && greeting.is_empty() && is_web {
                let _ = timeout(HANDSHAKE_TIME, upstream.stream.read_buf(&mut greeting)).await;
            }
        };
        super::meter::until_cut(upstream.flow.clone(), listen).await;
        let may_be_opaque = || {
            (!is_web || greeting.starts_with(b"SSH-"))
                && (!is_inspected || gate.is_open(call, &host))
        };
        let (mut stream, upstream) = (
            rewind(said.clone(), stream),
            Upstream {
                stream: rewind(greeting.clone(), upstream.stream),
                ..upstream
            },
        );
        match opening {
            Some(Opening::Tls {
                name: Some(name), ..
            }) if client.check_name(&name, &host, call).is_err() => {
                let _ = stream.write_all(&ACCESS_DENIED_ALERT).await;
            }
            Some(Opening::Tls { offers_h2, .. }) if is_inspected => {
                let link = client
                    .link(target(true), call, Some(upstream), offers_h2)
                    .await;
                match client
                    .proxy
                    .authority
                    .accept(&host, stream, link.as_ref().is_ok_and(Link::is_h2))
                    .await
                {
                    Ok(stream) => relay::serve_tunnel(stream, client, target(true), link).await,
                    Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
                        let reason = "the program does not accept chiton's certificate for this inspected host";
                        client.refuse(format!("use TLS with {host}"), reason);
                    }
                    Err(_) => {}
                }
            }
            Some(Opening::Tls { .. }) => carry(stream, upstream.stream, upstream.flow).await,
            Some(Opening::Http) => {
                let link = client
                    .link(target(false), call, Some(upstream), false)
                    .await;
                relay::serve_tunnel(stream, client, target(false), link).await;
            }
            Some(Opening::Other) if may_be_opaque() => {
                carry(stream, upstream.stream, upstream.flow).await;
            }
            _ if said.is_empty() => {}
            _ => drop(client.refuse(
                format!("send to {host}"),
                "it is neither a TLS hello nor an HTTP request",
            )),
        }
    }
}

/// Reads into `said` until the protocol is plain. None if it is malformed, too long or too slow.
async fn listen(stream: &mut Stream, said: &mut Vec<u8>, is_web: bool) -> Option<Opening> {
    if stream.read_buf(said).await.ok()? == 0 {
        return Some(Opening::Other);
    }
    // Every kind of TLS record, as a server may skip an alert that comes before the hello.
    let is_tls =
        matches!(said[..], [22] | [20..=24, 3, ..]) || is_web && (20..=24).contains(&said[0]);
    if is_tls {
        return timeout(HANDSHAKE_TIME, read_hello(stream, said))
            .await
            .ok()?;
    }
    loop {
        let mut request = httparse::Request::new(&mut []);
        let is_unfinished = request.parse(said).is_ok_and(|status| status.is_partial());
        let may_be_ssh = b"SSH-".starts_with(said);
        match request.version {
            _ if said.starts_with(b"SSH-") && is_web => return Some(Opening::Other),
            _ if is_web && !may_be_ssh => return Some(Opening::Http),
            Some(_) => return Some(Opening::Http),
            None if !is_unfinished || said.len() > MAX_HEAD_BYTES => return Some(Opening::Other),
            None => {}
        }
        if !matches!(
            timeout(REST_OF_LINE, stream.read_buf(said)).await,
            Ok(Ok(1..))
        ) {
            return Some(if is_web {
                Opening::Http
            } else {
                Opening::Other
            });
        }
    }
}

async fn read_hello(stream: &mut Stream, said: &mut Vec<u8>) -> Option<Opening> {
    let mut acceptor = rustls::server::Acceptor::default();
    let mut fed = 0;
    loop {
        if fed == said.len() && (fed > MAX_HEAD_BYTES || stream.read_buf(said).await.ok()? == 0) {
            return None;
        }
        fed += acceptor
            .read_tls(&mut &said[fed..])
            .ok()
            .filter(|length| *length > 0)?;
        if let Some(accepted) = acceptor.accept().ok()? {
            let hello = accepted.client_hello();
            let offers_h2 = hello
                .alpn()
                .is_some_and(|mut protocols| protocols.any(|name| name == b"h2"));
            return Some(Opening::Tls {
                name: hello.server_name().map(Into::into),
                offers_h2,
            });
        }
    }
}
