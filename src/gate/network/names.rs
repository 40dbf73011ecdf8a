//! Stand-in addresses for the names that programs look up. No query leaves the machine for them.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Mutex;

use crate::event::Host;
use crate::sync::lock;

/// In 198.18.0.0/15, which is set aside for benchmarks, and which programs take for public.
const FIRST: u32 = Ipv4Addr::new(198, 18, 0, 1).to_bits();
const MAX_NAMES: usize = 65_000;

#[derive(Default)]
pub struct Names(Mutex<(Vec<String>, HashMap<String, Ipv4Addr>)>);

impl Names {
    /// None once the table is full.
    pub fn stand_in(&self, host: &Host) -> Option<Ipv4Addr> {
        let (names, addresses) = &mut *lock(&self.0);
        if !addresses.contains_key(host.name()) && names.len() < MAX_NAMES {
            addresses.insert(
                host.name().into(),
                Ipv4Addr::from_bits(FIRST + names.len() as u32),
            );
            names.push(host.name().into());
        }
        addresses.get(host.name()).copied()
    }

    /// For a client that looked a name up, and then gave the proxy its stand-in.
    pub fn meant_by(&self, host: Host) -> Host {
        host.address()
            .map(|ip| self.host_at((ip, host.port()).into()))
            .unwrap_or(host)
    }

    /// What a program means by this address.
    pub fn host_at(&self, address: SocketAddr) -> Host {
        let named = || {
            let IpAddr::V4(ip) = address.ip().to_canonical() else {
                return None;
            };
            Host::new(
                lock(&self.0)
                    .0
                    .get(ip.to_bits().checked_sub(FIRST)? as usize)?,
                address.port(),
            )
        };
        named().unwrap_or(address.into())
    }
}
