//! What it means when a program opens a file: that it looks at it, or that it runs it.

use std::path::{Path, PathBuf};

use super::known::KNOWN;
use super::patterns::base_name;
use super::programs::{is_shell, takes_typed_commands};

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
        let known = &KNOWN.readers;
        let mut operands = argv
            .iter()
            .filter(|word| !word.starts_with('-'))
            .map(|word| base_name(word));
        let name = operands.next().unwrap_or_default();
        let script = operands.next().unwrap_or_default();
        let loaded = interpreter.unwrap_or(name);
        if known.installers.contains(name)
            || known.interpreters.contains(name) && known.installers.contains(script)
        {
            Self::Installer
        } else if is_shell(loaded) || known.makers.contains(loaded) {
            Self::Shell
        } else if known.interpreters.contains(loaded) || known.compilers.contains(loaded) {
            Self::Runner
        } else if known.git.contains(name) {
            Self::Git
        } else {
            Self::Viewer
        }
    }

    /// Whether its open of `path` runs that file.
    pub fn runs(self, path: &Path, argv: &[String]) -> bool {
        let known = &KNOWN.readers;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_data = || {
            path.extension()
                .is_some_and(|kind| known.data_extensions.contains(&kind.to_string_lossy()))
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
            Self::Runner => !is_data() || is_the_script() || known.build_scripts.contains(&name),
            Self::Installer => !is_data() || known.package_scripts.contains(&name),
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

pub fn has_code_extension(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    KNOWN
        .readers
        .code_extensions
        .contains(&extension.to_string_lossy())
}

/// The file that this is the bytecode of, or a temp file for that.
pub fn source_of(path: &Path) -> Option<PathBuf> {
    let known = &KNOWN.readers.bytecode;
    let folder = path
        .parent()
        .filter(|folder| folder.ends_with(&known.folder))?;
    let (module, _) = path.file_name()?.to_str()?.split_once('.')?;
    Some(folder.with_file_name(format!("{module}.{}", known.source_extension)))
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
