//! The agent, the user, undo, redo, gc and `kill -9`, interleaved at random.
//!
//! No command of chiton's may remove a line that the user wrote, and one that refuses must change nothing. With
//! no user, `undo --to` always works, and `undo --to 0` is exact.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, TestRunner};

use super::Puppet;
use crate::harness::{Ran, World};
use crate::undo::numbered;

/// The last is large enough to be saved as a reflink.
const FILES: [(&str, usize); 3] = [("a", 12), ("b", 60), ("d/c", 8000)];

/// In these, `F` and `G` are files, `T` a temp file, `D` a descriptor, and `N` a number that no other step has.
const AGENT_STEPS: [(u32, &str); 19] = [
    (4, "echo agent N >>F"),
    (3, "/bin/echo agent N >>F 2>>F"),
    (1, "sh -c 'echo agent N >F'"),
    (3, "sed -i '3i agent N' F"),
    (5, "exec D>>F; echo agent N >&D"),
    (1, "exec D<>F 6>>F; echo agent N >&6"),
    (4, "echo agent N >&D"),
    (2, "sh -c 'echo agent N >&D'"),
    (3, "exec D>&-"),
    (
        2,
        "(for i in 1 2; do for j in 1 2 3 4 5 6; do echo agent N $i $j >>F; done & done; wait)",
    ),
    (
        2,
        "for i in 1 2; do sh -c 'for j in 1 2 3 4 5 6; do echo agent N $j >>F; done' & p[i]=$!; done; wait ${p[@]}",
    ),
    (2, "[ -s F ] && { mapper F & mappers+=($!); }"),
    (2, "kill -USR1 ${mappers[@]}"),
    (1, "cat F >/dev/null"),
    (1, "mv F G"),
    (1, "rm F"),
    (1, "chmod 6D4 F"),
    (1, "mv d e; mv e d"),
    (
        1,
        "exec D>>T; echo agent N >&D; mv T new.N; echo agent N >&D",
    ),
];
const BACKGROUND_STEPS: [&str; 2] = [
    "(exec 7>>F; for j in 1 2 3 4 5 6; do echo agent N $j >&7; sleep 0.01; done) &",
    "sh -c 'for j in 1 2 3 4 5 6; do echo agent N $j >>F; sleep 0.01; done' &",
];
const LET_GO: &str = "exec 3>&- 4>&- 5>&- 6>&-; kill ${mappers[@]}; mappers=(); wait";

#[derive(Debug, Clone, Copy)]
enum Edit {
    Append,
    InPlace,
    ByRename,
    Touch,
    Hold,
    WriteHeld,
    LetGo,
}

#[derive(Debug, Clone)]
enum Step {
    Agent(String),
    Background(String),
    AgentLetsGo,
    User(Edit, &'static str),
    Chiton(Vec<String>),
    /// `undo --to` this share of the calls, in percent, once the agent holds nothing.
    UndoTo(usize),
    /// chiton is killed this many microseconds after the order is sent, and a new session starts.
    Kill(String, u64, Option<(Edit, &'static str)>),
    Pause,
}

fn file() -> impl Strategy<Value = &'static str> {
    prop_oneof![3 => Just(FILES[0].0), 2 => Just(FILES[1].0), 1 => Just(FILES[2].0)]
}

fn order(template: impl Strategy<Value = &'static str>) -> impl Strategy<Value = String> {
    (template, file(), file(), 3..6_u8).prop_map(|(order, f, g, descriptor)| {
        order
            .replace('D', &descriptor.to_string())
            .replace('F', f)
            .replace('G', g)
            .replace('T', "$TMPDIR/t")
    })
}

fn steps(has_user: bool) -> impl Strategy<Value = Vec<Step>> {
    use Edit::*;
    let weighted = AGENT_STEPS
        .iter()
        .flat_map(|(weight, order)| (0..*weight).map(|_| *order));
    let agent = order(select(weighted.collect::<Vec<_>>())).boxed();
    let edits = [
        Append, Append, Append, InPlace, InPlace, ByRename, ByRename, Touch, Hold, WriteHeld, LetGo,
    ];
    let user = (select(edits.to_vec()), file()).boxed();
    let command = prop_oneof![
        3 => Just("undo --yes".to_owned()),
        2 => Just("undo --yes --to 0".to_owned()),
        2 => (1..8).prop_map(|call| format!("undo --yes --call {call}")),
        3 => Just("redo --yes".to_owned()),
        1 => Just("gc".to_owned()),
        1 => Just("log".to_owned()),
    ];
    let after_kill = prop::option::weighted(if has_user { 0.7 } else { 1e-9 }, user.clone());
    let step = prop_oneof![
        40 => agent.clone().prop_map(Step::Agent),
        4 => order(select(&BACKGROUND_STEPS[..])).prop_map(Step::Background),
        4 => Just(Step::AgentLetsGo),
        if has_user { 24 } else { 0 } => user.prop_map(|(edit, file)| Step::User(edit, file)),
        14 => command.prop_map(|words| Step::Chiton(words.split(' ').map(Into::into).collect())),
        4 => (0..100_usize).prop_map(Step::UndoTo),
        3 => (agent, 0..12_000_u64, after_kill).prop_map(|(order, delay, edit)| Step::Kill(order, delay, edit)),
        2 => Just(Step::Pause),
    ];
    prop::collection::vec(step, 4..30)
}

/// How often the interesting things happened, to show that the test is not idle.
#[derive(Debug, Default)]
struct Counts {
    cases: usize,
    done: usize,
    refused: usize,
    left_shared: usize,
    kills: usize,
    users_lines: usize,
}

struct Run<'a> {
    world: &'a World,
    agent: Puppet,
    has_user: bool,
    /// Whether something of the agent's may be writing just now.
    is_busy: bool,
    held: Option<File>,
    /// The user's lines that the agent itself has destroyed, as a redo may again.
    destroyed: BTreeSet<String>,
    written: BTreeSet<String>,
    counts: &'a mut Counts,
}

fn users_lines(world: &World) -> BTreeSet<String> {
    let mut lines = BTreeSet::new();
    for folder in ["", "d", "e"] {
        for entry in world
            .path(folder)
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
        {
            let text = std::fs::read(entry.path()).unwrap_or_default();
            let text = String::from_utf8_lossy(&text);
            lines.extend(
                text.match_indices("<user ")
                    .filter_map(|(at, _)| text[at..].split_inclusive('>').next())
                    .map(Into::into),
            );
        }
    }
    lines
}

fn edit(
    world: &World,
    held: &mut Option<File>,
    edit: Edit,
    name: &str,
    line: &str,
) -> std::io::Result<()> {
    let path = world.path(name);
    let line = format!("{line}\n");
    let with_line = || {
        let mut text = std::fs::read(&path)?;
        let place = text
            .iter()
            .enumerate()
            .filter(|(_, byte)| **byte == b'\n')
            .nth(6)
            .map_or(text.len(), |(at, _)| at + 1);
        text.splice(place..place, line.bytes());
        Ok::<_, std::io::Error>(text)
    };
    match edit {
        Edit::Append => File::options()
            .append(true)
            .open(&path)?
            .write_all(line.as_bytes()),
        Edit::InPlace => File::options()
            .write(true)
            .open(&path)?
            .write_all_at(&with_line()?, 0),
        Edit::ByRename => {
            std::fs::write(world.path("../draft"), with_line()?)?;
            std::fs::rename(world.path("../draft"), &path)
        }
        Edit::Touch => File::options()
            .write(true)
            .open(&path)?
            .set_modified(std::time::SystemTime::now()),
        Edit::Hold => File::options()
            .append(true)
            .open(&path)
            .map(|file| *held = Some(file)),
        Edit::WriteHeld => held
            .as_mut()
            .map_or(Ok(()), |file| file.write_all(line.as_bytes())),
        Edit::LetGo => {
            *held = None;
            Ok(())
        }
    }
}

impl Run<'_> {
    fn user(&mut self, what: Edit, name: &str, number: usize) {
        let line = format!("<user {number}>");
        // The agent may have deleted the file.
        let _ = edit(self.world, &mut self.held, what, name, &line);
        self.written.insert(line);
    }

    fn order(&mut self, order: &str, number: usize) {
        let order = order.replace('N', &number.to_string());
        self.agent.run(&order);
        self.is_busy |= order.contains("mapper");
    }

    fn let_go(&mut self) {
        self.order(LET_GO, 0);
        self.is_busy = false;
    }

    #[track_caller]
    fn chiton(&mut self, words: &[&str]) -> Ran {
        let tree = self.world.tree(".");
        let before = users_lines(self.world);
        self.destroyed
            .extend(self.written.difference(&before).cloned());
        let ran = self.world.chiton(words);
        let after = users_lines(self.world);
        let may_go = |line: &&String| words[0] == "redo" && self.destroyed.contains(*line);
        let lost: Vec<_> = before
            .difference(&after)
            .filter(|line| !may_go(line))
            .collect();
        assert!(lost.is_empty(), "{words:?} lost {lost:?}: {ran}");
        assert!(matches!(ran.status, Some(0 | 1)), "{words:?}: {ran}");
        if ran.status == Some(1) && !self.is_busy {
            assert_eq!(
                self.world.tree("."),
                tree,
                "{words:?} refused, and changed something: {ran}"
            );
        }
        assert!(
            self.has_user || !ran.out.contains("cannot tell"),
            "{words:?}: {ran}"
        );
        self.counts.done += usize::from(ran.err.contains("done"));
        self.counts.refused += usize::from(ran.err.contains("nothing was changed, because"));
        self.counts.left_shared += usize::from(ran.out.contains("cannot tell"));
        self.counts.users_lines += before.len();
        ran
    }

    fn undo_to(&mut self, session: &str, call: usize) {
        let ran = self.chiton(&["undo", session, "--yes", "--to", &call.to_string()]);
        // An undo of a single call can leave a state that only `--to 0` is sure to get out of.
        if !self.has_user && (call == 0 || self.world.events("undo").is_empty()) {
            ran.ok();
        }
    }

    fn sessions(&self) -> Vec<String> {
        let sessions = self.world.chiton(&["sessions", "--json"]).json();
        sessions
            .iter()
            .map(|session| session["id"].as_str().unwrap().into())
            .collect()
    }

    fn take(&mut self, step: &Step, number: usize) {
        match step {
            Step::Agent(order) => self.order(order, number),
            Step::Background(order) => {
                self.order(order, number);
                self.is_busy = true;
            }
            Step::AgentLetsGo => self.let_go(),
            Step::User(what, name) => self.user(*what, name, number),
            Step::Chiton(words) => {
                drop(self.chiton(&words.iter().map(String::as_str).collect::<Vec<_>>()));
            }
            Step::UndoTo(percent) => {
                self.let_go();
                let call = self.world.events("call").len() * percent / 100;
                self.undo_to(&self.sessions()[0], call);
            }
            Step::Kill(order, delay, then) => {
                self.agent.send(&order.replace('N', &number.to_string()));
                std::thread::sleep(Duration::from_micros(*delay));
                self.agent.session.signal(rustix::process::Signal::KILL);
                if let Some((what, name)) = then {
                    self.user(*what, name, number);
                }
                self.counts.kills += 1;
                crate::harness::eventually("the end", || {
                    (!self.agent.session.is_alive()).then_some(())
                });
                self.agent = Puppet::start(self.world);
                self.is_busy = false;
            }
            Step::Pause => std::thread::sleep(Duration::from_millis(250)),
        }
    }
}

fn run_case(world: &World, has_user: bool, steps: &[Step], counts: &mut Counts) {
    for (name, lines) in FILES {
        world.write(
            name,
            &numbered(lines).replace("line", &format!("line of {name}")),
        );
    }
    let (start, agent) = (world.tree("."), Puppet::start(world));
    let destroyed = BTreeSet::new();
    let written = BTreeSet::new();
    let mut run = Run {
        world,
        agent,
        has_user,
        is_busy: false,
        held: None,
        destroyed,
        written,
        counts,
    };
    for (number, step) in steps.iter().enumerate() {
        run.take(step, number);
    }
    run.agent.send("exit 0");
    crate::harness::eventually("the end", || (!run.agent.session.is_alive()).then_some(()));
    run.held = None;
    run.is_busy = false;
    for session in run.sessions() {
        run.undo_to(&session, 0);
    }
    if !has_user {
        assert_eq!(world.tree("."), start);
    }
    run.counts.cases += 1;
}

/// With `disk`, the workspace and the store are there.
fn check(disk: Option<&Path>, usual_cases: u32) {
    let is_given = std::env::var_os("CHITON_TEST_CASES").is_some();
    let config = crate::fidelity::config();
    // What goes wrong here depends on timing, so shrinking would mostly lose it.
    let config = Config {
        cases: if is_given { config.cases } else { usual_cases },
        max_shrink_iters: 0,
        ..config
    };
    let cases =
        prop::bool::weighted(0.6).prop_flat_map(|has_user| (Just(has_user), steps(has_user)));
    let counts = std::cell::RefCell::new(Counts::default());
    let result = TestRunner::new(config).run(&cases, |(has_user, steps)| {
        let world = disk.map_or_else(World::new, World::with_home_under);
        run_case(&world, has_user, &steps, &mut counts.borrow_mut());
        Ok(())
    });
    let counts = counts.into_inner();
    println!("{counts:?}");
    result.unwrap_or_else(|failure| panic!("{failure}"));
    // A few cases need not have each kind of step.
    assert!(
        counts.done > 0 && (counts.cases < 5 || counts.refused > 0 && counts.users_lines > 0),
        "{counts:?}"
    );
}

#[test]
fn no_line_of_the_users_is_lost_and_with_no_user_undo_is_exact() {
    check(None, 24);
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn the_same_holds_in_a_virtual_machine() {
    crate::harness::use_machines();
    check(None, 3);
}

#[test]
#[ignore = "needs the disks that .ci/isolated mounts"]
fn the_same_holds_on_btrfs_and_xfs() {
    let disks = std::env::var_os("CHITON_TEST_DISKS").expect("run these tests with .ci/isolated");
    for (name, magic) in [("btrfs", 0x9123_683e_u32), ("xfs", 0x5846_5342)] {
        let disk = Path::new(&disks).join(name);
        assert_eq!(
            rustix::fs::statfs(&disk).unwrap().f_type as u32,
            magic,
            "{name} is not mounted"
        );
        check(Some(&disk), 16);
    }
}
