//! The user's registry settings, as the agent gets them: with no token, password or proxy.

use std::ops::Range;
use std::path::Path;

use super::plain::{has_secret_word, looks_random};
use crate::event::redact;

const LEFT_OUT: [&str; 7] = [
    "token",
    "auth",
    "password",
    "passwd",
    "passphrase",
    "secret",
    "proxy",
];

pub fn copy_of(path: &Path, settings: &str, stand_ins: &[String]) -> String {
    let kind = path.extension().unwrap_or_default().to_ascii_lowercase();
    let is_xml = settings
        .trim_start_matches('\u{feff}')
        .trim_start()
        .starts_with('<');
    if settings.contains('\0') {
        "chiton cannot take the tokens out of this file; save it as UTF-8\n".into()
    } else if kind == "xml" || is_xml {
        xml_without_tokens(settings)
    } else {
        without_tokens(settings, stand_ins)
    }
}

/// Leaves out comments, and each element that is named like a secret or a proxy. A file that does not
/// parse is replaced by a message that says where.
fn xml_without_tokens(settings: &str) -> String {
    let document = match roxmltree::Document::parse(settings) {
        Ok(document) => document,
        Err(error) => {
            return format!(
                "chiton cannot take the tokens out of this file; mend its XML at {}\n",
                error.pos()
            );
        }
    };
    let is_secret = |name: &str| {
        let lower = name.to_lowercase();
        has_secret_word(name) || lower.contains("prox") || lower.contains("httpheaders")
    };
    let is_left_out = |node: &roxmltree::Node| {
        let is_value = node.children().all(|child| child.is_text());
        node.is_comment()
            || is_secret(node.tag_name().name())
            || node.attribute("key").is_some_and(is_secret)
            || is_value && node.is_element() && node.text().is_some_and(is_bare_token)
    };
    let left_out = document.descendants().filter(is_left_out);
    let mut kept = String::new();
    let mut done = 0;
    for Range { start, end } in left_out.map(|node| node.range()) {
        if start >= done {
            kept += &settings[done..start];
            done = end;
        }
    }
    // A URL also ends at a tag, and another may follow with no space between them.
    let whole = redact(&(kept + &settings[done..]));
    whole.split_inclusive('<').map(redact).collect()
}

fn is_bare_token(value: &str) -> bool {
    let value = value.trim().trim_matches(['"', '\'']);
    !value.starts_with(['/', '~']) && !value.contains([':', ' ']) && looks_random(value)
}

/// For INI, TOML and YAML. A line that only refers to one of `stand_ins`, as `${NAME}`, stays.
pub fn without_tokens(settings: &str, stand_ins: &[String]) -> String {
    let mut kept = String::new();
    let mut dropped_at = None;
    let mut goes_on = false;
    for line in settings.lines() {
        let text = line.trim();
        let indent = line.len() - line.trim_start().len();
        // A value can go on after a backslash, or over the lines that are indented below it.
        let is_continued = std::mem::replace(&mut goes_on, text.ends_with('\\'));
        if dropped_at.is_some_and(|depth| is_continued || indent > depth)
            || text.starts_with(['#', ';'])
        {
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
        dropped_at = (!is_reference && sets_a_secret(&line)).then_some(indent);
        if dropped_at.is_none() {
            kept += &line;
            kept.push('\n');
        }
    }
    kept
}

fn sets_a_secret(line: &str) -> bool {
    if let Some((key, value)) = line.split_once('=')
        && !key.trim().contains([' ', '/'])
        && (has_secret_word(key) || is_bare_token(value))
    {
        return true;
    }
    let line = line.to_lowercase();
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
    fn properties_lose_keys_of_any_spelling() {
        let settings = "org.gradle.jvmargs=-Xmx2g\r\nmapsApiKey=hunter2\r\nsigning.password=hun\\\r\nter2\r\n\
            sentry=9f8e7d6c5b4a39281706f5e4d3c2b1a0\r\nmirror=https://repo.example.test\r\n";
        assert_eq!(
            without_tokens(settings, &[]),
            "org.gradle.jvmargs=-Xmx2g\nmirror=https://repo.example.test\n"
        );
    }

    #[test]
    fn xml_stays_well_formed_with_no_secret_in_it() {
        let copy = |text| copy_of("settings.xml".as_ref(), text, &[]);
        assert_eq!(
            copy(
                "\u{feff}<s><!-- hunter2 --><server><id>a</id><password>\nhunter2</password></server>\
                <proxies><proxy/></proxies><add key=\"ClearTextPassword\" value=\"hunter2\"/>\
                <url>https://me:hunter2@a.test/</url><who>me@b.test</who></s>"
            ),
            "\u{feff}<s><server><id>a</id></server><url>https://a.test/</url><who>me@b.test</who></s>"
        );
        assert_eq!(
            copy("<s><a>https://me:hunter2@a.test/</a><b>https://me:hunter2@b.test/</b></s>"),
            "<s><a>https://a.test/</a><b>https://b.test/</b></s>"
        );
        assert!(copy("<s><password>hunter2</s>").ends_with("mend its XML at 1:21\n"));
        assert!(copy("<\0s\0/\0>\0").ends_with("save it as UTF-8\n"));
    }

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
