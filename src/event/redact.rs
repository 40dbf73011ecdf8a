//! Takes the secrets out of the URLs in an event, before it is stored.

use std::borrow::Cow;

use super::{Access, Body, Decision, Grant, Start};

const SECRET_NAMES: [&str; 7] = ["token", "key", "secret", "pass", "sig", "auth", "code"];

/// In each URL of `text`, drops the user and password, and masks query values whose names suggest a secret.
pub fn redact(text: &str) -> String {
    let (mut redacted, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("://") {
        let end = after.find(|c: char| c.is_whitespace() || "'\"`".contains(c)).unwrap_or(after.len());
        redacted += &format!("{before}://{}", redact_url(&after[..end]));
        rest = &after[end..];
    }
    redacted + rest
}

fn redact_url(after_scheme: &str) -> String {
    let authority = after_scheme.split(['/', '?']).next().unwrap_or_default();
    let url = &after_scheme[authority.rfind('@').map_or(0, |at| at + 1)..];
    let Some((base, query)) = url.split_once('?') else { return url.into() };
    let mask = |pair: &str| match pair.split_once('=') {
        Some((name, value)) if SECRET_NAMES.iter().any(|secret| name.to_lowercase().contains(secret)) => {
            // In a command line, what follows the URL must stay on the record.
            let after = value.find([';', '|', '<', '>', '(', ')', '$']).map_or("", |end| &value[end..]);
            format!("{name}=REDACTED{after}")
        }
        _ => pair.into(),
    };
    format!("{base}?{}", query.split('&').map(mask).collect::<Vec<_>>().join("&"))
}

impl Body {
    pub fn redacted(&self) -> Cow<'_, Self> {
        if matches!(self, Self::Read { .. } | Self::Write(_) | Self::Undo(_) | Self::Redo(_)) {
            return Cow::Borrowed(self);
        }
        let mut body = self.clone();
        if let Self::Call {
            access: Some(Access::Command { command } | Access::Other { what: command }),
            ..
        } = &mut body
        {
            *command = redact(command);
        }
        let texts: &mut [String] = match &mut body {
            Self::Start(Start { argv, .. }) | Self::Exec { argv, .. } => argv,
            Self::Call { summary: text, .. }
            | Self::Ask { summary: text, .. }
            | Self::Request { url: text, .. }
            | Self::Turn { prompt: text }
            | Self::Decision(Decision { access: Some(Access::Other { what: text }), .. })
            | Self::Grant(Grant { rule: text, .. })
            | Self::Decision(Decision { access: Some(Access::Command { command: text }), .. }) => {
                std::slice::from_mut(text)
            }
            _ => &mut [],
        };
        texts.iter_mut().for_each(|text| *text = redact(text));
        Cow::Owned(body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_lose_their_secrets_and_commands_nothing_else() {
        assert_eq!(redact("http://u:pw@h/a@b?q=1&Api_Key=s"), "http://h/a@b?q=1&Api_Key=REDACTED");
        assert_eq!(
            redact("curl 'http://h?token=s' http://h?key=s;rm x"),
            "curl 'http://h?token=REDACTED' http://h?key=REDACTED;rm x"
        );
    }
}
