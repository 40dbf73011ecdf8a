//! Tells source from what a review folds into one line for each folder: generated files, and those that git ignores.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::git::{self, Ignores, index};
use crate::event::{Change, Folding};
use crate::policy::folding::FoldRules;
use crate::policy::git::Repository;
use crate::policy::known::KNOWN;
use crate::policy::{Places, is_beneath};

/// Of folders. Paths mostly come in order, so an old one is seldom asked about again.
const MAX_REMEMBERED: usize = 20_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FoldKind {
    Generated,
    Ignored,
}

/// Where a path is folded into.
#[derive(Debug, Clone)]
pub struct Fold {
    pub folder: Arc<Path>,
    pub kind: FoldKind,
}

/// What holds for everything in a folder.
#[derive(Clone)]
struct Place {
    fold: Option<Fold>,
    /// Of its work tree, or else the workspace.
    top: Arc<Path>,
}

/// What has been read from the disk.
#[derive(Default)]
struct Known {
    places: HashMap<PathBuf, Place>,
    ignores: Ignores,
    /// By the top of each work tree.
    tracked: HashMap<Arc<Path>, BTreeSet<PathBuf>>,
}

/// The default folds nothing.
#[derive(Default)]
pub struct Folds {
    pub workspace: PathBuf,
    additions: Folding,
    /// A fold is open if one of these is its folder, or lies in it.
    opened: Vec<PathBuf>,
    /// None if the patterns cannot be resolved. Then nothing is hidden.
    rules: OnceCell<Option<FoldRules>>,
    known: RefCell<Known>,
}

impl Known {
    /// Whether git tracks this path, or one below it.
    fn is_tracked(&mut self, path: &Path, top: &Arc<Path>) -> bool {
        let tracked = self.tracked.entry(top.clone()).or_insert_with(|| {
            let repository = Repository::around(top, Path::new("/"));
            index::read(&repository, |path, _| Some(path))
                .into_iter()
                .collect()
        });
        let next = tracked.range(path.to_owned()..).next();
        next.is_some_and(|next| next.starts_with(path))
    }
}

impl Folds {
    pub fn new(workspace: &Path, additions: &Folding) -> Self {
        Self {
            workspace: workspace.into(),
            additions: additions.clone(),
            ..Self::default()
        }
    }

    /// A copy that reads the disk afresh, with the folds open that these paths lead into.
    pub fn opening(&self, opened: Vec<PathBuf>) -> Self {
        Self {
            opened,
            ..Self::new(&self.workspace, &self.additions)
        }
    }

    /// Call this for each new change, as it may bear on what git ignores or tracks.
    pub fn note(&mut self, change: &Change) {
        if change.path.ends_with(".gitignore") && self.of(change).is_none()
            || index::is_index(change)
        {
            self.known.take();
        }
    }

    fn rules(&self) -> Option<&FoldRules> {
        let load = || {
            let places = Places::discover()
                .ok()
                .filter(|_| self.workspace.is_absolute())?;
            FoldRules::new(&self.additions, &places.with_workspace(&self.workspace)).ok()
        };
        self.rules.get_or_init(load).as_ref()
    }

    /// None for source.
    pub fn of(&self, change: &Change) -> Option<Fold> {
        let is_folder = change.before.is_folder() || change.after.is_folder();
        let fold = self.of_path(&change.path, is_folder)?;
        let opens =
            |opened: &PathBuf| opened.starts_with(&fold.folder) && change.path.starts_with(opened);
        (!self.opened.iter().any(opens)).then_some(fold)
    }

    /// Whether a tool makes this file, and so can make it again.
    pub fn is_generated(&self, file: &Path) -> bool {
        self.surely_generated(file, false).is_some()
            || KNOWN.generated.lock_files.contains(&name_of(file))
    }

    pub fn is_secret(&self, file: &Path) -> bool {
        self.rules().is_some_and(|rules| rules.is_secret(file))
    }

    /// To fold a file by mistake costs little. To take it for one that can be made again costs the file.
    fn surely_generated(&self, path: &Path, is_folder: bool) -> Option<Fold> {
        let fold = self
            .of_path(path, is_folder)
            .filter(|fold| fold.kind == FoldKind::Generated)?;
        let known = &mut *self.known.borrow_mut();
        let top = self.place(&fold.folder, self.rules()?, known).top;
        let is_in_doubt = KNOWN
            .generated
            .doubtful_folders
            .contains(&name_of(&fold.folder))
            && !KNOWN.generated.files.contains(&name_of(path))
            && git::has_repository(&top);
        let mut parts = path.ancestors().take_while(|part| **part != *top);
        let is_sure = !known.is_tracked(path, &top)
            && (!is_in_doubt
                || parts.any(|part| known.ignores.names(part, is_folder || part != path, &top)));
        is_sure.then_some(fold)
    }

    /// The smallest whole that a tool makes and that holds this path: a cache, an installation, or just the file.
    pub fn generated_whole(&self, path: &Path) -> Option<PathBuf> {
        let fold = self.surely_generated(path, path.is_dir())?;
        if self.surely_generated(&fold.folder, true).is_none() {
            return Some(path.into());
        }
        let is_cache = |folder: &&Path| {
            let name = name_of(folder);
            KNOWN.generated.folders.contains(&name) || name == KNOWN.readers.bytecode.folder
        };
        let inner = path
            .ancestors()
            .take_while(|folder| **folder != *fold.folder)
            .find(is_cache);
        Some(inner.unwrap_or(&fold.folder).into())
    }

    fn of_path(&self, path: &Path, is_folder: bool) -> Option<Fold> {
        let rules = self.rules()?;
        if !is_beneath(path, &self.workspace) || *path == self.workspace {
            return None;
        }
        let known = &mut *self.known.borrow_mut();
        let folder = if is_folder { path } else { path.parent()? };
        let Place { fold, top } = self.place(folder, rules, known);
        let fold = match fold {
            Some(fold) if is_folder || fold.kind == FoldKind::Generated => fold,
            None if is_folder => return None,
            _ => {
                let is_generated = KNOWN.generated.files.contains(&name_of(path))
                    || rules.generated.contains(path) && !rules.generated.contains(folder);
                let folds =
                    is_generated || fold.is_some() || known.ignores.names(path, false, &top);
                if !folds || known.is_tracked(path, &top) {
                    return None;
                }
                Fold {
                    folder: fold.map_or(folder.into(), |fold| fold.folder),
                    kind: if is_generated {
                        FoldKind::Generated
                    } else {
                        FoldKind::Ignored
                    },
                }
            }
        };
        (!rules.never_folds(path)).then_some(fold)
    }

    fn place(&self, folder: &Path, rules: &FoldRules, known: &mut Known) -> Place {
        if let Some(place) = known.places.get(folder) {
            return place.clone();
        }
        let place = match folder.parent().filter(|_| folder != self.workspace) {
            Some(parent) => {
                let above = self.place(parent, rules, known);
                place_below(above, folder, rules, known)
            }
            None => {
                let top = Repository::around(folder, Path::new("/")).top;
                Place {
                    fold: None,
                    top: top.as_deref().unwrap_or(folder).into(),
                }
            }
        };
        if known.places.len() >= MAX_REMEMBERED {
            known.places.clear();
        }
        known.places.insert(folder.into(), place.clone());
        place
    }
}

fn place_below(above: Place, folder: &Path, rules: &FoldRules, known: &mut Known) -> Place {
    if above
        .fold
        .as_ref()
        .is_some_and(|fold| fold.kind == FoldKind::Generated)
    {
        return above;
    }
    // An agent's own worktree lies in an ignored folder, and holds source all the same.
    if git::has_repository(folder) {
        return Place {
            fold: None,
            top: folder.into(),
        };
    }
    let top = above.top;
    let name = name_of(folder);
    let is_ignored = above.fold.is_some() || known.ignores.names(folder, true, &top);
    let is_outermost = folder
        .parent()
        .is_none_or(|parent| !rules.generated.contains(parent));
    let has_the_name = rules.generated.contains(folder) && is_outermost
        || KNOWN.generated.folders.contains(&name)
        || is_ignored && KNOWN.generated.ignored_folders.contains(&name);
    // A project may call a folder of its source `build` or `target`.
    let is_generated =
        has_the_name && (rules.dependencies.contains(folder) || !known.is_tracked(folder, &top));
    let own = |kind| Fold {
        folder: folder.into(),
        kind,
    };
    let fold = if is_generated {
        Some(own(FoldKind::Generated))
    } else {
        above.fold.or(is_ignored.then(|| own(FoldKind::Ignored)))
    };
    Place { fold, top }
}

fn name_of(path: &Path) -> std::borrow::Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}
