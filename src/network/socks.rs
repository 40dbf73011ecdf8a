//! SOCKS5 (RFC 1928): CONNECT, with no log-in.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::{Client, Failure, HANDSHAKE_TIME};
use crate::event::Host;
use crate::gate::Names;

pub const VERSION: u8 = 5;
const NO_LOG_IN: u8 = 0;
const NO_METHOD_FITS: u8 = 0xff;
const CONNECT: u8 = 1;

#[derive(Clone, Copy)]
enum Answer {
    Connected = 0,
    NotAllowed = 2,
    HostUnreachable = 4,
    UnknownCommand = 7,
    BadAddress = 8,
}

pub async fn serve(mut stream: TcpStream, client: Arc<Client>) -> io::Result<()> {
    let wanted = tokio::time::timeout(
        HANDSHAKE_TIME,
        read_request(&mut stream, &client.proxy.gate.names),
    )
    .await??;
    let open = async {
        let host = wanted?;
        let opened = async {
            client
                .open_tunnel(host.clone(), client.admit(&host).await?)
                .await
        }
        .await;
        opened.map_err(|failure| {
            if let Failure::Denied(_) = failure {
                Answer::NotAllowed
            } else {
                Answer::HostUnreachable
            }
        })
    };
    let opened = tokio::select! {
        opened = open => opened,
        () = super::proxy::hang_up(&stream) => return Ok(()),
    };
    let answer = opened
        .as_ref()
        .map_or_else(|answer| *answer, |_| Answer::Connected);
    stream
        .write_all(&[VERSION, answer as u8, 0, 1, 0, 0, 0, 0, 0, 0])
        .await?;
    if let Ok(tunnel) = opened {
        tunnel.run(Box::new(stream), client).await;
    }
    Ok(())
}

async fn read<const LENGTH: usize>(stream: &mut TcpStream) -> io::Result<[u8; LENGTH]> {
    let mut bytes = [0; LENGTH];
    stream.read_exact(&mut bytes).await.map(|_| bytes)
}

async fn read_counted(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; stream.read_u8().await?.into()];
    stream.read_exact(&mut bytes).await.map(|_| bytes)
}

async fn read_request(stream: &mut TcpStream, names: &Names) -> io::Result<Result<Host, Answer>> {
    stream.read_u8().await?;
    if !read_counted(stream).await?.contains(&NO_LOG_IN) {
        stream.write_all(&[VERSION, NO_METHOD_FITS]).await?;
        return Err(io::ErrorKind::Unsupported.into());
    }
    stream.write_all(&[VERSION, NO_LOG_IN]).await?;
    let [_, command, _, kind] = read(stream).await?;
    let name = match kind {
        1 => IpAddr::from(read::<4>(stream).await?).to_string(),
        3 => String::from_utf8_lossy(&read_counted(stream).await?).into(),
        4 => IpAddr::from(read::<16>(stream).await?).to_string(),
        _ => return Ok(Err(Answer::BadAddress)),
    };
    let host = Host::new(&name, stream.read_u16().await?).ok_or(Answer::BadAddress);
    Ok(if command == CONNECT {
        host.map(|host| names.meant_by(host))
    } else {
        Err(Answer::UnknownCommand)
    })
}
