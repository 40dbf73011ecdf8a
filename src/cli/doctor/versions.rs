//! The version of an installed agent. It is read from its files, as no agent is run outside the sandbox.

use std::path::Path;

use crate::policy::document::{MAX_BYTES, read_small};

/// How far above a program its package begins, at most.
const MAX_DEPTH: usize = 4;

/// From its package, or from the name of a folder or file such as `versions/2.1.0`.
pub fn installed(program: &Path) -> Option<String> {
    let of_package = |folder: &Path| {
        let package: serde_json::Value =
            serde_json::from_slice(&read_small(&folder.join("package.json"), MAX_BYTES).ok()?)
                .ok()?;
        package["version"].as_str().map(String::from)
    };
    let program = program.canonicalize().ok()?;
    program.ancestors().take(1 + MAX_DEPTH).find_map(|path| {
        let name = path.file_name()?.to_str().map(String::from);
        of_package(path)
            .into_iter()
            .chain(name)
            .find(|version| numbers(version).is_some())
    })
}

pub fn is_newer(version: &str, than: &str) -> bool {
    numbers(version)
        .zip(numbers(than))
        .is_some_and(|(version, than)| version > than)
}

fn numbers(version: &str) -> Option<[u64; 3]> {
    let parts = version.split(['-', '+']).next()?.split('.');
    parts
        .map(|part| part.parse().ok())
        .collect::<Option<Vec<_>>>()?
        .try_into()
        .ok()
}
