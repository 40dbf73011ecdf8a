//! Finds the profile for a command, and lays the user's, the project's and the administrator's files over it.

use std::path::{Path, PathBuf};

use super::adapter::Adapter;
use super::adapter_spec::AdapterSpec;
use super::credentials::Credential;
use super::document::Document;
use super::inherited::Inherited;
use super::paths::{Places, canonical};
use super::profile::{Profile, StoreLimits};
use super::rules::{Rule, RuleAction};
use crate::error::{Context, Error, Result};
use crate::event::text::suggestion;

const BUILT_IN: [(&str, &str); 11] = [
    ("base", include_str!("../../profiles/base.toml")),
    ("aider", include_str!("../../profiles/aider.toml")),
    ("claude", include_str!("../../profiles/claude.toml")),
    ("codex", include_str!("../../profiles/codex.toml")),
    ("copilot", include_str!("../../profiles/copilot.toml")),
    ("kilo", include_str!("../../profiles/kilo.toml")),
    ("pi", include_str!("../../profiles/pi.toml")),
    ("qwen", include_str!("../../profiles/qwen.toml")),
    ("demo", include_str!("../../profiles/demo.toml")),
    ("gemini", include_str!("../../profiles/gemini.toml")),
    ("opencode", include_str!("../../profiles/opencode.toml")),
];
macro_rules! toolchains {
    ($($name:literal)*) => {
        [$(($name, include_str!(concat!("../../profiles/toolchains/", $name, ".toml")))),*]
    };
}
/// These are part of `base`.
const TOOLCHAINS: &[(&str, &str)] = &toolchains![
    "bun" "cargo" "deno" "dotnet" "git" "go" "gradle" "maven" "mise" "npm" "nx" "pip"
    "playwright" "pnpm" "pre-commit" "python" "sccache" "turbo" "uv" "yarn"
];
const MAX_PROFILES: usize = 32;
pub const PROJECT_FILE: &str = ".chiton.toml";

/// One file that was applied.
pub struct Layer {
    pub document: Document,
    /// Its keys that would have widened the policy, and were left out.
    pub ignored: Vec<&'static str>,
}

/// A project file that widens the policy.
pub struct Widening {
    pub is_trusted: bool,
    /// Whether other content of it was trusted before.
    pub has_changed: bool,
    /// It, and the files that it extends, with the keys that need trust.
    pub layers: Vec<Layer>,
    fingerprint: String,
}

#[derive(Default)]
pub struct Layers {
    pub name: String,
    pub profile: Profile,
    pub rules: Vec<Rule>,
    pub credentials: Vec<Credential>,
    /// The hosts that the agent's own profile allows.
    pub model_hosts: Vec<super::hosts::HostPattern>,
    pub applied: Vec<Layer>,
    pub widening: Option<Widening>,
    pub inherited: Inherited,
    /// Every file that was read. The agent must not change these unasked.
    pub sources: Vec<PathBuf>,
    pub warnings: Vec<String>,
    built_in_used: Vec<&'static str>,
}

impl Layers {
    pub fn load(chosen: Option<&str>, program: &Path, places: &Places) -> Result<Self> {
        Self::load_with(chosen, program, places, false)
    }

    /// A fixed policy leaves out the user's config, the project's file and saved grants.
    pub fn load_with(
        chosen: Option<&str>,
        program: &Path,
        places: &Places,
        is_fixed: bool,
    ) -> Result<Self> {
        let by_program = program
            .file_name()
            .and_then(|name| name.to_str())
            .filter(|name| {
                *name != "demo" && (built_in(name).is_some() || user_profile(name, places).exists())
            });
        let name = chosen.or(by_program).unwrap_or("base");
        let mut layers = Self {
            name: Path::new(name)
                .file_stem()
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            ..Self::default()
        };
        // Every profile stands on `base`, so that none can forget to hide the credential stores.
        for name in ["base", name] {
            if !layers.add_named(name, &places.workspace, places)? {
                return Err(Error::new(format!("there is no profile `{name}`"))
                    .hint(where_profiles_are(name, places)));
            }
        }
        if !is_fixed {
            for file in places.user_configs() {
                layers.add_file(&file, places)?;
            }
            layers.add_project(places)?;
            layers.add_file(&places.project_grants(), places)?;
        }
        if let Some(document) = Document::read(&places.administrator)? {
            let profile = document.parse()?;
            let ignored = layers.apply(document, profile, true, places)?.join(", ");
            if !ignored.is_empty() {
                layers.warnings.push(format!(
                    "{} can only take rights away; ignored: {ignored}",
                    places.administrator.display()
                ));
            }
        }
        Ok(layers)
    }

    /// Adds what the user told the agent. `arguments` are the agent's.
    pub fn inherit(&mut self, arguments: &[String], places: &Places, is_fixed: bool) -> Result<()> {
        let Some(adapter) = self.profile.agent.adapter else {
            return Ok(());
        };
        self.inherited = Inherited::read(adapter, arguments, places, is_fixed)?;
        self.warnings.append(&mut self.inherited.warnings);
        let untrusted = self
            .inherited
            .project
            .iter()
            .filter(|project| !project.is_trusted);
        self.warnings.extend(untrusted.map(|project| {
            format!(
                "{}, so they spare no ask. To apply them, run `chiton policy trust`",
                project.standing()
            )
        }));
        Ok(())
    }

    /// For a past session. One that ran under a profile file has left no name to find it by.
    pub fn load_again(profile: &str, places: &Places) -> Result<Self> {
        let load = |name| Self::load(Some(name), Path::new(""), places);
        load(profile).or_else(|_| load("base"))
    }

    fn add_project(&mut self, places: &Places) -> Result<()> {
        let mut project = Self {
            sources: self.sources.clone(),
            built_in_used: self.built_in_used.clone(),
            ..Self::default()
        };
        project.add_file(&places.workspace.join(PROJECT_FILE), places)?;
        let mut hasher = blake3::Hasher::new();
        for layer in &mut project.applied {
            hasher.update(blake3::hash(layer.document.text.as_bytes()).as_bytes());
            layer.ignored = layer.document.parse::<Profile>()?.narrowing().1;
        }
        let fingerprint = hasher.finalize().to_string();
        let trusted = std::fs::read_to_string(places.trust_record()).ok();
        let is_trusted = trusted.as_ref() == Some(&fingerprint);
        self.sources = project.sources;
        // What was hashed is what is applied: the files are not read again.
        for Layer { document, .. } in &project.applied {
            let mut profile: Profile = document.parse()?;
            let users_own = [
                ("approver", profile.approver.take().is_some()),
                ("vm", profile.vm.take().is_some()),
            ];
            for (table, _) in users_own.iter().filter(|(_, is_there)| *is_there) {
                self.warnings.push(format!(
                    "{}: [{table}] counts in no file of a project; put it in config.toml",
                    document.name
                ));
            }
            self.apply(document.clone(), profile, !is_trusted, places)?;
        }
        project.applied.retain(|layer| !layer.ignored.is_empty());
        let widening = Widening {
            is_trusted,
            has_changed: trusted.is_some() && !is_trusted,
            layers: project.applied,
            fingerprint,
        };
        self.widening = Some(widening).filter(|widening| !widening.layers.is_empty());
        self.warnings.extend(
            self.widening
                .iter()
                .filter(|widening| !widening.is_trusted)
                .map(|widening| {
                    let keys: Vec<_> = widening
                        .layers
                        .iter()
                        .flat_map(|layer| layer.ignored.clone())
                        .collect();
                    format!(
                        "{}, so this is ignored: {}. To apply it, run `chiton policy trust`",
                        widening.standing(),
                        keys.join(", ")
                    )
                }),
        );
        Ok(())
    }

    /// False if there is no such profile.
    fn add_named(&mut self, name: &str, folder: &Path, places: &Places) -> Result<bool> {
        if is_profile_file(name) {
            return self.add_file(
                &name
                    .strip_prefix("~/")
                    .map_or_else(|| folder.join(name), |rest| places.home.join(rest)),
                places,
            );
        }
        let built_in = built_in(name);
        if let Some((name, text)) = built_in.filter(|(name, _)| !self.built_in_used.contains(name))
        {
            self.built_in_used.push(name);
            self.add(Document::embedded(name, text), folder, places)?;
            if name == "base" {
                for (name, text) in TOOLCHAINS {
                    self.add(Document::embedded(name, text), folder, places)?;
                }
            }
        }
        Ok(self.add_file(&user_profile(name, places), places)? || built_in.is_some())
    }

    fn add_file(&mut self, path: &Path, places: &Places) -> Result<bool> {
        let source = canonical(path);
        if self.sources.contains(&source) {
            return Ok(true);
        }
        let Some(document) = Document::read(path)? else {
            return Ok(false);
        };
        if self.sources.len() == MAX_PROFILES {
            return Err(Error::new(format!(
                "{}: more than {MAX_PROFILES} profiles extend each other",
                path.display()
            ))
            .hint("merge some of them"));
        }
        self.sources.push(source);
        self.add(document, path.parent().unwrap_or(path), places)
            .map(|()| true)
    }

    fn add(&mut self, document: Document, folder: &Path, places: &Places) -> Result<()> {
        let profile: Profile = document.parse()?;
        for parent in &profile.extends {
            if !self.add_named(parent.get_ref(), folder, places)? {
                let cause = format!("there is no profile `{}`", parent.get_ref());
                return Err(document
                    .fault(parent.span(), &cause)
                    .hint(where_profiles_are(parent.get_ref(), places)));
            }
        }
        self.apply(document, profile, false, places).map(drop)
    }

    /// Returns the keys that it left out.
    fn apply(
        &mut self,
        document: Document,
        mut profile: Profile,
        only_narrow: bool,
        places: &Places,
    ) -> Result<Vec<&'static str>> {
        for text in &profile.rule {
            let rule = Rule::new(text.get_ref().clone(), &document.name, places);
            let rule = rule.map_err(|error| {
                document
                    .fault(text.span(), &error.cause)
                    .hint("correct that rule and start again")
            })?;
            self.rules.extend(
                Some(rule).filter(|rule| !only_narrow || rule.action() != RuleAction::Allow),
            );
        }
        for text in profile.credential.iter().filter(|_| !only_narrow) {
            let credential = Credential::new(text.get_ref().clone(), places).map_err(|error| {
                document
                    .fault(text.span(), &error.cause)
                    .hint("correct that credential and start again")
            })?;
            if !credential.has_value() && !credential.is_model_key {
                self.warnings.push(format!(
                    "{}: {} is not set, so the agent gets no such credential",
                    document.name, credential.name
                ));
            }
            self.credentials.push(credential);
        }
        let rule_paths = profile
            .rule
            .iter()
            .map(toml::Spanned::get_ref)
            .filter(|rule| rule.action != RuleAction::Allow);
        let guards = profile
            .files
            .hide
            .iter()
            .chain(&profile.files.protect)
            .chain(&profile.files.tool_settings)
            .map(AsRef::as_ref);
        let guards = guards.chain(rule_paths.filter_map(|rule| rule.path.as_deref()));
        let unset = guards
            .filter(|path| !document.is_embedded() && places.expand(Path::new(path)).is_none());
        self.warnings.extend(unset.map(|path| {
            format!(
                "{}: `{path}` guards nothing, as its variable is not set",
                document.name
            )
        }));
        let is_misplaced = profile.store != StoreLimits::default()
            && places
                .user_configs()
                .all(|file| file != Path::new(&document.name));
        if is_misplaced {
            self.warnings.push(format!(
                "{}: [store] counts only in config.toml",
                document.name
            ));
        }
        let mut ignored = Vec::new();
        if only_narrow {
            (profile, ignored) = profile.narrowing();
        }
        self.choose_adapter(&mut profile);
        self.model_hosts.extend(
            profile
                .network
                .allow
                .iter()
                .filter(|_| profile.agent.adapter.is_some())
                .cloned(),
        );
        self.profile.merge(profile);
        self.applied.push(Layer {
            document,
            ignored: ignored.clone(),
        });
        Ok(ignored)
    }

    /// A layer that names an adapter starts from that one's table, unless it has a whole table itself.
    fn choose_adapter(&mut self, layer: &mut Profile) {
        let has_none = self
            .profile
            .agent
            .adapter
            .is_none_or(|adapter| adapter == Adapter::None);
        if layer.adapter.is_whole() && has_none {
            layer.agent.adapter.get_or_insert(Adapter::Custom);
        }
        match layer.agent.adapter {
            Some(_) if layer.adapter.is_whole() => self.profile.adapter = AdapterSpec::common(),
            Some(adapter) => self.profile.adapter = built_in_spec(adapter),
            None => {}
        }
    }
}

pub fn built_in_spec(adapter: Adapter) -> AdapterSpec {
    let name = match adapter {
        Adapter::Claude => "claude",
        Adapter::Codex => "codex",
        Adapter::Gemini => "gemini",
        Adapter::Kilo => "kilo",
        Adapter::Opencode => "opencode",
        Adapter::Custom | Adapter::Demo | Adapter::None => "demo",
    };
    let (_, text) = BUILT_IN
        .iter()
        .find(|(own, _)| *own == name)
        .expect("it is built in");
    let profile: Profile = toml::from_str(text).expect("the built-in profiles are tested");
    let mut spec = AdapterSpec::common();
    spec.merge(profile.adapter);
    spec
}

/// One value of a layer, or one item of a list.
pub struct Setting {
    pub key: String,
    pub value: toml::Value,
    pub is_ignored: bool,
}

impl Layer {
    pub fn settings(&self) -> Result<Vec<Setting>> {
        let mut pending: Vec<_> = self
            .document
            .parse::<toml::Table>()?
            .into_iter()
            .rev()
            .collect();
        let mut settings = Vec::new();
        while let Some((key, value)) = pending.pop() {
            let values = match value {
                toml::Value::Table(table) => {
                    pending.extend(
                        table
                            .into_iter()
                            .rev()
                            .map(|(name, value)| (format!("{key}.{name}"), value)),
                    );
                    continue;
                }
                toml::Value::Array(items) => items,
                single => vec![single],
            };
            settings.extend(values.into_iter().map(|value| {
                let allows = value.get("action").and_then(toml::Value::as_str) == Some("allow");
                let is_ignored = self
                    .ignored
                    .iter()
                    .any(|ignored| key.starts_with(ignored) || allows && *ignored == "allow rules");
                Setting {
                    key: key.clone(),
                    value,
                    is_ignored,
                }
            }));
        }
        Ok(settings)
    }
}

impl Widening {
    pub fn standing(&self) -> String {
        format!(
            "{PROJECT_FILE} {}",
            if self.has_changed {
                "has changed since you trusted it"
            } else {
                "is not trusted"
            }
        )
    }

    /// Trusts the content that was loaded, and no other.
    pub fn trust(&self, places: &Places) -> Result<()> {
        record_trust(&places.trust_record(), &self.fingerprint)
    }
}

pub fn record_trust(record: &Path, fingerprint: &str) -> Result<()> {
    use std::os::unix::fs::DirBuilderExt;
    let folder = record.parent().map(|folder| {
        std::fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)
    });
    folder
        .transpose()
        .and_then(|_| std::fs::write(record, fingerprint))
        .context(format_args!("cannot write {}", record.display()))
}

/// The user's `config.toml` alone, for what is not particular to an agent or a project.
pub fn user_settings(places: &Places) -> Result<Profile> {
    let mut settings = Profile::default();
    for file in places.user_configs() {
        let Some(document) = Document::read(&file)? else {
            continue;
        };
        let upper: Profile = document.parse()?;
        if upper.store != StoreLimits::default() {
            settings.store = upper.store;
        }
        settings.merge(upper);
    }
    Ok(settings)
}

fn built_in(name: &str) -> Option<(&'static str, &'static str)> {
    BUILT_IN.into_iter().find(|(known, _)| *known == name)
}

fn user_profile(name: &str, places: &Places) -> PathBuf {
    places.config_file(&format!("profiles/{name}.toml"))
}

/// Whether a profile is named by its path.
pub fn is_profile_file(name: &str) -> bool {
    name.contains('/') || name.ends_with(".toml")
}

fn where_profiles_are(name: &str, places: &Places) -> String {
    if is_profile_file(name) {
        return "no file has that path; check it".into();
    }
    let names = BUILT_IN.map(|(name, _)| name);
    suggestion(name, names)
        .map(|known| format!("did you mean `{known}`?"))
        .unwrap_or_else(|| {
            format!(
                "name one of {}, a file in {}, or the path of a TOML file",
                names.join(", "),
                places.config_file("profiles").display()
            )
        })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Flags, Policy, sample_places};

    #[test]
    fn both_config_folders_of_a_mac_count() {
        let folder = tempfile::tempdir().unwrap();
        let [library, dot_config] =
            ["library", "dot"].map(|name| folder.path().canonicalize().unwrap().join(name));
        let files = [
            (
                library.join("config.toml"),
                "[[rule]]\ncommand = 'one'\naction = 'deny'\n[store]\nmax_age_days = 3\n[ui]\ntheme = 'dark'",
            ),
            (
                dot_config.join("config.toml"),
                "[[rule]]\ncommand = 'two'\naction = 'deny'\n[ui]\ntheme = 'light'",
            ),
            (library.join("profiles/older.toml"), "extends = ['newer']"),
            (
                dot_config.join("profiles/newer.toml"),
                "[[rule]]\ncommand = 'three'\naction = 'deny'",
            ),
        ];
        for (file, text) in files {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, text).unwrap();
        }
        let places = Places {
            config: library,
            dot_config: Some(dot_config.clone()),
            ..sample_places()
        };
        let layers = Layers::load(Some("older"), "sh".as_ref(), &places).unwrap();
        let commands: Vec<_> = layers
            .rules
            .iter()
            .filter_map(|rule| rule.text.command.as_deref())
            .collect();
        assert_eq!(commands, ["three", "one", "two"]);
        let policy = Policy::new(layers, Flags::default(), places).unwrap();
        assert_eq!(
            (policy.limits.max_age_days, policy.ui.theme.as_deref()),
            (3, Some("light"))
        );
        assert!(
            policy
                .files
                .forbidden(&dot_config.join("config.toml"), false)
                .is_some()
        );
    }
}
