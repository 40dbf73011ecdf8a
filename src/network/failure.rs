//! Why the proxy did not carry a connection or a request.

use hyper::StatusCode;

use super::MAX_CONNECTIONS;

#[derive(Debug, Clone)]
pub enum Failure {
    Malformed(String),
    Denied(String),
    Unreachable(String),
    /// The proxy has `MAX_CONNECTIONS` open.
    Busy,
}

impl Failure {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Malformed(_) => StatusCode::BAD_REQUEST,
            Self::Denied(_) => StatusCode::FORBIDDEN,
            Self::Unreachable(_) => StatusCode::BAD_GATEWAY,
            Self::Busy => StatusCode::SERVICE_UNAVAILABLE,
        }
    }

    pub fn reason(&self) -> String {
        match self {
            Self::Malformed(reason) | Self::Denied(reason) | Self::Unreachable(reason) => {
                reason.clone()
            }
            Self::Busy => format!("chiton carries at most {MAX_CONNECTIONS} connections at once"),
        }
    }
}
