//! Which files mean what to lineage.

use schemars::JsonSchema;
use serde::Deserialize;

use super::paths::PathPattern;
use super::paths::{PathSet, Places};
use crate::error::Result;

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LineageText {
    /// Other people's code. To read it is untrusted input.
    pub dependencies: Vec<PathPattern>,
    /// What installers and builds write. Their own downloads do not make it planted.
    pub generated: Vec<PathPattern>,
    /// What tools note for themselves. To read it is not to run it.
    pub caches: Vec<PathPattern>,
    /// What agents load as instructions or memory.
    pub instructions: Vec<PathPattern>,
    /// What runs later by itself, at an install, a build or a push.
    pub persistence: Vec<PathPattern>,
}

impl LineageText {
    pub fn merge(
        &mut self,
        Self {
            dependencies,
            generated,
            caches,
            instructions,
            persistence,
        }: Self,
    ) {
        self.dependencies.extend(dependencies);
        self.generated.extend(generated);
        self.caches.extend(caches);
        self.instructions.extend(instructions);
        self.persistence.extend(persistence);
    }
}

#[derive(Debug)]
pub struct LineageRules {
    pub dependencies: PathSet,
    pub generated: PathSet,
    pub caches: PathSet,
    pub instructions: PathSet,
    pub persistence: PathSet,
}

impl LineageRules {
    pub fn new(text: &LineageText, places: &Places) -> Result<Self> {
        let with_cache = |patterns| {
            PathSet::new::<&PathPattern>(patterns, places).map(|mut set| {
                set.add(&places.cache);
                set
            })
        };
        Ok(Self {
            dependencies: with_cache(&text.dependencies)?,
            generated: with_cache(&text.generated)?,
            caches: with_cache(&text.caches)?,
            instructions: PathSet::new(&text.instructions, places)?,
            persistence: PathSet::new(&text.persistence, places)?,
        })
    }
}
