//! Tells the host which processes there are, and on which ports they listen.
//!
//! It reads `status`, and never `stat`: that waits for an exec, which may be waiting for the host.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::Duration;

use super::stream::Stream;
use crate::gate::servers::listening_ports;
use crate::process::guest::Member;
use crate::process::numbered_entries;
use crate::sandbox::linux::task::{field, is_asked_to_end};
use crate::sandbox::linux::vm::wire::{self, Ancestry, Census, Purpose};
use crate::sync::lock;

const CENSUS_EVERY: Duration = Duration::from_millis(200);
const KERNEL_THREADS_PARENT: i32 = 2;

#[derive(Default)]
pub struct Processes {
    /// Those that the host has been told of, and has to be told the end of.
    told: Mutex<HashSet<i32>>,
    /// Those that the host offers. Held while it is told of a change, so that it hears of them in order.
    ports: Mutex<Vec<u16>>,
}

fn status_of(thread: i32) -> Option<Vec<u8>> {
    std::fs::read(format!("/proc/{thread}/status")).ok()
}

/// None for what is not the command's: the kernel, the first process and the helper.
fn member(thread: i32) -> Option<Member> {
    let status = status_of(thread)?;
    let [pid, parent] = ["Tgid", "PPid"].map(|name| field(&status, name, 10).unwrap_or(0) as i32);
    let is_commands = pid > KERNEL_THREADS_PARENT
        && parent != KERNEL_THREADS_PARENT
        && pid.cast_unsigned() != std::process::id();
    is_commands.then_some(Member { pid, parent })
}

pub fn is_patient(thread: i32) -> bool {
    status_of(thread).is_some_and(|status| !is_asked_to_end(&status))
}

impl Processes {
    pub fn ancestry(&self, thread: i32) -> Ancestry {
        let ancestry: Ancestry =
            std::iter::successors(member(thread), |child| member(child.parent)).collect();
        lock(&self.told).extend(ancestry.iter().map(|member| member.pid));
        ancestry
    }

    pub fn children(&self, pid: i32) -> Vec<Member> {
        let children: Vec<_> = crate::process::children(pid)
            .into_iter()
            .filter_map(member)
            .collect();
        lock(&self.told).extend(children.iter().map(|member| member.pid));
        children
    }

    pub fn report(&self) -> std::io::Result<()> {
        let host = Stream::open(&Purpose::Census)?;
        let mut others = HashSet::new();
        loop {
            std::thread::sleep(CENSUS_EVERY);
            // From before the listing, so that none is missing from that for being too new.
            let told = lock(&self.told).clone();
            let alive: HashSet<i32> = numbered_entries("/proc").collect();
            let mut census = Census {
                gone: told.difference(&alive).copied().collect(),
                ..Census::default()
            };
            others.retain(|pid| alive.contains(pid));
            for pid in alive.difference(&told) {
                match Some(*pid)
                    .filter(|pid| !others.contains(pid))
                    .and_then(member)
                {
                    Some(member) => census.born.push(member),
                    None => drop(others.insert(*pid)),
                }
            }
            let mut told = lock(&self.told);
            told.extend(census.born.iter().map(|member| member.pid));
            told.retain(|pid| !census.gone.contains(pid));
            drop(told);
            if !census.born.is_empty() || !census.gone.is_empty() {
                wire::send(&host, &census)?;
            }
            if !lock(&self.ports).is_empty() {
                self.report_ports()?;
            }
        }
    }

    pub fn listens_on(&self, port: u16) -> bool {
        lock(&self.ports).contains(&port)
    }

    /// Returns once the host offers them.
    pub fn report_ports(&self) -> std::io::Result<()> {
        let mut told = lock(&self.ports);
        let ports = listening_ports();
        if *told != ports {
            Stream::ask::<i32>(&Purpose::Ports(ports.clone()))?;
            *told = ports;
        }
        Ok(())
    }

    /// Kills what the command has left, and waits until that has written its last.
    pub fn end_all(&self) {
        while numbered_entries("/proc").any(|pid| member(pid).is_some()) {
            let _ = crate::sandbox::unix::kill(-1, libc::SIGKILL);
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
