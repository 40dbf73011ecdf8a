//! A file operation that chiton performs returns what the kernel would have.

use libc::*;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use crate::harness::World;

/// Deep enough that no chain of `..` leaves the workspace.
const START: &str = "1/2/3/4/5/6/7/8";

fn path() -> impl Strategy<Value = String> {
    let part = prop_oneof![30 => select(&["a", "b", "c"][..]), 1 => Just("."), 1 => Just("a/..")];
    let parts = prop_oneof![3 => Just(1), 3 => Just(2), 1 => Just(3)]
        .prop_flat_map(move |n| vec![part.clone(); n]);
    let usual = (parts, prop::bool::weighted(0.08))
        .prop_map(|(parts, slash)| parts.join("/") + if slash { "/" } else { "" });
    let through_proc = (3..7, select(&["", "/", "/a"][..]))
        .prop_map(|(fd, rest)| format!("/proc/self/fd/{fd}{rest}"));
    prop_oneof![60 => usual, 3 => through_proc, 1 => Just(String::new()), 1 => Just("n".repeat(256))]
}

fn at() -> impl Strategy<Value = String> {
    (prop_oneof![12 => Just(AT_FDCWD), 1 => 3..7], path())
        .prop_map(|(folder, path)| format!("{folder} s:{path}"))
}

/// Removing or renaming a link of /proc fails either way, with EACCES inside and EPERM outside.
fn name_at() -> impl Strategy<Value = String> {
    at().prop_filter("no link of /proc", |at| {
        !at.trim_end_matches('/').ends_with(char::is_numeric)
    })
}

fn flags(choices: &'static [i32]) -> impl Strategy<Value = i32> {
    let bits: Vec<_> = choices
        .iter()
        .map(|bit| prop_oneof![3 => Just(0), 1 => Just(*bit)])
        .collect();
    bits.prop_map(|bits| bits.into_iter().fold(0, |all, bit| all | bit))
}

fn operation() -> impl Strategy<Value = String> {
    let mode = || {
        select(
            &[
                0o777, 0o755, 0o755, 0o700, 0o644, 0o1777, 0o2755, 0o4755, 0o555, 0o300, 0o444, 0,
            ][..],
        )
    };
    // What is in a folder that its owner cannot list cannot be saved, so chiton does not move one.
    let open_mode = || mode().prop_map(|mode| mode | 0o500);
    let fd = || 3..7;
    let follow = || flags(&[AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH]);
    let access = select(
        &[
            O_RDONLY,
            O_WRONLY,
            O_RDWR,
            O_WRONLY | O_CREAT,
            O_RDWR | O_CREAT,
            O_CREAT,
            O_DIRECTORY,
            O_TMPFILE | O_RDWR,
            O_PATH,
        ][..],
    );
    let open_flags = (access, flags(&[O_EXCL, O_TRUNC, O_APPEND, O_NOFOLLOW]))
        .prop_map(|(a, b)| a | b | O_NONBLOCK);
    let target = path().prop_filter("it stays inside", |target| !target.starts_with('/'));
    prop_oneof![
        8 => (at(), open_flags, mode()).prop_map(|(at, flags, mode)| format!("{SYS_openat} {at} {flags} {mode}")),
        4 => fd().prop_map(|fd| format!("{SYS_close} {fd}")),
        4 => (fd(), 1..9).prop_map(|(fd, size)| format!("{SYS_pwrite64} {fd} s:contents {size} 0")),
        6 => (at(), open_mode()).prop_map(|(at, mode)| format!("{SYS_mkdirat} {at} {mode}")),
        1 => (at(), select(&[0, S_IFIFO, S_IFSOCK, S_IFDIR, S_IFCHR, S_IFLNK][..])).prop_map(|(at, kind)| format!("{SYS_mknodat} {at} {} 259", kind | 0o666)),
        5 => (name_at(), select(&[0, AT_REMOVEDIR][..])).prop_map(|(at, flags)| format!("{SYS_unlinkat} {at} {flags}")),
        2 => (target, at()).prop_map(|(target, at)| format!("{SYS_symlinkat} s:{target} {at}")),
        3 => (at(), at(), flags(&[AT_SYMLINK_FOLLOW])).prop_map(|(from, to, flags)| format!("{SYS_linkat} {from} {to} {flags}")),
        6 => (name_at(), name_at(), flags(&[1, 2])).prop_map(|(from, to, flags)| format!("{SYS_renameat2} {from} {to} {flags}")),
        2 => (path(), -1..20).prop_map(|(path, size)| format!("{SYS_truncate} s:{path} {size}")),
        2 => (at(), open_mode()).prop_map(|(at, mode)| format!("{SYS_fchmodat} {at} {mode}")),
        1 => (fd(), open_mode()).prop_map(|(fd, mode)| format!("{SYS_fchmod} {fd} {mode}")),
        1 => (at(), -1..1, follow()).prop_map(|(at, user, flags)| format!("{SYS_fchownat} {at} {user} -1 {flags}")),
        1 => (at(), select(&[0, -1, UTIME_OMIT][..]), follow()).prop_map(|(at, part, flags)| format!("{SYS_utimensat} {at} longs:1,{part},1,{part} {flags}")),
        1 => (select(&[SYS_setxattr, SYS_lsetxattr, SYS_removexattr][..]), path(), 0..3).prop_map(|(call, path, flags)| format!("{call} s:{path} s:user.k s:v 1 {flags}")),
        1 => select(&[0, 0o022, 0o077][..]).prop_map(|mask| format!("{SYS_umask} {mask}")),
    ]
}

/// Names that exist from the start, so that the first operations have something to work on.
fn lay_out(world: &World) {
    world.write(&format!("{START}/a/b"), "old");
    world.write(&format!("{START}/b"), "older");
}

pub fn config() -> Config {
    let number =
        |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let rng_seed = RngSeed::Fixed(number("CHITON_TEST_SEED", 1).into());
    Config {
        cases: number("CHITON_TEST_CASES", 40),
        rng_seed,
        failure_persistence: None,
        max_shrink_iters: 600,
        ..Config::default()
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn random_operations_give_the_same_results_and_trees(operations in prop::collection::vec(operation(), 1..300)) {
        let [bare, sandboxed] = [&[][..], &["chiton", "--"]].map(|wrapper| {
            let world = World::new();
            lay_out(&world);
            world.write("operations", &operations.join("\n"));
            let script = format!("exec <operations; cd {START}; exec syscalls");
            let ran = world.start(&[wrapper, &["bash", "-c", &script]].concat()).wait();
            (ran, world.tree("."))
        });
        prop_assert_eq!(bare.0.out.lines().count(), operations.len());
        for (operation, (expected, got)) in operations.iter().zip(bare.0.out.lines().zip(sandboxed.0.out.lines())) {
            prop_assert_eq!(expected, got, "{}\n{}", operation, sandboxed.0.err);
        }
        prop_assert_eq!((bare.0.out, bare.1), (sandboxed.0.out, sandboxed.1));
    }

    #[test]
    fn undo_gives_the_old_tree_and_redo_the_new(calls in prop::collection::vec(prop::collection::vec(operation(), 1..120), 1..4)) {
        let world = World::new();
        lay_out(&world);
        world.write(&format!("{START}/a/c"), &"large enough to be moved ".repeat(20));
        world.bare(&format!("ln {START}/b {START}/a/a")).ok();
        let script: String = (0..calls.len()).map(|call| format!("(cd {START}; exec syscalls) <call{call}\n")).collect();
        calls.iter().enumerate().for_each(|(call, operations)| world.write(&format!("call{call}"), &operations.join("\n")));
        let before = world.tree(".");
        world.inside(&script);
        let after = world.tree(".");
        world.chiton(&["undo", "--to", "0", "--yes"]).ok();
        prop_assert_eq!(world.tree("."), before.clone());
        world.chiton(&["redo", "--yes"]);
        prop_assert_eq!(world.tree("."), after);
    }
}

/// All the cases share one boot, each in a folder of its own.
#[test]
#[ignore = "needs what .ci/isolated installs"]
fn the_same_holds_in_a_virtual_machine() {
    use proptest::strategy::ValueTree;

    crate::harness::use_machines();
    // The share has no files without a name.
    let is_served = |operation: &String| {
        let words: Vec<_> = operation.split(' ').collect();
        words[0] != SYS_openat.to_string()
            || words[3].parse::<i32>().unwrap() & O_TMPFILE != O_TMPFILE
    };
    let strategy =
        prop::collection::vec(operation().prop_filter("it is served", is_served), 1..300);
    let mut runner = proptest::test_runner::TestRunner::new(config());
    let cases: Vec<_> = (0..config().cases)
        .map(|_| strategy.new_tree(&mut runner).unwrap().current())
        .collect();
    let [bare, world] = [&[][..], &["chiton", "--backend", "vm"]].map(|wrapper| {
        let world = World::new();
        for (number, operations) in cases.iter().enumerate() {
            world.write(&format!("{number}/{START}/a/b"), "old");
            world.write(&format!("{number}/{START}/b"), "older");
            world.write(&format!("{number}/operations"), &operations.join("\n"));
        }
        let script = format!("for case in *; do (cd $case/{START}; exec syscalls) <$case/operations >$case/results; done; true");
        world.start(&[wrapper, &["bash", "-c", &script]].concat()).wait().ok();
        world
    });
    for (number, operations) in cases.iter().enumerate() {
        let [expected, got] = [&bare, &world].map(|world| world.read(&format!("{number}/results")));
        for world in [&bare, &world] {
            world.write(&format!("{number}/results"), "");
        }
        assert_eq!(expected.lines().count(), operations.len());
        for (step, (expected, got)) in expected.lines().zip(got.lines()).enumerate() {
            // Kernels differ in which of two faults of a rename they find first.
            let are_both_faults = [expected, got]
                .iter()
                .all(|result| ["ENOTEMPTY", "ENOTDIR"].contains(result));
            assert!(
                expected == got || are_both_faults,
                "case {number}: {expected}, {got}: {}",
                operations[step]
            );
        }
    }
    assert_eq!(bare.tree("."), world.tree("."));
    assert!(world.events("write").len() > cases.len());
}
