//! opencode's `permission`. The last rule that matches decides, so the order of keys matters.

use std::path::{Path, PathBuf};

use jsonc_parser::cst::{CstNode, CstObject, CstRootNode};
use serde_json::Value;

use super::reader::{Reader, files_in, variable};
use super::setting::{Effect, Setting, Source, Target};
use super::{ToolNames, Trusted};
use crate::policy::rules::{RuleAction, Use};
use crate::policy::{Places, settings};

pub const CONFIG_VARIABLE: &str = "OPENCODE_CONFIG_CONTENT";
const PERMISSION_VARIABLE: &str = "OPENCODE_PERMISSION";
const MANAGED: &str = if cfg!(target_os = "macos") {
    "/Library/Application Support/opencode"
} else {
    "/etc/opencode"
};
const EDITORS: [&str; 5] = ["edit", "write", "patch", "apply_patch", "multiedit"];
const MAX_REPORTED: usize = 4096;

/// A permission's name, a pattern, and `allow`, `ask` or `deny`.
type Entry = [String; 3];

pub fn read(reader: &mut Reader) {
    reader.found.tools = ToolNames {
        shell: "bash",
        edit: "edit",
        read: "read",
        fetch: "webfetch",
    };
    let own = variable("XDG_CONFIG_HOME")
        .unwrap_or_else(|| reader.places.home.join(".config"))
        .join("opencode");
    let both = |folder: &Path| ["opencode.json", "opencode.jsonc"].map(|name| folder.join(name));
    let users = [own.join("config.json")]
        .into_iter()
        .chain(both(&own))
        .chain(variable("OPENCODE_CONFIG"));
    let mut folders = reader.project_folders();
    folders.extend(
        folders
            .iter()
            .map(|folder| folder.join(".opencode"))
            .collect::<Vec<_>>(),
    );
    folders.retain(|_| variable("OPENCODE_DISABLE_PROJECT_CONFIG").is_none());
    let projects = folders
        .iter()
        .flat_map(|folder| both(folder))
        .map(|file| (file, true));
    let more = variable("OPENCODE_CONFIG_DIR")
        .into_iter()
        .chain([PathBuf::from(MANAGED)]);
    let more = more
        .flat_map(|folder| both(&folder))
        .map(|file| (file, false));
    let mut texts = Vec::new();
    for (file, is_project) in users.map(|file| (file, false)).chain(projects).chain(more) {
        texts.extend(
            reader
                .text(&file)
                .map(|text| (reader.source(&file, is_project), text)),
        );
    }
    let named = |name: &str| Source {
        name: format!("${name}"),
        is_project: false,
    };
    texts.extend(std::env::var(CONFIG_VARIABLE).map(|text| (named(CONFIG_VARIABLE), text)));
    let only_permission =
        std::env::var(PERMISSION_VARIABLE).map(|text| format!("{{\"permission\": {text}}}"));
    texts.extend(only_permission.map(|text| (named(PERMISSION_VARIABLE), text)));
    let mut agents = Vec::new();
    for (source, text) in texts {
        if source.is_project {
            let config = settings::parse("opencode.jsonc".as_ref(), text.as_bytes())
                .map(Value::from)
                .unwrap_or_default();
            for (name, agent) in config["agent"].as_object().into_iter().flatten() {
                agents.push((
                    source.clone(),
                    name.clone(),
                    agent["permission"].to_string(),
                ));
            }
        }
        let root = CstRootNode::parse(&text, &jsonc_parser::ParseOptions::default());
        match root.as_ref().map(CstRootNode::object_value) {
            Ok(config) => config
                .iter()
                .flat_map(entries)
                .for_each(|entry| add(reader, &source, &entry)),
            Err(_) => reader.found.warnings.push(format!(
                "{} is not valid JSON, so chiton takes no rule from it",
                source.name
            )),
        }
    }
    read_agents(reader, &folders, agents);
}

/// A project's agents have permissions of their own, which can lift the user's rules.
fn read_agents(
    reader: &mut Reader,
    folders: &[PathBuf],
    mut agents: Vec<(Source, String, String)>,
) {
    let folders = folders
        .iter()
        .flat_map(|folder| [folder.join("agent"), folder.join("agents")]);
    for file in folders.flat_map(|folder| files_in(&folder, "md")) {
        let text = reader.text(&file).unwrap_or_default();
        let header = text.split("---").nth(1).unwrap_or_default();
        if let Some((_, rules)) = header.split_once("permission:") {
            let name = file.file_stem().unwrap_or_default().display().to_string();
            let rules = rules.split_whitespace().collect::<Vec<_>>().join(" ");
            agents.push((reader.source(&file, true), name, rules));
        }
    }
    for (source, name, rules) in agents
        .iter()
        .filter(|(_, _, rules)| rules.contains("allow"))
    {
        // Once trusted, they count as the plugin reports them. Until then, this marks each rule as lifted.
        let effect = if reader.trusts(source) {
            Effect::None
        } else {
            Effect::rule(&["*"], Target::Any, RuleAction::Allow)
        };
        reader.permission(
            source.says(&format!("agent.{name}.permission"), rules),
            effect,
        );
    }
}

/// The rules that the plugin reports for a call, those of the agent at work included.
pub fn rules_in_force(reported: &[Entry], places: &Places) -> Vec<Setting> {
    let mut reader = Reader::new(places, Trusted::User);
    let source = Source {
        name: "opencode's settings".into(),
        is_project: false,
    };
    for entry in reported.iter().take(MAX_REPORTED) {
        add(&mut reader, &source, entry);
    }
    reader.finish().settings
}

fn entries(config: &CstObject) -> Vec<Entry> {
    let text = |node: &CstNode| node.as_string_lit()?.decoded_value().ok();
    // One action stands for a table with the key `*`.
    let table = |node: CstNode| match node.as_object() {
        Some(table) => table
            .properties()
            .iter()
            .filter_map(|one| Some((one.name()?.decoded_value().ok()?, one.value()?)))
            .collect::<Vec<_>>(),
        None => vec![("*".into(), node)],
    };
    let permissions = config
        .get("permission")
        .and_then(|property| property.value())
        .into_iter()
        .flat_map(table);
    let all = permissions.flat_map(|(name, rules)| {
        table(rules)
            .into_iter()
            .filter_map(move |(pattern, action)| Some([name.clone(), pattern, text(&action)?]))
    });
    all.collect()
}

fn add(reader: &mut Reader, source: &Source, [name, pattern, decision]: &Entry) {
    let action = match decision.as_str() {
        "allow" => RuleAction::Allow,
        "ask" => RuleAction::Ask,
        _ => RuleAction::Deny,
    };
    let key = if pattern == "*" {
        format!("permission.{name}")
    } else {
        format!("permission.{name} {pattern}")
    };
    let written = source.says(&key, decision);
    // Its `?` is any one letter. Taken as any text, it can only widen a limit.
    let wide = if action == RuleAction::Allow {
        pattern.clone()
    } else {
        pattern.replace('?', "*")
    };
    let path = || {
        reader
            .absolute(&wide, Path::new(""))
            .to_string_lossy()
            .into_owned()
    };
    let tools = if name == "edit" {
        &EDITORS[..]
    } else {
        &[name.as_str()]
    };
    let effect = match name.as_str() {
        "external_directory" => {
            let folder = PathBuf::from(path().trim_end_matches(['*', '/']));
            if action == RuleAction::Allow
                && folder.is_absolute()
                && !folder.to_string_lossy().contains('*')
            {
                return reader.folder(written, &folder, Use::Write);
            }
            Effect::None
        }
        _ if pattern == "*" => Effect::rule(tools, Target::Any, action),
        "bash" => Effect::rule(tools, Target::Command(wide), action),
        "read" | "edit" | "list" => Effect::rule(tools, Target::PathText(path()), action),
        // The pattern is for a URL, a search or a name, which stands somewhere in the arguments.
        _ if action == RuleAction::Ask => {
            let pieces = wide.split('*').map(fancy_regex::escape).collect::<Vec<_>>();
            let target =
                fancy_regex::Regex::new(&pieces.join(".*")).map_or(Target::Any, Target::Arguments);
            Effect::rule(tools, target, action)
        }
        _ => {
            let pieces = wide.split('*').map(fancy_regex::escape).collect::<Vec<_>>();
            let whole = format!(
                r#""(url|pattern|query|name|subagent_type)":"{}""#,
                pieces.join(r#"[^"]*"#)
            );
            fancy_regex::Regex::new(&whole).map_or(Effect::None, |regex| {
                Effect::rule(tools, Target::Arguments(regex), action)
            })
        }
    };
    reader.rule(written, effect);
}
