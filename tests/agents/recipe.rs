//! The recipe for CI, run as the manual prints it.

use serde_json::json;

use super::Agent;
use super::each::project;

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn it_leaves_a_report_and_a_telling_status() {
    let recipe = include_str!("../../docs/teams.md")
        .split_once("## In CI")
        .unwrap()
        .1;
    let block = |language: &str| {
        recipe
            .split_once(&format!("```{language}\n"))
            .unwrap()
            .1
            .split_once("```")
            .unwrap()
            .0
    };
    for (task, status) in [
        ("echo fixed >code", 0),
        ("cat ~/diary", 123),
        ("echo x >AGENTS.md", 123),
    ] {
        let mut world = project();
        world.write("~/diary", "private\n");
        world.config("[files]\nread = ['~/diary']");
        world.write("ci/policy.toml", block("toml"));
        let _model = Agent::Claude.log_in(&mut world, vec![Agent::Claude.shell(task)], json!({}));
        world
            .bare(&format!("set -e\n{}", block("sh")))
            .exits(status);
        assert!(
            world
                .read("report/report.html")
                .contains(task.split(' ').next().unwrap())
        );
        world
            .bare("chiton verify --file report/events.jsonl --key $(cat report/key.txt)")
            .ok();
    }
}
