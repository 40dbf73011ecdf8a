//! Syntax colour. A language's scopes become the theme's roles, so no second set of themes is needed.

use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

use two_face::re_exports::syntect::easy::ScopeRangeIterator;
use two_face::re_exports::syntect::parsing::{
    ParseState, Scope, ScopeStack, SyntaxReference, SyntaxSet,
};

use super::theme::Role;

/// The grammars' patterns can take very long on a long line.
const MAX_LINE_BYTES: usize = 400;

static SYNTAXES: LazyLock<SyntaxSet> = LazyLock::new(two_face::syntax::extra_no_newlines);
/// The first that a scope starts with counts.
static ROLES: LazyLock<Vec<(Scope, Option<Role>)>> = LazyLock::new(|| {
    let roles = [
        ("comment", Some(Role::Comment)),
        ("string", Some(Role::String)),
        ("constant", Some(Role::Constant)),
        ("keyword.operator", None),
        ("keyword", Some(Role::Keyword)),
        ("storage", Some(Role::Keyword)),
        ("entity", Some(Role::Name)),
        ("support", Some(Role::Name)),
        ("variable.function", Some(Role::Name)),
    ];
    roles
        .into_iter()
        .filter_map(|(name, role)| Some((Scope::new(name).ok()?, role)))
        .collect()
});

#[derive(Clone, Copy)]
pub struct Language(&'static SyntaxReference);

impl Language {
    pub fn of(path: &Path) -> Option<Self> {
        let mut names = path.file_name().into_iter().chain(path.extension());
        names
            .find_map(|name| SYNTAXES.find_syntax_by_extension(name.to_str()?))
            .map(Self)
    }

    /// Takes lines that follow on each other, and gives the roles of their parts.
    pub fn painter(self) -> impl FnMut(&str) -> Vec<(Range<usize>, Role)> {
        let mut parser = ParseState::new(self.0);
        let mut stack = ScopeStack::new();
        move |line| {
            let steps = (line.len() <= MAX_LINE_BYTES)
                .then(|| parser.parse_line(line, &SYNTAXES).ok())
                .flatten();
            let mut parts = Vec::new();
            for (range, step) in steps
                .iter()
                .flat_map(|steps| ScopeRangeIterator::new(steps, line))
            {
                let known =
                    |scope: &Scope| ROLES.iter().find(|(start, _)| start.is_prefix_of(*scope));
                let role = stack
                    .apply(step)
                    .ok()
                    .and_then(|()| stack.as_slice().iter().rev().find_map(known)?.1);
                parts.extend(role.map(|role| (range, role)));
            }
            parts
        }
    }
}
