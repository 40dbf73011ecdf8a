//! Finds the profile for a command, and lays the user's and the project's files over it.

use std::path::{Path, PathBuf};

use super::document::Document;
use super::paths::{Places, canonical};
use super::profile::{Profile, Ui};
use crate::error::{Error, Result};

const BUILT_IN: [(&str, &str); 3] = [
    ("base", include_str!("../../profiles/base.toml")),
    ("claude", include_str!("../../profiles/claude.toml")),
    ("demo", include_str!("../../profiles/demo.toml")),
];
const MAX_PROFILES: usize = 32;

pub struct Layers {
    pub name: String,
    pub profile: Profile,
    /// Every file that was read. The agent must not change these unasked.
    pub sources: Vec<PathBuf>,
    pub warnings: Vec<String>,
    built_in_used: Vec<&'static str>,
}

impl Layers {
    pub fn load(chosen: Option<&str>, program: &Path, places: &Places) -> Result<Self> {
        let by_program = program.file_name().and_then(|name| name.to_str()).filter(|name| {
            *name != "demo" && (built_in(name).is_some() || user_profile(name, places).exists())
        });
        let name = chosen.or(by_program).unwrap_or("base");
        let mut layers = Self {
            name: Path::new(name).file_stem().unwrap_or_default().to_string_lossy().into(),
            profile: Profile::default(),
            sources: Vec::new(),
            warnings: Vec::new(),
            built_in_used: Vec::new(),
        };
        // Every profile stands on `base`, so that none can forget to hide the credential stores.
        for name in ["base", name] {
            if !layers.add_named(name, &places.workspace, places)? {
                return Err(
                    Error::new(format!("there is no profile `{name}`")).hint(where_profiles_are(places))
                );
            }
        }
        layers.add_file(&places.config.join("config.toml"), places)?;
        if let Some(project) = Document::read(&places.workspace.join(".chiton.toml"))? {
            let (narrow, ignored) = project.parse::<Profile>()?.narrowing();
            layers.profile.merge(narrow);
            if !ignored.is_empty() {
                layers.warnings.push(format!(
                    ".chiton.toml can only take rights away; ignored: {}. To apply all of it, pass --profile ./.chiton.toml",
                    ignored.join(", ")
                ));
            }
        }
        if layers.sources.contains(&places.workspace.join(".chiton.toml")) {
            layers.warnings.clear();
        }
        Ok(layers)
    }

    /// False if there is no such profile.
    fn add_named(&mut self, name: &str, folder: &Path, places: &Places) -> Result<bool> {
        if name.contains('/') || name.ends_with(".toml") {
            return self.add_file(&folder.join(name), places);
        }
        let built_in = built_in(name);
        if let Some((name, text)) = built_in.filter(|(name, _)| !self.built_in_used.contains(name)) {
            self.built_in_used.push(name);
            self.add(&Document::embedded(name, text), folder, places)?;
        }
        Ok(self.add_file(&user_profile(name, places), places)? || built_in.is_some())
    }

    fn add_file(&mut self, path: &Path, places: &Places) -> Result<bool> {
        let source = canonical(path);
        if self.sources.contains(&source) {
            return Ok(true);
        }
        let Some(document) = Document::read(path)? else { return Ok(false) };
        if self.sources.len() == MAX_PROFILES {
            return Err(Error::new(format!(
                "{}: more than {MAX_PROFILES} profiles extend each other",
                path.display()
            )));
        }
        self.sources.push(source);
        self.add(&document, path.parent().unwrap_or(path), places).map(|()| true)
    }

    fn add(&mut self, document: &Document, folder: &Path, places: &Places) -> Result<()> {
        let profile: Profile = document.parse()?;
        for parent in &profile.extends {
            if !self.add_named(parent.get_ref(), folder, places)? {
                let cause = format!("there is no profile `{}`", parent.get_ref());
                return Err(document.fault(parent.span(), &cause).hint(where_profiles_are(places)));
            }
        }
        self.profile.merge(profile);
        Ok(())
    }
}

/// The look and keys that the user chose, for screens that start no agent.
pub fn ui_settings(places: &Places) -> Result<Ui> {
    let config = Document::read(&places.config.join("config.toml"))?;
    config.map_or(Ok(Ui::default()), |config| Ok(config.parse::<Profile>()?.ui))
}

fn built_in(name: &str) -> Option<(&'static str, &'static str)> {
    BUILT_IN.into_iter().find(|(known, _)| *known == name)
}

fn user_profile(name: &str, places: &Places) -> PathBuf {
    places.config.join("profiles").join(format!("{name}.toml"))
}

fn where_profiles_are(places: &Places) -> String {
    format!(
        "name `base`, `claude`, a file in {}, or the path of a TOML file",
        places.config.join("profiles").display()
    )
}
