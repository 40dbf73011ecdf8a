//! Which files of a git folder later run on the host, and which config keys are harmless.

use std::path::{Path, PathBuf};

use super::document::read_small;
use super::paths::canonical;
use super::patterns::wildcard_matches;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GitFile {
    /// The git folder, or one inside it that leads to guarded files: free as a folder, guarded as anything else.
    Waypoint,
    Config,
    Hook,
    /// Sends git elsewhere for its config and hooks, or holds commands for it to run.
    Redirect,
}

/// Classifies a path that is given relative to a git folder.
pub fn classify(inside: &Path) -> Option<GitFile> {
    let parts: Vec<_> = inside
        .iter()
        .map(|part| part.to_string_lossy().to_lowercase())
        .collect();
    let parts: Vec<&str> = parts.iter().map(String::as_str).collect();
    // A submodule's name may have any number of parts, so its git folder may start anywhere.
    let nested = matches!(parts.first(), Some(&"modules" | &"worktrees"));
    let starts = if nested { 1..parts.len() } else { 0..1 };
    let guarded = starts.into_iter().find_map(|start| match &parts[start..] {
        ["config" | "config.worktree"] => Some(GitFile::Config),
        ["commondir"] => Some(GitFile::Redirect),
        ["hooks", name] if name.ends_with(".sample") => None,
        ["hooks", _, ..] => Some(GitFile::Hook),
        _ => None,
    });
    guarded.or((parts.is_empty() || parts == ["hooks"]).then_some(GitFile::Waypoint))
}

/// Where a file leads that holds `prefix` and a path.
pub fn pointer(file: &Path, prefix: &str) -> Option<PathBuf> {
    let text = String::from_utf8(read_small(file, 4096).ok()?).ok()?;
    Some(canonical(
        &file.parent()?.join(text.strip_prefix(prefix)?.trim()),
    ))
}

/// The git folder that a push to this path goes to, found as git finds it.
pub fn folder_at(path: &Path) -> Option<PathBuf> {
    let mut suffixed = path.as_os_str().to_owned();
    suffixed.push(".git");
    let is_git_folder =
        |folder: &PathBuf| folder.join("HEAD").is_file() && folder.join("objects").is_dir();
    let folder = [path.join(".git"), path.into(), suffixed.into()]
        .into_iter()
        .find(is_git_folder)?;
    Some(canonical(&folder))
}

/// The repository around a workspace.
#[derive(Debug, Default, Clone)]
pub struct Repository {
    pub top: Option<PathBuf>,
    /// Its git folder and, for a linked worktree, the one that it shares.
    pub folders: Vec<PathBuf>,
}

impl Repository {
    /// Stops below the home folder, which some people keep under git as a whole.
    pub fn around(workspace: &Path, home: &Path) -> Self {
        let is_git_folder = |folder: &Path| folder.join("HEAD").is_file();
        for top in workspace
            .ancestors()
            .take_while(|folder| !home.starts_with(folder))
        {
            let dot_git = top.join(".git");
            let own = pointer(&dot_git, "gitdir:").unwrap_or_else(|| canonical(&dot_git));
            let common = pointer(&own.join("commondir"), "").unwrap_or_else(|| own.clone());
            if is_git_folder(&own) && is_git_folder(&common) && common.join("objects").is_dir() {
                return Self {
                    top: Some(top.into()),
                    folders: vec![common, own],
                };
            }
        }
        Self::default()
    }

    /// The last value of a key, given in lower case, in the repository's own config.
    pub fn setting(&self, key: &str) -> Option<String> {
        let config = read_small(&self.folders.first()?.join("config"), 1 << 20).ok()?;
        let (section, _) = key.split_once('.')?;
        // Other sections may hold what `parse_config` does not take.
        let text = String::from_utf8_lossy(&config);
        let mut is_wanted = false;
        let mut wanted = String::new();
        for line in text.trim_start_matches('\u{feff}').lines() {
            let line = line.split(['#', ';']).next().unwrap_or_default().trim();
            if let Some(header) = line.strip_prefix('[') {
                is_wanted = header.trim_end_matches(']').eq_ignore_ascii_case(section);
            }
            if is_wanted {
                wanted.extend([line, "\n"]);
            }
        }
        parse_config(wanted.as_bytes())?
            .into_iter()
            .rfind(|(name, _)| name == key)
            .map(|(_, value)| value)
    }

    /// Paths outside the guarded names that git will run or read as config all the same.
    pub fn delegated_paths(&self) -> Vec<PathBuf> {
        let (Some(top), Some(folder)) = (&self.top, self.folders.first()) else {
            return Vec::new();
        };
        let config = read_small(&folder.join("config"), 1 << 20).unwrap_or_default();
        let mut paths = Vec::new();
        for (key, value) in parse_config(&config).unwrap_or_default() {
            if key == "core.hookspath" {
                paths.push(top.join(value));
            } else if wildcard_matches("include*.path", &key) {
                paths.push(folder.join(value));
            }
        }
        let hooks = folder.join("hooks");
        let entries = hooks
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        paths.extend(
            entries
                .chain([hooks.clone()])
                .filter(|path| path.is_symlink()),
        );
        // `core.hooksPath = .` must not turn every edit into an ask.
        paths.retain(|path| !top.starts_with(canonical(path)));
        paths
    }
}

/// Keys that name no program, and no file from which git takes config or hooks.
#[rustfmt::skip]
const HARMLESS_KEYS: &[&str] = &[
    "core.repositoryformatversion", "core.filemode", "core.bare", "core.logallrefupdates", "core.ignorecase",
    "core.symlinks", "core.precomposeunicode", "core.autocrlf", "core.eol", "core.safecrlf", "core.quotepath",
    "core.sparsecheckout*", "core.untrackedcache", "core.abbrev", "core.compression", "core.whitespace",
    "core.longpaths", "core.commentchar", "extensions.objectformat", "extensions.worktreeconfig",
    "extensions.refstorage", "extensions.partialclone", "extensions.relativeworktrees", "index.*", "user.name",
    "user.email", "author.*", "committer.*", "branch.*.remote", "branch.*.pushremote", "branch.*.merge",
    "branch.*.rebase", "branch.*.description", "branch.*.vscode-merge-base", "branch.*.gh-merge-base",
    "branch.autosetup*", "branch.sort", "remote.*.url", "remote.*.pushurl", "remote.*.fetch", "remote.*.push",
    "remote.*.tagopt", "remote.*.mirror", "remote.*.prune", "remote.*.promisor", "remote.*.partialclonefilter",
    "remote.*.gh-resolved", "remote.pushdefault", "submodule.*.url", "submodule.*.active", "submodule.*.branch",
    "submodule.active", "pull.rebase", "pull.ff", "push.default", "push.autosetupremote", "push.followtags",
    "fetch.prune", "merge.ff", "merge.conflictstyle", "rebase.autostash", "rebase.autosquash", "rerere.*",
    "commit.gpgsign", "tag.gpgsign", "init.defaultbranch", "color.*", "advice.*", "status.*", "gc.auto",
    "maintenance.auto", "diff.renames", "diff.algorithm", "lfs.repositoryformatversion",
    "receive.denycurrentbranch", "receive.denynonfastforwards",
];

/// The first setting of `new` that `old` lacks and that is not known to be harmless.
/// `is_inside` vets the work tree of a submodule.
pub fn risky_setting(old: &[u8], new: &[u8], is_inside: impl Fn(&str) -> bool) -> Option<String> {
    let Some(new) = parse_config(new) else {
        return Some("text that chiton cannot vet".into());
    };
    let old = parse_config(old).unwrap_or_default();
    let is_harmless = |(key, value): &(String, String)| {
        // `ext::COMMAND` is a URL too, and a branch's remote may be a URL.
        let names_helper =
            (key.ends_with("url") || key.ends_with("remote") || key.ends_with("default"))
                && (value.starts_with('-')
                    || value
                        .split(['/', '['])
                        .next()
                        .is_some_and(|head| head.contains("::")));
        HARMLESS_KEYS
            .iter()
            .any(|pattern| wildcard_matches(pattern, key))
            && !names_helper
            || key == "core.worktree" && !value.contains(['\\', '#', ';']) && is_inside(value)
    };
    new.into_iter()
        .find(|setting| !old.contains(setting) && !is_harmless(setting))
        .map(|(key, _)| key)
}

/// Reads config as git writes it. Anything that git might read another way is None, which asks.
fn parse_config(bytes: &[u8]) -> Option<Vec<(String, String)>> {
    let is_name = |name: &str| {
        !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
    };
    let text = String::from_utf8_lossy(bytes);
    let mut section = None;
    let mut settings = Vec::new();
    for line in text.lines().map(|line| line.trim_matches([' ', '\t'])) {
        if line.contains(['\0', '\r']) || line.ends_with('\\') {
            return None;
        }
        if line.is_empty() || line.starts_with(['#', ';']) {
            continue;
        }
        if let Some(header) = line.strip_prefix('[') {
            let header = header.strip_suffix(']')?;
            let (name, subsection) = match header.split_once(" \"") {
                Some((name, quoted)) => (name, format!(".{}", quoted.strip_suffix('"')?)),
                None => (header, String::new()),
            };
            let is_plain = is_name(name) && !subsection.contains(['"', '\\']);
            section = Some(is_plain.then(|| name.to_ascii_lowercase() + &subsection)?);
        } else {
            let (name, value) = line.split_once('=').unwrap_or((line, "true"));
            let name = Some(name.trim_end())
                .filter(|name| is_name(name))?
                .to_ascii_lowercase();
            settings.push((
                format!("{}.{name}", section.as_ref()?),
                value.trim().replace('"', ""),
            ));
        }
    }
    Some(settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn config_is_vetted_by_key() {
        let old = "[core]\n\teditor = vi\n";
        let vet = |added: &str| {
            risky_setting(old.as_bytes(), format!("{old}{added}").as_bytes(), |_| {
                false
            })
        };
        assert_eq!(
            vet("[branch \"a/b\"]\n\tremote = origin\n[remote \"o\"]\n\turl = ssh://[::1]/x\n"),
            None
        );
        assert_eq!(vet("\tHooksPath = x\n").as_deref(), Some("core.hookspath"));
        assert_eq!(vet("\teditor = evil\n").as_deref(), Some("core.editor"));
        for risky in [
            "[remote \"o\"]\nurl = \"ext:\":sh\n",
            "[remote \"o.url\"]\nuploadpack = x\n",
            "[include]\npath = x\n",
            "[user] name = x\n",
            "[user \"a\"] [core \"b\"]\nname = x\n",
            "[user]\nname = a\\\n[user]\nemail = b\n",
            "[user]\nname = a\r[core]\rpager = x\n",
        ] {
            assert!(vet(risky).is_some(), "{risky:?}");
        }
    }

    #[test]
    fn only_what_runs_is_guarded() {
        let class = |path| classify(Path::new(path));
        assert_eq!(class("hooks/pre-commit"), Some(GitFile::Hook));
        assert_eq!(class("modules/a/b/hooks/pre-commit"), Some(GitFile::Hook));
        assert_eq!(class("worktrees/w/config.worktree"), Some(GitFile::Config));
        assert_eq!(class("commondir"), Some(GitFile::Redirect));
        for free in [
            "hooks/pre-commit.sample",
            "refs/heads/config",
            "refs/heads/hooks/x",
            "config.lock",
            "index",
        ] {
            assert_eq!(class(free), None, "{free}");
        }
    }
}
