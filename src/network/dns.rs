//! The DNS stub. It asks no real server: every name gets a made-up address, and the gate decides on
//! the name when a program connects to that address.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};
use tokio::net::UnixDatagram;

use crate::event::Host;
use crate::gate::Names;

const MAX_DATAGRAM_BYTES: usize = 1 << 16;
const MAX_QUERY_BYTES: usize = 1024;
const TTL_SECONDS: u32 = 3600;

/// `route` says whether it has taken a datagram, as being for somebody else.
pub async fn serve(
    socket: OwnedFd,
    names: &Names,
    route: impl Fn(&[u8]) -> bool,
) -> io::Result<()> {
    rustix::io::ioctl_fionbio(&socket, true)?;
    let socket = UnixDatagram::from_std(socket.into())?;
    let mut datagram = Vec::with_capacity(MAX_DATAGRAM_BYTES);
    loop {
        datagram.clear();
        if socket.recv_buf(&mut datagram).await? == 0 {
            return Ok(());
        }
        if !route(&datagram)
            && datagram.len() <= MAX_QUERY_BYTES
            && let Some(reply) = answer(&datagram, names)
        {
            // As with UDP, an answer that finds no room is lost.
            let _ = rustix::io::write(&socket, &reply);
        }
    }
}

fn answer(query: &[u8], names: &Names) -> Option<Vec<u8>> {
    let query = Packet::parse(query)
        .ok()
        .filter(|query| !query.has_flags(PacketFlag::RESPONSE))?;
    let [question] = &query.questions[..] else {
        return None;
    };
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    reply.questions.push(question.clone());
    let name = question.qname.to_string();
    match Host::new(&name, 0)
        .filter(|host| !host.name().ends_with(".arpa") && !host.name().ends_with(".invalid"))
    {
        Some(host) if question.qtype == QTYPE::TYPE(TYPE::A) => {
            let address: Option<Ipv4Addr> = if host.is_loopback() {
                host.name().parse().ok()
            } else {
                names.stand_in(&host)
            };
            match address {
                Some(ip) => reply.answers.push(ResourceRecord::new(
                    question.qname.clone(),
                    CLASS::IN,
                    TTL_SECONDS,
                    RData::A(ip.into()),
                )),
                None => *reply.rcode_mut() = RCODE::ServerFailure,
            }
        }
        Some(_) => {}
        None => *reply.rcode_mut() = RCODE::NameError,
    }
    reply.build_bytes_vec().ok()
}

#[cfg(test)]
mod tests {
    use proptest::test_runner::{RngAlgorithm, TestRng};

    use super::*;

    fn query(labels: &[u8], kind: u8) -> Vec<u8> {
        [
            &[0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0],
            labels,
            &[0, 0, kind, 0, 1],
        ]
        .concat()
    }

    #[test]
    fn a_name_has_one_stand_in_however_it_is_spelled() {
        let names = Names::default();
        let ask = |labels: &[u8], kind| {
            let bytes = answer(&query(labels, kind), &names).unwrap();
            let reply = Packet::parse(&bytes).unwrap();
            let host = reply
                .answers
                .first()
                .map(|_| <[u8; 4]>::try_from(&bytes[bytes.len() - 4..]).unwrap());
            (
                reply.rcode(),
                host.map(|ip| names.host_at((ip, 443).into()).to_string()),
            )
        };
        assert_eq!(
            ask(b"\x01b\x04test", 1),
            (RCODE::NoError, Some("b.test:443".into()))
        );
        assert_eq!(
            ask(b"\x01A\x04TEST", 1),
            (RCODE::NoError, Some("a.test:443".into()))
        );
        assert_eq!(ask(b"\x01a\x04test", 28), (RCODE::NoError, None));
        assert_eq!(ask(b"\x03a\0b\x04test", 1), (RCODE::NameError, None));
    }

    #[test]
    fn damaged_queries_get_a_sound_reply_or_none() {
        use proptest::prelude::Rng;
        let names = Names::default();
        let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[7; 32]);
        for _ in 0..20_000 {
            let mut bytes = query(b"\x01a\x04test", 1);
            for _ in 0..3 {
                let at = random.next_u32() as usize % bytes.len();
                bytes[at] = random.next_u32() as u8;
            }
            bytes.truncate(bytes.len() - random.next_u32() as usize % 3);
            assert!(answer(&bytes, &names).is_none_or(|reply| reply[..2] == bytes[..2]));
        }
    }
}
