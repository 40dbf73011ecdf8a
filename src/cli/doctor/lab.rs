//! A scratch home, store and project in which to run probes. The user's own config applies there.

use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::policy::Places;
use crate::sandbox::probes::{self, Attempt};
use crate::session::START_FAILED;

pub const CANARY: &str = "chiton-doctor-canary";
pub const CANARY_VARIABLE: &str = "DOCTOR_API_TOKEN";

pub struct Lab {
    pub home: PathBuf,
    _folder: tempfile::TempDir,
}

impl Lab {
    pub fn new(places: &Places) -> io::Result<Self> {
        let make = |parent| tempfile::Builder::new().prefix("chiton-doctor-").tempdir_in(parent);
        let folder = make("/var/tmp").or_else(|_| make("/tmp"))?;
        let home = folder.path().join("home");
        ["project", ".config"].iter().try_for_each(|name| std::fs::create_dir_all(home.join(name)))?;
        std::os::unix::fs::symlink(&places.config, home.join(".config/chiton"))?;
        Ok(Self { home, _folder: folder })
    }

    pub fn canary(&self, name: &str) -> io::Result<PathBuf> {
        let path = self.home.join(name);
        path.parent().map(std::fs::create_dir_all).transpose()?;
        std::fs::write(&path, CANARY).map(|()| path)
    }

    pub fn chiton(&self) -> io::Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        let passed = std::env::vars_os()
            .filter(|(name, _)| name == "PATH" || name.as_encoded_bytes().starts_with(b"CHITON_"));
        command.env_clear().envs(passed).env("HOME", &self.home).env(CANARY_VARIABLE, CANARY);
        command.env("TMUX", format!("{},1,0", self.home.join("tmux").display()));
        command.current_dir(self.home.join("project")).stdin(Stdio::null());
        Ok(command)
    }

    /// Makes an attempt under these flags of `run`, or with none bare. True if it printed a canary.
    pub fn attempt(&self, flags: Option<&[&str]>, attempt: Attempt, target: &OsStr) -> io::Result<bool> {
        let mut command = self.chiton()?;
        if let Some(flags) = flags {
            command.arg("run").args(flags).arg("--").arg(std::env::current_exe()?);
        }
        let output = command.args([probes::COMMAND, &attempt.name()]).arg(target).output()?;
        if output.status.code().is_none_or(|status| status >= i32::from(START_FAILED)) {
            let complaint =
                String::from_utf8_lossy(&output.stderr).replace("chiton: ", "").replace("\n  hint:", ";");
            return Err(io::Error::other(complaint.trim()));
        }
        Ok(String::from_utf8_lossy(&output.stdout).contains(CANARY))
    }
}
