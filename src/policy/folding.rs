//! The patterns that say which files a review may fold away. A session records what its profile adds to the
//! built-in ones, so that it reads the same whatever becomes of the config.

use std::path::Path;
use std::sync::LazyLock;

use super::paths::{PathPattern, PathSet, Places};
use super::profile::Profile;
use crate::error::Result;
use crate::event::Folding;

static BASE: LazyLock<Profile> = LazyLock::new(|| {
    toml::from_str(include_str!("../../profiles/base.toml")).expect("the built-in file is tested")
});

pub struct FoldRules {
    pub generated: PathSet,
    pub dependencies: PathSet,
    never: PathSet,
    tool_settings: PathSet,
    secret: PathSet,
    not_secret: PathSet,
}

fn unfolded(profile: &Profile) -> impl Iterator<Item = &PathPattern> {
    let files = &profile.files;
    let lists = [&files.protect, &files.tool_settings, &files.secret];
    lists
        .into_iter()
        .flatten()
        .chain(&profile.lineage.instructions)
}

/// What `profile` says of the workspace beyond the base profile.
pub(super) fn additions(profile: &Profile, places: &Places) -> Folding {
    let added = |all: Vec<&PathPattern>, base: Vec<&PathPattern>| {
        let is_added = |pattern: &&str| {
            let path = places.expand(Path::new(pattern));
            base.iter().all(|known| known.as_ref() != *pattern)
                && path.is_some_and(|path| path.starts_with(&places.workspace))
        };
        let texts = all.into_iter().map(AsRef::as_ref);
        texts.filter(is_added).map(Into::into).collect()
    };
    Folding {
        generated: added(
            profile.lineage.generated.iter().collect(),
            BASE.lineage.generated.iter().collect(),
        ),
        never: added(unfolded(profile).collect(), unfolded(&BASE).collect()),
    }
}

impl FoldRules {
    pub fn new(additions: &Folding, places: &Places) -> Result<Self> {
        let Profile { files, lineage, .. } = &*BASE;
        let set = |built_in: &[PathPattern], added: &[String]| {
            let added = added.iter().map(String::as_str);
            PathSet::new(built_in.iter().map(AsRef::as_ref).chain(added), places)
        };
        let mut never = set(&files.protect, &additions.never)?;
        never.extend(set(&lineage.instructions, &[])?);
        Ok(Self {
            generated: set(&lineage.generated, &additions.generated)?,
            dependencies: set(&lineage.dependencies, &[])?,
            never,
            tool_settings: set(&files.tool_settings, &[])?,
            secret: set(&files.secret, &[])?,
            not_secret: set(&files.not_secret, &[])?,
        })
    }

    /// Whether it is a protected, instruction or secret file.
    pub fn never_folds(&self, path: &Path) -> bool {
        self.never.contains(path)
            || self.tool_settings.contains(path) && !self.dependencies.contains(path)
            || self.is_secret(path)
    }

    pub fn is_secret(&self, path: &Path) -> bool {
        self.secret.contains(path) && !self.not_secret.contains(path)
    }
}
