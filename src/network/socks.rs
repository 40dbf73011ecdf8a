//! The server's side of a SOCKS5 handshake (RFC 1928). Only CONNECT is offered, with no log-in.

use std::io;
use std::net::IpAddr;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::event::Host;

pub const VERSION: u8 = 5;

const NO_LOG_IN: u8 = 0;
const NO_METHOD_FITS: u8 = 0xff;
const CONNECT: u8 = 1;

// The types of address.
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reply {
    Connected = 0,
    NotAllowed = 2,
    HostUnreachable = 4,
    UnknownCommand = 7,
    BadAddress = 8,
}

impl Reply {
    /// The bound address at its end is left as zeros.
    pub fn encode(self) -> [u8; 10] {
        [VERSION, self as u8, 0, IPV4, 0, 0, 0, 0, 0, 0]
    }
}

/// Answers the client's greeting and reads its request. Returns the host that the client wants, or
/// the reply that turns it down.
pub async fn read_request(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> io::Result<Result<Host, Reply>> {
    let _version = stream.read_u8().await?;
    let methods = read_with_length(stream).await?;
    if !methods.contains(&NO_LOG_IN) {
        stream.write_all(&[VERSION, NO_METHOD_FITS]).await?;
        return Err(io::ErrorKind::Unsupported.into());
    }
    stream.write_all(&[VERSION, NO_LOG_IN]).await?;

    let [_version, command, _reserved, address_type] = read_array(stream).await?;
    let name = match address_type {
        IPV4 => IpAddr::from(read_array::<4>(stream).await?).to_string(),
        NAME => String::from_utf8_lossy(&read_with_length(stream).await?).into(),
        IPV6 => IpAddr::from(read_array::<16>(stream).await?).to_string(),
        _ => return Ok(Err(Reply::BadAddress)),
    };
    let port = stream.read_u16().await?;
    if command != CONNECT {
        return Ok(Err(Reply::UnknownCommand));
    }
    Ok(Host::new(&name, port).ok_or(Reply::BadAddress))
}

async fn read_array<const LENGTH: usize>(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<[u8; LENGTH]> {
    let mut bytes = [0; LENGTH];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

/// Reads a field whose first byte is its length.
async fn read_with_length(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; stream.read_u8().await?.into()];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::testing::{ChunkedStream, block_on, chunk_lengths, config, damaged};

    /// A greeting with 255 methods, and a request with a name of 255 bytes.
    const LONGEST_HANDSHAKE: usize = (2 + 255) + (5 + 255 + 2);

    #[derive(Debug, PartialEq)]
    struct Handshake {
        outcome: Result<Result<Host, Reply>, io::ErrorKind>,
        written: Vec<u8>,
        bytes_read: usize,
    }

    fn shake(bytes: &[u8], lengths: &[usize]) -> Handshake {
        let mut stream = tokio::io::join(ChunkedStream::new(bytes, lengths), Vec::new());
        let outcome = block_on(read_request(&mut stream)).map_err(|error| error.kind());
        let (input, written) = stream.into_inner();
        Handshake {
            outcome,
            written,
            bytes_read: bytes.len() - input.unread(),
        }
    }

    pub fn check(bytes: &[u8], lengths: &[usize]) {
        let handshake = shake(bytes, lengths);
        assert_eq!(handshake, shake(bytes, &[usize::MAX]));
        assert!(handshake.bytes_read <= LONGEST_HANDSHAKE && handshake.written.len() <= 2);
        let Ok(Ok(host)) = handshake.outcome else {
            return;
        };
        // The port is the last thing read, so none of the tunnel's own bytes is lost.
        assert!(bytes[..handshake.bytes_read].ends_with(&host.port().to_be_bytes()));
        assert_eq!(bytes[usize::from(bytes[1]) + 3], CONNECT);
        // Rules see the one spelling of the host.
        let is_plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' | b'.' | b':');
        assert!(host.name().len() <= 253 && host.name().bytes().all(is_plain));
        assert_eq!(Host::new(host.name(), host.port()), Some(host));
    }

    fn with_length(bytes: &[u8]) -> Vec<u8> {
        [&[bytes.len() as u8], bytes].concat()
    }

    fn handshake() -> impl Strategy<Value = Vec<u8>> {
        let names = [
            "a.test",
            "A.Test.",
            "localhost",
            "[::1]",
            "0x7f.1",
            "a\0.test",
            "a..b",
            "",
        ];
        let name = prop_oneof![
            3 => select(names.to_vec()).prop_map(String::from),
            1 => (250..=255_usize).prop_map(|length| "a".repeat(length)),
        ];
        let address = prop_oneof![
            1 => any::<[u8; 4]>().prop_map(|ip| [&[IPV4], &ip[..]].concat()),
            1 => any::<[u8; 16]>().prop_map(|ip| [&[IPV6], &ip[..]].concat()),
            3 => name.prop_map(|name| [vec![NAME], with_length(name.as_bytes())].concat()),
        ];
        let methods = select(vec![vec![0], vec![2, 0], vec![0; 255], vec![2]]);
        let command = select(&[CONNECT, CONNECT, CONNECT, 2, 3][..]);
        let port_and_data = prop::collection::vec(any::<u8>(), 2..40);
        (methods, command, address, port_and_data).prop_map(|(methods, command, address, rest)| {
            let greeting = [vec![VERSION], with_length(&methods)].concat();
            [greeting, vec![VERSION, command, 0], address, rest].concat()
        })
    }

    proptest! {
        #![proptest_config(config(500))]

        #[test]
        fn any_handshake_gives_a_well_formed_host_or_an_error(
            bytes in damaged(handshake()),
            lengths in chunk_lengths(),
        ) {
            check(&bytes, &lengths);
        }
    }
}
