//! `chiton policy suggest`

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use crate::cli::log::settled_events;
use crate::cli::{SessionArg, output};
use crate::error::{Error, Result};
use crate::event::text::short_path;
use crate::event::{
    Access, Action, Body, Decider, Event, FileState, Host, HttpRequest, Mode, Reason,
};
use crate::policy::layers::Layers;
use crate::policy::rules::{RuleAction, RuleText};
use crate::policy::{Flags, Judgement, Level, Places, Policy, Zone, grants};

/// From this many files of one folder on, the folder is named instead.
const MANY: usize = 3;

pub fn run(which: &SessionArg) -> Result<()> {
    let (store, info) = which.open()?;
    let events = settled_events(&store, &info)?;
    let Some(Body::Start(start)) = events.first().map(|event| &event.body) else {
        return Err(Error::new(format!("session {} never started", info.id))
            .hint("name another; `chiton sessions` lists them"));
    };
    let places = Places {
        workspace: info.workspace.0.clone(),
        ..Places::discover()?
    };
    let mut layers = Layers::load_again(&start.profile, &places)?;
    let wanted = by_request(wanted(&events), &events, &layers);
    layers.rules.retain(|rule| !rule.is_users_own(&places));
    let mut lines = vec![
        format!("# What session {} needed in {} mode.", info.id, start.mode),
        format!("extends = {}", list([layers.name.clone()])),
    ];
    let mut needs = Needs {
        policy: Policy::new(layers, Flags::default(), places)?,
        lists: BTreeMap::new(),
        rules: Vec::new(),
    };
    needs.add_all(&wanted, start.mode);
    let mut section = "";
    for ((table, key), values) in needs.lists {
        if table != section {
            section = table;
            lines.extend([String::new(), format!("[{table}]")]);
        }
        lines.push(format!("{key} = {}", list(values)));
    }
    for rule in needs.rules {
        lines.extend([
            String::new(),
            "[[rule]]".into(),
            grants::to_table(&rule)?.to_string().trim_end().into(),
        ]);
    }
    output::write((lines.join("\n") + "\n").as_bytes())
}

fn list(values: impl IntoIterator<Item = String>) -> toml_edit::Value {
    let mut list = toml_edit::Value::from_iter(values);
    grants::spell_out(&mut list);
    list
}

/// What was done, or asked about with no answer. What the user denied is left out.
fn wanted(events: &[Event]) -> Vec<Access> {
    let is_denial = |event: &&Event| match &event.body {
        Body::Decision(decision) => {
            decision.by == Decider::User
                && decision.action == Action::Deny
                && decision.access.is_none()
        }
        _ => false,
    };
    let denied: HashSet<_> = events
        .iter()
        .filter(is_denial)
        .map(|event| event.call)
        .collect();
    let access = |event: &Event| match &event.body {
        Body::Call { access, .. } if !denied.contains(&event.call) => access.clone(),
        Body::Decision(decision)
            if decision.action == Action::Allow || decision.by == Decider::Timeout =>
        {
            decision.access.clone()
        }
        Body::Read { path } => Some(Access::read(path)),
        Body::Write(change)
            if event.call.is_some() && !matches!(change.after, FileState::Folder { .. }) =>
        {
            Some(Access::write(&change.path))
        }
        Body::Connect {
            host,
            port,
            action: Action::Allow,
            ..
        } if event.call.is_some() => Host::new(host, *port).map(Access::Connect),
        _ => None,
    };
    events.iter().filter_map(access).collect()
}

/// Where only some requests to a host could pass, puts those that were sent in place of the whole host.
fn by_request(mut wanted: Vec<Access>, events: &[Event], layers: &Layers) -> Vec<Access> {
    let asked: HashSet<_> = wanted
        .iter()
        .filter_map(|access| {
            if let Access::Request(request) = access {
                Some(request.host.clone())
            } else {
                None
            }
        })
        .collect();
    let is_narrowed = |host: &Host| {
        asked.contains(host)
            || layers
                .rules
                .iter()
                .any(|rule| rule.allows_requests_to(host))
    };
    wanted.retain(|access| !matches!(access, Access::Connect(host) if is_narrowed(host)));
    wanted.extend(
        events
            .iter()
            .filter_map(request)
            .filter(|sent| is_narrowed(&sent.host))
            .map(Access::Request),
    );
    wanted
}

fn request(event: &Event) -> Option<HttpRequest> {
    let Body::Request { method, url, .. } = &event.body else {
        return None;
    };
    let target = url.parse::<hyper::Uri>().ok()?.path().into();
    Some(HttpRequest {
        method: method.clone(),
        host: Host::of_url(url)?,
        target,
    })
}

struct Needs {
    policy: Policy,
    /// By table and key.
    lists: BTreeMap<(&'static str, &'static str), BTreeSet<String>>,
    rules: Vec<RuleText>,
}

fn judge(policy: &Policy, access: &Access) -> Option<Judgement> {
    let judgement = match access {
        Access::Read { path } => policy.judge_read(path, policy.files.has_secret_name(path)),
        Access::Write { path } => policy.judge_write(path, false),
        Access::Connect(host) => policy.judge_host(host),
        Access::Command { command } => {
            policy.judge_starting(&policy.places.workspace, |judge| judge.script(command))
        }
        Access::Tool { name } => policy.judge_tool(
            name,
            &serde_json::Value::Null,
            Judgement::new(Level::Ordinary, Reason::NoRule),
        ),
        Access::Socket { path } => policy.socket(path, None).into(),
        Access::Request(_) | Access::SshKey { .. } | Access::GpgKey { .. } => {
            match policy.rules.about(access) {
                Some(rule) => (&*rule).into(),
                None => Judgement::new(Level::Ask, Reason::NoRule),
            }
        }
        Access::Other { .. } => return None,
    };
    Some(judgement)
}

impl Needs {
    fn add_all(&mut self, wanted: &[Access], mode: Mode) {
        let mut reads = BTreeSet::new();
        let mut writes = BTreeSet::new();
        for access in wanted {
            let policy = &self.policy;
            let Some(judgement) = judge(policy, access) else {
                continue;
            };
            if judgement.in_mode(mode).0 != RuleAction::Ask || judgement.level < Level::Ordinary {
                continue;
            }
            let is_outside = |path: &Path| policy.files.zone(path) == Zone::Outside;
            match access {
                Access::Read { path } if is_outside(path) => {
                    reads.insert(path.0.clone());
                }
                Access::Write { path } if is_outside(path) => {
                    writes.insert(path.0.clone());
                }
                Access::Write { .. } if judgement.level == Level::Ordinary => {
                    for rule in grants::by_pattern(access, "./**").unwrap_or_default() {
                        self.add_rule(rule);
                    }
                }
                Access::Connect(host) => {
                    let hosts = self.lists.entry(("network", "allow")).or_default();
                    hosts.insert(host.to_string());
                }
                _ => {
                    if let Some(rule) = grants::exactly(access) {
                        self.add_rule(rule);
                    }
                }
            }
        }
        self.add_paths(&reads, &writes);
    }

    fn add_rule(&mut self, mut rule: RuleText) {
        if let Some(path) = &mut rule.path {
            *path = short_path(Path::new(path), &self.policy.places.workspace);
        }
        if !self.rules.contains(&rule) {
            self.rules.push(rule);
        }
    }

    fn add_paths(&mut self, reads: &BTreeSet<PathBuf>, writes: &BTreeSet<PathBuf>) {
        let writes = self.gather(writes);
        let reads = self
            .gather(reads)
            .into_iter()
            .filter(|read| !writes.iter().any(|write| read.starts_with(write)))
            .collect();
        for (key, paths) in [("read", reads), ("write", writes)]
            .into_iter()
            .filter(|(_, paths): &(_, Vec<_>)| !paths.is_empty())
        {
            let written = paths
                .iter()
                .map(|path| globset::escape(&short_path(path, &self.policy.places.workspace)));
            self.lists.insert(("files", key), written.collect());
        }
    }

    /// The fewest paths that cover these.
    fn gather(&self, paths: &BTreeSet<PathBuf>) -> Vec<PathBuf> {
        let mut by_folder = BTreeMap::<_, Vec<_>>::new();
        for path in paths {
            by_folder
                .entry(self.policy.folder_to_offer(path))
                .or_default()
                .push(path.as_path());
        }
        let chosen = by_folder.into_iter().flat_map(|(folder, files)| {
            folder
                .filter(|_| files.len() >= MANY)
                .map_or(files, |folder| vec![folder])
        });
        let mut chosen: Vec<PathBuf> = chosen.map(Into::into).collect();
        chosen.sort();
        chosen.dedup_by(|path, above| path.starts_with(above));
        chosen
    }
}
