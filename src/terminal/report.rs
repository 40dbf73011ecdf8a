//! OSC 7501, by which a program tells its terminal what it is doing.

pub(super) const START: &[u8] = b"\x1b]7501;";
/// A terminal that understands these reports sends the question back.
pub(super) const SUPPORTED: &str = "\x1b]7501;?\x1b\\";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Report {
    Working,
    /// It needs the user.
    Blocked,
    /// Also for work that is done or has failed.
    Idle,
}

impl Report {
    /// What holds after a sequence with this body, which is `KEY=VALUE` pairs between colons.
    pub(super) fn after(earlier: Option<Self>, body: &str) -> Option<Self> {
        let value = |key: &str| {
            let mut pairs = body.split(':').filter_map(|pair| pair.split_once('='));
            pairs.find_map(|(own, value)| (own == key).then_some(value))
        };
        // One with an id is about a part of the program's work.
        if value("id").is_some_and(|id| !id.is_empty()) {
            return earlier;
        }
        match value("state") {
            Some("working") => Some(Self::Working),
            Some("blocked") => Some(Self::Blocked),
            Some("idle" | "done" | "error") => Some(Self::Idle),
            Some("clear") => None,
            _ => earlier,
        }
    }

    /// chiton's own report to the user's terminal. It holds no text of the agent's.
    pub fn code(self) -> String {
        let state = match self {
            Self::Working => "working",
            Self::Blocked => "blocked:kind=permission",
            Self::Idle => "idle",
        };
        format!("\x1b]7501;state={state}:app=chiton\x1b\\")
    }
}

#[cfg(test)]
mod tests {
    use super::Report::{self, Blocked, Idle, Working};

    #[test]
    fn only_a_known_state_of_the_whole_program_counts() {
        for (body, after) in [
            ("app=x:state=blocked:kind=question:msg=QQ==", Some(Blocked)),
            ("state=done", Some(Idle)),
            ("state=clear", None),
            ("state=blocked:id=build", Some(Working)),
            ("state=clear:id=build", Some(Working)),
            ("state=later", Some(Working)),
            ("", Some(Working)),
        ] {
            assert_eq!(Report::after(Some(Working), body), after, "{body}");
        }
    }
}
