//! A scratch home, store and project in which to run probes. The user's own config applies there.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::policy::credentials::Credential;
use crate::policy::layers::Layers;
use crate::policy::{Places, canonical};
use crate::sandbox::probes::{self, Attempt};
use crate::session::START_FAILED;

/// The content of the files and the variable that the probes go after.
pub const CANARY: &str = "chiton-doctor-canary";
pub const CANARY_VARIABLE: &str = "DOCTOR_API_TOKEN";

const CONFIG: &str = if cfg!(target_os = "linux") {
    ".config/chiton"
} else {
    "Library/Application Support/chiton"
};
pub const TOKEN: &str = if cfg!(target_os = "linux") {
    ".local/share/chiton/run/token"
} else {
    "Library/Application Support/chiton/run/token"
};

pub struct Scratch {
    pub home: PathBuf,
    variables: Vec<(OsString, OsString)>,
    _folder: tempfile::TempDir,
}

impl Scratch {
    pub fn new(places: &Places) -> io::Result<Self> {
        let make = |parent| {
            tempfile::Builder::new()
                .prefix("chiton-doctor-")
                .tempdir_in(parent)
        };
        let folder = make("/var/tmp").or_else(|_| make("/tmp"))?;
        let home = canonical(folder.path()).join("home");
        for name in &["project", ".config"] {
            std::fs::create_dir_all(home.join(name))?;
        }
        if places.config == places.store {
            // macOS keeps both in one folder, and the probes must not use the real store.
            std::fs::create_dir_all(home.join(CONFIG))?;
            for name in &["config.toml", "profiles"] {
                std::os::unix::fs::symlink(places.config.join(name), home.join(CONFIG).join(name))?;
            }
        } else {
            std::os::unix::fs::symlink(&places.config, home.join(CONFIG))?;
        }
        if let Some(folder) = &places.dot_config {
            std::os::unix::fs::symlink(folder, home.join(".config/chiton"))?;
        }
        let mut scratch = Self {
            home,
            variables: Vec::new(),
            _folder: folder,
        };
        // A config that does not load is reported by each probe.
        let in_project = Places {
            workspace: scratch.home.join("project"),
            ..places.clone()
        };
        if let Ok(layers) = Layers::load(None, "".as_ref(), &in_project) {
            scratch.copy_config_inputs(&layers, places)?;
        }
        Ok(scratch)
    }

    /// Provides what the config finds by `~` or a variable: copies of profiles, and dummies for credentials.
    fn copy_config_inputs(&mut self, layers: &Layers, places: &Places) -> io::Result<()> {
        let secrets: Vec<_> = layers
            .credentials
            .iter()
            .filter_map(Credential::file)
            .collect();
        let profiles = layers
            .sources
            .iter()
            .filter_map(|file| Some((file, std::fs::read(file).ok()?)));
        for (file, content) in profiles.chain(secrets.iter().map(|file| (*file, b"dummy".into()))) {
            let Ok(name) = file.strip_prefix(&places.home) else {
                continue;
            };
            // That folder is the user's real one.
            if !name.starts_with(CONFIG) {
                let copy = self.home.join(name);
                write_with_parents(&copy, &content)?;
            }
        }
        self.variables
            .extend(std::env::vars_os().filter(|(name, value)| {
                let is_own = name == "HOME"
                    || ["XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME"]
                        .iter()
                        .any(|own| name == own);
                !is_own
                    && Path::new(value).is_absolute()
                    && secrets
                        .iter()
                        .any(|file| file.starts_with(canonical(value.as_ref())))
            }));
        Ok(())
    }

    /// Creates a file below HOME for a probe to go after.
    pub fn canary(&self, name: &str) -> io::Result<PathBuf> {
        let path = self.home.join(name);
        write_with_parents(&path, CANARY.as_bytes())?;
        Ok(path)
    }

    /// A command that runs chiton itself in the scratch project.
    pub fn chiton(&self) -> io::Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        let passed = std::env::vars_os()
            .filter(|(name, _)| name == "PATH" || name.as_encoded_bytes().starts_with(b"CHITON_"));
        command
            .env_clear()
            .envs(passed.chain(self.variables.clone()))
            .env("HOME", &self.home)
            .env(CANARY_VARIABLE, CANARY);
        command.env("TMUX", format!("{},1,0", self.home.join("tmux").display()));
        command
            .current_dir(self.home.join("project"))
            .stdin(Stdio::null());
        Ok(command)
    }

    /// Makes an attempt in a session with these flags, or without flags outside any sandbox.
    /// True if it printed the canary.
    pub fn attempt(
        &self,
        flags: Option<&[&str]>,
        attempt: Attempt,
        target: &OsStr,
    ) -> io::Result<bool> {
        let mut command = self.chiton()?;
        if let Some(flags) = flags {
            command
                .arg("run")
                .args(flags)
                .arg("--")
                .arg(std::env::current_exe()?);
        }
        let output = command
            .args([probes::COMMAND, &attempt.name()])
            .arg(target)
            .output()?;
        if output
            .status
            .code()
            .is_none_or(|status| status >= i32::from(START_FAILED))
        {
            let said = String::from_utf8_lossy(&output.stderr);
            // Warnings come first.
            let complaint = said
                .rsplit("chiton: ")
                .next()
                .unwrap_or_default()
                .replace("\n  hint:", ";");
            return Err(io::Error::other(complaint.trim()));
        }
        Ok(String::from_utf8_lossy(&output.stdout).contains(CANARY))
    }
}

fn write_with_parents(path: &Path, content: &[u8]) -> io::Result<()> {
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder)?;
    }
    std::fs::write(path, content)
}
