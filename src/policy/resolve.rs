//! Turns the layers of a profile and the flags into a `Policy`, once for each session.

use std::path::{Path, PathBuf};

use super::adapter::Adapter;
use super::backend::Capabilities;
use super::credentials::{self, Credential, Source};
use super::environment::Variables;
use super::files::FileRules;
use super::hosts::HostPattern;
use super::inherited::Inherited;
use super::known::KNOWN;
use super::layers::{self, Layers};
use super::lineage::LineageRules;
use super::logins::LoginFile;
use super::paths::{PathPattern, PathSet, Places, canonical, is_beneath};
use super::patterns::CommandPattern;
use super::profile::{Network, Profile};
use super::providers::Providers;
use super::remote_servers::RemoteServer;
use super::rules::{Rule, RuleAction, RuleText, Rules, Subject, Use};
use super::startup::StartupFiles;
use super::toolchain_text::ToolchainText;
use super::toolchains::Toolchains;
use super::{Flags, IRREVERSIBLE, Policy, Zone, folding, forks, grants};
use crate::error::Result;
use crate::event::text::{command_line, short_path};
use crate::event::{Access, Host, Reason};

impl Policy {
    pub fn new(layers: Layers, mut flags: Flags, places: Places) -> Result<Self> {
        let hash = hash_of(&layers, &flags);
        let Layers {
            name,
            mut profile,
            sources,
            rules: written,
            mut credentials,
            model_hosts,
            inherited,
            ..
        } = layers;
        let chosen = profile
            .provider
            .iter()
            .flat_map(|provider| flags.choices.hosts_of(provider));
        let chosen: Vec<_> = chosen.collect();
        forks::move_patterns(&mut profile.files, &places);
        let written = forks::move_rules(written, &places);
        let folding = folding::additions(&profile, &places);
        let capabilities = flags.backend.capabilities();
        let open_logins = add_logins(&mut credentials, &profile, &flags, &places);
        let credentials = credentials::in_force(credentials, &profile.provider, &flags, &places)?;
        let ssh_agent = offered_ssh_agent(&profile, capabilities);
        let mut files = FileRules::new(&mut profile, &sources, &flags, &inherited, &places)?;
        let toolchain_text = std::mem::take(&mut profile.toolchain);
        set_toolchain_variables(&mut profile, &toolchain_text, &files, &places);
        let toolchains = Toolchains::new(toolchain_text, &mut files, capabilities, &places)?;
        let gpg_home = offered_gpg_home(&profile, &files, capabilities, &places);
        let env = Variables::new(
            std::mem::take(&mut profile.env),
            &flags,
            &credentials,
            &inherited.secret_variables,
            &toolchains.private,
        )
        .in_fork(&places);
        hide_from_the_kernel(&mut files, &credentials, &written, &places);
        if ssh_agent.is_some() {
            files.open_public_ssh_files(&places)?;
        }
        let writable = writable_as_written(&profile, &flags, &inherited, &places);
        let hidden = hidden_as_written(&profile);
        let rules = all_rules(profile.commands.irreversible, written, &flags, &places)?;
        let network = profile.network;
        let listed = network.mcp_servers.clone().into_iter();
        flags
            .remote_servers
            .extend(listed.map(|(name, url)| RemoteServer { name, url }));
        let providers = all_providers(&network, &mut flags, chosen, model_hosts);
        let hosts = network
            .allow
            .into_iter()
            .chain(flags.hosts)
            .chain(inherited.hosts().cloned());
        Ok(Self {
            name,
            adapter: profile
                .agent
                .adapter
                .map(|adapter| usable(adapter, capabilities)),
            spec: profile.adapter.into(),
            files,
            lineage: LineageRules::new(&profile.lineage, &places)?,
            folding,
            approver: profile.approver,
            signers: profile.answers.signed_by,
            signed_rules: rules.matching(|rule| rule.text.signed_by.is_some()),
            rules,
            read_only: profile.commands.read_only,
            own_programs: profile.agent.programs,
            writable,
            hidden,
            ui: profile.ui,
            budget: profile.budget.within(flags.budget),
            backend: flags.backend,
            capabilities,
            otlp: profile.otlp,
            vm: profile.vm.unwrap_or_default(),
            hash,
            limits: layers::user_settings(&places)?.store,
            credentials,
            open_logins,
            remote_servers: flags.remote_servers,
            ssh_agent,
            inspected: network.inspect,
            housekeeping: profile.agent.housekeeping_commands,
            providers,
            hosts: hosts.collect(),
            inherited,
            sockets: PathSet::new(&network.sockets, &places)?,
            deny_sockets: denied_sockets(&network.deny_sockets, &places)?,
            startup: StartupFiles::of(&places.home),
            env,
            gpg_home,
            toolchains,
            places,
        })
    }
}

fn set_toolchain_variables(
    profile: &mut Profile,
    toolchain_text: &ToolchainText,
    files: &FileRules,
    places: &Places,
) {
    for variables in &toolchain_text.variables {
        if variables.apply_in(&places.workspace, files.repository_top()) {
            for (name, value) in &variables.set {
                profile.env.set.entry(name.clone()).or_insert(value.clone());
            }
        }
    }
}

/// Returns the files that are left to the agent, each with the reason.
fn add_logins(
    credentials: &mut Vec<Credential>,
    profile: &Profile,
    flags: &Flags,
    places: &Places,
) -> Vec<(PathBuf, &'static str)> {
    let mut open = Vec::new();
    for text in &profile.login {
        let Some(login) = text.resolve(&flags.choices, places) else {
            continue;
        };
        let file = login.file.name.clone();
        if flags
            .read
            .iter()
            .any(|named| login.file.is_at(&canonical(named)))
        {
            continue;
        }
        if !flags.backend.capabilities().intercepts() {
            open.push((
                file,
                "this back end cannot give it a changed copy of a file",
            ));
        } else if login.has_known_format() {
            credentials.push(Credential::for_login(text, login, &flags.choices, places));
        } else {
            open.push((file, "chiton does not know this format"));
        }
    }
    open.retain(|(file, _)| file.exists());
    open
}

fn all_providers(
    network: &Network,
    flags: &mut Flags,
    chosen: Vec<Host>,
    usual: Vec<HostPattern>,
) -> Providers {
    let urls = network
        .provider_env
        .iter()
        .filter_map(|name| flags.choices.variable(name));
    let mut named: Vec<_> = urls.filter_map(|url| Host::of_url(&url)).collect();
    named.append(&mut flags.providers);
    named.extend(chosen);
    Providers {
        named,
        usual,
        projects: std::mem::take(&mut flags.project_providers),
    }
}

fn hash_of(layers: &Layers, flags: &Flags) -> String {
    let mut hasher = blake3::Hasher::new();
    let mut add = |text: String| {
        hasher.update(blake3::hash(text.as_bytes()).as_bytes());
    };
    for layer in &layers.applied {
        add(format!("{:?}{}", layer.ignored, layer.document.text));
    }
    let Flags {
        read,
        write,
        env,
        env_values,
        hosts,
        budget,
        ..
    } = flags;
    // A value may be a secret, and the hash is public.
    let given: Vec<_> = env_values.iter().map(|(name, _)| name).collect();
    add(format!("{:?}", (read, write, env, given, hosts, budget)));
    for setting in layers.inherited.all() {
        add(format!(
            "{:?}",
            (&setting.key, &setting.value, setting.is_ignored)
        ));
    }
    hasher.finalize().to_string()
}

fn usable(adapter: Adapter, capabilities: Capabilities) -> Adapter {
    if !capabilities.intercepts() && KNOWN.adapters.hooks_need_supervisor.contains(&adapter) {
        return Adapter::None;
    }
    adapter
}

fn offered_ssh_agent(profile: &Profile, capabilities: Capabilities) -> Option<PathBuf> {
    if profile.network.ssh_agent == Some(false) || !capabilities.acts_on_paths() {
        return None;
    }
    Some(canonical(std::env::var_os("SSH_AUTH_SOCK")?.as_ref())).filter(|socket| socket.exists())
}

fn offered_gpg_home(
    profile: &Profile,
    files: &FileRules,
    capabilities: Capabilities,
    places: &Places,
) -> Option<PathBuf> {
    if profile.network.gpg_agent == Some(false) || !capabilities.acts_on_paths() {
        return None;
    }
    let mut homes = KNOWN.gpg.homes.iter();
    let home = canonical(&homes.find_map(|home| places.expand(home))?);
    let has_keys = home
        .join(&KNOWN.gpg.private_keys)
        .read_dir()
        .ok()?
        .next()
        .is_some();
    (has_keys && files.zone(&home) == Zone::Outside).then_some(home)
}

/// Adds the files that hold credentials, and those whose reading a rule denies for good.
fn hide_from_the_kernel(
    files: &mut FileRules,
    credentials: &[Credential],
    rules: &[Rule],
    places: &Places,
) {
    for credential in credentials {
        match &credential.source {
            // The agent's own settings may name this file too.
            Source::Google(file) if !is_beneath(file, &places.workspace) => {
                files.leave_out_tokens(file);
            }
            Source::File(file) | Source::Google(file) => files.hide(file),
            Source::Login(login) => {
                for file in [&login.file.name, &login.file.target] {
                    files.hide(&LoginFile::spare_for(file));
                    files.add_login(file);
                }
            }
            Source::Variable | Source::Command(_) | Source::Aws(_) => {}
        }
    }
    let hides = |rule: &&Rule| {
        rule.action() == RuleAction::Deny
            && rule.expires.is_none()
            && rule.text.access != Some(Use::Write)
    };
    for rule in rules.iter().filter(hides) {
        match &rule.subject {
            Subject::Path(paths) => {
                for path in paths.literals() {
                    files.hide(path);
                }
            }
            Subject::Exactly(Access::Read { path } | Access::Write { path }) => files.hide(path),
            _ => {}
        }
    }
}

fn writable_as_written(
    profile: &Profile,
    flags: &Flags,
    inherited: &Inherited,
    places: &Places,
) -> Vec<String> {
    let mut names = Vec::new();
    for path in &flags.write {
        names.push(short_path(&canonical(path), &places.workspace));
    }
    for (path, _) in inherited
        .folders()
        .filter(|(_, access)| *access == Use::Write)
    {
        names.push(short_path(path, &places.workspace));
    }
    names.extend(
        profile
            .files
            .write
            .iter()
            .map(|pattern| pattern.as_ref().into()),
    );
    names
}

/// Those in the workspace first.
fn hidden_as_written(profile: &Profile) -> Vec<String> {
    let mut names: Vec<String> = profile
        .files
        .hide
        .iter()
        .map(|pattern| pattern.as_ref().into())
        .collect();
    names.sort_by_key(|name| name.starts_with(['~', '/', '$']));
    names
}

fn all_rules(
    commands: Vec<CommandPattern>,
    written: Vec<Rule>,
    flags: &Flags,
    places: &Places,
) -> Result<Rules> {
    let rules = Rules::default();
    rules.add(commands.into_iter().map(irreversible));
    rules.add(written);
    for path in flags.read.iter().chain(&flags.write) {
        if let Some(text) = grants::exactly(&Access::read(&canonical(path))) {
            rules.add([Rule::new(text, "the command line", places)?]);
        }
    }
    Ok(rules)
}

/// With the socket of the tmux that chiton runs in.
fn denied_sockets(patterns: &[PathPattern], places: &Places) -> Result<PathSet> {
    let mut sockets = PathSet::new(patterns, places)?;
    // It is "SOCKET,PID,SESSION".
    let tmux = std::env::var("TMUX").unwrap_or_default();
    if let Some(socket) = tmux.rsplitn(3, ',').last().map(Path::new)
        && socket.is_absolute()
    {
        sockets.add(socket);
    }
    Ok(sockets)
}

fn irreversible(pattern: CommandPattern) -> Rule {
    let command = pattern.words().join(" ");
    let name: Vec<String> = pattern
        .words()
        .iter()
        .map(|word| word.replace('*', ""))
        .filter(|word| !word.is_empty())
        .collect();
    let reason = Reason::Irreversible(command_line(&name));
    let text = RuleText {
        command: Some(command),
        action: RuleAction::Ask,
        reason: Some(reason.to_string()),
        ..RuleText::default()
    };
    Rule {
        text,
        subject: Subject::Command(pattern),
        source: IRREVERSIBLE.into(),
        expires: None,
        is_grant: false,
        built_in_reason: Some(reason),
    }
}
