//! The things that can be asked for, granted and refused.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::FilePath;
use super::text::{quote, short_path};

/// A network destination in its one normal form.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Host {
    #[serde(rename = "host")]
    name: String,
    port: u16,
}

impl Host {
    const MAX_NAME: usize = 253;

    /// Lower-cases, and drops brackets and a trailing dot. `localhost` and `::1` become `127.0.0.1`.
    pub fn new(name: &str, port: u16) -> Option<Self> {
        let bare = name
            .strip_prefix('[')
            .and_then(|name| name.strip_suffix(']'))
            .unwrap_or(name);
        if let Ok(ip) = bare.parse::<IpAddr>() {
            return Some(SocketAddr::new(ip, port).into());
        }
        let name = name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase();
        let is_label = |label: &str| {
            !label.is_empty()
                && label
                    .bytes()
                    .all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
        };
        // Resolvers read `2130706433` and `0x7f.1` as addresses.
        let last = name.rsplit('.').next()?;
        let numeric = last.starts_with("0x") || last.bytes().all(|b| b.is_ascii_digit());
        if name == "localhost" {
            return Self::new("127.0.0.1", port);
        }
        (name.len() <= Self::MAX_NAME && name.split('.').all(is_label) && !numeric)
            .then_some(Self { name, port })
    }

    pub fn of_url(url: &str) -> Option<Self> {
        let (scheme, rest) = url.split_once("://")?;
        let default_port = match scheme.to_ascii_lowercase().as_str() {
            "http" | "ws" => 80,
            "https" | "wss" => 443,
            _ => return None,
        };
        let authority = rest.split(['/', '?', '#']).next()?.rsplit('@').next()?;
        let (name, port) = Self::split_port(authority)?;
        Self::new(name, port.unwrap_or(default_port))
    }

    /// Splits `NAME[:PORT]`. None if the port is not a number.
    pub fn split_port(text: &str) -> Option<(&str, Option<u16>)> {
        match text.rsplit_once(':') {
            Some((name, port)) if !name.contains(':') || name.ends_with(']') => {
                Some((name, Some(port.parse().ok()?)))
            }
            _ => Some((text, None)),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.name.parse().ok()
    }

    pub fn is_loopback(&self) -> bool {
        self.address().is_some_and(|ip| ip.is_loopback())
    }
}

impl From<SocketAddr> for Host {
    fn from(address: SocketAddr) -> Self {
        let ip = address.ip().to_canonical();
        let this_machine = ip.is_unspecified() || ip == std::net::Ipv6Addr::LOCALHOST;
        Self {
            name: if this_machine {
                "127.0.0.1".into()
            } else {
                ip.to_string()
            },
            port: address.port(),
        }
    }
}

/// A TCP port of one of the session's servers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Port {
    /// As the session's processes know it.
    pub inside: u16,
    /// Where a browser finds it. It is another if that one was taken.
    pub outside: u16,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.inside != self.outside {
            write!(f, ":{} at ", self.inside)?;
        }
        write!(f, "localhost:{}", self.outside)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.name.contains(':') {
            write!(f, "[{}]:{}", self.name, self.port)
        } else {
            write!(f, "{}:{}", self.name, self.port)
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HttpRequest {
    pub method: String,
    #[serde(flatten)]
    pub host: Host,
    /// The path as it was sent, with no query.
    pub target: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum KeyUse {
    Sign,
    Login,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Access {
    Read {
        path: FilePath,
    },
    Write {
        path: FilePath,
    },
    Connect(Host),
    Request(HttpRequest),
    SshKey {
        fingerprint: String,
        purpose: KeyUse,
    },
    GpgKey {
        fingerprint: String,
    },
    /// A unix socket. An abstract one starts with `@`.
    Socket {
        path: FilePath,
    },
    Command {
        command: String,
    },
    Tool {
        name: String,
    },
    /// Something that no grant can open, such as UDP.
    Other {
        what: String,
    },
}

impl Access {
    pub fn read(path: &Path) -> Self {
        Self::Read { path: path.into() }
    }

    pub fn write(path: &Path) -> Self {
        Self::Write { path: path.into() }
    }

    /// Whether allowing this allows `wanted`. A folder stands for what is in it too.
    pub fn covers(&self, wanted: &Self) -> bool {
        match (self, wanted) {
            (Self::Read { path: held } | Self::Write { path: held }, Self::Read { path }) => {
                path.starts_with(&held.0)
            }
            (Self::Write { path: held }, Self::Write { path }) => {
                path.starts_with(&held.0) || is_draft_of(path, held)
            }
            _ => self == wanted,
        }
    }

    pub fn path(&self) -> Option<&Path> {
        if let Self::Read { path } | Self::Write { path } = self {
            Some(path)
        } else {
            None
        }
    }

    /// The same use of another path.
    pub fn at(&self, path: &Path) -> Self {
        if let Self::Read { .. } = self {
            Self::read(path)
        } else {
            Self::write(path)
        }
    }

    /// A phrase such as "write src/main.rs".
    pub fn describe(&self, workspace: &Path) -> String {
        match self {
            Self::Read { path } => format!("read {}", short_path(path, workspace)),
            Self::Write { path } => format!("write {}", short_path(path, workspace)),
            Self::Connect(host) => format!("connect to {host}"),
            Self::Request(HttpRequest {
                method,
                host,
                target,
            }) => {
                format!("send {method} {target} to {host}")
            }
            Self::SshKey {
                fingerprint,
                purpose: KeyUse::Sign,
            } => {
                format!("sign with the ssh key {fingerprint}")
            }
            Self::SshKey {
                fingerprint,
                purpose: KeyUse::Login,
            } => {
                format!("log in with the ssh key {fingerprint}")
            }
            Self::GpgKey { fingerprint } => format!("sign with the gpg key {fingerprint}"),
            Self::Socket { path } => {
                format!("connect to the socket {}", short_path(path, workspace))
            }
            Self::Command { command } => format!("run {command}"),
            Self::Tool { name } => format!("use {name}"),
            Self::Other { what } => what.clone(),
        }
    }

    /// The flag of `run` and `grant` that allows this.
    pub fn flag(&self) -> Option<String> {
        match self {
            Self::Read { path } => Some(format!("--read {}", quote(&path.to_string_lossy()))),
            Self::Write { path } => Some(format!("--write {}", quote(&path.to_string_lossy()))),
            Self::Connect(host) => Some(format!("--allow-host {host}")),
            _ => None,
        }
    }
}

/// A file that is written in full and then renamed to `target`, as `NAME.tmp.123` is.
fn is_draft_of(path: &Path, target: &Path) -> bool {
    let [name, target_name] =
        [path, target].map(|path| path.file_name().unwrap_or_default().to_string_lossy());
    let suffix = name
        .strip_prefix(&*target_name)
        .or_else(|| name.strip_prefix('.')?.strip_prefix(&*target_name));
    path.parent() == target.parent()
        && suffix.is_some_and(|suffix| {
            suffix.starts_with(".tmp")
                || suffix.starts_with('.') && suffix.ends_with(".tmp")
                || suffix == ".lock"
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_have_one_form() {
        let of = |url| Host::of_url(url).map(|host| host.to_string());
        assert_eq!(
            of("https://API.Example.test./x").as_deref(),
            Some("api.example.test:443")
        );
        assert_eq!(
            of("http://good.test@other.test:81/").as_deref(),
            Some("other.test:81")
        );
        for local in [
            "http://localhost:8",
            "http://[::1]:8",
            "http://0.0.0.0:8",
            "http://[::ffff:127.0.0.1]:8",
        ] {
            assert_eq!(of(local).as_deref(), Some("127.0.0.1:8"), "{local}");
        }
        for bad in [
            "http://a\0.test",
            "http://2130706433/",
            "http://0x7f.1",
            "http://a..b",
            "http://a:x",
            "ftp://a",
        ] {
            assert_eq!(of(bad), None, "{bad}");
        }
    }
}
