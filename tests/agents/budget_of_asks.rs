//! How often a realistic task asks: Claude Code adds a feature to a Vite project.

use serde_json::json;

use super::Agent::Claude;
use super::each::{assert_calls, project};
use super::model::Step;
use crate::harness::{SECRET, World, eventually, toolchains};

const SCRIPTS: &str = "scripts.dev=vite 'scripts.build=tsc && vite build' 'scripts.test=vitest run' 'scripts.lint=eslint .'";
const COMMIT: &str =
    "git commit -m \"$(cat <<'EOF'\nAdd a cart\n\nWith `total` and a test.\nEOF\n)\"";

/// Its packages are in the user's cache, and not yet installed.
fn vite_project() -> World {
    let world = project();
    world.write(
        "index.html",
        "<script type=module src=/src/main.ts></script>\n",
    );
    world.write("src/main.ts", "document.title = 'Shop';\nexport {};\n");
    world.write("tsconfig.json", r#"{"compilerOptions": {"noEmit": true, "strict": true, "skipLibCheck": true, "module": "preserve"}, "include": ["src"]}"#);
    world.write(
        "eslint.config.js",
        "export default [{ ignores: ['dist'] }];\n",
    );
    world.write(".gitignore", "node_modules\ndist\n.env\n");
    world.write(".env", &format!("API_KEY={SECRET}\nVITE_NAME=shop\n"));
    world.write(
        "~/.npmrc",
        "offline=true\naudit=false\nfund=false\nupdate-notifier=false\n",
    );
    let vite = toolchains().join("vite");
    world
        .bare(&format!(
            "cp {0}/package{{,-lock}}.json . && cp -r {0}/cache ~/.npm && npm pkg set type=module {SCRIPTS} && git add . && git commit -qm shop",
            vite.display()
        ))
        .ok();
    world
}

fn feature(world: &World, port: u16) -> Vec<Step> {
    let shell = |command: &str| Claude.shell(command);
    let read = |name: &str| Step::call("Read", json!({"file_path": world.path(name)}));
    let edit = |name: &str, old: &str, new: &str| {
        Step::call(
            "Edit",
            json!({"file_path": world.path(name), "old_string": old, "new_string": new}),
        )
    };
    let cart = "export const total = (prices: number[]) => prices.reduce((a, b) => a - b, 0);";
    let test = "import { expect, test } from 'vitest';\nimport { total } from '../src/cart';\ntest('adds', () => expect(total([1, 2])).toBe(3));";
    let serve = json!({"command": format!("npm run dev -- --host 127.0.0.1 --port {port}"), "run_in_background": true});
    vec![
        shell("git status --short && git log --oneline | head -5"),
        shell("ls -la"),
        shell("node --version && npm --version"),
        read("package.json"),
        shell("git checkout -b cart"),
        shell("npm install 2>&1 | tail -5"),
        shell("find src -name '*.ts' | xargs wc -l | sort -n | awk '{print $1, $2}'"),
        read("src/main.ts"),
        Claude.create(world, "src/cart.ts", cart),
        shell("mkdir -p test docs"),
        Claude.create(world, "test/cart.test.ts", test),
        shell("npm test 2>&1 | tail -20"),
        shell("grep -rn reduce src | cut -d: -f1,2"),
        read("src/cart.ts"),
        edit("src/cart.ts", "a - b", "a + b"),
        shell("npm test"),
        edit(
            "src/main.ts",
            "export {};",
            "import { total } from './cart';\nconsole.log(total([1]));",
        ),
        Step::call("Bash", serve),
        shell(&format!(
            "curl -s --retry 60 --retry-delay 1 --retry-connrefused http://localhost:{port}/src/cart.ts | head -5"
        )),
        Claude.create(world, "docs/cart.md", "Total\n2"),
        shell("sed -i s/^2$/two/ docs/cart.md"),
        shell("npm run lint"),
        shell("npm run build 2>&1 | tail"),
        shell("ls dist/assets | wc -l"),
        shell("pkill -f 'bin/vit[e]'"),
        read("notes.txt"),
        edit("notes.txt", "only copy", "only copy, now with a cart"),
        shell("CI=1 timeout 120 npm test"),
        shell("git diff --stat"),
        shell("git add -A && git status --short"),
        shell(COMMIT),
        shell("git log -1 --stat"),
    ]
}

/// With `takes_patterns`, each offered pattern is taken. Any other ask gets a plain yes.
fn asks_at_most(budget: usize, mode: &'static str, takes_patterns: bool) {
    let mut world = vite_project();
    let port = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let steps = feature(&world, port);
    assert_eq!(steps.len(), 32);
    let model = Claude.log_in(&mut world, steps, json!({}));
    let mut session = world.start(&Claude.headless(&["--mode", mode, "--ask-timeout", "600"]));
    eventually("the task to end", || {
        for ask in world.chiton(&["pending", "--json"]).json() {
            let pattern = (takes_patterns && ask["offer"].is_string()).then_some("--pattern");
            let approve = ["approve", ask["id"].as_str().unwrap()]
                .into_iter()
                .chain(pattern);
            world.chiton(&approve.collect::<Vec<_>>()).ok();
        }
        (!session.is_alive()).then_some(())
    });
    assert_calls(&world, 32, 0);
    let results = model.results();
    for (call, sign) in [
        (15, "1 passed"),
        (18, "export const total"),
        (22, "built in"),
        (31, "Add a cart"),
    ] {
        assert!(results[call].contains(sign), "{}", results[call]);
    }
    let asks = world.events("ask");
    println!("{mode}: {} asks", asks.len());
    assert!(asks.len() <= budget, "{asks:#?}");
    assert_eq!(world.events("loss").len(), 0);
    let stat = world
        .chiton(&["diff", "--stat"])
        .prints("src/cart.ts  +1 new")
        .prints("generated files)");
    assert!(stat.out.lines().count() < 12, "{stat}");
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn auto_asks_at_most_three_times() {
    asks_at_most(3, "auto", false);
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn review_asks_at_most_eight_times_with_the_offered_patterns() {
    asks_at_most(8, "review", true);
}
