//! Takes the secrets out of an event before it is stored, and out of other text.

use serde_json::Value;

use super::{Body, secrets};

const SECRET_NAMES: [&str; 7] = ["token", "key", "secret", "pass", "sig", "auth", "code"];

/// Replaces known secrets and tokens. In each URL, drops the user and password, and masks query values
/// whose names suggest a secret.
pub fn redact(text: &str) -> String {
    let text = secrets::replace(text, "REDACTED");
    let mut redacted = String::new();
    let mut rest = &*text;
    while let Some((before, after)) = rest.split_once("://") {
        let end = after
            .find(|c: char| c.is_whitespace() || "'\"`".contains(c))
            .unwrap_or(after.len());
        redacted += &format!("{before}://{}", redact_url(&after[..end]));
        rest = &after[end..];
    }
    redacted + rest
}

fn redact_url(after_scheme: &str) -> String {
    let authority = after_scheme.split(['/', '?']).next().unwrap_or_default();
    let url = &after_scheme[authority.rfind('@').map_or(0, |at| at + 1)..];
    let Some((base, query)) = url.split_once('?') else {
        return url.into();
    };
    let mask = |pair: &str| match pair.split_once('=') {
        Some((name, value))
            if SECRET_NAMES
                .iter()
                .any(|secret| name.to_lowercase().contains(secret)) =>
        {
            // In a command line, what follows the URL must stay on the record.
            let after = value
                .find([';', '|', '<', '>', '(', ')', '$'])
                .map_or("", |end| &value[end..]);
            format!("{name}=REDACTED{after}")
        }
        _ => pair.into(),
    };
    format!(
        "{base}?{}",
        query.split('&').map(mask).collect::<Vec<_>>().join("&")
    )
}

impl Body {
    pub fn to_redacted_json(&self) -> serde_json::Result<String> {
        if matches!(
            self,
            Self::Read { .. }
                | Self::Write(_)
                | Self::Undo(_)
                | Self::Redo(_)
                | Self::Uncertain { .. }
                // It was redacted before it was signed.
                | Self::Signature(_)
        ) {
            return serde_json::to_string(self);
        }
        let mut value = serde_json::to_value(self)?;
        let is_foreign = matches!(self, Self::McpCall { .. } | Self::McpResult { .. });
        redact_strings(&mut value, if is_foreign { &[] } else { &EXACT });
        serde_json::to_string(&value)
    }
}

/// What chiton looks things up by.
const EXACT: [&str; 8] = [
    "signers",
    "kind",
    "type",
    "id",
    "path",
    "workspace",
    "host",
    "fingerprint",
];

/// As JSON, with no secret in it.
pub fn redacted(value: &impl serde::Serialize) -> serde_json::Result<Value> {
    let mut value = serde_json::to_value(value)?;
    redact_strings(&mut value, &EXACT);
    Ok(value)
}

fn redact_strings(value: &mut Value, exact: &[&str]) {
    match value {
        Value::String(text) => *text = redact(text),
        Value::Array(items) => {
            for item in items {
                redact_strings(item, exact);
            }
        }
        Value::Object(fields) => {
            let texts = fields
                .iter_mut()
                .filter(|(name, _)| !exact.contains(&name.as_str()));
            for (_, value) in texts {
                redact_strings(value, exact);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_lose_their_secrets_and_commands_nothing_else() {
        assert_eq!(
            redact("http://u:pw@h/a@b?q=1&Api_Key=s"),
            "http://h/a@b?q=1&Api_Key=REDACTED"
        );
        assert_eq!(
            redact("curl 'http://h?token=s' http://h?key=s;rm x"),
            "curl 'http://h?token=REDACTED' http://h?key=REDACTED;rm x"
        );
        assert_eq!(
            redact("http://u:p<w@h/?q=<1&token=s"),
            "http://h/?q=<1&token=REDACTED"
        );
    }
}
