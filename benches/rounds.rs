//! The peers, and rounds in which each takes its turn.

use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::World;

/// A name, and the words that go before the command.
pub type Peer = (&'static str, Vec<String>);

pub fn installed_peers() -> PathBuf {
    std::env::var_os("CHITON_BENCH_PEERS")
        .expect("start this with benches/run")
        .into()
}

pub fn scaled(size: usize) -> usize {
    size * std::env::var("SCALE").map_or(1, |scale| scale.parse().expect("SCALE is a whole number"))
}

pub fn words(line: &str) -> Vec<String> {
    line.split_whitespace().map(Into::into).collect()
}

/// Bare comes first. Each sandbox may write the workspace and `state`, and reach `host`.
pub fn peers(world: &World, state: &[&str], host: Option<&str>) -> Vec<Peer> {
    world.write("~/temp/kept", "");
    world.write("~/.cache/kept", "");
    let writable = [".", "~/temp"]
        .iter()
        .chain(state)
        .map(|name| {
            world
                .path(name)
                .canonicalize()
                .unwrap()
                .display()
                .to_string()
        })
        .collect::<Vec<_>>();
    let each = |form: fn(&String) -> String| writable.iter().map(form).collect::<String>();
    let settings = json!({
        "filesystem": {"allowWrite": writable, "denyRead": [], "denyWrite": []},
        "network": {"allowedDomains": Vec::from_iter(host.map(|_| "127.0.0.1")), "deniedDomains": []},
    });
    world.write("~/.srt-settings.json", &settings.to_string());
    let srt = installed_peers().join("node_modules/.bin/srt");
    let binds = each(|path| format!(" --bind {path} {path}"));
    let network = host.map_or("", |_| "--share-net");
    vec![
        ("bare", Vec::new()),
        (
            "chiton",
            words(&format!(
                "chiton run {} --",
                host.map(|host| format!("--allow-host {host}"))
                    .unwrap_or_default()
            )),
        ),
        (
            "bubblewrap",
            words(&format!(
                "bwrap --ro-bind / / --dev /dev --proc /proc --tmpfs /tmp{binds} --unshare-all {network}"
            )),
        ),
        // Its own loopback is empty, so the host's is reached by its proxy.
        (
            "srt",
            words(&format!(
                "{} -- env NO_PROXY= no_proxy= TMPDIR={1} CLAUDE_CODE_TMPDIR={1}",
                srt.display(),
                writable[1]
            )),
        ),
    ]
}

/// In MB. None once the process is gone.
pub fn memory(pid: u32, field: &str) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find(|line| line.starts_with(field))?;
    Some(line.split_whitespace().nth(1)?.parse::<u64>().ok()? * 1024 / 1_000_000)
}

/// The most memory that chiton has held in the turn at hand.
static PEAK: AtomicU64 = AtomicU64::new(0);

pub fn note_peak(wrapper: &[String], pid: u32) {
    if wrapper.first().is_some_and(|program| program == "chiton") {
        PEAK.fetch_max(memory(pid, "VmHWM").unwrap_or(0), Relaxed);
    }
}

/// Of one of chiton's own commands, in MB. `time` measures it, as samples could miss the peak.
pub fn time_and_peak(world: &World, command: &str) -> (Duration, u64) {
    let script = format!("/usr/bin/time -f %M -o ~/peak chiton {command} >/dev/null");
    let took = time(world, &[], &["bash", "-c", &script]);
    let kibibytes: u64 = world.read("~/peak").trim().parse().unwrap();
    (took, kibibytes * 1024 / 1_000_000)
}

/// Fails unless the command succeeds.
pub fn time(world: &World, wrapper: &[String], argv: &[&str]) -> Duration {
    let argv = wrapper
        .iter()
        .map(String::as_str)
        .chain(argv.iter().copied())
        .collect::<Vec<_>>();
    let mut command = world.command(&argv);
    let began = Instant::now();
    let child = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let pid = child.id();
    let (running, ended) = channel::<()>();
    let (ran, took) = std::thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout) {
                note_peak(wrapper, pid);
            }
        });
        let _running = running;
        (child.wait_with_output().unwrap(), began.elapsed())
    });
    assert!(
        ran.status.success(),
        "{argv:?}: {}",
        String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat())
    );
    took
}

pub fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

pub fn report(what: &str, result: String) {
    println!("| {what} | {result} |");
}

/// Prints each peer's median, its ratio to the first one's, and chiton's memory. A round to warm up comes first, and
/// the order rotates.
pub fn compare(
    what: &str,
    rounds: usize,
    peers: &[Peer],
    mut run: impl FnMut(&[String]) -> Duration,
) {
    let is_picked = |(name, _): &&Peer| {
        std::env::var("PEERS").map_or(true, |picked| picked.split(',').any(|one| one == *name))
    };
    let peers = peers.iter().filter(is_picked).cloned().collect::<Vec<_>>();
    let rounds = std::env::var("ROUNDS").map_or(rounds, |rounds| {
        rounds.parse().expect("ROUNDS is a whole number")
    });
    let mut times = vec![Vec::new(); peers.len()];
    let mut peaks = vec![0; peers.len()];
    for round in 0..=rounds {
        for turn in (0..peers.len()).map(|turn| (turn + round) % peers.len()) {
            PEAK.store(0, Relaxed);
            times[turn].extend(Some(run(&peers[turn].1)).filter(|_| round > 0));
            peaks[turn] = PEAK.load(Relaxed).max(peaks[turn]);
        }
    }
    let medians = times.into_iter().map(median).collect::<Vec<_>>();
    let cell = |(((name, _), time), peak): ((&Peer, &Duration), u64)| {
        let peak = if peak > 0 {
            format!(", {peak} MB")
        } else {
            String::new()
        };
        format!(
            "{name} {time:.2?} ({:.2}x{peak})",
            time.div_duration_f64(medians[0])
        )
    };
    report(
        what,
        peers
            .iter()
            .zip(&medians)
            .zip(peaks)
            .map(cell)
            .collect::<Vec<_>>()
            .join(" | "),
    );
}

/// Source files of about 2 KiB, each different, 100 to a folder.
pub fn fill(world: &World, folder: &str, files: usize, salt: usize) {
    for n in 0..files {
        let lines = (0..40).map(|line| {
            format!(
                "fn item_{n}_{line}() -> u64 {{ {salt} + {} }} // filler\n",
                n * 7919 % 10007
            )
        });
        world.write(
            &format!("{folder}/d{}/f{n}.rs", n / 100),
            &lines.collect::<String>(),
        );
    }
}
