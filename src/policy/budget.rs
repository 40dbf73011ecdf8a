//! How much a session may use before it is paused.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::bytes::Bytes;

/// The one budget that holds with no setting.
pub const USUAL_PROCESSES: u32 = 2048;

/// Where a budget is set twice, the smaller holds.
#[derive(Debug, Default, Clone, Copy, Deserialize, JsonSchema, clap::Args)]
#[serde(default, deny_unknown_fields)]
pub struct Budget {
    /// Pause and ask after this long, as in 30m
    #[arg(long = "max-time", value_name = "TIME")]
    pub time: Option<Span>,
    /// Pause and ask when more processes than this run at once [default: 2048]
    #[arg(long = "max-processes", value_name = "N", value_parser = at_least_one::<std::num::NonZeroU32>)]
    pub processes: Option<std::num::NonZeroU32>,
    /// Pause and ask when files have grown by this much, as in 5GB
    #[arg(long = "max-written", value_name = "SIZE")]
    pub written: Option<Bytes>,
    /// Pause and ask before more than this is sent to other hosts than the model's
    #[arg(long = "max-sent", value_name = "SIZE")]
    pub sent: Option<Bytes>,
    /// Pause and ask when the model has read and written more tokens than this
    #[arg(long = "max-tokens", value_name = "N", value_parser = at_least_one::<std::num::NonZeroU64>)]
    pub tokens: Option<std::num::NonZeroU64>,
}

fn at_least_one<T: std::str::FromStr>(text: &str) -> Result<T, &'static str> {
    text.parse().or(Err("write a whole number, 1 or more"))
}

impl Budget {
    pub fn within(self, other: Self) -> Self {
        fn least<T: Ord>(a: Option<T>, b: Option<T>) -> Option<T> {
            a.into_iter().chain(b).min()
        }
        Self {
            time: least(self.time, other.time),
            processes: least(self.processes, other.processes),
            written: least(self.written, other.written),
            sent: least(self.sent, other.sent),
            tokens: least(self.tokens, other.tokens),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Span(pub Duration);

impl std::str::FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let span = text
            .parse::<jiff::SignedDuration>()
            .ok()
            .filter(jiff::SignedDuration::is_positive);
        span.map(|span| Self(span.unsigned_abs())).ok_or(format!(
            "`{text}` is no length of time; write one such as \"30m\" or \"2h\""
        ))
    }
}

impl TryFrom<String> for Span {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
