//! opencode's `permission`. The last rule that matches decides, so the order of keys matters.

use std::path::{Path, PathBuf};

use jsonc_parser::cst::{CstNode, CstObject, CstRootNode};
use serde_json::Value;

use super::model::ToolNames;
use super::reader::{Reader, Trusted, fields, files_in, variable};
use super::setting::{Effect, Setting, Source, Target};
use crate::policy::rules::{RuleAction, Use};
use crate::policy::{Places, settings};

/// The names that opencode, or an agent that is made from it, gives to its files and variables.
pub struct Brand {
    name: &'static str,
    /// Of its config files and its folder in a project, from the weakest to the strongest.
    stems: &'static [&'static str],
}

pub const OPENCODE: Brand = Brand {
    name: "opencode",
    stems: &["opencode"],
};
pub const KILO: Brand = Brand {
    name: "kilo",
    stems: &["kilocode", "kilo", "opencode"],
};

impl Brand {
    fn variable(&self, end: &str) -> String {
        format!("{}_{end}", self.name.to_uppercase())
    }

    /// The variable that holds a whole config.
    pub fn config_variable(&self) -> String {
        self.variable("CONFIG_CONTENT")
    }
}

const MANAGED: &str = if cfg!(target_os = "macos") {
    "/Library/Application Support"
} else {
    "/etc"
};
const EDITORS: [&str; 5] = ["edit", "write", "patch", "apply_patch", "multiedit"];
const MAX_REPORTED: usize = 4096;

/// A permission's name, a pattern, and `allow`, `ask` or `deny`.
type Rule = [String; 3];

/// An agent that a project defines.
struct ProjectAgent {
    source: Source,
    name: String,
    /// Its `permission`, as text.
    rules: String,
}

pub fn read(reader: &mut Reader, brand: &Brand) {
    reader.found.tools = ToolNames {
        shell: "bash",
        edit: "edit",
        read: "read",
        fetch: "webfetch",
    };
    let folders = project_folders(reader, brand);
    let mut agents = Vec::new();
    for (source, text) in configs(reader, brand, &folders) {
        if source.is_project {
            agents.extend(agents_in_config(&source, &text));
        }
        read_config(reader, &source, &text);
    }
    agents.extend(agents_in_files(reader, &folders));
    for agent in agents {
        add_agent(reader, &agent);
    }
}

/// The folders in which opencode looks for a project's config and agents.
fn project_folders(reader: &Reader, brand: &Brand) -> Vec<PathBuf> {
    if variable(&brand.variable("DISABLE_PROJECT_CONFIG")).is_some() {
        return Vec::new();
    }
    let folders = reader.project_folders();
    let hidden = folders.iter().flat_map(|folder| {
        brand
            .stems
            .iter()
            .map(|stem| folder.join(format!(".{stem}")))
    });
    folders.iter().cloned().chain(hidden).collect()
}

/// The text of each config, from the weakest to the strongest.
fn configs(
    reader: &mut Reader,
    brand: &Brand,
    project_folders: &[PathBuf],
) -> Vec<(Source, String)> {
    let mut configs = Vec::new();
    for (file, is_project) in config_files(brand, &reader.places.home, project_folders) {
        if let Some(text) = reader.text(&file) {
            configs.push((reader.source(&file, is_project), text));
        }
    }
    let source = |variable: &str| Source {
        name: format!("${variable}"),
        is_project: false,
    };
    let (whole, permission) = (brand.config_variable(), brand.variable("PERMISSION"));
    if let Ok(text) = std::env::var(&whole) {
        configs.push((source(&whole), text));
    }
    if let Ok(text) = std::env::var(&permission) {
        configs.push((source(&permission), format!("{{\"permission\": {text}}}")));
    }
    configs
}

/// Each file, and whether it is a project's.
fn config_files(brand: &Brand, home: &Path, project_folders: &[PathBuf]) -> Vec<(PathBuf, bool)> {
    let both_in = |folder: &Path, is_project| {
        let names = brand
            .stems
            .iter()
            .flat_map(|stem| [format!("{stem}.json"), format!("{stem}.jsonc")]);
        names
            .map(|name| (folder.join(name), is_project))
            .collect::<Vec<_>>()
    };
    let users = variable("XDG_CONFIG_HOME")
        .unwrap_or_else(|| home.join(".config"))
        .join(brand.name);
    let mut files = vec![(users.join("config.json"), false)];
    files.extend(both_in(&users, false));
    if let Some(file) = variable(&brand.variable("CONFIG")) {
        files.push((file, false));
    }
    for folder in project_folders {
        files.extend(both_in(folder, true));
    }
    if let Some(folder) = variable(&brand.variable("CONFIG_DIR")) {
        files.extend(both_in(&folder, false));
    }
    files.extend(both_in(&Path::new(MANAGED).join(brand.name), false));
    files
}

fn read_config(reader: &mut Reader, source: &Source, text: &str) {
    let Ok(root) = CstRootNode::parse(text, &jsonc_parser::ParseOptions::default()) else {
        reader.warn_unread(&format!("{} is not valid JSON", source.name));
        return;
    };
    if let Some(config) = root.object_value() {
        for rule in rules_in(&config) {
            add(reader, source, &rule);
        }
    }
}

fn agents_in_config(source: &Source, text: &str) -> Vec<ProjectAgent> {
    let config = settings::parse("opencode.jsonc".as_ref(), text.as_bytes())
        .map(Value::from)
        .unwrap_or_default();
    let agent = |(name, definition): (&String, &Value)| ProjectAgent {
        source: source.clone(),
        name: name.clone(),
        rules: definition["permission"].to_string(),
    };
    fields(&config["agent"]).map(agent).collect()
}

/// An agent can also be a Markdown file, with its permissions in the header.
fn agents_in_files(reader: &mut Reader, project_folders: &[PathBuf]) -> Vec<ProjectAgent> {
    let folders = project_folders
        .iter()
        .flat_map(|folder| [folder.join("agent"), folder.join("agents")]);
    let mut agents = Vec::new();
    for file in folders.flat_map(|folder| files_in(&folder, "md")) {
        let text = reader.text(&file).unwrap_or_default();
        let header = text.split("---").nth(1).unwrap_or_default();
        if let Some((_, rules)) = header.split_once("permission:") {
            agents.push(ProjectAgent {
                source: reader.source(&file, true),
                name: file.file_stem().unwrap_or_default().display().to_string(),
                rules: rules.split_whitespace().collect::<Vec<_>>().join(" "),
            });
        }
    }
    agents
}

/// A project's agents have permissions of their own, which can lift the user's rules.
fn add_agent(reader: &mut Reader, agent: &ProjectAgent) {
    if !agent.rules.contains("allow") {
        return;
    }
    // Once trusted, they count as the plugin reports them. Until then, this marks each rule as lifted.
    let effect = if reader.trusts(&agent.source) {
        Effect::None
    } else {
        Effect::rule(&["*"], Target::Any, RuleAction::Allow)
    };
    let key = format!("agent.{}.permission", agent.name);
    reader.permission(agent.source.says(&key, &agent.rules), effect);
}

/// The rules that the plugin reports for a call, those of the agent at work included.
pub fn rules_in_force(reported: &[Rule], places: &Places) -> Vec<Setting> {
    let mut reader = Reader::new(places, Trusted::User);
    let source = Source {
        name: "the agent's settings".into(),
        is_project: false,
    };
    for rule in reported.iter().take(MAX_REPORTED) {
        add(&mut reader, &source, rule);
    }
    reader.finish().settings
}

fn rules_in(config: &CstObject) -> Vec<Rule> {
    let Some(permissions) = config
        .get("permission")
        .and_then(|property| property.value())
    else {
        return Vec::new();
    };
    let mut rules = Vec::new();
    for (name, patterns) in as_table(permissions) {
        for (pattern, action) in as_table(patterns) {
            if let Some(literal) = action.as_string_lit()
                && let Ok(action) = literal.decoded_value()
            {
                rules.push([name.clone(), pattern, action]);
            }
        }
    }
    rules
}

/// The keys and values in their order. A single action stands for a table with the key `*`.
fn as_table(node: CstNode) -> Vec<(String, CstNode)> {
    let Some(table) = node.as_object() else {
        return vec![("*".into(), node)];
    };
    table
        .properties()
        .iter()
        .filter_map(|property| Some((property.name()?.decoded_value().ok()?, property.value()?)))
        .collect()
}

fn add(reader: &mut Reader, source: &Source, [name, pattern, decision]: &Rule) {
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
    let path = reader.absolute(&wide, Path::new(""));
    let path = path.to_string_lossy();
    if name == "external_directory" {
        let folder = path.trim_end_matches(['*', '/']);
        if action == RuleAction::Allow && folder.starts_with('/') && !folder.contains('*') {
            reader.folder(written, Path::new(folder), Use::Write);
        } else {
            reader.rule(written, Effect::None);
        }
        return;
    }
    let target = if pattern == "*" {
        Some(Target::Any)
    } else if name == "bash" {
        Some(Target::Command(wide))
    } else if ["read", "edit", "list"].contains(&name.as_str()) {
        Some(Target::PathText(path.into()))
    } else {
        argument_target(&wide, action)
    };
    let effect = match target {
        Some(target) if name == "edit" => Effect::rule(&EDITORS, target, action),
        Some(target) => Effect::rule(&[name], target, action),
        None => Effect::None,
    };
    reader.rule(written, effect);
}

/// For a pattern of a URL, a search or a name, which stands somewhere in the tool's arguments.
fn argument_target(pattern: &str, action: RuleAction) -> Option<Target> {
    let pieces: Vec<_> = pattern.split('*').map(fancy_regex::escape).collect();
    // opencode no longer asks by itself, so a rule that asks errs on the side of matching.
    if action == RuleAction::Ask {
        let regex = fancy_regex::Regex::new(&pieces.join(".*"));
        return Some(regex.map_or(Target::Any, Target::Arguments));
    }
    let whole_argument = format!(
        r#""(url|pattern|query|name|subagent_type)":"{}""#,
        pieces.join(r#"[^"]*"#)
    );
    fancy_regex::Regex::new(&whole_argument)
        .ok()
        .map(Target::Arguments)
}
