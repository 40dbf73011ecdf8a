//! In a fork, the variables that lead into the original lead into the fork.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use super::paths::Places;

pub(super) fn move_all(variables: &mut BTreeMap<OsString, OsString>, places: &Places) {
    for value in variables.values_mut() {
        if let Some(moved) = move_value(value, places) {
            *value = moved;
        }
    }
    let mut folders: Vec<_> = editable_folders(places)
        .iter()
        .filter_map(|folder| places.in_fork(folder))
        .collect();
    if !folders.is_empty() {
        folders.extend(
            variables
                .get(OsStr::new("PYTHONPATH"))
                .into_iter()
                .flat_map(std::env::split_paths),
        );
        variables.extend(std::env::join_paths(folders).map(|path| ("PYTHONPATH".into(), path)));
    }
}

/// A variable's value with each of its paths moved, as in the PATH of an activated environment.
fn move_value(value: &OsString, places: &Places) -> Option<OsString> {
    let moved = std::env::split_paths(value).map(|path| places.in_fork(&path).unwrap_or(path));
    std::env::join_paths(moved).ok()
}

/// The folders of the original that an activated environment elsewhere has as editable installs.
pub(super) fn editable_folders(places: &Places) -> Vec<PathBuf> {
    let activated = std::env::var_os("VIRTUAL_ENV")
        .or(std::env::var_os("CONDA_PREFIX"))
        .map(PathBuf::from);
    let Some(environment) =
        activated.filter(|folder| places.origin.is_some() && places.in_fork(folder).is_none())
    else {
        return Vec::new();
    };
    let entries = |folder: PathBuf| {
        folder
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
    };
    let files =
        entries(environment.join("lib")).flat_map(|python| entries(python.join("site-packages")));
    let mut folders = Vec::new();
    for file in files.filter(|file| file.extension().is_some_and(|extension| extension == "pth")) {
        let text = std::fs::read_to_string(file).unwrap_or_default();
        folders.extend(
            text.lines()
                .map(|line| PathBuf::from(line.trim()))
                .filter(|folder| places.in_fork(folder).is_some()),
        );
    }
    folders
}
