//! Which network destinations a profile allows.

use std::net::IpAddr;
use std::str::FromStr;

use serde::Deserialize;

use crate::event::Host;

/// `NAME[:PORT]`, where the name may start with `*.`. No port means 80 and 443.
#[derive(Debug, Clone, Deserialize, schemars::JsonSchema)]
#[serde(try_from = "String")]
pub struct HostPattern {
    name: String,
    subdomains: bool,
    port: Option<u16>,
}

impl HostPattern {
    pub fn matches(&self, host: &Host) -> bool {
        self.matches_loosely(host) && self.ports().contains(&host.port())
    }

    /// For what asks or denies, no port means every port.
    pub fn matches_loosely(&self, host: &Host) -> bool {
        let name_matches = if self.subdomains {
            host.name()
                .strip_suffix(&self.name)
                .is_some_and(|rest| rest.ends_with('.'))
        } else {
            host.name() == self.name
        };
        name_matches && self.port.is_none_or(|port| port == host.port())
    }

    fn ports(&self) -> Vec<u16> {
        self.port.map_or(vec![80, 443], |port| vec![port])
    }

    /// One host that matches.
    pub fn example(&self) -> Option<Host> {
        Host::new(&self.name, self.port.unwrap_or(443))
    }
}

impl std::fmt::Display for HostPattern {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{}{}",
            if self.subdomains { "*." } else { "" },
            self.name
        )?;
        match self.port {
            Some(port) => write!(f, ":{port}"),
            None => Ok(()),
        }
    }
}

impl From<Host> for HostPattern {
    fn from(host: Host) -> Self {
        Self {
            name: host.name().into(),
            subdomains: false,
            port: Some(host.port()),
        }
    }
}

impl FromStr for HostPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (name, port) = Host::split_port(text)?;
            let domain = name.strip_prefix("*.");
            let host = Host::new(domain.unwrap_or(name), 0)?;
            let subdomains = domain.is_some();
            (!subdomains || host.address().is_none()).then(|| Self {
                name: host.name().into(),
                subdomains,
                port,
            })
        };
        parse().ok_or_else(|| {
            format!(
                "`{text}` is not a host; write NAME, NAME:PORT or *.DOMAIN, with no scheme or path"
            )
        })
    }
}

impl TryFrom<String> for HostPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// An address of this machine or its own network, which a public name has no business leading to.
pub fn is_internal(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(ip) => {
            let [first, second, ..] = ip.octets();
            let shared = first == 100 && second & 0xc0 == 64;
            ip.is_loopback() || ip.is_private() || ip.is_link_local() || first == 0 || shared
        }
        // NAT64 carries an IPv4 address in its last bits.
        IpAddr::V6(ip) if ip.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            is_internal(std::net::Ipv4Addr::from_bits(ip.to_bits() as u32).into())
        }
        IpAddr::V6(ip) => {
            ip.is_loopback()
                || ip.is_unspecified()
                || ip.is_unique_local()
                || ip.is_unicast_link_local()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_labels_and_ports() {
        let matches = |pattern: &str, name, port| {
            pattern
                .parse::<HostPattern>()
                .unwrap()
                .matches(&Host::new(name, port).unwrap())
        };
        assert!(matches("Example.test", "example.test.", 443));
        assert!(!matches("example.test", "example.test", 22));
        assert!(matches("*.example.test:8", "a.b.example.test", 8));
        assert!(!matches("*.example.test", "badexample.test", 443));
        assert!(!matches("*.example.test", "example.test", 443));
        assert!(matches("localhost:5432", "127.0.0.1", 5432));
        for bad in ["https://a.test", "a.test/x", "*", "", "a.test:99999"] {
            assert!(bad.parse::<HostPattern>().is_err(), "{bad}");
        }
    }

    #[test]
    fn internal_addresses_are_told_from_public_ones() {
        for ip in [
            "127.0.0.2",
            "10.1.1.1",
            "169.254.0.9",
            "100.64.0.1",
            "::ffff:192.168.0.1",
            "fd00::1",
            "fe80::1",
        ] {
            assert!(is_internal(ip.parse().unwrap()), "{ip}");
        }
        for ip in ["203.0.113.7", "2001:db8::1"] {
            assert!(!is_internal(ip.parse().unwrap()), "{ip}");
        }
    }
}
