//! Profiles, resolved once into a `Policy` whose judgements are pure functions.

mod adapter;
pub mod adapter_spec;
pub mod answers;
mod arguments;
pub mod aws;
pub mod backend;
pub mod budget;
mod bytes;
pub mod command_facts;
pub mod commands;
pub mod credentials;
mod decide;
pub mod document;
pub mod effects;
pub mod environment;
mod files;
mod filters;
mod find_program;
pub mod fixed;
pub mod folding;
mod fork_variables;
mod forks;
pub mod git;
pub mod git_config;
mod globs;
pub mod google;
pub mod grants;
mod heredocs;
pub mod hosts;
pub mod inherited;
mod installations;
mod judgement;
pub mod known;
pub mod layers;
mod lineage;
pub mod logins;
mod offers;
pub mod outline;
mod paths;
mod patterns;
mod plain;
mod profile;
pub mod programs;
pub mod providers;
pub mod readers;
mod recipes;
mod remedy;
pub mod remote_servers;
mod requests;
mod resolve;
pub mod rules;
pub mod settings;
pub mod shell;
mod shell_wrapper;
pub mod startup;
mod tokenless;
mod toolchain_text;
pub mod toolchains;
pub mod vm;

use std::path::{Path, PathBuf};

pub use adapter::Adapter;
pub use bytes::Bytes;
use credentials::Credential;
pub use decide::may_be_own_temp;
pub use files::{Edit, FileRules, Zone};
pub use find_program::{find_on_host, find_program};
use hosts::HostPattern;
pub use judgement::{Judgement, Level};
use known::KNOWN;
pub use offers::script_run_by;
use paths::PathSet;
#[cfg(test)]
pub use paths::tests::places as sample_places;
pub use paths::{
    Places, Shape, TEMP_FOLDERS, canonical, canonical_from, is_beneath, is_temp_folder, temp_entry,
};
use patterns::CommandPattern;
pub use patterns::{base_name, wildcard_matches};
pub use profile::{Arrangement, OnHangup, Otlp, PrefixKey, Profile, StoreLimits, Ui as UiSettings};
pub use remedy::{flag_for, is_temp_name};
use rules::{Rule, RuleAction, Rules, Subject, Use};

use crate::error::{Error, Result};
use crate::event::text::some_of;
use crate::event::{Access, Folding, Host, Reason};

const IRREVERSIBLE: &str = "commands.irreversible";

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Ruling {
    #[default]
    Allow,
    Ask(Reason),
    Deny(Reason),
}

/// What the command line adds to a profile.
#[derive(Debug, Default, Clone)]
pub struct Flags {
    /// The file that the user launched.
    pub program: PathBuf,
    /// The hooks and MCP servers that the user's own settings name.
    pub scripts: Vec<PathBuf>,
    /// Those of them that are given files or variables.
    pub helper_scripts: Vec<PathBuf>,
    pub providers: Vec<Host>,
    pub project_providers: Vec<Host>,
    pub choices: providers::Choices,
    /// Those that the agent's settings name, from the most general file to the most particular.
    pub remote_servers: Vec<remote_servers::RemoteServer>,
    /// The variables that those settings take keys from, each with its provider if they name one.
    pub model_keys: Vec<(String, Option<Host>)>,
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    pub env: Vec<String>,
    /// The variables that were given with their values.
    pub env_values: Vec<(String, String)>,
    pub hosts: Vec<HostPattern>,
    pub budget: budget::Budget,
    pub backend: backend::BackendKind,
}

#[derive(Debug)]
pub struct Policy {
    pub name: String,
    pub places: Places,
    pub adapter: Option<Adapter>,
    pub spec: std::sync::Arc<adapter_spec::AdapterSpec>,
    pub files: FileRules,
    pub lineage: lineage::LineageRules,
    pub folding: Folding,
    pub rules: Rules,
    pub startup: startup::StartupFiles,
    pub inherited: inherited::Inherited,
    pub ui: UiSettings,
    pub limits: StoreLimits,
    pub budget: budget::Budget,
    pub backend: backend::BackendKind,
    pub capabilities: backend::Capabilities,
    pub otlp: Otlp,
    pub vm: vm::Vm,
    pub approver: Option<answers::Approver>,
    /// Set if every yes must be signed.
    pub signers: Option<answers::Signers>,
    signed_rules: Vec<std::sync::Arc<Rule>>,
    /// Of the text of every layer, and of the flags that add to them.
    pub hash: String,
    /// Those that have a value to give.
    pub credentials: Vec<Credential>,
    /// The log-in files whose real tokens the agent holds against the user's expectation, each with the reason.
    pub open_logins: Vec<(PathBuf, &'static str)>,
    pub remote_servers: Vec<remote_servers::RemoteServer>,
    /// The socket of the user's ssh-agent.
    pub ssh_agent: Option<PathBuf>,
    /// The user's gpg folder, if it has keys to sign with.
    pub gpg_home: Option<PathBuf>,
    pub toolchains: toolchains::Toolchains,
    pub env: environment::Variables,
    inspected: Vec<HostPattern>,
    /// As they were written, the most particular first.
    writable: Vec<String>,
    hidden: Vec<String>,
    read_only: Vec<CommandPattern>,
    own_programs: Vec<String>,
    housekeeping: Vec<CommandPattern>,
    hosts: Vec<HostPattern>,
    pub providers: providers::Providers,
    sockets: PathSet,
    deny_sockets: PathSet,
}

impl Policy {
    pub fn is_irreversible(&self, argv: &[String]) -> bool {
        let words: Vec<_> = argv.iter().map(|word| shell::Word::literal(word)).collect();
        let argv = programs::plain_argv(&words);
        let is_listed = |rule: &Rule| {
            rule.source == IRREVERSIBLE
                && matches!(&rule.subject, Subject::Command(pattern) if pattern.matches_loosely(&argv))
        };
        !self.rules.matching(is_listed).is_empty()
    }

    pub fn has_hooks(&self) -> bool {
        self.adapter.is_some_and(|adapter| adapter != Adapter::None)
    }

    pub fn is_own_program(&self, name: &str) -> bool {
        self.own_programs
            .iter()
            .any(|pattern| wildcard_matches(pattern, base_name(name)))
    }

    pub fn is_housekeeping(&self, argv: &[String]) -> bool {
        let is_among = |patterns: &[CommandPattern], words: Vec<&str>| {
            let argv: Vec<_> = words
                .iter()
                .take(1)
                .map(|program| base_name(program))
                .chain(words.iter().skip(1).copied())
                .collect();
            patterns.iter().any(|pattern| pattern.matches(&argv))
        };
        match programs::shell_script(argv).and_then(shell::parse) {
            Some(script) => script.commands.iter().all(|words| {
                [&self.housekeeping, &self.read_only]
                    .iter()
                    .any(|list| is_among(list, words.iter().map(|word| &*word.text).collect()))
            }),
            None => is_among(
                &self.housekeeping,
                argv.iter().map(String::as_str).collect(),
            ),
        }
    }

    /// What is writable, hidden and reachable, in a few words each.
    pub fn overview(&self) -> [String; 3] {
        let allowing = self
            .rules
            .matching(|rule| rule.action() == RuleAction::Allow);
        let writes = allowing
            .iter()
            .filter(|rule| rule.text.access != Some(Use::Read))
            .filter_map(|rule| rule.text.path.clone());
        let writable: Vec<_> = ["this folder".into()]
            .into_iter()
            .chain(self.writable.clone())
            .chain(writes)
            .collect();
        let hosts = self
            .providers
            .named
            .iter()
            .map(ToString::to_string)
            .chain(self.openings().0);
        let hosts: Vec<_> = hosts
            .chain(allowing.iter().filter_map(|rule| rule.text.host.clone()))
            .collect();
        [
            format!("writable: {}", some_of(&writable)),
            format!("hidden: {}", some_of(&self.hidden)),
            format!(
                "reachable: {}",
                if hosts.is_empty() {
                    "no host".into()
                } else {
                    some_of(&hosts)
                }
            ),
        ]
    }

    /// What the profile opens by name: hosts, then sockets of this machine.
    pub fn openings(&self) -> (Vec<String>, &[PathBuf]) {
        (
            self.hosts.iter().map(ToString::to_string).collect(),
            self.sockets.literals(),
        )
    }

    pub fn is_provider(&self, host: &Host) -> bool {
        self.providers.named.contains(host)
    }

    pub fn serves_the_model(&self, host: &Host) -> bool {
        self.providers.serves(host)
    }

    /// Whether the proxy must see each request to this host, and so opens its TLS.
    pub fn inspects(&self, host: &Host) -> bool {
        self.inspected.iter().any(|pattern| pattern.matches(host))
            || self.budget.tokens.is_some() && self.providers.may_serve(host)
            || self
                .remote_servers
                .iter()
                .any(|server| server.url.host == *host)
            || self
                .credentials
                .iter()
                .any(|credential| credential.goes_to(host))
            || !self
                .rules
                .matching(|rule| rule.is_for_requests_to(host))
                .is_empty()
    }

    /// Whether some host is inspected for another reason than a model's key.
    pub fn inspects_for_tools(&self) -> bool {
        !self.inspected.is_empty()
            || self
                .credentials
                .iter()
                .any(|credential| !credential.is_model_key)
            || !self
                .rules
                .matching(|rule| matches!(rule.subject, Subject::Requests(..)))
                .is_empty()
    }

    /// One of the user's settings files as the agent gets it, unless it may read the real one.
    pub fn tokenless_copy(&self, path: &Path) -> Option<String> {
        (self.files.is_tokenless(path) && !self.rules.allow_by_name(&Access::read(path)))
            .then(|| self.without_tokens(path))
    }

    pub fn without_tokens(&self, file: &Path) -> String {
        let google = credentials::Source::Google(file.into());
        if self
            .credentials
            .iter()
            .any(|credential| credential.source == google)
        {
            return google::stand_in_for(file).to_string();
        }
        let credentials = self.credentials.iter();
        let stand_ins: Vec<_> = credentials
            .map(|credential| credential.name.clone())
            .collect();
        let settings = document::read_small(file, document::MAX_BYTES).unwrap_or_default();
        tokenless::copy_of(file, &String::from_utf8_lossy(&settings), &stand_ins)
    }

    fn connect_by_default(&self, host: &Host) -> Ruling {
        if self.is_provider(host) || self.hosts.iter().any(|pattern| pattern.matches(host)) {
            Ruling::Allow
        } else if host.is_loopback() {
            Ruling::Ask(Reason::HostPort)
        } else {
            Ruling::Ask(Reason::UnlistedHost)
        }
    }

    /// Judges a unix socket that the session did not make. `server` names the program that listens.
    pub fn socket(&self, path: &Path, server: Option<&str>) -> Ruling {
        let servers = &KNOWN.socket_servers;
        let text = path.to_string_lossy();
        let rule = self.rules.about(&Access::Socket { path: path.into() });
        // X11 and D-Bus also listen on abstract names that spell a path.
        let spelled = Path::new(text.strip_prefix('@').unwrap_or(&text));
        if self.deny_sockets.contains(spelled)
            || server.is_some_and(|server| servers.can_answer_asks.contains(server))
        {
            Ruling::Deny(Reason::CouldAnswerAsks)
        } else if let Some(reason) = self.files.forbidden(path, true) {
            Ruling::Deny(reason)
        } else if let Some(rule) = rule {
            Judgement::from(&*rule).into()
        } else if self.sockets.contains(path) {
            Ruling::Allow
        } else if self.ssh_agent.as_deref() == Some(path) {
            Ruling::Ask(Reason::UnfilteredSshAgent)
        } else if server
            .into_iter()
            .chain([&*text])
            .any(|name| servers.container_engines.contains(name))
        {
            Ruling::Ask(Reason::ContainerEngine)
        } else {
            Ruling::Ask(Reason::HostSocket)
        }
    }

    /// A program that may run outside the sandbox, as the agent cannot have written it.
    pub fn host_program(&self, name: &std::ffi::OsStr) -> Option<PathBuf> {
        find_on_host(name, |file| self.files.zone(file) != Zone::Outside)
    }

    pub fn check_workspace(&self) -> Result<()> {
        let workspace = &self.places.workspace;
        let reason = if is_beneath(&self.places.home, workspace) {
            Some(
                "it holds your whole home folder, which the agent could then read and change"
                    .into(),
            )
        } else if is_temp_folder(workspace) {
            Some("other programs keep their files there".into())
        } else {
            self.files
                .forbidden(workspace, true)
                .map(|reason| reason.to_string())
        };
        reason.map_or(Ok(()), |reason| {
            Err(Error::new(format!(
                "{} cannot be the workspace: {reason}",
                workspace.display()
            ))
            .hint("change to a project folder and start again"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::layers::Layers;
    use super::*;

    fn claude() -> Policy {
        let places = paths::tests::places();
        Policy::new(
            Layers::load(None, Path::new("claude"), &places).unwrap(),
            Flags::default(),
            places,
        )
        .unwrap()
    }

    #[test]
    fn reads_follow_the_default_table() {
        let policy = claude();
        let read = |path: &str, in_call| policy.files.read(&policy.places.home.join(path), in_call);
        for path in [
            "/usr/lib/x",
            "/opt/x",
            "work [1]/a",
            ".gitconfig",
            ".claude/x",
            ".rustup/toolchains/x",
        ] {
            assert_eq!(read(path, true), Ruling::Allow, "{path}");
        }
        for path in ["notes.txt", ".config/app/x", "/srv/x"] {
            assert!(matches!(read(path, true), Ruling::Ask(_)), "{path}");
        }
        for path in [
            ".ssh/id",
            ".aws/credentials",
            ".local/share/chiton/x",
            ".config/chiton",
            ".claude/.credentials.json",
        ] {
            assert!(matches!(read(path, true), Ruling::Deny(_)), "{path}");
        }
        assert_eq!(read(".claude/.credentials.json", false), Ruling::Allow);
    }

    #[test]
    fn what_runs_on_the_host_is_guarded() {
        let policy = claude();
        let guarded = |path: &str, edit| {
            policy
                .files
                .guard(&policy.places.workspace.join(path), edit)
                .is_some()
        };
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
        assert!(
            guarded(".vscode", Edit::Symlink { is_local: true })
                && !guarded(".vscode", Edit::Folder)
        );
        assert!(!guarded(".git", Edit::Folder) && !guarded("src/config", Edit::Content));
    }

    #[test]
    fn sockets_that_could_answer_an_ask_are_denied() {
        let policy = claude();
        for (path, server) in [
            ("/tmp/tmux-1000/default", None),
            ("@/tmp/.X11-unix/X0", None),
            ("/a/b", Some("tmux: server")),
        ] {
            assert!(
                matches!(policy.socket(Path::new(path), server), Ruling::Deny(_)),
                "{path}"
            );
        }
        assert!(matches!(
            policy.socket(Path::new("/run/docker.sock"), None),
            Ruling::Ask(Reason::ContainerEngine)
        ));
    }
}
