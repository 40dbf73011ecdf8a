//! Source comes first in a review, and generated files fold.

use super::{AUTO, project};
use crate::harness::{Script, World};

const INSTALL: &str = "mkdir -p node_modules/a dist local; for n in $(seq 350); do echo $n >node_modules/a/$n.js; done
echo built | tee dist/1.js dist/2.js dist/CLAUDE.md dist/.env local/1 local/2 x.local >package.json";

fn feature() -> Script {
    let script = Script::default().prompt("Add it.").shell(INSTALL);
    script
        .shell(
            "sed -i s/two/deux/ src/app.js; mkdir src/target; echo t >src/target/t.js; git add src",
        )
        .shell("mkdir node_modules/.vite; echo c >node_modules/.vite/cache")
}

fn worked() -> World {
    let world = project();
    world.start(&feature().argv(&world, AUTO)).wait().ok();
    world
}

#[test]
fn stat_log_preview_and_report_have_a_line_for_each_folder() {
    let world = worked();
    let stat = "dist/.env  +1 new
dist/CLAUDE.md  +1 new
package.json  +1 new
src/app.js  +1 -1
src/target/t.js  +1 new
dist/ (2 generated files)  new
local/ (2 ignored files)  new
node_modules/ (351 generated files)  new
x.local (ignored)  new
";
    world
        .chiton(&["diff", "--stat"])
        .ok()
        .prints(stat)
        .prints("5 files changed (and 356 generated or ignored) +5 -1");
    let log = world
        .chiton(&["log"])
        .prints("wrote package.json")
        .prints("wrote dist/CLAUDE.md");
    log.prints("wrote node_modules/ (350 generated files)")
        .lacks("wrote dist/1.js");
    let preview = world
        .chiton(&["undo", "--to", "0", "--dry-run"])
        .prints("delete   package.json");
    preview
        .prints("delete   node_modules/ (351 generated files)")
        .lacks("1.js");
    world
        .chiton(&["undo", "--to", "0", "--dry-run", "--path", "dist"])
        .prints("delete   dist/1.js");
    let report = world
        .chiton(&["export", "--format", "html"])
        .prints("<h4>package.json");
    report
        .prints("dist/ (2 generated files)  new</summary><pre>dist/1.js")
        .lacks("<h4>dist/1.js");
}

#[test]
fn a_piped_patch_is_whole_unless_flags_or_paths_narrow_it() {
    let world = worked();
    let files = |args: &[&str]| {
        world
            .chiton(&[&["diff"], args].concat())
            .ok()
            .out
            .matches("diff --git")
            .count()
    };
    assert_eq!(
        [
            files(&[]),
            files(&["--no-generated"]),
            files(&["--", "src", "local/1"])
        ],
        [361, 5, 3]
    );
    world
        .chiton(&["diff", "--stat", "--", "dist"])
        .prints("dist/1.js  +1 new")
        .lacks("src");
    world.chiton(&["diff", "--stat", "--", "."]).lacks("1.js");
    world
        .bare("cd src; chiton diff -- app.js | git -C .. apply -R")
        .ok();
    assert!(world.read("src/app.js").contains("two"));
}

#[test]
fn in_a_terminal_it_is_coloured_folded_and_paged() {
    let mut world = worked();
    world.set("PAGER", "echo paged; cat");
    let mut terminal = world.terminal((100, 60), &["chiton", "diff"]);
    terminal
        .shows("paged")
        .shows("# node_modules/ (351 generated files)")
        .is_sent("\x1b[32m+const deux")
        .exits(0);
    assert!(!terminal.output().contains("1.js"));
}

#[test]
fn the_sessions_own_profile_says_what_never_folds() {
    let world = project();
    world.config("[files]\nsecret = ['local/keys']\n[lineage]\ngenerated = ['made']");
    world
        .inside("mkdir local made; touch local/{keys,a,b} made/{a,b}")
        .ok();
    world.config("not TOML");
    world
        .chiton(&["diff", "--stat"])
        .ok()
        .prints("local/keys  new\nlocal/ (2 ignored files)  new\nmade/ (2 generated");
}

#[test]
fn undo_takes_the_latest_change_to_source_only_for_a_person() {
    let world = worked();
    world.chiton(&["undo", "--dry-run"]).prints("Undo call 3 ");
    world
        .terminal((80, 24), &["chiton", "undo", "--yes", "--dry-run"])
        .shows("Undo call 3 ")
        .exits(0);
    world
        .terminal((80, 24), &["chiton", "undo", "--dry-run"])
        .shows("Undo call 2 ")
        .exits(0);
}

#[test]
fn the_pane_lists_files_opens_folds_and_marks_what_was_seen() {
    let mut world = project();
    world.set("EDITOR", r#"f() { echo "$@" >~/edited; }; f"#);
    let script = feature()
        .pause("idle")
        .shell("echo more >>src/app.js")
        .pause("again");
    let mut terminal = world.terminal((200, 50), &script.argv(&world, AUTO));
    terminal
        .shows("idle")
        .shows("+const deux")
        .command("u")
        .shows("Undo call 2")
        .escape();
    terminal
        .command("v")
        .shows("Diffs · turn · 5 files")
        .shows("src/app.js +1 -1");
    terminal
        .click("▸ local/ (2 ignored files)")
        .press("\r")
        .shows("local/2 +1 new")
        .shows("▾ local/ is open");
    terminal
        .click("src/app.js +1 -1")
        .press("\r")
        .click("+const deux")
        .press("e");
    crate::harness::eventually("the editor", || world.exists("~/edited").then_some(()));
    terminal
        .shows("+const deux")
        .press(" ")
        .shows("✓ src/app.js")
        .shows("1 seen")
        .drops("+const deux");
    assert_eq!(
        world.read("~/edited"),
        format!("+2 {}\n", world.path("src/app.js").display())
    );
    terminal
        .escape()
        .shows("✓ src/app.js")
        .press("\r")
        .shows("again")
        .drops("1 seen")
        .drops("✓ src/app.js");
}
