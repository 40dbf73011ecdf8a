//! Ordinary work with real tools. `.ci/isolated` installs them, and runs these tests with no network.

use crate::everyday::works;
use crate::harness::World;

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn zsh_gdb_multiprocessing_and_tmux_work() {
    let world = World::with_installed_programs();
    works(&world, "zsh -c 'cat <<EOF\nheredoc\nEOF\ncat =(echo file)'").prints("heredoc\nfile");
    world.write(
        "main.c",
        "int main(void) {\n int answer = 42;\n return answer;\n}",
    );
    works(
        &world,
        "cc -g main.c; gdb -batch -ex 'break 3' -ex run -ex 'print answer' a.out",
    )
    .prints("$1 = 42");
    assert!(
        world
            .events("exec")
            .iter()
            .any(|exec| exec["verified"] == false)
    );
    works(&world, "python3 -c 'import multiprocessing as m; print(m.Pool(2).map(abs, [-1, -2]), m.Manager().list([3]))'").prints("[1, 2] [3]");
    works(
        &world,
        "tmux new -d 'tty >tty; tmux wait -S done; sleep 600'; tmux wait done; cat tty",
    )
    .prints("/dev/pts/");
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn headless_chromium_works() {
    let world = World::with_installed_programs();
    world.write(
        "page.html",
        "<script>document.write(6 * 7 + ' rendered')</script>",
    );
    // Chromium's own sandbox needs a user namespace, and chiton's allows none.
    let quiet = "--no-sandbox --disable-gpu --no-first-run --disable-background-networking --disable-component-update";
    world
        .inside(&format!(
            "chromium --headless {quiet} --dump-dom file://$PWD/page.html"
        ))
        .ok()
        .prints("42 rendered");
    assert!(
        world
            .denials()
            .iter()
            .all(|denial| denial["access"]["path"].is_null()),
        "{:#?}",
        world.denials()
    );
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn the_users_tmux_is_out_of_reach() {
    let world = World::with_installed_programs();
    let server = world.start(&["tmux", "-D", "-S", "../tmux"]);
    let attempt = "tmux -N -S ../tmux set-buffer typed";
    crate::harness::eventually("tmux", || {
        world
            .bare("tmux -N -S ../tmux set-buffer untouched")
            .status
            .filter(|s| *s == 0)
    });
    world.attended(&[], attempt).wait().fails();
    world
        .bare(&format!(
            "tmux -S ../tmux show-buffer; {attempt}; tmux -S ../tmux show-buffer"
        ))
        .prints("untouchedtyped");
    drop(server);
}

/// The outcome of each test of a module of CPython's, by name.
fn outcomes(output: &str) -> std::collections::BTreeMap<&str, &str> {
    output
        .lines()
        .filter_map(|line| line.strip_prefix("outcome ")?.split_once(' '))
        .collect()
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn cpythons_own_tests_give_the_same_results() {
    let worlds = [(); 2].map(|()| World::with_installed_programs());
    let modules = "test_os test_shutil test_tempfile test_posix test_subprocess";
    let script = format!(
        r#"python3 -m test --tempdir $PWD/scratch --junit-xml results.xml {modules} >log 2>&1
        python3 -c 'import xml.etree.ElementTree as x
for case in x.parse("results.xml").iter("testcase"):
    print("outcome", case.get("name"), next((c.tag for c in case if c.tag in ("error", "failure", "skipped")), "ok"))'"#
    );
    let runs = [
        worlds[0].start(&["bash", "-c", &script]),
        worlds[1].start(&["chiton", "bash", "-c", &script]),
    ];
    let [bare, sandboxed] = runs.map(|run| run.wait().ok().out);
    let bare = outcomes(&bare);
    let sandboxed = outcomes(&sandboxed);
    println!(
        "{} tests, of which {} pass bare",
        bare.len(),
        bare.values().filter(|outcome| **outcome == "ok").count()
    );
    assert!(bare.len() > 1000);
    let differing: Vec<_> = bare
        .keys()
        .filter(|name| bare.get(*name) != sandboxed.get(*name))
        .copied()
        .collect();
    assert_eq!(differing, [""; 0], "{}", worlds[1].read("log"));
}
