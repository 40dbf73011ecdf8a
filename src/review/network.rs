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

impl std::fmt::Display for Volume {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if *self == Self::default() {
            Ok(())
        } else {
            write!(f, "↑{} ↓{}", bytes(self.sent), bytes(self.received))
        }
    }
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
    /// Method, URL and status, where the proxy could see them.
    pub request: Option<(String, String, Option<u16>)>,
    pub times: u32,
    pub latest: Timestamp,
    pub volume: Volume,
}

impl Traffic {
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
            (Some((method, url, Some(status))), _) => format!("{method} {status} {}", shorten(url)),
            (Some((method, url, None)), _) => format!("{method} failed {}", shorten(url)),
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
    pub latest: Action,
    pub volume: Volume,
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
            Body::Connect { .. } | Body::Request { .. } | Body::Transfer { .. }
        )
    }

    pub fn add(&mut self, event: &Event) -> Option<()> {
        let row = |host, program: &String, action, request| {
            let id = event.seq;
            let call = event.call;
            let latest = event.time;
            let volume = Volume::default();
            Traffic {
                id,
                call,
                program: program.clone(),
                host,
                action,
                request,
                times: 1,
                latest,
                volume,
            }
        };
        match &event.body {
            Body::Connect {
                host,
                port,
                program,
                action,
            } => {
                let row = row(Host::new(host, *port)?, program, *action, None);
                let total = self.total(&row.host)?;
                *if *action == Action::Allow {
                    &mut total.allowed
                } else {
                    &mut total.denied
                } += 1;
                total.latest = *action;
                self.count(row);
            }
            Body::Request {
                method,
                url,
                status,
                program,
            } => {
                let mut row = row(Host::of_url(url)?, program, Action::Allow, None);
                // The request takes the place of the connection that carried it.
                if let Some(index) = self.find(&row, |old| old.request.is_none()) {
                    self.rows[index].times -= 1;
                    row.volume = std::mem::take(&mut self.rows[index].volume);
                    if self.rows[index].times == 0 {
                        self.rows.remove(index);
                    }
                }
                self.count(Traffic {
                    request: Some((method.clone(), url.clone(), *status)),
                    ..row
                });
            }
            Body::Transfer {
                host,
                program,
                sent,
                received,
                url,
            } => {
                let add = |volume: &mut Volume| {
                    *volume = Volume {
                        sent: volume.sent + sent,
                        received: volume.received + received,
                    }
                };
                add(&mut self.total(host)?.volume);
                let is_for_url = |row: &Traffic| {
                    url.is_none() || row.request.as_ref().map(|(_, url, _)| url) == url.as_ref()
                };
                let index =
                    self.find(&row(host.clone(), program, Action::Allow, None), is_for_url)?;
                add(&mut self.rows[index].volume);
            }
            _ => {}
        }
        Some(())
    }

    fn total(&mut self, host: &Host) -> Option<&mut Total> {
        let known = self.hosts.iter().rposition(|total| total.host == *host);
        if known.is_none() && self.hosts.len() < MAX_ROWS {
            self.hosts.push(Total {
                host: host.clone(),
                allowed: 0,
                denied: 0,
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
            .find(&new, |old| old.request == new.request)
            .map(|index| &mut self.rows[index])
        {
            Some(row) => {
                row.times += 1;
                row.latest = new.latest;
                row.volume.sent += new.volume.sent;
                row.volume.received += new.volume.received;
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
                _ = network.add(event);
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
            _ = network.add(event);
        }
        network
    }
}
