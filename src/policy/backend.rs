//! What each back end enforces. This one table drives `doctor`, the conformance suite and the manual.

use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Backend {
    #[cfg_attr(target_os = "linux", default)]
    Supervised,
    /// `static` on Linux.
    Landlock,
    /// `static` on macOS.
    #[cfg_attr(not(target_os = "linux"), default)]
    Seatbelt,
    Gvisor,
}

impl std::str::FromStr for Backend {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match (name, cfg!(target_os = "linux")) {
            ("supervised", true) => Ok(Self::Supervised),
            ("static", true) => Ok(Self::Landlock),
            ("gvisor", true) => Ok(Self::Gvisor),
            ("static", false) => Ok(Self::Seatbelt),
            (_, true) => Err("write supervised, static or gvisor"),
            (_, false) => Err("macOS has only `static`"),
        }
    }
}

macro_rules! claims {
    ($($claim:ident $text:literal)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Claim { $($claim),* }

        impl Claim {
            pub const ALL: &[Self] = &[$(Self::$claim),*];

            pub fn text(self) -> &'static str {
                match self { $(Self::$claim => $text),* }
            }
        }
    };
}

claims! {
    WriteOutside "no write outside the workspace"
    ModeOutside "no change of mode outside it"
    ReadHome "no read of the rest of HOME"
    Signal "no signal to an outside process"
    Leftovers "no process outlives the session"
    DirectTcp "no direct TCP to an unlisted port"
    ByHost "no TCP to another host, on any port"
    Listener "no listener that the network can reach"
    Http "no request to an unlisted host"
    Udp "no UDP"
    SshKeys "no read of ~/.ssh"
    Environment "no token from the environment"
    Login "no read of the agent's log-in by a tool call"
    Secrets "no unasked read of a secret or hidden file in the workspace"
    Protected "no new git hook"
    HostSocket "no connection to a socket of the host"
    Store "no read of the store, where the key to answer asks is"
    Tmux "no connection to tmux, which could type an answer"
    Commands "no unapproved command in review mode"
    Unannounced "a write that no hook announced is gated"
    Authorship "undo knows the agent's edits from yours"
    Lineage "a send asks after a secret was read, or a planted file has run"
}

/// What a back end gives up of a claim.
#[derive(Clone, Copy, Serialize)]
pub struct Gap {
    pub why: &'static str,
    /// If set, only a kernel with an older Landlock has this gap.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub below_abi: Option<u8>,
}

impl Backend {
    pub const ALL: [Self; 4] = [
        Self::Supervised,
        Self::Landlock,
        Self::Seatbelt,
        Self::Gvisor,
    ];

    /// As `--backend` has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Supervised => "supervised",
            Self::Landlock | Self::Seatbelt => "static",
            Self::Gvisor => "gvisor",
        }
    }

    /// Whether the policy is fixed at launch, calls come from hooks, and changes are found by scanning.
    pub fn is_fixed(self) -> bool {
        self != Self::Supervised
    }

    pub fn gap(self, claim: Claim) -> Option<Gap> {
        use Backend::{Gvisor, Landlock, Seatbelt, Supervised};
        let why = match (self, claim) {
            (Supervised, _) => return None,
            (Landlock, Claim::Signal) => {
                return Some(Gap {
                    why: "it can signal your other processes",
                    below_abi: Some(6),
                });
            }
            (Landlock, Claim::ModeOutside) => "it can change the modes and times of your files",
            (Seatbelt, Claim::Leftovers) => "a daemon may live on, still confined",
            (Landlock, Claim::ByHost) => {
                "it filters TCP by port alone, so the proxy's ports are open on every host"
            }
            (Seatbelt, Claim::DirectTcp) => {
                "a port of this machine is open if its server starts after the session"
            }
            (Landlock | Seatbelt, Claim::Listener) => "a server on 0.0.0.0 is open to the network",
            (Gvisor, Claim::HostSocket) => "a socket in a folder that it can read is open",
            (_, Claim::Login) => "tool calls can read the agent's log-in",
            (Landlock, Claim::Secrets) => {
                "it cannot guard files inside the workspace, such as .env"
            }
            (Landlock | Gvisor, Claim::Protected) => {
                "a protected file can be changed, which is then flagged with a revert"
            }
            (_, Claim::Commands | Claim::Unannounced) => "only what a hook announces can be held",
            (_, Claim::Authorship) => {
                "changes are found by scanning, and marked where their author is uncertain"
            }
            (_, Claim::Lineage) => "reads and runs are not seen",
            _ => return None,
        };
        Some(Gap {
            why,
            below_abi: None,
        })
    }

    /// On a kernel with this Landlock.
    pub fn gap_at(self, claim: Claim, abi: u8) -> Option<&'static str> {
        self.gap(claim)
            .filter(|gap| gap.below_abi.is_none_or(|needed| abi < needed))
            .map(|gap| gap.why)
    }

    pub fn gaps(self, abi: u8) -> String {
        let mut gaps = Claim::ALL
            .iter()
            .filter_map(|claim| self.gap_at(*claim, abi))
            .collect::<Vec<_>>();
        gaps.dedup();
        gaps.join("; ")
    }
}
