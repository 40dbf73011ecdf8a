//! What it means when a program opens a file: that it looks at it, or that it runs it.

use std::path::Path;

use crate::policy::base_name;
use crate::policy::programs::{SHELLS, is_among, takes_typed_commands};

const INTERPRETERS: &str = "python python2* python3* pypy* node nodejs deno ruby perl perl5* php php8* lua lua5* \
    luajit Rscript R julia java tclsh* pwsh elixir erl beam.smp just task cmake ninja meson gawk awk mawk";
const COMPILERS: &str =
    "cc1 cc1plus clang clang-* clang++ rustc compile javac ghc swiftc zig tsc esbuild as ld ld.*";
const INSTALLERS: &str = "npm npm-cli.js npx npx-cli.js pnpm pnpm.cjs yarn yarn.js bun pip pip3* __pip-runner__.py uv poetry \
    pipenv cargo rustup go gem bundle composer mvn gradle conda mamba micromamba";
const PACKAGE_SCRIPTS: &str = "package.json composer.json";
const DATA: &str = "json jsonl csv tsv md txt rst log yaml yml toml ini cfg lock sum mod xml html css svg png jpg pdf db sqlite \
    d rmeta map";

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    /// It may print what it reads, and then the model sees it.
    #[default]
    Viewer,
    /// A shell or `make`, which runs a file of any name.
    Shell,
    /// An interpreter or a compiler.
    Runner,
    Installer,
    Git,
}

impl Reader {
    /// `interpreter` is the program that the kernel loaded for a script.
    pub fn of(argv: &[String], interpreter: Option<&str>) -> Self {
        let mut operands = argv
            .iter()
            .filter(|word| !word.starts_with('-'))
            .map(|word| base_name(word));
        let name = operands.next().unwrap_or_default();
        let script = operands.next().unwrap_or_default();
        let loaded = interpreter.unwrap_or(name);
        if is_among(INSTALLERS, name)
            || is_among(INTERPRETERS, name) && is_among(INSTALLERS, script)
        {
            Self::Installer
        } else if SHELLS.contains(&loaded) || is_among("make gmake", loaded) {
            Self::Shell
        } else if is_among(INTERPRETERS, loaded) || is_among(COMPILERS, loaded) {
            Self::Runner
        } else if is_among("git git-*", name) {
            Self::Git
        } else {
            Self::Viewer
        }
    }

    /// Whether its open of `path` runs that file.
    pub fn runs(self, path: &Path, argv: &[String]) -> bool {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_data = || {
            path.extension()
                .is_some_and(|kind| is_among(DATA, &kind.to_string_lossy()))
        };
        let is_the_script = || {
            argv.iter()
                .skip(1)
                .find(|word| !word.starts_with('-'))
                .is_some_and(|word| base_name(word) == name)
        };
        match self {
            Self::Viewer | Self::Git => false,
            Self::Shell => true,
            Self::Runner => !is_data() || is_the_script() || name == "CMakeLists.txt",
            Self::Installer => !is_data() || is_among(PACKAGE_SCRIPTS, &name),
        }
    }

    /// Whether what it reads of a dependency may reach the model.
    pub fn shows(self, path: &Path) -> bool {
        let is_prose = || {
            path.extension()
                .is_some_and(|kind| kind == "md" || kind == "rst")
                || path.ends_with("README")
        };
        match self {
            Self::Viewer => true,
            Self::Shell | Self::Runner => is_prose(),
            Self::Installer | Self::Git => false,
        }
    }
}

/// Whether a command runs text that another program read for it, as in `cat FILE | sh`. `script` is what it
/// was given to run, if it is a shell.
pub fn runs_its_input(argv: &[String], script: Option<&str>) -> bool {
    let is_substituted = |script: &str| {
        let substitutes = ["$(", "`", "<("].iter().any(|sign| script.contains(sign));
        substitutes
            && ["eval ", "-c \"$(", "-e \"$(", "source <(", "sh <("]
                .iter()
                .any(|runs| script.contains(runs))
    };
    script.is_some_and(is_substituted)
        || argv
            .split_first()
            .is_some_and(|(name, rest)| takes_typed_commands(base_name(name), rest))
}
