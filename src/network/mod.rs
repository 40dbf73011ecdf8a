//! The proxy, which is the sandbox's one way to other machines.

mod dial;
mod meter;
mod proxy;

pub use dial::Override;
pub use proxy::start_proxy;

/// The variables by which programs find the proxy.
pub fn proxy_environment(proxy: std::net::SocketAddr) -> impl Iterator<Item = (&'static str, String)> {
    let names = ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"];
    names
        .map(|name| (name, format!("http://{proxy}")))
        .into_iter()
        .chain([("NODE_USE_ENV_PROXY", "1".into())])
}
