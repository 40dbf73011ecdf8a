//! An HTTP proxy on loopback: plain requests, CONNECT tunnels, and connections that the supervisor diverted.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use http_body_util::{Either, Full};
use hyper::body::{Bytes, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};

use super::dial::{self, Dialer, Failure, Override};
use crate::error::{Context, Result};

use crate::event::{Body, Host};
use crate::gate::{Gate, Origin};

const MAX_CONNECTIONS: usize = 400;
const MAX_HEAD_BYTES: usize = 256 << 10;

type Reply = Response<Either<Incoming, Full<Bytes>>>;

pub fn start_proxy(gate: Arc<Gate>, overrides: Vec<Override>) -> Result<SocketAddr> {
    const STEP: &str = "cannot start the proxy";
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().context(STEP)?;
    let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).context(STEP)?;
    let address = listener.local_addr().context(STEP)?;
    std::thread::spawn(move || runtime.block_on(accept(listener, Arc::new(Dialer { gate, overrides }))));
    Ok(address)
}

/// A connection's place among `MAX_CONNECTIONS`, which its tunnel keeps.
struct Client {
    origin: Origin,
    _slot: tokio::sync::OwnedSemaphorePermit,
}

async fn accept(listener: TcpListener, dialer: Arc<Dialer>) {
    let slots = Arc::new(tokio::sync::Semaphore::new(MAX_CONNECTIONS));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((stream, from)) = listener.accept().await else {
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            continue;
        };
        // Other programs of this machine can reach the port too, and get nothing.
        if let Some(peer) =
            (from.ip() == Ipv4Addr::LOCALHOST).then(|| dialer.gate.take_peer(from.port())).flatten()
        {
            let client = Arc::new(Client { origin: peer.origin, _slot: slot });
            tokio::spawn(serve(stream, peer.destination, client, dialer.clone()));
        }
    }
}

/// A broken connection concerns only its two ends, so errors end here.
async fn serve(
    mut stream: TcpStream,
    destination: Option<SocketAddr>,
    client: Arc<Client>,
    dialer: Arc<Dialer>,
) {
    let _ = stream.set_nodelay(true);
    if let Some(destination) = destination {
        if let Ok(mut upstream) = dial::connect(&[destination]).await {
            let _ = tokio::io::copy_bidirectional(&mut stream, &mut upstream).await;
        }
        return;
    }
    let service = hyper::service::service_fn(|request| {
        let (client, dialer) = (client.clone(), dialer.clone());
        async move {
            Ok::<_, Infallible>(relay(request, client, &dialer).await.unwrap_or_else(
                |failure| match failure {
                    Failure::Denied(reason) => plain(StatusCode::FORBIDDEN, reason + "\n"),
                    Failure::Unreachable(reason) => {
                        plain(StatusCode::BAD_GATEWAY, format!("chiton: {reason}\n"))
                    }
                },
            ))
        }
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    server.max_buf_size(MAX_HEAD_BYTES).preserve_header_case(true).auto_date_header(false);
    let _ = server.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
}

fn plain(status: StatusCode, text: String) -> Reply {
    let mut reply = Response::new(Either::Right(Full::from(text)));
    *reply.status_mut() = status;
    reply
}

async fn relay(
    mut request: Request<Incoming>,
    client: Arc<Client>,
    dialer: &Dialer,
) -> Result<Reply, Failure> {
    let (uri, method) = (request.uri().clone(), request.method().clone());
    let port = match method == Method::CONNECT {
        true => uri.port_u16(),
        false => (uri.scheme_str() == Some("http")).then(|| uri.port_u16().unwrap_or(80)),
    };
    let Some(host) = uri.host().zip(port).and_then(|(name, port)| Host::new(name, port)) else {
        return Ok(plain(
            StatusCode::BAD_REQUEST,
            "chiton: send CONNECT HOST:PORT, or a request for a full http:// URL\n".into(),
        ));
    };
    let (stream, call) = dialer.dial(&client.origin, &host).await?;
    let flow = dialer.gate.open_flow(call, &host, client.origin.program());
    let mut upstream = super::meter::Metered { stream, flow: flow.clone() };
    if method == Method::CONNECT {
        tokio::spawn(async move {
            if let Ok(tunnel) = hyper::upgrade::on(request).await {
                super::meter::until_cut(
                    flow,
                    tokio::io::copy_bidirectional(&mut TokioIo::new(tunnel), &mut upstream),
                )
                .await;
            }
            drop(client);
        });
        return Ok(plain(StatusCode::OK, String::new()));
    }

    // The server is told the host that was allowed, whatever the client put in the header.
    let authority =
        uri.authority().and_then(|authority| authority.as_str().rsplit('@').next()).unwrap_or_default();
    request.headers_mut().extend(HeaderValue::from_str(authority).ok().map(|value| (header::HOST, value)));
    request.headers_mut().remove(header::PROXY_AUTHORIZATION);
    request.headers_mut().remove("proxy-connection");
    *request.uri_mut() = uri.path_and_query().cloned().map(Into::into).unwrap_or_default();
    let exchange = async {
        let mut builder = hyper::client::conn::http1::Builder::new();
        let (mut sender, connection) =
            builder.preserve_header_case(true).handshake(TokioIo::new(upstream)).await?;
        tokio::spawn(super::meter::until_cut(flow, connection));
        sender.send_request(request).await
    };
    let event = |status| Body::Request {
        method: method.to_string(),
        url: uri.to_string(),
        status,
        program: client.origin.program(),
    };
    let response = exchange.await;
    // The request has left; if it cannot be recorded now, it stays in the gate's backlog.
    let _ =
        dialer.gate.record(call, event(response.as_ref().ok().map(|response| response.status().as_u16())));
    response
        .map(|response| response.map(Either::Left))
        .map_err(|error| Failure::Unreachable(format!("{host}: {error}")))
}
