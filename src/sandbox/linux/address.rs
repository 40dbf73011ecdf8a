//! Socket addresses, to and from the bytes of a `sockaddr`.

use std::ffi::OsStr;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

pub enum Address {
    Inet(SocketAddr),
    Path(Vec<u8>),
    /// Written as `@NAME`, as `/proc/net/unix` has it.
    Abstract(PathBuf),
    Other,
}

pub fn parse(raw: &[u8]) -> Address {
    let Some((family, rest)) = raw.split_first_chunk() else {
        return Address::Other;
    };
    let inet = |ip: Option<IpAddr>| {
        let port = rest.first_chunk().map(|port| u16::from_be_bytes(*port));
        ip.zip(port)
            .map_or(Address::Other, |address| Address::Inet(address.into()))
    };
    match (i32::from(u16::from_ne_bytes(*family)), rest) {
        (libc::AF_INET, _) => inet(
            rest.get(2..)
                .and_then(<[u8]>::first_chunk::<4>)
                .map(|ip| IpAddr::from(*ip)),
        ),
        (libc::AF_INET6, _) => inet(
            rest.get(6..)
                .and_then(<[u8]>::first_chunk::<16>)
                .map(|ip| IpAddr::from(*ip)),
        ),
        (libc::AF_UNIX, [0, ..]) => {
            let name: Vec<u8> = rest
                .iter()
                .map(|byte| if *byte == 0 { b'@' } else { *byte })
                .collect();
            Address::Abstract(OsStr::from_bytes(&name).into())
        }
        (libc::AF_UNIX, [_, ..]) => {
            Address::Path(rest.iter().copied().take_while(|byte| *byte != 0).collect())
        }
        _ => Address::Other,
    }
}

/// As a `sockaddr_in` or `sockaddr_in6`.
pub fn encode(address: SocketAddr) -> Vec<u8> {
    let head = |family: i32| [(family as u16).to_ne_bytes(), address.port().to_be_bytes()].concat();
    match address {
        SocketAddr::V4(address) => {
            [&head(libc::AF_INET)[..], &address.ip().octets(), &[0; 8]].concat()
        }
        SocketAddr::V6(address) => [
            &head(libc::AF_INET6)[..],
            &[0; 4],
            &address.ip().octets(),
            &[0; 4],
        ]
        .concat(),
    }
}
