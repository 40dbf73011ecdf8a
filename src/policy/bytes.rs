//! A size, as users write it.

use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Bytes(pub u64);

impl std::str::FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.to_owned().try_into()
    }
}

impl TryFrom<String> for Bytes {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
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
