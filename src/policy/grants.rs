//! Turns the user's answers into rules, and keeps those that last in the user's own files.

use std::fmt;
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use toml_edit::{ArrayOfTables, DocumentMut, Item, Table};

use super::document::{MAX_BYTES, read_small};
use super::paths::{Places, canonical};
use super::rules::{Rule, RuleText, Use};
use crate::error::{Context, Error, Result};
use crate::event::text::is_hidden;
use crate::event::{Access, HttpRequest};

/// How long an approval holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Term {
    /// For this call.
    Once,
    Minutes(u16),
    Session,
    Project,
    Always,
}

impl FromStr for Term {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(match text {
            "once" => Self::Once,
            "session" => Self::Session,
            "project" => Self::Project,
            "always" => Self::Always,
            _ => Self::Minutes(
                text.strip_suffix('m')
                    .and_then(|n| n.parse().ok())
                    .filter(|n| *n > 0)
                    .ok_or("write once, session, project, always, or minutes as in 15m")?,
            ),
        })
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Once => f.write_str("once"),
            Self::Minutes(minutes) => write!(f, "for {minutes} min"),
            Self::Session => f.write_str("for the session"),
            Self::Project => f.write_str("in this project"),
            Self::Always => f.write_str("always"),
        }
    }
}

impl Term {
    /// Where a grant of this term is saved. One that is made in a fork ends with it.
    pub fn file(self, places: &Places) -> Option<PathBuf> {
        match self {
            _ if places.workspace.starts_with(&places.forks) => None,
            Self::Project => Some(places.project_grants()),
            Self::Always => Some(places.user_config()),
            _ => None,
        }
    }
}

/// A rule for exactly this. None for what no rule can name.
pub fn exactly(access: &Access) -> Option<RuleText> {
    let mut text = RuleText::default();
    let exact = Some(true);
    match access {
        Access::Command { command } => {
            (text.command, text.exact) = (Some(command.trim().into()), exact);
        }
        Access::Read { path } => {
            (text.path, text.access, text.exact) = (Some(path.encode()), Some(Use::Read), exact);
        }
        Access::Write { path } => {
            (text.path, text.access, text.exact) = (Some(path.encode()), Some(Use::Write), exact);
        }
        Access::Connect(host) => text.host = Some(host.to_string()),
        // A wildcard would be taken for a pattern, and no allow matches a path that climbs.
        Access::Request(request)
            if request.target.contains('*') || super::requests::climbs(&request.target) =>
        {
            return None;
        }
        Access::Request(request) => return Some(for_requests(request, &request.target)),
        Access::SshKey {
            fingerprint,
            purpose,
        } => (text.ssh_key, text.purpose) = (Some(fingerprint.clone()), Some(*purpose)),
        Access::GpgKey { fingerprint } => text.gpg_key = Some(fingerprint.clone()),
        Access::Socket { path } => text.socket = Some(path.encode()),
        Access::Tool { name } => text.tool = Some(name.clone()),
        Access::Other { .. } => return None,
    }
    Some(text)
}

fn for_requests(like: &HttpRequest, path: &str) -> RuleText {
    let methods = Some(vec![like.method.clone()]);
    let paths = Some(vec![path.into()]);
    RuleText {
        host: Some(like.host.to_string()),
        methods,
        paths,
        ..RuleText::default()
    }
}

/// One rule for each part of `pattern`, of the kind that `like` is. Parts end at `;`, and among commands
/// one that starts with `>` is for files to write.
pub fn by_pattern(like: &Access, pattern: &str) -> Option<Vec<RuleText>> {
    let rule = |part: &str| {
        let mut text = RuleText::default();
        let written = Some(part.trim_start_matches(['>', ' ']).into());
        match like {
            Access::Command { .. } if !part.starts_with('>') => text.command = written,
            Access::Command { .. } | Access::Write { .. } => {
                (text.path, text.access) = (written, Some(Use::Write));
            }
            Access::Read { .. } => (text.path, text.access) = (written, Some(Use::Read)),
            Access::Connect(_) => text.host = written,
            Access::Tool { .. } if part.contains('/') => text.mcp = written,
            Access::Tool { .. } => text.tool = written,
            Access::Request(request) => return Some(for_requests(request, part)),
            Access::Socket { .. }
            | Access::SshKey { .. }
            | Access::GpgKey { .. }
            | Access::Other { .. } => return None,
        }
        Some(text)
    };
    pattern
        .split(';')
        .map(str::trim)
        .filter(|part| !part.is_empty())
        .map(rule)
        .collect()
}

/// The rules that allow `access`, or with a pattern its like. `session` is the source of those that are not saved.
pub fn rules_for(
    access: &Access,
    pattern: Option<&str>,
    term: Term,
    session: &str,
    places: &Places,
) -> Result<Vec<Rule>> {
    let texts = pattern.map_or_else(
        || exactly(access).map(|text| vec![text]),
        |pattern| by_pattern(access, pattern),
    );
    let texts = texts.ok_or_else(|| {
        Error::new("this can only be allowed once, as it is")
            .hint("approve it with no pattern or duration")
    })?;
    if texts.is_empty() {
        return Err(Error::new("the pattern is empty").hint("write one such as `cargo *`"));
    }
    let source = term
        .file(places)
        .map_or(session.into(), |file| file.display().to_string());
    let expires = match term {
        Term::Minutes(minutes) => Timestamp::now()
            .checked_add(SignedDuration::from_mins(minutes.into()))
            .ok(),
        _ => None,
    };
    texts
        .into_iter()
        .map(|text| {
            Ok(Rule {
                expires,
                is_grant: true,
                ..Rule::new(text, &source, places)?
            })
        })
        .collect()
}

pub fn to_table(rule: &RuleText) -> Result<Table> {
    let text = toml::to_string(rule).context("cannot write the rule")?;
    let mut table = text
        .parse::<DocumentMut>()
        .context("cannot write the rule")?
        .into_table();
    for (_, item) in table.iter_mut() {
        if let Some(value) = item.as_value_mut() {
            spell_out(value);
        }
    }
    table.set_position(None);
    table.set_implicit(false);
    table.decor_mut().set_prefix("\n");
    Ok(table)
}

/// Writes hidden characters as escapes, so that each string is one line and shows all that it holds.
pub fn spell_out(value: &mut toml_edit::Value) {
    if let Some(values) = value.as_array_mut() {
        for value in values.iter_mut() {
            spell_out(value);
        }
    } else if let Some(table) = value.as_inline_table_mut() {
        for (_, value) in table.iter_mut() {
            spell_out(value);
        }
    } else if let Some(text) = value.as_str().filter(|text| text.contains(is_hidden)) {
        let escape = |c: char| match c {
            '"' | '\\' | '\n' | '\r' | '\t' => c.escape_default().to_string(),
            '\u{10000}'.. if is_hidden(c) => format!("\\U{:08X}", u32::from(c)),
            c if is_hidden(c) => format!("\\u{:04X}", u32::from(c)),
            c => c.into(),
        };
        if let Ok(mut spelled) = format!("\"{}\"", text.chars().map(escape).collect::<String>())
            .parse::<toml_edit::Value>()
        {
            *spelled.decor_mut() = value.decor().clone();
            *value = spelled;
        }
    }
}

pub fn save(file: &Path, rule: &RuleText) -> Result<()> {
    let mut table = to_table(rule)?;
    edit(file, |document| {
        // What follows the last value is a comment on what is there, so it stays above the new rule.
        table.decor_mut().set_prefix(format!(
            "{}\n",
            document.trailing().as_str().unwrap_or_default()
        ));
        match document
            .entry("rule")
            .or_insert(ArrayOfTables::new().into())
        {
            Item::ArrayOfTables(rules) => rules.push(table),
            inline => {
                return inline
                    .as_array_mut()
                    .map(|rules| rules.push(table.into_inline_table()));
            }
        }
        document.set_trailing("");
        Some(())
    })
}

pub fn remove(file: &Path, rule: &RuleText) -> Result<()> {
    let is_it = |table: &Table| {
        toml::from_str::<RuleText>(&table.to_string()).is_ok_and(|found| found == *rule)
    };
    edit(file, |document| {
        let Some(rules) = document.get_mut("rule") else {
            return Some(());
        };
        let rules = match rules {
            Item::ArrayOfTables(rules) => rules,
            inline => {
                let is_it = |value: &toml_edit::Value| {
                    value
                        .as_inline_table()
                        .is_some_and(|table| is_it(&table.clone().into_table()))
                };
                return inline
                    .as_array_mut()
                    .map(|rules| rules.retain(|value| !is_it(value)));
            }
        };
        // The comments above it may be about anything.
        let above = rules
            .iter()
            .filter(|table| is_it(table))
            .filter_map(|table| table.decor().prefix()?.as_str());
        let comments: String = above
            .filter(|above| above.contains('#'))
            .map(|above| format!("{}\n", above.trim_end()))
            .collect();
        rules.retain(|table| !is_it(table));
        document.set_trailing(comments + document.trailing().as_str().unwrap_or_default());
        Some(())
    })
}

/// Keeps the file's comments, line ends, mode and symlink, and never leaves it half written.
fn edit(file: &Path, change: impl FnOnce(&mut DocumentMut) -> Option<()>) -> Result<()> {
    let file = canonical(file);
    let write = || {
        let folder = file.parent().unwrap_or(&file);
        std::fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)?;
        let guard = std::fs::File::open(folder)?;
        guard.lock()?;
        let old = if file.exists() {
            read_small(&file, MAX_BYTES)?
        } else {
            Vec::new()
        };
        let old = String::from_utf8(old).map_err(std::io::Error::other)?;
        let (mark, body) = old.split_at(old.len() - old.trim_start_matches('\u{feff}').len());
        let mut document: DocumentMut = body
            .replace("\r\n", "\n")
            .parse()
            .map_err(std::io::Error::other)?;
        change(&mut document)
            .ok_or_else(|| std::io::Error::other("`rule` is not a list of rules"))?;
        let new = document
            .to_string()
            .replace('\n', if body.contains("\r\n") { "\r\n" } else { "\n" });
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all([mark, &new].concat().as_bytes())?;
        draft.as_file().set_permissions(
            file.metadata()
                .map_or(PermissionsExt::from_mode(0o600), |old| old.permissions()),
        )?;
        draft.as_file().sync_all()?;
        draft.persist(&file).map(drop).map_err(std::io::Error::from)
    };
    write().context(format_args!("cannot change {}", file.display()))
}
