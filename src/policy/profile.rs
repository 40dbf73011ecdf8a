//! The TOML format of profiles, `config.toml` and `.chiton.toml`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::adapter::Adapter;
use super::adapter_spec::AdapterSpec;
use super::answers::{Answers, Approver, Signers};
use super::budget::{Budget, USUAL_PROCESSES};
use super::bytes::Bytes;
use super::credentials::CredentialText;
use super::environment::Env;
use super::hosts::HostPattern;
use super::lineage::LineageText;
use super::logins::LoginText;
use super::paths::PathPattern;
use super::patterns::CommandPattern;
use super::providers::ProviderText;
use super::remote_servers::ServerUrl;
use super::rules::{RuleAction, RuleText};
use super::settings::SettingsFile;
use super::toolchain_text::ToolchainText;
use super::vm::Vm;

/// A chiton profile, `config.toml` or `.chiton.toml`.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Profile {
    /// Profiles to load first, by name or by path.
    #[schemars(with = "Vec<String>")]
    pub extends: Vec<toml::Spanned<String>>,
    pub agent: Agent,
    pub adapter: AdapterSpec,
    pub files: Files,
    pub network: Network,
    pub env: Env,
    pub commands: Commands,
    pub lineage: LineageText,
    pub toolchain: ToolchainText,
    #[schemars(with = "Vec<RuleText>")]
    pub rule: Vec<toml::Spanned<RuleText>>,
    #[schemars(with = "Vec<CredentialText>")]
    pub credential: Vec<toml::Spanned<CredentialText>>,
    pub provider: Vec<ProviderText>,
    pub login: Vec<LoginText>,
    pub settings: Vec<SettingsFile>,
    pub budget: Budget,
    pub otlp: Otlp,
    pub store: StoreLimits,
    pub ui: Ui,
    pub approver: Option<Approver>,
    pub answers: Answers,
    pub vm: Option<Vm>,
}

#[derive(Debug, Default, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Otlp {
    /// A collector that takes OTLP over HTTP. Nothing is sent without one.
    pub endpoint: Option<String>,
    /// A variable that holds its headers, as `NAME=VALUE,…`.
    pub headers_env: Option<String>,
}

/// Read from `config.toml` alone, as all projects share the store.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StoreLimits {
    /// Of all saved content, as in "10 GiB".
    pub max_size: Bytes,
    /// Of a file that is copied to be saved.
    pub max_file_size: Bytes,
    /// Older sessions are deleted.
    pub max_age_days: u16,
}

impl StoreLimits {
    pub fn max_age(self) -> jiff::SignedDuration {
        jiff::SignedDuration::from_hours(24 * i64::from(self.max_age_days))
    }
}

impl Default for StoreLimits {
    fn default() -> Self {
        Self {
            max_size: Bytes(10 << 30),
            max_file_size: Bytes(512 << 20),
            max_age_days: 90,
        }
    }
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    pub adapter: Option<Adapter>,
    /// The agent's own files: writable, and never versioned.
    pub state: Vec<PathPattern>,
    /// The part of its state that tool calls may not touch.
    pub login: Vec<PathPattern>,
    /// The names of its programs, for an agent that starts itself again as a child.
    pub programs: Vec<String>,
    /// Where it is installed, besides the package that was launched. It may not update itself there.
    pub installation: Vec<PathPattern>,
    /// JSON or TOML files that name its hooks and MCP servers.
    pub config: Vec<PathPattern>,
    /// What it runs by itself. That neither asks nor counts as a call.
    pub housekeeping_commands: Vec<CommandPattern>,
    /// What it writes in the workspace by itself.
    pub housekeeping_paths: Vec<PathPattern>,
    /// The folders in which it makes git worktrees. What calls do there has diffs and undo.
    pub worktrees: Vec<PathPattern>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Files {
    /// May be read and run.
    pub read: Vec<PathPattern>,
    /// May be changed, as the workspace may.
    pub write: Vec<PathPattern>,
    /// Never read or changed.
    pub hide: Vec<PathPattern>,
    /// New content asks, in every mode.
    pub protect: Vec<PathPattern>,
    /// The settings of editors and agents: as `protect`, except inside `packages`.
    pub tool_settings: Vec<PathPattern>,
    /// The folders that hold installed dependencies.
    pub packages: Vec<PathPattern>,
    /// Changes are recorded, but old content is not kept.
    pub unversioned: Vec<PathPattern>,
    /// Workspace files that count as secret if git ignores them.
    pub secret: Vec<PathPattern>,
    pub not_secret: Vec<PathPattern>,
    /// Refused without an ask, because programs try them unprompted.
    pub quiet: Vec<PathPattern>,
    /// Paths outside the workspace that no folder or rule in the agent's own settings opens.
    pub host_only: Vec<PathPattern>,
    /// Settings files that may be read, less their tokens, passwords and proxies.
    pub without_tokens: Vec<PathPattern>,
    pub watch_reads: Option<bool>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    /// `NAME`, `NAME:PORT` or `*.DOMAIN`. No port means 80 and 443.
    pub allow: Vec<HostPattern>,
    /// Hosts whose TLS is opened, so that each request shows.
    pub inspect: Vec<HostPattern>,
    /// Remote MCP servers that the agent's settings do not name, as `NAME = "URL"`. Their hosts must be allowed too.
    #[schemars(with = "BTreeMap<String, String>")]
    pub mcp_servers: BTreeMap<String, ServerUrl>,
    /// Whether your ssh-agent is offered, through a filter that asks.
    pub ssh_agent: Option<bool>,
    /// The same for your gpg-agent.
    pub gpg_agent: Option<bool>,
    /// Variables that hold the URL of the model provider.
    pub provider_env: Vec<String>,
    pub sockets: Vec<PathPattern>,
    pub deny_sockets: Vec<PathPattern>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Commands {
    pub read_only: Vec<CommandPattern>,
    pub irreversible: Vec<CommandPattern>,
}

#[derive(Debug, Default, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Ui {
    pub theme: Option<String>,
    pub prefix: Option<PrefixKey>,
    /// Whether chiton scrolls, selects and focuses by the mouse. The agent gets it either way, if it asks.
    pub mouse: Option<bool>,
    pub panes: Option<Arrangement>,
    pub on_hangup: Option<OnHangup>,
    /// For each command of the screen, its keys, with spaces between them.
    pub keys: BTreeMap<String, String>,
}

impl Ui {
    fn merge(&mut self, ui: Self) {
        self.theme = ui.theme.or(self.theme.take());
        self.prefix = ui.prefix.or(self.prefix);
        self.mouse = ui.mouse.or(self.mouse);
        self.panes = ui.panes.or(self.panes);
        self.on_hangup = ui.on_hangup.or(self.on_hangup);
        self.keys.extend(ui.keys);
    }
}

/// What becomes of a session when the last terminal that shows it is closed.
#[derive(Debug, Default, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnHangup {
    /// Until a terminal is attached, and for 12 hours at most.
    #[default]
    Freeze,
    Continue,
    End,
}

/// Where the panes are.
#[derive(Debug, Default, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Arrangement {
    /// Where there is room, and otherwise hidden.
    #[default]
    Beside,
    Below,
    Hidden,
}

/// A control key, as the byte that a terminal sends for it.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct PrefixKey(pub u8);

impl TryFrom<String> for PrefixKey {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text
            .to_ascii_lowercase()
            .strip_prefix("ctrl+")
            .map(str::as_bytes)
        {
            // Ctrl+H, I, J and M are Backspace, Tab and Enter.
            Some(&[key @ (b'a'..=b'z' | b'\\'..=b'_')]) if !b"hijm".contains(&key) => {
                Ok(Self(key & 0x1f))
            }
            _ => Err(format!(
                "`{text}` cannot be the prefix; write a control key such as \"ctrl+g\""
            )),
        }
    }
}

impl Agent {
    fn is_empty(&self) -> bool {
        let Self {
            adapter,
            state,
            login,
            programs,
            installation,
            config,
            housekeeping_commands,
            housekeeping_paths,
            worktrees,
        } = self;
        let paths = [
            state,
            login,
            installation,
            config,
            housekeeping_paths,
            worktrees,
        ];
        adapter.is_none()
            && programs.is_empty()
            && housekeeping_commands.is_empty()
            && paths.iter().all(|list| list.is_empty())
    }
}

impl Profile {
    /// Lays `upper` over this one: lists add up, and single values are replaced. Rules and credentials are kept apart.
    pub fn merge(&mut self, upper: Self) {
        let Self {
            extends: _,
            agent,
            adapter,
            files,
            network,
            env,
            commands,
            lineage,
            toolchain,
            rule: _,
            credential: _,
            provider,
            login,
            settings,
            budget,
            otlp,
            store: _,
            ui,
            approver,
            answers,
            vm,
        } = upper;
        self.agent.adapter = agent.adapter.or(self.agent.adapter);
        self.adapter.merge(adapter);
        self.agent.state.extend(agent.state);
        self.agent.login.extend(agent.login);
        self.agent.programs.extend(agent.programs);
        self.agent.installation.extend(agent.installation);
        self.agent.config.extend(agent.config);
        self.agent
            .housekeeping_commands
            .extend(agent.housekeeping_commands);
        self.agent
            .housekeeping_paths
            .extend(agent.housekeeping_paths);
        self.agent.worktrees.extend(agent.worktrees);
        self.files.read.extend(files.read);
        self.files.write.extend(files.write);
        self.files.hide.extend(files.hide);
        self.files.protect.extend(files.protect);
        self.files.tool_settings.extend(files.tool_settings);
        self.files.packages.extend(files.packages);
        self.files.unversioned.extend(files.unversioned);
        self.files.secret.extend(files.secret);
        self.files.not_secret.extend(files.not_secret);
        self.files.quiet.extend(files.quiet);
        self.files.host_only.extend(files.host_only);
        self.files.watch_reads = files.watch_reads.or(self.files.watch_reads);
        self.files.without_tokens.extend(files.without_tokens);
        self.network.allow.extend(network.allow);
        self.network.inspect.extend(network.inspect);
        self.network.mcp_servers.extend(network.mcp_servers);
        self.network.ssh_agent = network.ssh_agent.or(self.network.ssh_agent);
        self.network.provider_env.extend(network.provider_env);
        self.network.sockets.extend(network.sockets);
        self.network.deny_sockets.extend(network.deny_sockets);
        self.network.gpg_agent = network.gpg_agent.or(self.network.gpg_agent);
        self.commands.read_only.extend(commands.read_only);
        self.commands.irreversible.extend(commands.irreversible);
        self.env.merge(env);
        self.lineage.merge(lineage);
        self.toolchain.merge(toolchain);
        self.provider.extend(provider);
        self.login.extend(login);
        self.settings.extend(settings);
        self.budget = self.budget.within(budget);
        // Headers never go to another layer's endpoint.
        if otlp.endpoint.is_some() {
            self.otlp = otlp;
        }
        self.approver = approver.or(self.approver.take());
        self.answers.signed_by =
            Signers::meeting(self.answers.signed_by.iter().chain(&answers.signed_by));
        self.ui.merge(ui);
        if let Some(vm) = vm {
            self.vm.get_or_insert_default().merge(vm);
        }
    }

    /// The keys in it that give rights.
    fn widening_keys(&self) -> Vec<&'static str> {
        let Self {
            extends: _,
            agent,
            adapter,
            files,
            network,
            env,
            commands,
            lineage,
            toolchain,
            rule,
            credential,
            provider,
            login,
            settings,
            budget,
            otlp,
            store: _,
            ui,
            approver: _,
            answers: _,
            vm: _,
        } = self;
        let unused = [
            ("agent", agent.is_empty()),
            ("adapter", *adapter == AdapterSpec::default()),
            ("files.read", files.read.is_empty()),
            ("files.write", files.write.is_empty()),
            ("files.unversioned", files.unversioned.is_empty()),
            ("files.packages", files.packages.is_empty()),
            ("files.not_secret", files.not_secret.is_empty()),
            ("files.watch_reads", files.watch_reads != Some(false)),
            ("files.without_tokens", files.without_tokens.is_empty()),
            ("credential", credential.is_empty()),
            ("network.ssh_agent", network.ssh_agent != Some(true)),
            ("network.gpg_agent", network.gpg_agent != Some(true)),
            ("network.allow", network.allow.is_empty()),
            ("network.provider_env", network.provider_env.is_empty()),
            ("network.sockets", network.sockets.is_empty()),
            ("env", !env.widens()),
            ("toolchain", toolchain.is_empty()),
            ("commands.read_only", commands.read_only.is_empty()),
            (
                "allow rules",
                rule.iter()
                    .all(|rule| rule.get_ref().action != RuleAction::Allow),
            ),
            ("lineage.generated", lineage.generated.is_empty()),
            ("lineage.caches", lineage.caches.is_empty()),
            ("provider", provider.is_empty()),
            ("login", login.is_empty()),
            ("network.mcp_servers", network.mcp_servers.is_empty()),
            ("settings", settings.is_empty()),
            (
                "budget.processes",
                budget
                    .processes
                    .is_none_or(|count| count.get() <= USUAL_PROCESSES),
            ),
            ("otlp", *otlp == Otlp::default()),
            ("ui", *ui == Ui::default()),
        ];
        unused
            .into_iter()
            .filter(|(_, unused)| !unused)
            .map(|(key, _)| key)
            .collect()
    }

    /// Splits off the part that only takes rights away, and names the keys that were left behind.
    pub fn narrowing(self) -> (Self, Vec<&'static str>) {
        let left_behind = self.widening_keys();
        let Self {
            files,
            network,
            env,
            commands,
            lineage,
            budget,
            approver,
            answers,
            ..
        } = self;
        let narrow = Self {
            files: Files {
                hide: files.hide,
                protect: files.protect,
                tool_settings: files.tool_settings,
                secret: files.secret,
                quiet: files.quiet,
                host_only: files.host_only,
                watch_reads: files.watch_reads.filter(|watch| *watch),
                ..Files::default()
            },
            network: Network {
                deny_sockets: network.deny_sockets,
                inspect: network.inspect,
                ssh_agent: network.ssh_agent.filter(|offer| !offer),
                gpg_agent: network.gpg_agent.filter(|offer| !offer),
                ..Network::default()
            },
            env: env.narrowing(),
            commands: Commands {
                irreversible: commands.irreversible,
                ..Commands::default()
            },
            lineage: LineageText {
                generated: Vec::new(),
                caches: Vec::new(),
                ..lineage
            },
            budget: Budget {
                processes: budget
                    .processes
                    .filter(|count| count.get() <= USUAL_PROCESSES),
                ..budget
            },
            approver,
            answers,
            ..Self::default()
        };
        (narrow, left_behind)
    }
}
