//! The proxy's one port, for HTTP, CONNECT, SOCKS5 and the connections that the supervisor diverts.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{
    ACCEPT_RETRY, Client, Failure, HANDSHAKE_TIME, MAX_CONNECTIONS, Proxy, dial, relay, socks,
    tunnel,
};
use crate::calls::Origin;
use crate::event::Access;
use crate::gate::{Diverted, Peer, PeerAddress};

/// How many clients over `MAX_CONNECTIONS` are told so at once. Any more are just closed.
const MAX_REFUSALS: usize = 64;

pub async fn accept(listener: TcpListener, proxy: Arc<Proxy>) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let refusals = Arc::new(Semaphore::new(MAX_REFUSALS));
    loop {
        let Ok((stream, from)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        // Other programs of this machine can reach the port too, and get nothing.
        let peer = (from.ip() == Ipv4Addr::LOCALHOST).then(|| {
            proxy
                .gate
                .network
                .peers
                .take(&PeerAddress::Port(from.port()))
        });
        let unseen = || {
            proxy.password.as_ref().map(|_| Peer {
                origin: Origin::unseen(&proxy.gate.policy.name),
                diverted: None,
            })
        };
        let Some(Peer { origin, diverted }) = peer.flatten().or_else(unseen) else {
            continue;
        };
        let _ = stream.set_nodelay(true);
        match slots.clone().try_acquire_owned() {
            Ok(_slot) => {
                let client = Client {
                    proxy: proxy.clone(),
                    origin,
                    _slot,
                };
                tokio::spawn(serve(stream, diverted, Arc::new(client)));
            }
            Err(_) => {
                let what = "open one more connection".into();
                proxy
                    .gate
                    .blocked(&origin, Access::Other { what }, &Failure::Busy.reason());
                if let Ok(turn) = refusals.clone().try_acquire_owned() {
                    tokio::spawn(async move { (refuse(stream, Failure::Busy).await, turn) });
                }
            }
        }
    }
}

/// A broken connection concerns only its two ends, so errors end here.
async fn serve(stream: TcpStream, diverted: Option<Diverted>, client: Arc<Client>) {
    match diverted {
        Some(Diverted { host, decision }) => {
            let call = decision.map_err(|reason| dial::denied(&host, &reason));
            match async { client.open_tunnel(host, call?).await }.await {
                Ok(tunnel) => tunnel.run(Box::new(stream), client).await,
                Err(failure) => refuse(stream, failure).await,
            }
        }
        None => serve_proxy_client(stream, client).await,
    }
}

/// Serves a client that knows that it talks to a proxy. Its first byte tells SOCKS from HTTP.
async fn serve_proxy_client(stream: TcpStream, client: Arc<Client>) {
    let mut first = [0];
    let Ok(Ok(1)) = timeout(HANDSHAKE_TIME, stream.peek(&mut first)).await else {
        return;
    };
    // SOCKS is offered with no log-in, so not at all where a password is needed.
    if first == [socks::VERSION] && client.proxy.password.is_none() {
        let _ = serve_socks(stream, client).await;
    } else {
        relay::serve_proxy(Box::new(stream), client, tunnel::on_connect).await;
    }
}

async fn serve_socks(mut stream: TcpStream, client: Arc<Client>) -> std::io::Result<()> {
    let host = match timeout(HANDSHAKE_TIME, socks::read_request(&mut stream)).await?? {
        Ok(host) => client.proxy.gate.network.names.meant_by(host),
        Err(reply) => return stream.write_all(&reply.encode()).await,
    };
    let open = async {
        let call = client.admit(&host).await?;
        client.open_tunnel(host, call).await
    };
    let opened = tokio::select! {
        opened = open => opened,
        () = hang_up(&stream) => return Ok(()),
    };
    let reply = match &opened {
        Ok(_) => socks::Reply::Connected,
        Err(Failure::Denied(_)) => socks::Reply::NotAllowed,
        Err(_) => socks::Reply::HostUnreachable,
    };
    stream.write_all(&reply.encode()).await?;
    if let Ok(tunnel) = opened {
        tunnel.run(Box::new(stream), client).await;
    }
    Ok(())
}

/// Says why to a client that speaks HTTP. Any other finds the connection closed.
async fn refuse(mut stream: TcpStream, failure: Failure) {
    let mut request = [0; 4096];
    let explain = async {
        if stream.read(&mut request).await? > 0
            && request[0].is_ascii_uppercase()
            && !request.starts_with(b"SSH-")
        {
            let status = failure.status();
            let reason = failure.reason();
            let head = format!(
                "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}",
                reason.len() + 1
            );
            stream
                .write_all(format!("{head}\r\n\r\n{reason}\n").as_bytes())
                .await?;
            stream.shutdown().await?;
            // Closing with bytes unread would reset the connection, and the answer could be lost.
            tokio::io::copy(&mut stream, &mut tokio::io::sink()).await?;
        }
        std::io::Result::Ok(())
    };
    let _ = timeout(Duration::from_secs(1), explain).await;
}

/// Ends once the client has closed its end without sending more.
async fn hang_up(stream: &TcpStream) {
    if matches!(stream.peek(&mut [0]).await, Ok(1)) {
        std::future::pending::<()>().await;
    }
}
