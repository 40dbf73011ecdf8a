//! A size, as users write it.

use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(try_from = "toml::Value")]
#[schemars(with = "String")]
pub struct Bytes(pub u64);

impl std::str::FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let power = ["b", "kb", "mb", "gb", "tb"]
            .iter()
            .position(|known| *known == unit.to_lowercase().replace('i', ""));
        let base: f64 = if unit.contains('i') { 1024.0 } else { 1000.0 };
        let size = number
            .trim()
            .parse::<f64>()
            .ok()
            .filter(|number| *number >= 0.0)
            .zip(power);
        size.map(|(number, power)| Self((number * base.powi(power as i32)) as u64))
            .ok_or(format!(
                "`{text}` is no size; write one such as \"500 MB\" or \"10 GiB\""
            ))
    }
}

impl TryFrom<toml::Value> for Bytes {
    type Error = String;

    /// A bare number gets the same advice as text with no unit.
    fn try_from(value: toml::Value) -> Result<Self, String> {
        match value {
            toml::Value::String(text) => text.parse(),
            other => other.to_string().parse(),
        }
    }
}
