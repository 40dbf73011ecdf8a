//! Times chiton beside its peers, as an ordinary user and with recording on. `benches/run` starts it.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

#[path = "../tests/harness/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the tests use the rest")]
mod harness;
#[path = "../tests/agents/model.rs"]
#[allow(dead_code, reason = "the tests use the rest")]
mod model;

mod calls;
mod growth;
mod projects;
mod replay;
mod rounds;
mod screen;
mod work;

const ALL: [(&str, fn()); 22] = [
    ("start", work::start),
    ("claude", calls::claude),
    ("cargo", work::cargo),
    ("make", work::make),
    ("npm", projects::npm),
    ("uv", projects::uv),
    ("checkout", projects::checkout),
    ("format", projects::format),
    ("execs", work::execs),
    ("grep", work::grep),
    ("unpack", work::unpack),
    ("proxy", work::download),
    ("hook", calls::hook),
    ("gateway", calls::gateway),
    ("keys", screen::keys),
    ("flood", screen::flood),
    ("replay", replay::seek),
    ("lineage", growth::lineage),
    ("idle", growth::idle),
    ("soak", growth::soak),
    ("undo", growth::undo),
    ("review", growth::review),
];

fn main() {
    let names = std::env::args()
        .skip(1)
        .filter(|word| !word.starts_with('-'))
        .collect::<Vec<_>>();
    assert!(
        names
            .iter()
            .all(|name| ALL.iter().any(|(known, _)| known == name)),
        "pick from {:?}",
        ALL.map(|(name, _)| name)
    );
    for (_, run) in ALL
        .into_iter()
        .filter(|(name, _)| names.is_empty() || names.iter().any(|picked| picked == name))
    {
        // The harness changes the user of its thread.
        std::thread::spawn(run).join().unwrap();
    }
}
