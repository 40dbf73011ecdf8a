//! The OTLP exporter, against a collector that the test scripts.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::harness::{SECRET, Server, World, eventually, installed};

const OK: &str = "200 OK";

struct Collector {
    server: Server,
    /// What follows the version in each reply, in turn. The last one stays. With none, it hangs up.
    replies: Arc<Mutex<Vec<&'static str>>>,
    taken: Arc<Mutex<Vec<Exchange>>>,
}

/// When a request came, the reply to it, and its body.
type Exchange = (Instant, &'static str, Vec<u8>);

impl Collector {
    fn start(world: &World, replies: &[&'static str]) -> Self {
        let replies = Arc::new(Mutex::new(replies.to_vec()));
        let taken = Arc::new(Mutex::new(Vec::new()));
        let script = replies.clone();
        let log = taken.clone();
        let server = Server::handling(None, move |request, stream| {
            let mut script = script.lock().unwrap();
            let Some(reply) = (if script.len() > 1 {
                Some(script.remove(0))
            } else {
                script.first().copied()
            }) else {
                return;
            };
            log.lock()
                .unwrap()
                .push((Instant::now(), reply, request.bytes.clone()));
            let (head, body) = reply.split_once('|').unwrap_or((reply, ""));
            let _ = write!(
                stream,
                "HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            );
        });
        world.config(&format!("[otlp]\nendpoint = '{}'", server.url("")));
        Self {
            server,
            replies,
            taken,
        }
    }

    fn accepted(&self) -> Vec<Vec<u8>> {
        self.taken
            .lock()
            .unwrap()
            .iter()
            .filter(|(_, reply, _)| *reply == OK)
            .map(|(.., body)| body.clone())
            .collect()
    }

    /// How often each event of the store has been accepted.
    fn deliveries(&self, world: &World) -> Vec<usize> {
        let all = String::from_utf8_lossy(&self.accepted().concat()).into_owned();
        let events = world.chiton(&["log", "--json", "--all"]).json();
        let mut counts: Vec<_> = events
            .iter()
            .map(|event| all.matches(&format!("\"hash\":{}", event["hash"])).count())
            .collect();
        counts.dedup();
        counts
    }
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn the_reference_package_decodes_every_event() {
    let world = World::with_installed_programs();
    let collector = Collector::start(&world, &[OK]);
    world.do_a_bit_of_everything(&Server::start());
    world.chiton(&["ship"]).ok();
    for (number, body) in collector.accepted().iter().enumerate() {
        std::fs::write(world.path(&format!("~/request-{number:03}")), body).unwrap();
    }
    world.write("~/decode.py", include_str!("../programs/decode_otlp.py"));
    let records = world
        .bare(&format!(
            "{}/checkers/bin/python ~/decode.py ~/request-*",
            installed().display()
        ))
        .json();
    let events = world.chiton(&["log", "--json"]).json();
    assert_eq!(records.len(), events.len());
    for (record, event) in records.iter().zip(&events) {
        let time: jiff::Timestamp = event["time"].as_str().unwrap().parse().unwrap();
        assert_eq!(
            (
                &record["body"]["hash"],
                &record["chiton.seq"],
                &record["session.id"]
            ),
            (&event["hash"], &event["seq"], &event["session"])
        );
        assert_eq!(
            (&record["time"], &record["name"]),
            (
                &(time.as_nanosecond() as u64).into(),
                &format!("chiton.{}", event["kind"].as_str().unwrap()).into()
            )
        );
        assert_eq!(
            (&record["service.name"], &record["chiton.policy_hash"]),
            (&"chiton".into(), &events[0]["policy_hash"])
        );
        assert_eq!(
            record["severity"] == 13,
            event["kind"] == "finding" || event["action"] == "deny"
        );
    }
}

#[test]
fn it_streams_while_the_session_runs_and_only_what_was_configured_for() {
    let mut world = World::new();
    world.inside("echo earlier").ok();
    let collector = Collector::start(&world, &[OK]);
    let settings = world.read("~/.config/chiton/config.toml");
    world.config("");
    world.write(".chiton.toml", &settings);
    world.inside("echo earlier").ok().says("ignored: otlp");
    assert_eq!(collector.server.connections(), 0);

    world.config(&format!("{settings}\nheaders_env = 'OTLP_HEADERS'"));
    world.set("OTLP_HEADERS", format!("Authorization=Bearer%20{SECRET}"));
    let _session = world.attended(&[], "touch streamed; sleep 600");
    eventually("the call", || {
        collector
            .server
            .requests()
            .iter()
            .any(|request| request.body.contains("touch streamed"))
            .then_some(())
    });
    for request in collector.server.requests() {
        let head = [
            &*request.path,
            request.header("content-type"),
            request.header("authorization"),
        ];
        assert_eq!(
            head,
            [
                "/v1/logs",
                "application/x-protobuf",
                &format!("Bearer {SECRET}")
            ]
        );
        assert!(!request.body.contains("earlier"));
    }
}

#[test]
fn it_catches_up_after_an_outage_with_nothing_lost_or_doubled() {
    let world = World::new();
    let collector = Collector::start(&world, &[]);
    world
        .inside("for n in $(seq 600); do echo >f$n; done")
        .ok()
        .says("nothing is lost");
    *collector.replies.lock().unwrap() = vec!["503 Busy", "502 Bad", "504 Late", OK];
    let session = world.attended(&[], "until [ -e go ]; do :; done");
    eventually("the backlog", || {
        (collector.deliveries(&world) == [1]).then_some(())
    });
    world.write("go", "");
    session.wait().ok();
    world.chiton(&["ship"]).ok();
    assert_eq!(collector.deliveries(&world), [1]);
}

#[test]
fn a_collector_that_never_answers_holds_nothing_up() {
    let world = World::new();
    let silent = Server::raw(|_stream| std::thread::sleep(Duration::from_secs(600)));
    world.config(&format!("[otlp]\nendpoint = '{}'", silent.url("")));
    world
        .inside("echo done >file; cat file")
        .ok()
        .prints("done")
        .says("nothing is lost");
}

#[test]
fn retries_follow_the_specification() {
    let ship = |replies: &[&'static str]| {
        let world = World::new();
        let collector = Collector::start(&world, &[]);
        world.inside("touch a; touch b").ok();
        *collector.replies.lock().unwrap() = replies.to_vec();
        let ran = world.chiton(&["ship"]);
        let times = collector
            .taken
            .lock()
            .unwrap()
            .iter()
            .map(|(time, ..)| *time)
            .collect::<Vec<_>>();
        *collector.replies.lock().unwrap() = vec![OK];
        world.chiton(&["ship"]).ok();
        (ran, times, collector.deliveries(&world))
    };
    let (ran, times, deliveries) = ship(&["429 Slow\r\nRetry-After: 2", OK]);
    assert!(
        ran.status == Some(0) && times[1] - times[0] >= Duration::from_secs(2) && deliveries == [1]
    );

    let (ran, times, deliveries) = ship(&["413 Large", OK]);
    assert!(ran.status == Some(0) && times.len() >= 3 && deliveries == [1]);

    // The field for a partial success, with 3 records rejected.
    for (reply, told, kept) in [
        ("400 Bad", "400", 0),
        ("200 Some|\n\x02\x08\x03", "rejected 3", 0),
        ("401 Who", "401", 1),
        ("500 Oops", "500", 1),
    ] {
        let (ran, times, deliveries) = ship(&[reply]);
        ran.exits(1).says(told);
        assert_eq!((times.len(), deliveries), (1, vec![kept]), "{reply}");
    }
}
