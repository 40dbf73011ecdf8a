//! Finds the programs that the user has installed, wherever they are.

use std::path::{Path, PathBuf};

use super::known::KNOWN;
use super::paths::Places;

const MAX_ENTRIES_PER_FOLDER: usize = 4096;

/// The folders of PATH that `is_settled` does not cover, and the packages that they link to.
///
/// `is_settled` is true for what is readable anyway and for what the agent can write: a link
/// that it planted there must not widen its next session.
pub fn discover(
    places: &Places,
    program: &Path,
    is_settled: impl Fn(&Path) -> bool,
) -> Vec<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders =
        std::env::split_paths(&path).filter(|folder| folder.is_absolute() && !is_settled(folder));
    let mut found = Vec::new();
    for folder in folders.filter_map(|folder| folder.canonicalize().ok()) {
        if is_settled(&folder) || is_too_wide(&folder, places) {
            continue;
        }
        let entries = folder
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .take(MAX_ENTRIES_PER_FOLDER);
        for link in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink())) {
            found.extend(package_of(&link.path(), places));
        }
        found.extend(installation(&folder, places));
    }
    if program.parent().is_some_and(&is_settled) {
        found.extend(program.canonicalize());
    } else {
        found.extend(package_of(program, places));
    }
    found.sort();
    found.dedup();
    found
}

/// The file or the npm package that a program is, with the link by which it was found.
pub fn own_files(program: &Path) -> Vec<PathBuf> {
    let file = super::canonical(program);
    let is_package = |folder: &&Path| {
        let mut above = folder.ancestors().skip(1).skip_while(|above| {
            above
                .file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"@"))
        });
        above
            .next()
            .is_some_and(|above| above.ends_with("node_modules"))
    };
    vec![
        program.into(),
        file.ancestors().find(is_package).unwrap_or(&file).into(),
    ]
}

/// What a program needs that the user's own settings name: its package, or the folder of a script.
pub fn around_script(file: &Path, places: &Places) -> Vec<PathBuf> {
    let has_manifest = |folder: &&Path| {
        ["package.json", "pyproject.toml"]
            .iter()
            .any(|name| folder.join(name).exists())
    };
    let folder = file
        .ancestors()
        .skip(1)
        .take(3)
        .find(has_manifest)
        .or(file.parent());
    let is_narrow = |folder: &&Path| {
        !is_too_wide(folder, places)
            && places.config_folders().all(|own| !own.starts_with(folder))
            && folder.components().count() > 2
    };
    package_of(file, places)
        .into_iter()
        .chain(folder.filter(is_narrow).map(Into::into))
        .collect()
}

pub fn package_of(program: &Path, places: &Places) -> Vec<PathBuf> {
    let Some(file) = program.canonicalize().ok().filter(|file| file.is_file()) else {
        return Vec::new();
    };
    if let Some(modules) = file
        .ancestors()
        .filter(|folder| folder.ends_with("node_modules"))
        .last()
    {
        return vec![modules.into()];
    }
    match file.parent().filter(|folder| folder.ends_with("bin")) {
        Some(bin) => installation(bin, places),
        None => vec![file],
    }
}

fn installation(bin: &Path, places: &Places) -> Vec<PathBuf> {
    let prefix = bin
        .parent()
        .filter(|prefix| bin.ends_with("bin") && !is_too_wide(prefix, places));
    let beside = prefix.into_iter().flat_map(|prefix| {
        let known = &KNOWN.installations;
        let own = known
            .layouts
            .iter()
            .filter(|names| prefix.join(&names[0]).exists())
            .flatten();
        known
            .beside_bin
            .iter()
            .chain(own)
            .map(|name| prefix.join(name))
    });
    beside
        .filter(|path| path.exists())
        .chain([bin.into()])
        .collect()
}

fn is_too_wide(folder: &Path, places: &Places) -> bool {
    places.home.join(".local").starts_with(folder)
}
