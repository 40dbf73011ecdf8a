//! The back ends as data: their names, their capabilities, and what each enforces.
//!
//! The table of claims drives `doctor`, the conformance suite and the manual. The code that runs a
//! back end is in `sandbox`.

use serde::{Deserialize, Serialize};

/// Names a back end. Code outside `sandbox` reads its [`Capabilities`] rather than matching on this.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackendKind {
    #[cfg_attr(target_os = "linux", default)]
    Supervised,
    /// `static` on Linux.
    Landlock,
    /// `static` on macOS.
    #[cfg_attr(not(target_os = "linux"), default)]
    Seatbelt,
    Gvisor,
    Vm,
}

impl std::str::FromStr for BackendKind {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match (name, cfg!(target_os = "linux")) {
            ("supervised", true) => Ok(Self::Supervised),
            ("static", true) => Ok(Self::Landlock),
            ("gvisor", true) => Ok(Self::Gvisor),
            ("vm", true) => Ok(Self::Vm),
            ("static", false) => Ok(Self::Seatbelt),
            (_, true) => Err("write supervised, static, gvisor or vm"),
            (_, false) => Err("macOS has only `static`"),
        }
    }
}

/// How chiton learns that the agent changed a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ChangeDetection {
    /// chiton decides and performs each change.
    Intercepted,
    /// The workspace is compared with a baseline, after the fact.
    Scanned,
}

/// What the rest of chiton needs to know about a back end.
#[derive(Debug, Clone, Copy)]
pub struct Capabilities {
    pub changes: ChangeDetection,
    /// The kernel gets the whole policy at launch, so no later approval can widen it.
    pub fixed_at_launch: bool,
    /// The host can see the sandbox's processes and the files that they hold open.
    pub processes_visible: bool,
    /// The `argv[0]` of a host process that opens files on the sandbox's behalf.
    pub file_server: Option<&'static str>,
    /// The mechanism that `doctor` credits. `None` if that differs from claim to claim.
    pub enforced_by: Option<&'static str>,
    /// `doctor`'s probes must pass once on a machine before its first session.
    pub needs_self_test: bool,
    /// It has a kernel of its own, which follows symlinks by itself and reaches no socket of the host.
    pub is_machine: bool,
}

impl Capabilities {
    /// Whether a supervisor sees the agent's system calls, and can act on its behalf.
    pub fn intercepts(&self) -> bool {
        self.changes == ChangeDetection::Intercepted
    }

    /// Whether chiton resolves each path for the agent, and makes its connections to unix sockets.
    pub fn acts_on_paths(&self) -> bool {
        self.intercepts() && !self.is_machine
    }
}

macro_rules! claims {
    ($($claim:ident $text:literal)*) => {
        /// A guarantee that a back end either enforces or declares a [`Gap`] in.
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
    NewRepository "no hook in a repository that the session makes"
    HostSocket "no connection to a socket of the host"
    Store "no read of the store, where the key to answer asks is"
    Tmux "no connection to tmux, which could type an answer"
    Commands "no unapproved command in review mode"
    Unannounced "a write that no hook announced is gated"
    Authorship "undo knows the agent's edits from yours"
    Lineage "a send asks after a secret was read, or a planted file has run"
}

/// The way in which a back end falls short of a claim.
#[derive(Clone, Copy, Serialize)]
pub struct Gap {
    pub why: &'static str,
    /// If set, only a kernel with an older Landlock has this gap.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub below_abi: Option<u8>,
}

impl BackendKind {
    pub const ALL: [Self; 5] = [
        Self::Supervised,
        Self::Landlock,
        Self::Seatbelt,
        Self::Gvisor,
        Self::Vm,
    ];

    /// The value of `--backend` that selects it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Supervised => "supervised",
            Self::Landlock | Self::Seatbelt => "static",
            Self::Gvisor => "gvisor",
            Self::Vm => "vm",
        }
    }

    /// Its column's heading in the table of claims.
    pub fn title(self) -> &'static str {
        match self {
            Self::Landlock => "static, Linux",
            Self::Seatbelt => "static, macOS",
            _ => self.name(),
        }
    }

    pub fn capabilities(self) -> Capabilities {
        match self {
            Self::Supervised => Capabilities {
                changes: ChangeDetection::Intercepted,
                fixed_at_launch: false,
                processes_visible: true,
                file_server: None,
                enforced_by: None,
                needs_self_test: false,
                is_machine: false,
            },
            Self::Landlock => Capabilities {
                changes: ChangeDetection::Scanned,
                fixed_at_launch: true,
                processes_visible: true,
                file_server: None,
                enforced_by: Some("Landlock and a seccomp filter"),
                needs_self_test: false,
                is_machine: false,
            },
            Self::Seatbelt => Capabilities {
                changes: ChangeDetection::Scanned,
                fixed_at_launch: true,
                processes_visible: true,
                file_server: None,
                enforced_by: Some("Seatbelt"),
                needs_self_test: true,
                is_machine: false,
            },
            Self::Vm => Capabilities {
                changes: ChangeDetection::Intercepted,
                fixed_at_launch: false,
                processes_visible: true,
                file_server: None,
                enforced_by: Some("a virtual machine, and chiton as its file server"),
                needs_self_test: false,
                is_machine: true,
            },
            Self::Gvisor => Capabilities {
                changes: ChangeDetection::Scanned,
                fixed_at_launch: true,
                processes_visible: false,
                file_server: Some("runsc-gofer"),
                enforced_by: Some("gVisor"),
                needs_self_test: false,
                is_machine: false,
            },
        }
    }

    /// How this back end falls short of `claim`, or `None` if it enforces it.
    pub fn gap(self, claim: Claim) -> Option<Gap> {
        use BackendKind::{Gvisor, Landlock, Seatbelt, Supervised, Vm};
        let why = match (self, claim) {
            (Supervised | Vm, _) => return None,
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
            (Landlock | Gvisor, Claim::Protected) | (_, Claim::NewRepository) => {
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

    /// The gap, if it applies on a kernel with this Landlock ABI.
    pub fn gap_at(self, claim: Claim, abi: u8) -> Option<&'static str> {
        self.gap(claim)
            .filter(|gap| gap.below_abi.is_none_or(|needed| abi < needed))
            .map(|gap| gap.why)
    }

    /// Every gap at this Landlock ABI, as one sentence for a warning.
    pub fn gaps(self, abi: u8) -> String {
        let mut gaps = Claim::ALL
            .iter()
            .filter_map(|claim| self.gap_at(*claim, abi))
            .collect::<Vec<_>>();
        gaps.dedup();
        gaps.join("; ")
    }
}
