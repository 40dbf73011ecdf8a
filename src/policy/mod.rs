//! Profiles, resolved once into a `Policy` whose judgements are pure functions.

pub mod commands;
pub mod document;
mod files;
mod git;
pub mod hosts;
pub mod layers;
mod paths;
mod profile;
mod settings;
pub mod shell;
mod toolchains;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use commands::{CommandPattern, CommandRules, wildcard_matches};
pub use files::{Edit, FileRules, TEMP_FOLDERS, Zone};
use hosts::HostPattern;
use layers::Layers;
use paths::PathSet;
pub use paths::{Places, canonical, is_beneath};
pub use profile::{Adapter, Ui as UiSettings};

use crate::error::{Error, Result};
use crate::event::Host;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    Allow,
    Ask(String),
    Deny(String),
}

/// What the command line adds to a profile.
#[derive(Debug, Default)]
pub struct Flags {
    /// The file that the user launched.
    pub program: PathBuf,
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    pub env: Vec<String>,
    pub hosts: Vec<HostPattern>,
}

#[derive(Debug)]
pub struct Policy {
    pub name: String,
    pub places: Places,
    pub adapter: Option<Adapter>,
    pub files: FileRules,
    pub commands: CommandRules,
    pub ui: UiSettings,
    housekeeping: Vec<CommandPattern>,
    hosts: Vec<HostPattern>,
    /// Hosts that the user named as the model provider, which may be on their own network.
    providers: Vec<Host>,
    sockets: PathSet,
    deny_sockets: PathSet,
    env: profile::Env,
}

impl Policy {
    pub fn new(layers: Layers, flags: Flags, places: Places) -> Result<Self> {
        let Layers { name, mut profile, sources, .. } = layers;
        let files = FileRules::new(&mut profile, &sources, &flags, &places)?;
        check_workspace(&places, &files)?;
        let network = profile.network;
        let urls = network.provider_env.iter().filter_map(|name| std::env::var(name).ok());
        let mut deny_sockets = PathSet::new(&network.deny_sockets, &places)?;
        // $TMUX is "SOCKET,PID,SESSION".
        if let Some(socket) =
            std::env::var("TMUX").ok().as_deref().and_then(|value| value.rsplitn(3, ',').last())
        {
            Some(Path::new(socket))
                .filter(|path| path.is_absolute())
                .into_iter()
                .for_each(|path| deny_sockets.add(path));
        }
        profile.env.pass.extend(flags.env);
        Ok(Self {
            name,
            adapter: profile.agent.adapter,
            files,
            commands: CommandRules { lists: profile.commands, rules: profile.rule },
            ui: profile.ui,
            housekeeping: profile.agent.housekeeping_commands,
            providers: urls.filter_map(|url| Host::of_url(&url)).collect(),
            hosts: network.allow.into_iter().chain(flags.hosts).collect(),
            sockets: PathSet::new(&network.sockets, &places)?,
            deny_sockets,
            env: profile.env,
            places,
        })
    }

    pub fn is_housekeeping(&self, argv: &[String]) -> bool {
        let name = argv.first().map(|program| commands::base_name(program));
        let argv: Vec<&str> = name.into_iter().chain(argv.iter().skip(1).map(String::as_str)).collect();
        self.housekeeping.iter().any(|pattern| pattern.matches(&argv))
    }

    /// What the profile opens by name: hosts, then sockets of this machine.
    pub fn openings(&self) -> (Vec<String>, &[PathBuf]) {
        (self.hosts.iter().map(ToString::to_string).collect(), self.sockets.literals())
    }

    pub fn is_provider(&self, host: &Host) -> bool {
        self.providers.contains(host)
    }

    pub fn connect(&self, host: &Host) -> Verdict {
        if self.is_provider(host) || self.hosts.iter().any(|pattern| pattern.matches(host)) {
            Verdict::Allow
        } else if host.is_loopback() {
            Verdict::Ask("it is a port of your machine, outside the sandbox".into())
        } else {
            Verdict::Ask("the host is not on the allow list".into())
        }
    }

    /// Judges a unix socket that the session did not make. `server` names the program that listens.
    pub fn socket(&self, path: &Path, server: Option<&str>) -> Verdict {
        const CAN_ANSWER_ASKS: [&str; 9] =
            ["tmux*", "screen", "zellij", "Xorg", "Xwayland", "Xvfb", "dbus-*", "kitty", "wezterm*"];
        const ENGINES: [&str; 4] = ["docker", "podman", "containerd", "lxd"];
        let can_answer = |server| CAN_ANSWER_ASKS.iter().any(|pattern| wildcard_matches(pattern, server));
        let text = path.to_string_lossy();
        // X11 and D-Bus also listen on abstract names that spell a path.
        let spelled = Path::new(text.strip_prefix('@').unwrap_or(&text));
        if self.deny_sockets.contains(spelled) || server.is_some_and(can_answer) {
            Verdict::Deny("a terminal, display or session bus could answer asks in your place".into())
        } else if let Some(reason) = self.files.forbidden(path, true) {
            Verdict::Deny(reason.into())
        } else if self.sockets.contains(path) {
            Verdict::Allow
        } else if ENGINES
            .iter()
            .any(|engine| text.contains(engine) || server.is_some_and(|s| s.contains(engine)))
        {
            Verdict::Ask("it is a container engine: using it equals full access to the host machine".into())
        } else {
            Verdict::Ask("it belongs to a program outside the sandbox".into())
        }
    }

    /// The agent's environment: the passed variables, then those that the profile sets.
    pub fn environment(&self, temp: &Path) -> BTreeMap<OsString, OsString> {
        let is_passed = |name: &str| self.env.pass.iter().any(|pattern| wildcard_matches(pattern, name));
        let mut env: BTreeMap<_, _> =
            std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_passed)).collect();
        for (name, value) in &self.env.set {
            let expand = |(mark, folder): (&str, &Path)| {
                let mut expanded = folder.as_os_str().to_owned();
                expanded.push(value.strip_prefix(mark)?);
                Some(expanded)
            };
            let expanded = [("{cache}", &*self.places.cache), ("{temp}", temp)].into_iter().find_map(expand);
            env.insert(name.into(), expanded.unwrap_or_else(|| value.into()));
        }
        env
    }
}

fn check_workspace(places: &Places, files: &FileRules) -> Result<()> {
    let workspace = &places.workspace;
    let reason = if is_beneath(&places.home, workspace) {
        Some("it holds your whole home folder, which the agent could then read and change")
    } else if TEMP_FOLDERS.iter().any(|temp| workspace == Path::new(temp)) {
        Some("other programs keep their files there")
    } else {
        files.forbidden(workspace, true)
    };
    reason.map_or(Ok(()), |reason| {
        Err(Error::new(format!("{} cannot be the workspace: {reason}", workspace.display()))
            .hint("change to a project folder and start again"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claude() -> Policy {
        let places = paths::tests::places();
        Policy::new(Layers::load(None, Path::new("claude"), &places).unwrap(), Flags::default(), places)
            .unwrap()
    }

    #[test]
    fn reads_follow_the_default_table() {
        let policy = claude();
        let read = |path: &str, in_call| policy.files.read(&policy.places.home.join(path), in_call);
        for path in ["/usr/lib/x", "/opt/x", "work [1]/a", ".gitconfig", ".claude/x", ".rustup/toolchains/x"]
        {
            assert_eq!(read(path, true), Verdict::Allow, "{path}");
        }
        for path in ["notes.txt", ".config/app/x", "/srv/x"] {
            assert!(matches!(read(path, true), Verdict::Ask(_)), "{path}");
        }
        for path in [
            ".ssh/id",
            ".aws/credentials",
            ".local/share/chiton/x",
            ".config/chiton",
            ".claude/.credentials.json",
        ] {
            assert!(matches!(read(path, true), Verdict::Deny(_)), "{path}");
        }
        assert_eq!(read(".claude/.credentials.json", false), Verdict::Allow);
    }

    #[test]
    fn what_runs_on_the_host_is_guarded() {
        let policy = claude();
        let guarded =
            |path: &str, edit| policy.files.guard(&policy.places.workspace.join(path), edit).is_some();
        for path in [
            ".git/hooks/x",
            "a/.git/config",
            ".git",
            ".mcp.json",
            "a/.envrc",
            ".vscode/tasks.json",
            ".chiton.toml",
        ] {
            assert!(guarded(path, Edit::Content), "{path}");
        }
        assert!(guarded(".vscode", Edit::Symlink { is_local: true }) && !guarded(".vscode", Edit::Folder));
        assert!(!guarded(".git", Edit::Folder) && !guarded("src/config", Edit::Content));
    }

    #[test]
    fn sockets_that_could_answer_an_ask_are_denied() {
        let policy = claude();
        for (path, server) in
            [("/tmp/tmux-1000/default", None), ("@/tmp/.X11-unix/X0", None), ("/a/b", Some("tmux: server"))]
        {
            assert!(matches!(policy.socket(Path::new(path), server), Verdict::Deny(_)), "{path}");
        }
        assert!(
            matches!(policy.socket(Path::new("/run/docker.sock"), None), Verdict::Ask(why) if why.contains("host"))
        );
    }
}
