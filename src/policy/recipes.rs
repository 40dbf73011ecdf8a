//! Finds the rules of a Makefile or a justfile that a command runs. It goes by the text alone, and expands nothing.

const CONDITIONALS: [&str; 6] = ["ifdef", "ifndef", "ifeq", "ifneq", "else", "endif"];
/// Of the targets that are followed up. An ask has no room for more.
const MAX_TARGETS: usize = 64;

struct Rule<'a> {
    targets: Vec<&'a str>,
    prerequisites: Vec<&'a str>,
    lines: Vec<&'a str>,
}

fn rules(content: &str) -> Vec<Rule<'_>> {
    let mut rules: Vec<Rule> = Vec::new();
    let mut is_in_rule = false;
    for line in content
        .lines()
        .filter(|line| !line.trim().is_empty() && !line.starts_with('#'))
    {
        let is_continued = || {
            rules
                .last()
                .and_then(|rule| rule.lines.last())
                .is_some_and(|last| last.ends_with('\\'))
        };
        let is_conditional = line
            .split([' ', '('])
            .next()
            .is_some_and(|word| CONDITIONALS.contains(&word));
        if line.starts_with([' ', '\t']) || is_conditional || is_in_rule && is_continued() {
            if let Some(rule) = rules.last_mut().filter(|_| is_in_rule) {
                rule.lines.push(line);
            }
            continue;
        }
        let heading = line.split_once(':').filter(|(targets, rest)| {
            !targets.contains('=') && !rest.trim_start_matches(':').starts_with('=')
        });
        is_in_rule = heading.is_some();
        rules.extend(heading.map(|(targets, rest)| {
            Rule {
                targets: targets.split_whitespace().collect(),
                prerequisites: rest
                    .split([';', '#'])
                    .next()
                    .unwrap_or_default()
                    .split([' ', '\t', ':'])
                    .collect(),
                lines: vec![line],
            }
        }));
    }
    rules
}

fn default_goal<'a>(content: &'a str, rules: &[Rule<'a>]) -> Option<&'a str> {
    let named = content
        .lines()
        .rev()
        .find_map(|line| line.strip_prefix(".DEFAULT_GOAL")?.split_once('='));
    let first = || {
        rules
            .iter()
            .flat_map(|rule| &rule.targets)
            .copied()
            .find(|target| !target.starts_with(['.', '%']))
    };
    named.map(|(_, goal)| goal.trim()).or_else(first)
}

/// Each of `goals` and of their prerequisites, with the text of all its rules. With no goal, the default one.
pub fn of(content: &str, goals: &[&str]) -> Vec<(String, String)> {
    let rules = rules(content);
    let mut targets = goals.to_vec();
    if targets.is_empty() {
        targets.extend(default_goal(content, &rules));
    }
    let mut found = Vec::new();
    for next in 0..MAX_TARGETS {
        let Some(&target) = targets.get(next) else {
            break;
        };
        let mut lines: Vec<&str> = Vec::new();
        for rule in rules.iter().filter(|rule| rule.targets.contains(&target)) {
            lines.extend(&rule.lines);
            let new: Vec<_> = rule
                .prerequisites
                .iter()
                .filter(|other| !other.is_empty() && !targets.contains(other))
                .collect();
            targets.extend(new);
        }
        if !lines.is_empty() {
            found.push((target.into(), lines.join("\n")));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    #[test]
    fn all_that_a_goal_runs_is_found() {
        let text = "one:\n\techo\n# why\n\n\trm a\nX := 1\ntwo: X=2\ntwo:: one\nifdef X\n\trm b\nendif\ntwo::\n\trm c\n.DEFAULT_GOAL := two\n";
        let texts = |goals| {
            super::of(text, goals)
                .into_iter()
                .map(|(_, text)| text)
                .collect::<Vec<_>>()
        };
        let [one, two] = [
            "one:\n\techo\n\trm a",
            "two: X=2\ntwo:: one\nifdef X\n\trm b\nendif\ntwo::\n\trm c",
        ];
        assert_eq!(texts(&["one"]), [one]);
        assert_eq!(texts(&[]), [two, one]);
        assert_eq!(texts(&["one", "two"]), [one, two]);
    }
}
