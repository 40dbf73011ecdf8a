//! The user's registry settings, as the agent gets them: with no token, password or proxy.

use crate::event::redact;

const LEFT_OUT: [&str; 6] = ["token", "auth", "password", "passwd", "secret", "proxy"];

/// For INI, TOML and YAML. A line that only refers to one of `stand_ins`, as `${NAME}`, stays.
pub fn without_tokens(settings: &str, stand_ins: &[String]) -> String {
    let mut kept = String::new();
    let mut dropped_at = None;
    for line in settings.lines() {
        let text = line.trim();
        let indent = line.len() - line.trim_start().len();
        // A value can go on over the lines that are indented below it.
        if dropped_at.is_some_and(|depth| indent > depth) || text.starts_with(['#', ';']) {
            continue;
        }
        let is_reference = stand_ins.iter().any(|name| {
            let key = text
                .trim_end_matches(['"', '\''])
                .strip_suffix(&format!("${{{name}}}"));
            key.is_some_and(|key| key.trim_end_matches(['"', '\'', ' ']).ends_with(['=', ':']))
        });
        let line = if is_reference {
            line.into()
        } else {
            redact(line)
        };
        dropped_at = (!is_reference && sets_a_secret(&line.to_lowercase())).then_some(indent);
        if dropped_at.is_none() {
            kept += &line;
            kept.push('\n');
        }
    }
    kept
}

fn sets_a_secret(line: &str) -> bool {
    let mut after_words = LEFT_OUT
        .iter()
        .flat_map(|word| line.match_indices(word))
        .map(|(at, _)| &line[at..]);
    after_words.any(|rest| {
        let after = rest.trim_start_matches(|c: char| c.is_alphanumeric() || "-_".contains(c));
        let value = after.trim_start_matches(['"', '\'']);
        let is_port = value
            .strip_prefix(':')
            .is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
        value.starts_with([' ', '\t', '=', ':']) && !is_port
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn registries_stay_and_their_secrets_go() {
        let settings = "registry=https://me:hunter2@auth.example.test/npm/\n\
            //auth.example.test/:_authToken=hunter2\n# old: hunter2\n_password = hunter2\n\
            //other.test/:_authToken=${NPM_TOKEN}\n//third.test/:_authToken=${UNKNOWN}\n\
            [registries.own]\nindex = \"sparse+http://proxy:8081/\"\ntoken = \"hunter2\"\n\
            npmAuthToken:\n  hunter2\nhttps-proxy=http://gateway.test:3128\n\"_auth\" \"hunter2\"\n";
        assert_eq!(
            without_tokens(settings, &["NPM_TOKEN".into()]),
            "registry=https://auth.example.test/npm/\n//other.test/:_authToken=${NPM_TOKEN}\n\
            [registries.own]\nindex = \"sparse+http://proxy:8081/\"\n"
        );
    }
}
