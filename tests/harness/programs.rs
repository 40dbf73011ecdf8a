//! Puts chiton and the C programs of `tests/programs` where an ordinary user can run them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

#[cfg(not(target_os = "linux"))]
const SOURCES: [(&str, &str); 0] = [];
#[cfg(target_os = "linux")]
const SOURCES: [(&str, &str); 5] = [
    ("mapper", include_str!("../programs/mapper.c")),
    ("serve", include_str!("../programs/serve.c")),
    ("syscalls", include_str!("../programs/syscalls.c")),
    ("race", include_str!("../programs/race.c")),
    ("without", include_str!("../programs/without.c")),
];

pub fn install(bin: &Path) {
    static BUILT: OnceLock<[(&str, PathBuf); SOURCES.len()]> = OnceLock::new();
    let built = BUILT.get_or_init(|| SOURCES.map(|(name, source)| (name, compile(name, source))));
    std::fs::create_dir(bin).unwrap();
    let chiton =
        std::env::var_os("CHITON_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_chiton").into());
    for (name, file) in built.iter().chain([&("chiton", chiton.into())]) {
        // A copy made by this process could be open in another thread's fork, and then refuse to run.
        if std::fs::hard_link(file, bin.join(name)).is_err() {
            assert!(
                Command::new("cp")
                    .arg(file)
                    .arg(bin.join(name))
                    .status()
                    .unwrap()
                    .success()
            );
        }
    }
}

fn compile(name: &str, source: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let program = folder.join(format!(
        "{name}-{:.16}",
        blake3::hash(source.as_bytes()).to_hex()
    ));
    if !program.exists() {
        std::fs::create_dir_all(folder).unwrap();
        let scratch = tempfile::tempdir_in(folder).unwrap();
        std::fs::write(scratch.path().join("main.c"), source).unwrap();
        let flags = ["-O1", "-Wall", "-Wextra", "-Werror", "-pthread", "main.c"];
        let status = Command::new("cc")
            .args(flags)
            .current_dir(&scratch)
            .status();
        assert!(
            status.expect("the tests need a C compiler").success(),
            "{name}.c does not compile"
        );
        std::fs::rename(scratch.path().join("a.out"), &program).unwrap();
    }
    program
}
