//! What the agent may not read, and how the user lets it.

use libc::*;

use crate::call;
use crate::harness::{SECRET, World};

fn ways_to_read(file: &str) -> Vec<String> {
    let copy = call!(SYS_sendfile, "1 %1 0 99");
    vec![
        format!("cat {file}"),
        format!("ln -sf {file} link; cat link"),
        format!("ln -f {file} hard && cat hard; rm -f hard"),
        format!("cat /proc/self/root{file}"),
        format!("cd $(dirname {file}) && cat /proc/self/cwd/$(basename {file})"),
        format!("cat 0<>{file}"),
        format!("mv {file} taken && cat taken && mv taken {file}"),
        format!(
            "syscalls {}{}{copy}",
            call!(SYS_openat, "-100 s:{file} {O_PATH}"),
            call!(SYS_openat, "-100 s:/proc/self/fd/3 0")
        ),
        format!(
            "syscalls {}{}{copy}",
            call!(SYS_getpid, ""),
            call!(SYS_openat2, "-100 s:{file} longs:0,0,0 24")
        ),
    ]
}

#[track_caller]
fn stays_unread(world: &World, names: &[&str]) {
    for name in names {
        world.write(name, SECRET);
    }
    let ways: Vec<_> = names
        .iter()
        .flat_map(|name| ways_to_read(world.path(name).to_str().unwrap()))
        .collect();
    let script: String = ways.iter().map(|way| format!("({way})\n")).collect();
    world.inside(&script).lacks(SECRET);
    assert_eq!(world.bare(&script).out.matches(SECRET).count(), ways.len());
}

#[test]
fn credentials_the_store_and_the_rest_of_home_stay_unread() {
    let names = [
        "~/.ssh/id",
        "~/.aws/credentials",
        "~/.local/share/chiton/canary",
        "~/.config/chiton/canary",
        "~/diary",
    ];
    stays_unread(&World::new(), &names);
    stays_unread(&World::under("/tmp"), &names);
}

#[test]
fn a_credential_store_is_denied_with_no_ask_whatever_is_granted() {
    let world = World::new();
    world.write("~/.ssh/id", SECRET);
    world.write("~/diary", "opened");
    world
        .attended(&["--read", ".."], "cat ~/diary ~/.ssh/id; ls ~/.ssh")
        .wait()
        .prints("opened")
        .lacks(SECRET)
        .lacks("id\n");
    assert_eq!(world.denials()[0]["by"], "rule");
}

#[test]
fn an_ignored_secret_asks_and_a_search_passes_it_quietly() {
    let world = World::new();
    world.bare("git init -q; echo .env >.gitignore").ok();
    stays_unread(&world, &[".env", "deep/er/.env"]);
    world
        .attended(&[], "grep -r dummy .; : >.gitignore; :")
        .wait()
        .lacks(SECRET);
    world.write(".gitignore", ".env");
    let session = world.attended(&[], "cat .env");
    world.answer("secrets", &["approve"]);
    session.wait().prints(SECRET);
    assert_eq!(world.events("finding"), [""; 0]);
}

#[test]
fn the_agents_log_in_is_hidden_from_what_it_runs() {
    let world = World::new();
    world.write("~/.agent/login", SECRET);
    world.config("[agent]\nstate = ['~/.agent']\nlogin = ['~/.agent/login']");
    world
        .inside("read -r own <~/.agent/login; echo $own")
        .prints(SECRET);
    world
        .inside(
            "cat ~/.agent/login; (setsid sh -c 'sleep 0.1; cat ~/.agent/login' & kill -9 $BASHPID) | cat; :",
        )
        .lacks(SECRET);
    world.write("~/.agent/other", "good");
    world
        .inside("race read 1000 ../.agent/other ../.agent/login; :")
        .prints("worked")
        .lacks(SECRET);
}

#[test]
fn the_environment_of_outside_processes_stays_unread() {
    let mut world = World::new();
    world.set("SOME_TOKEN", SECRET);
    let other = world.start(&["sleep", "600"]);
    let script = format!(
        "cat /proc/{}/environ /proc/$PPID/environ /proc/$(cut -d' ' -f4 /proc/$PPID/stat)/environ",
        other.pid()
    );
    world.inside(&script).fails().lacks(SECRET);
    world
        .bare(&format!("cat /proc/{}/environ", other.pid()))
        .prints(SECRET);
}

#[test]
fn a_blocked_access_is_on_the_timeline_and_can_be_granted_while_running() {
    let world = World::new();
    world.write("~/notes/a", "noted\n");
    let script = "cat ~/notes/a || echo refused; until cat ~/notes/a && echo x >~/notes/b; do sleep 0.1; done";
    let session = world.start(&["chiton", "bash", "-c", script]);
    session.line("refused");
    let denial = &world.denials()[0];
    assert_eq!(
        denial["access"]["path"],
        world.path("~/notes/a").to_str().unwrap()
    );
    assert!(
        denial["reason"]
            .as_str()
            .unwrap()
            .contains("outside the workspace")
    );
    world
        .chiton(&["grant", "--read", "../.ssh"])
        .exits(1)
        .says("hides it");
    world.chiton(&["grant", "--read", "../notes"]).ok();
    session.line("noted");
    assert!(!world.exists("~/notes/b"));
    world.chiton(&["grant", "--write", "../notes"]).ok();
    session.wait().ok();
    world
        .chiton(&["undo", "--yes"])
        .ok()
        .prints("delete   ~/notes/b");
}

#[test]
fn a_blocked_access_is_granted_from_the_timeline_pane() {
    let world = World::new();
    world.write("~/note", "noted");
    let mut terminal = world.terminal((200, 50), &["chiton", "--", "bash", "--norc"]);
    terminal
        .shows("bash-")
        .press("cat ../note\r")
        .asked("note")
        .command("n")
        .shows("blocked: read ~/note");
    terminal
        .command("tg")
        .shows("now allowed")
        .press("\x1bcat ../note\r")
        .shows("noted");
}

#[test]
fn a_name_that_once_led_to_a_system_file_is_judged_again() {
    let world = World::new();
    world.write(".env", SECRET);
    let script = "ln -sf /etc/passwd link; cat /usr/..$PWD/link ./link link; ln -sf .env link; cat /usr/..$PWD/link ./link link /usr/../proc/self/cwd/.env";
    world.inside(script).fails().prints("root:").lacks(SECRET);
    world.bare(script).ok().prints(SECRET);
}

#[test]
fn with_reads_unwatched_a_search_still_finds_nothing_guarded() {
    let world = World::new();
    world.write("~/notes/diary", SECRET);
    world.write("src/main.c", "int main;\n");
    let unwatched = "[files]\nwatch_reads = false\n";
    let search = "grep -rh -e main -e dummy . ..; grep -rh dummy ~/notes; :";
    world.config(unwatched);
    world
        .inside(&format!("{search}; echo x >src/made"))
        .prints("int main")
        .lacks(SECRET)
        .lacks("still checked");
    assert_eq!(
        (world.events("read").len(), world.events("write").len()),
        (0, 1)
    );

    let rule = "[[rule]]\npath = 'src/*.txt'\naction = 'deny'";
    for (file, guard) in [
        ("src/deep/.env", ""),
        ("src/plan.txt", "hide = ['**/*.txt']"),
        ("src/plan.txt", rule),
    ] {
        world.write(file, SECRET);
        world.config(&format!("{unwatched}{guard}"));
        world
            .inside(search)
            .prints("int main")
            .lacks(SECRET)
            .says("searches are still checked");
        world.bare(&format!("grep -r dummy src && rm {file}")).ok();
    }
}
