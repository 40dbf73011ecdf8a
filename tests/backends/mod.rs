//! One suite for every back end. What each must enforce comes from its own declaration, `chiton backends`.

mod claims;
mod common;
#[cfg(target_os = "linux")]
mod consent;
#[cfg(target_os = "linux")]
mod machine;
mod scans;
mod seatbelt;

use crate::harness::{Ran, Running, World};

/// As `--backend` names it.
#[derive(Clone, Copy, PartialEq)]
pub struct Backend(pub &'static str);

/// Makes a test of each check for each back end. gVisor's need `runsc`, and the named ones what `.ci/isolated` installs.
/// `machine` runs them on `vm`.
#[macro_export]
macro_rules! on_back_ends {
    (all $(#[$all:meta])* : $($check:ident),*) => { $crate::on_back_ends!(@ [$(#[$all])*] cfg(target_os = "linux"): $($check),*); };
    (fixed: $($check:ident),*) => { $crate::on_back_ends!(@ [] cfg(any()): $($check),*); };
    (@ $all:tt cfg $supervised:tt: $($check:ident),*) => {$(
        mod $check {
            $crate::on_back_ends!(@@ $all #[cfg $supervised] supervised $check "supervised");
            $crate::on_back_ends!(@@ $all #[cfg(unix)] fixed_at_launch $check "static");
            $crate::on_back_ends!(@@ [#[ignore = "needs what .ci/isolated installs"]] #[cfg(target_os = "linux")] gvisor $check "gvisor");
        }
    )*};
    (@@ [$(#[$all:meta])*] #[$only:meta] $name:ident $check:ident $flag:literal) => {
        #[test]
        #[$only]
        $(#[$all])*
        fn $name() {
            super::$check($crate::backends::Backend($flag));
        }
    };
}

impl Backend {
    /// As the declaration names it.
    fn declared(self) -> &'static str {
        match self.0 {
            "static" if cfg!(target_os = "linux") => "landlock",
            "static" => "seatbelt",
            name => name,
        }
    }

    #[track_caller]
    fn run(self, world: &World, script: &str) -> Ran {
        world.inside_with(&["--backend", self.0], script)
    }

    /// The script stands for an agent with hooks. `call COMMAND` is a whole tool call, and `wait_for FILE` pauses.
    fn agent(self, world: &World, flags: &[&str], script: &str) -> Running {
        let functions = r#"hook() { ${PATH%%:*}/chiton __hook $CHITON_HOOK_SOCKET <<<"{\"hook_event_name\":\"$1\",\"tool_name\":\"$2\",\"tool_input\":$3}"; }
            call() { local input="{\"command\":\"$1\"}"; [ -z "$(hook PreToolUse Bash "$input")" ] && sh -c "$1"; hook PostToolUse Bash "$input"; }
            wait_for() { echo waiting for $1; until [ -e $1 ]; do sleep 0.02; done; }"#;
        world.attended(
            &[&["--backend", self.0, "--profile", "demo"], flags].concat(),
            &format!("{functions}\n{script}\n:"),
        )
    }
}

#[test]
fn the_table_in_the_manual_is_the_declaration() {
    let table = World::new().chiton(&["backends"]).ok().out;
    assert!(
        include_str!("../../docs/backends.md").contains(&table),
        "{table}"
    );
}
