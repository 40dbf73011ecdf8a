//! Opens a connection for the agent. A name is looked up only after the gate has allowed it.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;

use crate::event::{CallId, Host};
use crate::gate::{Gate, Origin, Refusal};
use crate::policy::hosts::is_internal;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

/// `--resolve NAME=ADDRESS`, where the address may have a port.
#[derive(Debug, Clone)]
pub struct Override {
    name: String,
    address: IpAddr,
    port: Option<u16>,
}

impl FromStr for Override {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (name, address) = text.split_once('=')?;
            let (address, port) = Host::split_port(address)?;
            let address = address.trim_matches(['[', ']']).parse().ok()?;
            Some(Self { name: Host::new(name, 0)?.name().into(), address, port })
        };
        parse().ok_or("write NAME=ADDRESS, as in api.example.test=127.0.0.1")
    }
}

pub enum Failure {
    Denied(String),
    Unreachable(String),
}

pub struct Dialer {
    pub gate: Arc<Gate>,
    pub overrides: Vec<Override>,
}

impl Dialer {
    /// Dropping the future withdraws its ask.
    async fn admit(&self, origin: &Origin, host: &Host) -> Result<Option<CallId>, Failure> {
        let alive = Arc::new(());
        let (gate, origin, wanted, client) =
            (self.gate.clone(), origin.clone(), host.clone(), Arc::downgrade(&alive));
        let decide = move || gate.connect(&origin, &wanted, &|| client.strong_count() > 0);
        match tokio::task::spawn_blocking(decide).await {
            Ok(Ok(call)) => Ok(call),
            Ok(Err(Refusal::Denied(reason))) => {
                Err(Failure::Denied(format!("chiton denied the connection to {host}: {reason}")))
            }
            _ => Err(Failure::Unreachable(format!("nothing listens on {host}"))),
        }
    }

    pub async fn dial(&self, origin: &Origin, host: &Host) -> Result<(TcpStream, Option<CallId>), Failure> {
        let call = self.admit(origin, host).await?;
        let unreachable =
            |error: std::io::Error| Failure::Unreachable(format!("cannot reach {host}: {error}"));
        let fixed = self.overrides.iter().find(|fixed| fixed.name == host.name());
        let addresses: Vec<SocketAddr> = match (fixed, host.address()) {
            (Some(fixed), _) => vec![(fixed.address, fixed.port.unwrap_or(host.port())).into()],
            (_, Some(ip)) if host.name() == "127.0.0.1" => {
                vec![(ip, host.port()).into(), (Ipv6Addr::LOCALHOST, host.port()).into()]
            }
            (_, Some(ip)) => vec![(ip, host.port()).into()],
            (None, None) => {
                let found = tokio::net::lookup_host((host.name(), host.port())).await.map_err(unreachable)?;
                let addresses = choose(found.collect(), self.gate.policy.is_provider(host));
                if let Some(internal) = addresses.needs_grant {
                    self.admit(origin, &internal.into()).await?;
                }
                addresses.to_try
            }
        };
        connect(&addresses).await.map(|stream| (stream, call)).map_err(unreachable)
    }
}

#[derive(Debug, PartialEq)]
struct Addresses {
    to_try: Vec<SocketAddr>,
    needs_grant: Option<SocketAddr>,
}

/// An allowed name does not open the user's own network, unless the user named it as the provider.
fn choose(found: Vec<SocketAddr>, is_provider: bool) -> Addresses {
    let (internal, public): (Vec<_>, Vec<_>) =
        found.into_iter().partition(|address| !is_provider && is_internal(address.ip()));
    let needs_grant = internal.first().copied().filter(|_| public.is_empty());
    Addresses { to_try: public.into_iter().chain(needs_grant).collect(), needs_grant }
}

pub async fn connect(addresses: &[SocketAddr]) -> std::io::Result<TcpStream> {
    let mut last = std::io::Error::other("the name has no address");
    for address in addresses {
        match tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await {
            Ok(Ok(stream)) => return stream.set_nodelay(true).map(|()| stream),
            Ok(Err(error)) => last = error,
            Err(elapsed) => last = elapsed.into(),
        }
    }
    Err(last)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_leads_inside_needs_its_own_grant() {
        let [inside, outside] = ["10.0.0.1:443", "203.0.113.7:443"].map(|address| address.parse().unwrap());
        assert_eq!(
            choose(vec![inside, outside], false),
            Addresses { to_try: vec![outside], needs_grant: None }
        );
        assert_eq!(
            choose(vec![inside], false),
            Addresses { to_try: vec![inside], needs_grant: Some(inside) }
        );
        assert_eq!(choose(vec![inside], true), Addresses { to_try: vec![inside], needs_grant: None });
    }
}
