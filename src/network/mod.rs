//! How the sandbox reaches other machines: the proxy, the DNS stub, and the filter in front of the
//! ssh-agent.
//!
//! A connection arrives in `proxy`. Once the gate has admitted its host, `dial` connects there, and
//! `tunnel` looks at the first bytes. It either carries them as they are, or hands them to `relay`,
//! which checks each HTTP request. `forward` then has `swap` put the real credentials in, and sends it
//! over a `link`.

mod authority;
mod aws;
mod body;
mod dial;
mod dns;
mod environment;
mod failure;
mod forward;
mod gpg_agent;
mod key_agents;
mod link;
mod mcp;
mod meter;
mod oauth;
pub mod otlp;
mod outbound;
mod proxy;
mod relay;
mod scrub;
mod socks;
mod ssh_agent;
mod swap;
mod token_endpoints;
mod trust;
mod tunnel;
mod upstream_proxy;
mod usage;
mod vault;
mod vetting;

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};

pub use dial::Override;
pub use environment::Environment;
pub use oauth::refresh;
pub use upstream_proxy::UpstreamProxies;
pub use vault::check_commands;

use crate::calls::Origin;
use crate::error::{Context, Result};
use crate::event::Host;
use crate::gate::{Gate, Refusal};
use crate::sync::Waiting;
use failure::Failure;

/// The time limit for a request's head, a TLS hello, and each other step of setting a connection
/// up.
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// The pause after `accept` fails, as when descriptors run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_CONNECTIONS: usize = 1024;

trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}
type Stream = Box<dyn Duplex>;
type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What all of a session's connections share.
struct Proxy {
    gate: Arc<Gate>,
    overrides: Vec<Override>,
    upstream_proxies: UpstreamProxies,
    trust: trust::Trust,
    authority: authority::Authority,
    vault: vault::Vault,
    /// Set if the back end cannot tell which connections come from the sandbox. Clients must then
    /// give it.
    password: Option<String>,
    mcp_servers: mcp::Servers,
}

impl Proxy {
    fn outbound(&self) -> outbound::Outbound<'_> {
        outbound::Outbound {
            overrides: &self.overrides,
            upstream_proxies: &self.upstream_proxies,
            trust: &self.trust,
        }
    }
}

/// One connection from the sandbox.
struct Client {
    proxy: Arc<Proxy>,
    origin: Origin,
    /// Counts toward `MAX_CONNECTIONS` until the connection and any tunnel in it have ended.
    _slot: tokio::sync::OwnedSemaphorePermit,
}

/// Runs a decision of the gate on a thread that may block while the user is asked. Dropping the
/// future withdraws the ask.
async fn decide<T: Send + 'static>(
    gate: &Arc<Gate>,
    decision: impl FnOnce(&Gate, Waiting) -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    let alive = Arc::new(());
    let gate = gate.clone();
    let asker = Arc::downgrade(&alive);
    let decided =
        tokio::task::spawn_blocking(move || decision(&gate, &|| asker.strong_count() > 0));
    decided.await.unwrap_or(Err(Refusal::Missing))
}

pub struct Network {
    pub proxy: SocketAddr,
    pub upstream_proxies: Vec<Host>,
    pub ssh_agent: Option<PathBuf>,
    pub gpg_agent: Option<PathBuf>,
    gate: Arc<Gate>,
    runtime: tokio::runtime::Handle,
}

fn listen() -> std::io::Result<tokio::net::TcpListener> {
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    socket.listen(2 * MAX_CONNECTIONS as u32)
}

impl Network {
    /// Starts the proxy. Adds the variables that lead programs to it to `env`, and their files to
    /// `temp`.
    pub fn start(
        gate: Arc<Gate>,
        overrides: Vec<Override>,
        upstream_proxies: UpstreamProxies,
        temp: &Path,
        env: &mut Environment,
    ) -> Result<Self> {
        const STEP: &str = "cannot start the proxy";
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        // Each connection whose ask waits holds a thread.
        let runtime = runtime
            .max_blocking_threads(MAX_CONNECTIONS + 64)
            .enable_all()
            .build()
            .context(STEP)?;
        let _inside = runtime.enter();
        let listener = listen().context(STEP)?;
        let network = Self {
            proxy: listener.local_addr().context(STEP)?,
            upstream_proxies: upstream_proxies.hosts(),
            ssh_agent: ssh_agent::start(&gate, temp)?,
            gpg_agent: gpg_agent::start(&gate, temp)?,
            gate: gate.clone(),
            runtime: runtime.handle().clone(),
        };
        let vault = vault::Vault::open(&gate)?;
        let trust = trust::Trust::default();
        let authority = authority::Authority::default();
        let password = (!gate.policy.capabilities.intercepts())
            .then(|| crate::sync::random::<16>().map(hex::encode))
            .transpose()
            .context(STEP)?;
        let proxy = Arc::new(Proxy {
            mcp_servers: mcp::Servers::new(&gate),
            gate,
            overrides,
            upstream_proxies,
            trust,
            authority,
            vault,
            password,
        });
        environment::prepare(&network, &proxy, temp, env)?;
        std::thread::spawn(move || runtime.block_on(proxy::accept(listener, proxy)));
        Ok(network)
    }

    /// Answers the DNS queries on this socket until its other end is closed. `route` takes the other datagrams.
    pub fn serve_datagrams(&self, socket: OwnedFd, route: impl Fn(&[u8]) -> bool + Send + 'static) {
        let gate = self.gate.clone();
        self.runtime
            .spawn(async move { dns::serve(socket, &gate.network.names, route).await });
    }
}
