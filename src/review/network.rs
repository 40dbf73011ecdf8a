//! Connections and requests, by host.

use std::collections::VecDeque;

use jiff::Timestamp;

use crate::event::text::bytes;
use crate::event::{Action, Body, CallId, Event, Host};

/// Older rows give way. The store keeps them all, and the hosts' totals count them.
const MAX_ROWS: usize = 2000;
/// How far back a row is sought that an event adds to.
const RECENT_ROWS: usize = 100;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Volume {
    pub sent: u64,
    pub received: u64,
}

impl std::ops::AddAssign for Volume {
    fn add_assign(&mut self, more: Self) {
        self.sent += more.sent;
        self.received += more.received;
    }
}

impl std::fmt::Display for Volume {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if *self == Self::default() {
            Ok(())
        } else {
            write!(f, "↑{} ↓{}", bytes(self.sent), bytes(self.received))
        }
    }
}

/// A request that the proxy could read.
#[derive(Clone, PartialEq)]
pub struct HttpRequest {
    pub method: String,
    pub url: String,
    /// None if it failed.
    pub status: Option<u16>,
}

/// Connections or requests that differ only in their time.
#[derive(Clone)]
pub struct Traffic {
    /// The `seq` of the first.
    pub id: u64,
    pub call: Option<CallId>,
    pub program: String,
    pub host: Host,
    pub action: Action,
    /// None for a bare connection.
    pub request: Option<HttpRequest>,
    /// Whether the connection was allowed, and could not be made.
    pub has_failed: bool,
    pub times: u32,
    pub latest: Timestamp,
    pub volume: Volume,
}

impl Traffic {
    fn new(event: &Event, host: Host, program: &str, action: Action) -> Self {
        Self {
            id: event.seq,
            call: event.call,
            program: program.into(),
            host,
            action,
            request: None,
            has_failed: false,
            times: 1,
            latest: event.time,
            volume: Volume::default(),
        }
    }

    pub fn describe(&self) -> String {
        self.describe_as(&self.host.to_string(), |url| url)
    }

    /// For where the host goes without saying.
    pub fn describe_briefly(&self) -> String {
        self.describe_as("", |url| {
            url.match_indices('/')
                .nth(2)
                .map_or("/", |(path, _)| &url[path..])
        })
    }

    fn describe_as(&self, host: &str, shorten: impl Fn(&str) -> &str) -> String {
        let what = match (&self.request, self.action) {
            (Some(request), _) => {
                let status = request
                    .status
                    .map_or("failed".into(), |status| status.to_string());
                format!("{} {status} {}", request.method, shorten(&request.url))
            }
            (None, Action::Allow) if self.has_failed => format!("could not reach {host}"),
            (None, Action::Allow) => format!("connect {host}"),
            (None, Action::Deny) => format!("denied {host}"),
        };
        if self.times > 1 {
            format!("{} ×{}", what.trim_end(), self.times)
        } else {
            what.trim_end().into()
        }
    }
}

#[derive(Clone)]
pub struct Total {
    pub host: Host,
    pub allowed: u32,
    pub denied: u32,
    /// How many of the allowed ones could not be made.
    pub failed: u32,
    /// False if only the agent's own business went there.
    pub is_for_calls: bool,
    pub latest: Action,
    pub volume: Volume,
}

impl Total {
    pub fn was_reached(&self) -> bool {
        self.allowed > self.failed
    }
}

#[derive(Clone, Default)]
pub struct Network {
    /// Both are in the order of their first events.
    pub hosts: Vec<Total>,
    pub rows: VecDeque<Traffic>,
}

impl Network {
    pub fn concerns(event: &Event) -> bool {
        matches!(
            event.body,
            Body::Connect { .. }
                | Body::Unreachable { .. }
                | Body::Request { .. }
                | Body::Transfer { .. }
        )
    }

    pub fn add(&mut self, event: &Event) {
        match &event.body {
            Body::Connect {
                host,
                port,
                program,
                action,
            } => {
                if let Some(host) = Host::new(host, *port) {
                    self.add_connection(Traffic::new(event, host, program, *action));
                }
            }
            Body::Unreachable { host, program, .. } => {
                if let Some(total) = self.total(host) {
                    total.failed += 1;
                }
                self.replace_connection(Traffic {
                    has_failed: true,
                    ..Traffic::new(event, host.clone(), program, Action::Allow)
                });
            }
            Body::Request {
                method,
                url,
                status,
                program,
            } => {
                if let Some(host) = Host::of_url(url) {
                    let request = HttpRequest {
                        method: method.clone(),
                        url: url.clone(),
                        status: *status,
                    };
                    self.replace_connection(Traffic {
                        request: Some(request),
                        ..Traffic::new(event, host, program, Action::Allow)
                    });
                }
            }
            Body::Transfer {
                host,
                program,
                sent,
                received,
                url,
            } => {
                let like = Traffic::new(event, host.clone(), program, Action::Allow);
                let volume = Volume {
                    sent: *sent,
                    received: *received,
                };
                self.add_transfer(&like, url.as_ref(), volume);
            }
            _ => {}
        }
    }

    fn add_connection(&mut self, row: Traffic) {
        let Some(total) = self.total(&row.host) else {
            return;
        };
        match row.action {
            Action::Allow => total.allowed += 1,
            Action::Deny => total.denied += 1,
        }
        total.latest = row.action;
        total.is_for_calls |= row.call.is_some();
        self.count(row);
    }

    /// A request takes the place of the connection that carried it, and so does a failure.
    fn replace_connection(&mut self, mut row: Traffic) {
        if let Some(index) = self.find(&row, |old| old.request.is_none() && !old.has_failed) {
            self.rows[index].times -= 1;
            row.volume = std::mem::take(&mut self.rows[index].volume);
            if self.rows[index].times == 0 {
                self.rows.remove(index);
            }
        }
        self.count(row);
    }

    fn add_transfer(&mut self, like: &Traffic, url: Option<&String>, volume: Volume) {
        let Some(total) = self.total(&like.host) else {
            return;
        };
        total.volume += volume;
        let is_for_url = |row: &Traffic| {
            url.is_none() || row.request.as_ref().map(|request| &request.url) == url
        };
        if let Some(index) = self.find(like, is_for_url) {
            self.rows[index].volume += volume;
        }
    }

    fn total(&mut self, host: &Host) -> Option<&mut Total> {
        let known = self.hosts.iter().rposition(|total| total.host == *host);
        if known.is_none() && self.hosts.len() < MAX_ROWS {
            self.hosts.push(Total {
                host: host.clone(),
                allowed: 0,
                denied: 0,
                failed: 0,
                is_for_calls: false,
                latest: Action::Allow,
                volume: Volume::default(),
            });
            return self.hosts.last_mut();
        }
        self.hosts.get_mut(known?)
    }

    fn find(&self, like: &Traffic, also: impl Fn(&Traffic) -> bool) -> Option<usize> {
        (0..self.rows.len()).rev().take(RECENT_ROWS).find(|index| {
            let row = &self.rows[*index];
            (row.call, row.action, &row.host, &row.program)
                == (like.call, like.action, &like.host, &like.program)
                && also(row)
        })
    }

    fn count(&mut self, new: Traffic) {
        match self
            .find(&new, |old| {
                old.request == new.request && old.has_failed == new.has_failed
            })
            .map(|index| &mut self.rows[index])
        {
            Some(row) => {
                row.times += 1;
                row.latest = new.latest;
                row.volume += new.volume;
            }
            None => {
                self.rows
                    .drain(..self.rows.len().saturating_sub(MAX_ROWS - 1));
                self.rows.push_back(new);
            }
        }
    }
}

/// The network as it was at any moment, from the keyframe before it.
pub struct Past<'a> {
    events: Vec<&'a Event>,
    keyframes: Vec<Network>,
}

impl<'a> Past<'a> {
    const EVENTS_PER_KEYFRAME: usize = 2000;

    pub fn new(events: &'a [Event]) -> Self {
        let events: Vec<_> = events
            .iter()
            .filter(|event| Network::concerns(event))
            .collect();
        let mut keyframes = vec![Network::default()];
        let mut network = Network::default();
        for run in events.chunks_exact(Self::EVENTS_PER_KEYFRAME) {
            for event in run {
                network.add(event);
            }
            keyframes.push(network.clone());
        }
        Self { events, keyframes }
    }

    pub fn at(&self, time: Timestamp) -> Network {
        let passed = self.events.partition_point(|event| event.time <= time);
        let keyframe = passed / Self::EVENTS_PER_KEYFRAME;
        let mut network = self.keyframes[keyframe].clone();
        for event in &self.events[keyframe * Self::EVENTS_PER_KEYFRAME..passed] {
            network.add(event);
        }
        network
    }
}
