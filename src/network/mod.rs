//! The sandbox's ways to other machines: the proxy, the DNS stub and the filter before the ssh-agent.

mod authority;
mod body;
mod company;
mod dial;
mod dns;
mod environment;
mod guard;
mod link;
mod meter;
pub mod otlp;
mod proxy;
mod relay;
mod scrub;
mod socks;
mod ssh_agent;
mod swap;
mod trust;
mod tunnel;
mod vault;

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};

pub use company::Company;
pub use dial::Override;
pub use environment::Environment;
pub use vault::check_commands;

use crate::error::{Context, Result};
use crate::event::Host;
use crate::gate::{Gate, Origin, Refusal, Waiting};

/// For a request's head, a TLS hello, and each other step of setting a connection up.
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// The pause after `accept` fails, as when descriptors run out.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_CONNECTIONS: usize = 1024;

trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}
type Stream = Box<dyn Duplex>;

#[derive(Debug, Clone)]
enum Failure {
    Malformed(String),
    Denied(String),
    Unreachable(String),
    Busy,
}

struct Proxy {
    gate: Arc<Gate>,
    overrides: Vec<Override>,
    company: Company,
    trust: trust::Trust,
    authority: authority::Authority,
    vault: vault::Vault,
    /// Where no supervisor announces the sandbox's connections, the password that they must give.
    password: Option<String>,
}

/// One connection from the sandbox.
struct Client {
    proxy: Arc<Proxy>,
    origin: Origin,
    /// Its place among `MAX_CONNECTIONS`, which its tunnel keeps.
    _slot: tokio::sync::OwnedSemaphorePermit,
}

/// Has the gate decide on a thread that may wait. Dropping the future withdraws its ask.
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
    pub company_proxies: Vec<Host>,
    pub ssh_agent: Option<PathBuf>,
    gate: Arc<Gate>,
    runtime: tokio::runtime::Handle,
}

impl Network {
    /// Adds to `env` what programs need to find these ways, and to `temp` the files for that.
    pub fn start(
        gate: Arc<Gate>,
        overrides: Vec<Override>,
        company: Company,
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
        let socket = tokio::net::TcpSocket::new_v4().context(STEP)?;
        let bound = socket.bind((Ipv4Addr::LOCALHOST, 0).into());
        let listener = bound
            .and_then(|()| socket.listen(2 * MAX_CONNECTIONS as u32))
            .context(STEP)?;
        let network = Self {
            proxy: listener.local_addr().context(STEP)?,
            company_proxies: company.hosts(),
            ssh_agent: ssh_agent::start(&gate, temp)?,
            gate: gate.clone(),
            runtime: runtime.handle().clone(),
        };
        let vault = vault::Vault::open(&gate)?;
        let trust = trust::Trust::default();
        let authority = authority::Authority::default();
        let password = gate
            .policy
            .backend
            .is_fixed()
            .then(|| crate::sync::random::<16>().map(hex::encode))
            .transpose()
            .context(STEP)?;
        let proxy = Arc::new(Proxy {
            gate,
            overrides,
            company,
            trust,
            authority,
            vault,
            password,
        });
        environment::prepare(&network, &proxy, temp, env)?;
        std::thread::spawn(move || runtime.block_on(proxy::accept(listener, proxy)));
        Ok(network)
    }

    /// Answers the queries on this socket. The result lives until the other end is closed.
    pub fn serve_dns(&self, socket: OwnedFd) -> Weak<()> {
        let serving = Arc::new(());
        let gate = self.gate.clone();
        let sign = Arc::downgrade(&serving);
        self.runtime
            .spawn(async move { (dns::serve(socket, &gate.names).await, serving) });
        sign
    }
}
