//! Opens a connection for the agent. A name is looked up only after the gate has allowed it.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;

use super::{Client, Failure, Stream};
use crate::event::{CallId, Host};
use crate::gate::{Flow, Refusal};
use crate::policy::hosts::is_internal;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// The shorter limit while there are more addresses to try, as when IPv6 leads nowhere.
const NEXT_ADDRESS_AFTER: Duration = Duration::from_secs(3);

/// `--resolve NAME=ADDRESS`, where the address may have a port.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Override {
    name: String,
    address: IpAddr,
    port: Option<u16>,
}

impl Override {
    pub fn address_of(&self, host: &Host) -> Option<SocketAddr> {
        (self.name == host.name()).then(|| (self.address, self.port.unwrap_or(host.port())).into())
    }
}

impl FromStr for Override {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (name, address) = text.split_once('=')?;
            let (address, port) = Host::split_port(address)?;
            let address = address.trim_matches(['[', ']']).parse().ok()?;
            Some(Self {
                name: Host::new(name, 0)?.name().into(),
                address,
                port,
            })
        };
        parse().ok_or("write NAME=ADDRESS, as in api.example.test=127.0.0.1")
    }
}

/// Where a connection ended up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    OtherMachine,
    ThisMachine,
    /// A port on which the session has started a server.
    Sandbox,
}

/// The proxy's connection to the server.
pub struct Upstream {
    pub stream: Stream,
    pub flow: Arc<Flow>,
    pub place: Place,
}

pub fn denied(host: &Host, reason: &str) -> Failure {
    Failure::Denied(format!("chiton denied the connection to {host}: {reason}"))
}

impl Client {
    /// Asks the gate whether this client may connect to `host`. Returns the call that the
    /// connection belongs to.
    pub async fn admit(&self, host: &Host) -> Result<Option<CallId>, Failure> {
        let origin = self.origin.clone();
        let wanted = host.clone();
        match super::decide(&self.proxy.gate, move |gate, waiting| {
            gate.network.connect(&origin, &wanted, waiting)
        })
        .await
        {
            Ok(call) => Ok(call),
            Err(Refusal::Denied(reason)) => Err(denied(host, &reason)),
            Err(_) => Err(Failure::Unreachable(format!("nothing listens on {host}"))),
        }
    }

    /// Connects to an admitted host without an upstream proxy.
    pub async fn reach_directly(&self, host: &Host) -> Result<(Stream, Place), Failure> {
        let unreachable = |error| Failure::Unreachable(format!("cannot reach {host}: {error}"));
        let gate = &self.proxy.gate;
        let resolve = async || {
            Ok(tokio::net::lookup_host((host.name(), host.port()))
                .await?
                .collect())
        };
        let route = route(
            host,
            &self.proxy.overrides,
            gate.policy.is_provider(host),
            resolve,
        );
        let Route {
            to_try,
            needs_grant,
        } = route.await.map_err(unreachable)?;
        if let Some(internal) = needs_grant {
            self.admit(&internal.into())
                .await
                .map_err(|failure| match failure {
                    Failure::Denied(why) => {
                        Failure::Denied(format!("{why}; {} leads there", host.name()))
                    }
                    other => other,
                })?;
        }
        let to_try: Vec<_> = to_try
            .into_iter()
            .map(|address| gate.network.servers.ports.route(address))
            .collect();
        let stream = connect(&to_try).await.map_err(unreachable)?;
        let place = match Host::from(stream.peer_addr().map_err(unreachable)?) {
            peer if !peer.is_loopback() => Place::OtherMachine,
            peer if gate.network.servers.may_listen_on(peer.port()) => Place::Sandbox,
            _ => Place::ThisMachine,
        };
        Ok((Box::new(stream), place))
    }
}

#[derive(Debug, PartialEq)]
struct Route {
    to_try: Vec<SocketAddr>,
    /// An address inside the user's own network, which the gate must admit as well.
    needs_grant: Option<SocketAddr>,
}

/// An allowed name does not open the user's own network, unless the user named it as the provider.
async fn route(
    host: &Host,
    overrides: &[Override],
    is_provider: bool,
    resolve: impl AsyncFnOnce() -> std::io::Result<Vec<SocketAddr>>,
) -> std::io::Result<Route> {
    let overridden = overrides.iter().find_map(|fixed| fixed.address_of(host));
    let to_try = match (overridden, host.address()) {
        (Some(address), _) => vec![address],
        // `localhost` has this name too, and a server may listen on IPv6 alone.
        (_, Some(ip)) if host.name() == "127.0.0.1" => {
            vec![
                (ip, host.port()).into(),
                (Ipv6Addr::LOCALHOST, host.port()).into(),
            ]
        }
        (_, Some(ip)) => vec![(ip, host.port()).into()],
        (None, None) => {
            let (internal, public): (Vec<_>, Vec<_>) = resolve()
                .await?
                .into_iter()
                .partition(|address| !is_provider && is_internal(address.ip()));
            let needs_grant = internal.first().copied().filter(|_| public.is_empty());
            return Ok(Route {
                to_try: public.into_iter().chain(needs_grant).collect(),
                needs_grant,
            });
        }
    };
    Ok(Route {
        to_try,
        needs_grant: None,
    })
}

pub async fn connect(addresses: &[SocketAddr]) -> std::io::Result<TcpStream> {
    let mut last_error = std::io::Error::other("the name has no address");
    for (index, address) in addresses.iter().enumerate() {
        let time_limit = if index + 1 == addresses.len() {
            CONNECT_TIMEOUT
        } else {
            NEXT_ADDRESS_AFTER
        };
        match tokio::time::timeout(time_limit, TcpStream::connect(address)).await {
            Ok(Ok(stream)) => {
                stream.set_nodelay(true)?;
                return Ok(stream);
            }
            Ok(Err(error)) => last_error = error,
            Err(elapsed) => last_error = elapsed.into(),
        }
    }
    Err(last_error)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_name_that_leads_inside_needs_its_own_grant() {
        let host = Host::new("API.example.test.", 443).unwrap();
        let outside = "203.0.113.7:443".parse().unwrap();
        let judge = async |found: Vec<SocketAddr>, is_provider| {
            route(&host, &[], is_provider, async || Ok(found))
                .await
                .unwrap()
        };
        let internal = [
            "127.0.0.1",
            "0.0.0.0",
            "10.0.0.1",
            "169.254.0.9",
            "[::1]",
            "[fe80::1]",
            "[::ffff:192.168.0.1]",
            "[64:ff9b::a00:1]",
        ];
        for inside in internal.map(|ip| format!("{ip}:443").parse().unwrap()) {
            assert_eq!(
                judge(vec![inside], false).await,
                Route {
                    to_try: vec![inside],
                    needs_grant: Some(inside)
                }
            );
            assert_eq!(
                judge(vec![inside, outside], false).await,
                Route {
                    to_try: vec![outside],
                    needs_grant: None
                }
            );
            assert_eq!(judge(vec![inside], true).await.needs_grant, None);
        }
        let fixed = ["api.example.test=10.0.0.1".parse().unwrap()];
        let fixed = route(&host, &fixed, false, async || panic!("it was looked up"))
            .await
            .unwrap();
        assert_eq!(
            fixed,
            Route {
                to_try: vec!["10.0.0.1:443".parse().unwrap()],
                needs_grant: None
            }
        );
    }
}
