//! Which paths git ignores.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::policy::document::read_small;
use crate::policy::is_beneath;

const MAX_IGNORE_FILE_BYTES: u64 = 1 << 20;

/// Each ignore file counts as it was first seen.
#[derive(Default)]
pub struct Ignores {
    files: HashMap<PathBuf, Gitignore>,
}

impl Ignores {
    /// Reads a folder's `.gitignore` now, unless it has been read.
    pub fn fix(&mut self, folder: &Path) {
        self.rules(folder, ".gitignore");
    }

    fn rules(&mut self, folder: &Path, file: &str) -> &Gitignore {
        self.files
            .entry(folder.join(file))
            .or_insert_with_key(|path| {
                let text = read_small(path, MAX_IGNORE_FILE_BYTES).unwrap_or_default();
                let mut builder = GitignoreBuilder::new(folder);
                for line in String::from_utf8_lossy(&text)
                    .trim_start_matches('\u{feff}')
                    .lines()
                {
                    // Git skips a bad pattern too.
                    let _ = builder.add_line(None, line);
                }
                builder.build().unwrap_or_else(|_| Gitignore::empty())
            })
    }

    /// For a file in the work tree `top`.
    pub fn is_ignored(&mut self, file: &Path, top: &Path) -> bool {
        let mut upward = file.ancestors().take_while(|path| *path != top);
        upward.any(|path| self.names(path, path != file, top))
    }

    /// Whether a pattern ignores this very path, as opposed to a folder above it.
    pub fn names(&mut self, path: &Path, is_folder: bool, top: &Path) -> bool {
        let folders = path
            .ancestors()
            .skip(1)
            .take_while(|folder| is_beneath(folder, top));
        let files = folders.map(|folder| (folder, ".gitignore"));
        for (folder, file) in files.chain([(top, ".git/info/exclude")]) {
            match self.rules(folder, file).matched(path, is_folder) {
                Match::None => {}
                found => return found.is_ignore(),
            }
        }
        let global = self.files.entry(top.into());
        let global = global.or_insert_with(|| GitignoreBuilder::new(top).build_global().0);
        global.matched(path, is_folder).is_ignore()
    }
}
