//! Sets of paths, written as patterns.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use super::globs::{Letters, TreeGlob, glob};

use crate::error::{Context, Error, Result};

const MAX_LINKS: u8 = 40;

/// The folders that patterns are written against. All are canonical.
#[derive(Debug, Clone)]
pub struct Places {
    pub workspace: PathBuf,
    pub home: PathBuf,
    pub config: PathBuf,
    pub store: PathBuf,
    /// Package caches that only sandboxed programs use.
    pub cache: PathBuf,
    /// Where forks are made.
    pub forks: PathBuf,
    /// In a fork, the workspace that it is a copy of.
    pub origin: Option<PathBuf>,
    /// The policy file that nothing overrides.
    pub administrator: PathBuf,
    /// `~/.config/chiton`, on a system whose own place for `config` is another. Both are read.
    pub dot_config: Option<PathBuf>,
}

impl Places {
    /// For reading the workspace's patterns from another folder.
    pub fn with_workspace(&self, folder: &Path) -> Self {
        Self {
            workspace: folder.into(),
            ..self.clone()
        }
    }

    pub fn discover() -> Result<Self> {
        let base = directories::BaseDirs::new()
            .ok_or_else(|| Error::new("cannot find the home folder").hint("set HOME"))?;
        Ok(Self {
            workspace: std::env::current_dir().context("cannot find the current folder")?,
            home: canonical(base.home_dir()),
            config: canonical(&base.config_dir().join("chiton")),
            store: canonical(&base.data_dir().join("chiton")),
            cache: canonical(&base.cache_dir().join("chiton")),
            forks: canonical(&base.data_dir().join("chiton-forks")),
            origin: None,
            administrator: "/etc/chiton/policy.toml".into(),
            dot_config: cfg!(target_os = "macos")
                .then(|| canonical(&base.home_dir().join(".config/chiton"))),
        })
    }

    /// In a fork: the top of the original, and of the copy.
    fn fork_tops(&self) -> Option<(&Path, &Path)> {
        let depth = self
            .workspace
            .strip_prefix(&self.forks)
            .ok()?
            .iter()
            .count()
            .checked_sub(2)?;
        Some((
            self.origin.as_ref()?.ancestors().nth(depth)?,
            self.workspace.ancestors().nth(depth)?,
        ))
    }

    /// The fork's copy of a path of the original. None for any other path, and outside a fork.
    pub fn in_fork(&self, path: &Path) -> Option<PathBuf> {
        let (origin, root) = self.fork_tops()?;
        Some(root.iter().chain(path.strip_prefix(origin).ok()?).collect())
    }

    /// The same for a pattern. The result is relative, as the fork's own path may hold any character.
    pub fn pattern_in_fork(&self, pattern: &str) -> Option<String> {
        let (origin, root) = self.fork_tops()?;
        let expanded = self.expand(Path::new(pattern))?;
        let up = self
            .workspace
            .strip_prefix(root)
            .ok()?
            .iter()
            .map(|_| "../");
        Some(format!(
            "./{}{}",
            up.collect::<String>(),
            expanded.strip_prefix(origin).ok()?.to_str()?
        ))
    }

    /// The later counts for more.
    pub fn config_folders(&self) -> impl DoubleEndedIterator<Item = &PathBuf> {
        [&self.config].into_iter().chain(
            self.dot_config
                .iter()
                .filter(|folder| **folder != self.config),
        )
    }

    pub fn user_configs(&self) -> impl Iterator<Item = PathBuf> {
        self.config_folders()
            .map(|folder| folder.join("config.toml"))
    }

    /// A profile or a theme of the user's. If there is none, where it would be.
    pub fn config_file(&self, name: &str) -> PathBuf {
        let files: Vec<_> = self
            .config_folders()
            .rev()
            .map(|folder| folder.join(name))
            .collect();
        files
            .iter()
            .find(|file| file.exists())
            .unwrap_or(&files[0])
            .clone()
    }

    /// The one that takes grants.
    pub fn user_config(&self) -> PathBuf {
        self.config.join("config.toml")
    }

    /// Tells this workspace from others of the same name.
    fn project_key(&self) -> String {
        let project = self.origin.as_ref().unwrap_or(&self.workspace);
        let name: String = project
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .chars()
            .take(40)
            .collect();
        format!(
            "{name}-{:.16}",
            blake3::hash(project.as_os_str().as_encoded_bytes()).to_hex()
        )
    }

    /// Grants are the user's own, so they stay out of the project's folder.
    pub fn project_grants(&self) -> PathBuf {
        self.config
            .join("projects")
            .join(self.project_key() + ".toml")
    }

    pub fn trust_record(&self) -> PathBuf {
        self.store.join("trusted").join(self.project_key())
    }

    /// For what agents have committed to the repository with this git folder.
    pub fn commits_record(&self, git_folder: &Path) -> PathBuf {
        let hash = blake3::hash(git_folder.as_os_str().as_encoded_bytes());
        self.store.join("commits").join(&hash.to_hex()[..16])
    }

    /// For the permissions that the project gives in an agent's own settings.
    pub fn agent_trust_record(&self, agent: super::Adapter) -> PathBuf {
        self.store
            .join("trusted")
            .join(format!("{}.{agent:?}", self.project_key()))
    }

    /// As `canonical`, with no look at the folders that are known to be so.
    pub(super) fn canonical(&self, path: &Path) -> PathBuf {
        let below = [&self.workspace, &self.home]
            .into_iter()
            .find_map(|known| Some((known.clone(), path.strip_prefix(known).ok()?)));
        let (start, rest) = below.unwrap_or((PathBuf::new(), path));
        canonical_from(start, rest)
    }

    /// Expands `~`, a leading `$VARIABLE` and relative paths. None if the variable is not set.
    pub fn expand(&self, path: &Path) -> Option<PathBuf> {
        let mut parts = path.components();
        let base = match parts.next().and_then(|first| first.as_os_str().to_str()) {
            Some("~") => self.home.clone(),
            Some(first) if first.starts_with('$') => {
                // `$FOLDER.lock` is beside that folder.
                let (name, ending) = first.split_at(first.find('.').unwrap_or(first.len()));
                let value: PathBuf = Path::new(&std::env::var_os(&name[1..])?)
                    .components()
                    .collect();
                let mut path = Some(value)
                    .filter(|value| value.is_absolute())?
                    .into_os_string();
                path.push(ending);
                path.into()
            }
            _ => return Some(self.workspace.join(path)),
        };
        Some(parts.fold(base, |path, part| path.join(part)))
    }
}

/// Follows every symlink, also where the end of the path does not exist yet.
pub fn canonical(path: &Path) -> PathBuf {
    canonical_from(PathBuf::new(), path)
}

/// The same for a path below a folder that is canonical already.
pub fn canonical_from(folder: PathBuf, path: &Path) -> PathBuf {
    follow(folder, path, &mut { MAX_LINKS })
}

fn follow(mut resolved: PathBuf, path: &Path, links_left: &mut u8) -> PathBuf {
    // Nothing below a missing folder is a link, and most paths of a profile are missing.
    let mut is_missing = false;
    for part in path.components() {
        match part {
            Component::CurDir => {}
            Component::ParentDir => {
                resolved.pop();
                is_missing = false;
            }
            Component::RootDir => resolved.push(part),
            part => {
                resolved.push(part);
                if is_missing || *links_left == 0 {
                    continue;
                }
                match resolved.read_link() {
                    Ok(target) => {
                        *links_left -= 1;
                        resolved.pop();
                        resolved = follow(resolved, &target, links_left);
                    }
                    Err(error) => is_missing = error.kind() == std::io::ErrorKind::NotFound,
                }
            }
        }
    }
    resolved
}

/// One pattern: a canonical path, or a glob below one.
#[derive(Debug, Clone, PartialEq)]
pub struct Shape {
    pub start: PathBuf,
    pub glob: Option<String>,
}

impl From<PathBuf> for Shape {
    fn from(start: PathBuf) -> Self {
        Self { start, glob: None }
    }
}

impl Shape {
    /// The paths that it names just now, without what is beneath them.
    pub fn existing(&self) -> Result<Vec<PathBuf>> {
        const MAX_SEARCHED: usize = 2_000_000;
        let Some(pattern) = &self.glob else {
            return Ok(Vec::from_iter(
                self.start.symlink_metadata().map(|_| self.start.clone()),
            ));
        };
        let matcher = glob(pattern).context("bad pattern")?.compile_matcher();
        let depth = if pattern.contains("**") {
            usize::MAX
        } else {
            pattern.matches('/').count()
        };
        let mut found = Vec::new();
        let mut folders = vec![(self.start.clone(), 0)];
        let mut searched = 0;
        while let Some((folder, level)) = folders.pop() {
            for entry in folder
                .read_dir()
                .into_iter()
                .flatten()
                .flatten()
                .inspect(|_| searched += 1)
            {
                match entry.path() {
                    path if path
                        .strip_prefix(&self.start)
                        .is_ok_and(|name| matcher.is_match(name)) =>
                    {
                        found.push(path);
                    }
                    path if level < depth && entry.file_type().is_ok_and(|kind| kind.is_dir()) => {
                        folders.push((path, level + 1));
                    }
                    _ => {}
                }
            }
            if searched > MAX_SEARCHED {
                return Err(Error::new(format!(
                    "{} is too large to search for `{pattern}`",
                    self.start.display()
                ))
                .hint("name the paths"));
            }
        }
        Ok(found)
    }

    /// The folders that lead to it, as far as they have fixed names.
    pub fn folders(&self) -> Vec<Self> {
        let globs = self
            .glob
            .iter()
            .flat_map(|glob| glob.match_indices('/').map(|(end, _)| &glob[..end]));
        let named = globs.filter(|glob| {
            !glob.ends_with('*') && glob.matches('{').count() == glob.matches('}').count()
        });
        let above = self
            .start
            .ancestors()
            .skip(usize::from(self.glob.is_none()))
            .map(|folder| folder.to_owned().into());
        named
            .map(|glob| Self {
                start: self.start.clone(),
                glob: Some(glob.into()),
            })
            .chain(above)
            .collect()
    }
}

/// Each pattern matches the paths that it names, and everything beneath them.
#[derive(Debug, Default, Clone)]
pub struct PathSet {
    literals: Vec<PathBuf>,
    /// Globs are matched below their literal prefix, which need not be UTF-8.
    globs: Vec<(PathBuf, Vec<(String, TreeGlob)>)>,
}

impl PathSet {
    pub fn new<S: AsRef<str>>(
        patterns: impl IntoIterator<Item = S>,
        places: &Places,
    ) -> Result<Self> {
        let mut set = Self::default();
        let mut globs = BTreeMap::<_, Vec<_>>::new();
        for pattern in patterns {
            let (prefix, rest) = split_at_wildcard(pattern.as_ref());
            let Some(prefix) = places.expand(Path::new(prefix)) else {
                continue;
            };
            if rest.is_empty() || rest == "**" {
                set.add_with(&prefix, |path| places.canonical(path));
                continue;
            }
            let rest = rest.trim_end_matches("/**").trim_end_matches('/');
            let glob = TreeGlob::new(rest).context("bad pattern")?;
            globs
                .entry(places.canonical(&prefix))
                .or_default()
                .push((rest.into(), glob));
        }
        set.globs.extend(globs);
        Ok(set)
    }

    /// For patterns that are relative to the workspace. A name that is a symlink stands only for itself.
    pub fn of_names(patterns: &[PathPattern], places: &Places) -> Result<Self> {
        let mut set = Self::default();
        let mut globs = Vec::new();
        for pattern in patterns.iter().map(AsRef::as_ref) {
            if split_at_wildcard(pattern).1.is_empty() {
                set.literals.push(places.workspace.join(pattern));
            } else {
                globs.push((
                    pattern.into(),
                    TreeGlob::new(pattern).context("bad pattern")?,
                ));
            }
        }
        set.globs.push((places.workspace.clone(), globs));
        Ok(set)
    }

    /// Adds a path as it is written and, if it is a symlink, where it leads.
    pub fn add(&mut self, path: &Path) {
        self.add_with(path, canonical);
    }

    fn add_with(&mut self, path: &Path, canonical: impl Fn(&Path) -> PathBuf) {
        let link = path
            .parent()
            .zip(path.file_name())
            .map(|(parent, name)| canonical(parent).join(name));
        let real = link
            .as_ref()
            .is_none_or(|link| link.is_symlink())
            .then(|| canonical(path));
        for path in link.into_iter().chain(real) {
            if !self
                .literals
                .iter()
                .any(|known| known.as_os_str() == path.as_os_str())
            {
                self.literals.push(path);
            }
        }
    }

    pub fn extend(&mut self, other: Self) {
        for path in &other.literals {
            self.add_with(path, Path::to_path_buf);
        }
        self.globs.extend(other.globs);
    }

    pub fn contains(&self, path: &Path) -> bool {
        self.contains_below(path, Path::new("/"))
    }

    /// Like `contains`, counting only the patterns that start at or below `top`.
    pub fn contains_below(&self, path: &Path, top: &Path) -> bool {
        let applies = |start: &Path| is_beneath(path, start) && is_beneath(start, top);
        let matches = |(start, globs): &(PathBuf, Vec<(String, TreeGlob)>)| {
            let rest = &path.as_os_str().as_encoded_bytes()[start.as_os_str().len()..];
            let (rest, letters) = (rest.strip_prefix(b"/").unwrap_or(rest), Letters::of(rest));
            globs.iter().any(|(_, glob)| glob.matches(rest, letters))
        };
        self.literals.iter().any(|literal| applies(literal))
            || self
                .globs
                .iter()
                .any(|group| applies(&group.0) && matches(group))
    }

    pub fn shapes(&self) -> Vec<Shape> {
        let globs = self.globs.iter().flat_map(|(start, globs)| {
            globs.iter().map(|(text, _)| Shape {
                start: start.clone(),
                glob: Some(text.clone()),
            })
        });
        self.literals
            .iter()
            .cloned()
            .map(Shape::from)
            .chain(globs)
            .collect()
    }

    pub fn literals(&self) -> &[PathBuf] {
        &self.literals
    }

    /// The literal members, and the folders below which the others lie.
    pub fn starts(&self) -> impl Iterator<Item = &Path> {
        self.literals
            .iter()
            .chain(self.globs.iter().map(|(start, _)| start))
            .map(PathBuf::as_path)
    }

    /// Whether `path` is a literal member or a folder on the way to one.
    pub fn leads_to_literal(&self, path: &Path) -> bool {
        self.literals
            .iter()
            .any(|literal| is_beneath(literal, path))
    }
}

/// `Path::starts_with` for canonical paths, without parsing components: this runs on every open.
pub fn is_beneath(path: &Path, folder: &Path) -> bool {
    let [path, folder] = [path, folder].map(|path| path.as_os_str().as_encoded_bytes());
    (path.get(folder.len()).is_none_or(|next| *next == b'/') || folder == b"/")
        && path.starts_with(folder)
}

fn split_at_wildcard(pattern: &str) -> (&str, &str) {
    match pattern.find(['*', '?', '[', '{']) {
        Some(wildcard) => {
            pattern.split_at(pattern[..wildcard].rfind('/').map_or(0, |slash| slash + 1))
        }
        None => (pattern, ""),
    }
}

/// Shared folders in which the agent may make, and then change, entries of its own.
pub const TEMP_FOLDERS: [&str; 5] = [
    "/tmp",
    "/var/tmp",
    "/dev/shm",
    "/private/tmp",
    "/private/var/tmp",
];

pub fn is_temp_folder(path: &Path) -> bool {
    TEMP_FOLDERS.iter().any(|folder| path == Path::new(folder))
}

/// The entry of a temp folder that holds `path`.
pub fn temp_entry(path: &Path) -> Option<&Path> {
    path.ancestors()
        .find(|entry| entry.parent().is_some_and(is_temp_folder))
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct PathPattern(String);

impl TryFrom<String> for PathPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.trim().is_empty() {
            return Err("a path cannot be empty; write \".\" for the workspace".into());
        }
        if text.starts_with('~') && text != "~" && !text.starts_with("~/") {
            return Err(format!(
                "`{text}`: only `~/` is expanded; write the full path"
            ));
        }
        glob(&text).map_err(|error| format!("bad pattern `{text}`: {}", error.kind()))?;
        Ok(Self(text))
    }
}

impl AsRef<str> for PathPattern {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn places() -> Places {
        Places {
            workspace: "/nowhere/home/work [1]".into(),
            home: "/nowhere/home".into(),
            config: "/nowhere/home/.config/chiton".into(),
            store: "/nowhere/home/.local/share/chiton".into(),
            cache: "/nowhere/home/.cache/chiton".into(),
            forks: "/nowhere/forks".into(),
            origin: None,
            administrator: "/nowhere/policy.toml".into(),
            dot_config: None,
        }
    }

    #[test]
    fn patterns_cover_what_is_beneath() {
        let places = places();
        let set = PathSet::new(
            [
                "~/notes",
                "../sibling",
                "**/.envrc",
                "~/.a.json*",
                "$UNSET_X/y",
            ],
            &places,
        )
        .unwrap();
        for inside in [
            "notes/a",
            "sibling",
            "work [1]/.envrc",
            "work [1]/a/b/.envrc",
            ".a.json.lock/x",
        ] {
            assert!(set.contains(&places.home.join(inside)), "{inside}");
        }
        for outside in ["notes2", ".envrc", "work [1]/envrc", "x/.a.json", "y"] {
            assert!(!set.contains(&places.home.join(outside)), "{outside}");
        }
    }

    #[test]
    fn canonical_follows_dangling_links_and_survives_loops() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        std::os::unix::fs::symlink("missing/end", root.join("dangling")).unwrap();
        std::os::unix::fs::symlink("loop", root.join("loop")).unwrap();
        assert_eq!(
            canonical(&root.join("dangling/../x")),
            root.join("missing/x")
        );
        assert_eq!(canonical(&root.join("loop")), root.join("loop"));
    }
}
