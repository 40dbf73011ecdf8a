//! The flag that would have allowed what was denied.

use std::path::Path;

use super::git::Repository;
use super::paths::{is_beneath, is_temp_folder};
use super::plain::looks_random;
use crate::event::Access;

/// A flag that would work in the next session too, so never one that names a temp file.
pub fn flag_for(access: &Access, workspace: &Path) -> Option<String> {
    // A fork's own path is made up, and the flag is given in the original.
    if let Some(name) = access
        .path()
        .and_then(|path| path.strip_prefix(workspace).ok())
        && super::Places::discover().is_ok_and(|places| is_beneath(workspace, &places.forks))
    {
        return access.at(name).flag();
    }
    let Access::Write { path } = access else {
        return access.flag();
    };
    if is_beneath(path, workspace) {
        return access.flag();
    }
    let home = std::env::home_dir().unwrap_or_default();
    let top = Repository::around(workspace, &home).top;
    if let Some(top) = top.filter(|top| is_beneath(path, top)) {
        return Access::write(&top).flag();
    }
    if path.exists() || !is_temp_name(&path.file_name()?.to_string_lossy()) {
        return access.flag();
    }
    let folder = path.parent()?;
    if is_beneath(&home, folder) || is_beneath(workspace, folder) || is_temp_folder(folder) {
        return None;
    }
    Access::write(folder).flag()
}

/// As `mkstemp`, `sed -i` and the usual libraries make them.
pub fn is_temp_name(name: &str) -> bool {
    let is_made_up = |word: &str| {
        let digits = word.bytes().filter(u8::is_ascii_digit).count();
        let capitals = word.bytes().skip(1).filter(u8::is_ascii_uppercase).count();
        let has_lower = word.contains(|c: char| c.is_ascii_lowercase());
        digits >= 4 || word.len() >= 6 && (digits > 0 || capitals > 0 && has_lower)
    };
    let lower = name.to_lowercase();
    lower.contains("tmp")
        || lower.contains("temp")
        || lower.ends_with(".lock")
        || looks_random(name)
        || name
            .split(|c: char| !c.is_ascii_alphanumeric())
            .any(is_made_up)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_temp_file_gives_way_to_its_folder() {
        let flag = |name| {
            flag_for(
                &Access::write(&Path::new("/nowhere/data").join(name)),
                "/nowhere/work".as_ref(),
            )
        };
        for name in [
            "sedAb3xQz",
            ".notes.txt.Gh7kLp",
            "_tmp_81_0c1a",
            "tmpqwertyui",
            "state.json.4815162",
        ] {
            assert_eq!(flag(name).unwrap(), "--write /nowhere/data", "{name}");
        }
        assert_eq!(
            flag("notes.txt").unwrap(),
            "--write /nowhere/data/notes.txt"
        );
    }
}
