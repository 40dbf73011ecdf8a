//! Where each process hangs in the agent's tree.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::recognizer::Needs;
use crate::event::CallId;
use crate::policy::base_name;
use crate::policy::readers::Reader;
use crate::process::{Process, ProcessTree, Stat, ancestry, stat};
use crate::sync::lock;

/// Who is behind an effect.
#[derive(Debug, Clone, Default)]
pub struct Origin {
    /// None on a back end that shows no processes.
    pub process: Option<Process>,
    /// The call that such an unseen process is taken to be part of.
    pub assumed_call: Option<CallId>,
    /// The child of the agent that it descends from. None for the agent itself, and for a shell that is
    /// typed into, whose children start branches too.
    pub branch: Option<Process>,
    pub argv: Arc<[String]>,
    pub reader: Reader,
    /// The pid of the process that ran `argv`, which may be an ancestor.
    pub exec_pid: Option<i32>,
    /// Whether it runs, or descends from, a command that the gate has passed.
    pub is_judged: bool,
    /// Whether it is, or descends from, a shell that is typed into.
    pub is_typed_into: bool,
    /// Set if it is, or descends from, one of the user's helpers.
    pub needs: Option<Arc<Needs>>,
}

impl Origin {
    /// A client of the proxy that no supervisor has named.
    pub fn unseen(agent: &str) -> Self {
        Self {
            argv: [agent.into()].into(),
            ..Self::default()
        }
    }

    pub fn is_agent(&self) -> bool {
        self.branch.is_none() && self.assumed_call.is_none() && !self.is_typed_into
    }

    pub fn program(&self) -> String {
        self.argv
            .first()
            .map_or("?", |program| base_name(program))
            .into()
    }

    /// Whether its command line mentions this file, as opposed to coming across it.
    pub fn names(&self, path: &Path) -> bool {
        self.argv
            .iter()
            .skip(1)
            .any(|word| Path::new(word).file_name() == path.file_name())
    }
}

/// The origin of each process that has been met.
pub struct Origins {
    tree: Arc<ProcessTree>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    known: HashMap<Process, Origin>,
    /// How many programs the root process has run, the launched one included.
    root_execs: u32,
    is_root_a_shell: bool,
    size_after_pruning: usize,
}

impl Origins {
    pub fn new(tree: Arc<ProcessTree>) -> Self {
        Self {
            tree,
            table: Mutex::default(),
        }
    }

    pub fn add_root(&self, root: Process) {
        let origin = Origin {
            process: Some(root),
            ..Origin::default()
        };
        lock(&self.table).known.insert(root, origin);
    }

    /// `process` has run a new program.
    pub fn update(&self, process: Process, origin: Origin) {
        let mut table = lock(&self.table);
        if self.tree.is_root(process) {
            table.root_execs += 1;
            table.is_root_a_shell = origin.reader == Reader::Shell;
        }
        table.known.insert(process, origin);
    }

    pub fn root_execs(&self) -> u32 {
        lock(&self.table).root_execs
    }

    pub fn is_root_a_shell(&self) -> bool {
        lock(&self.table).is_root_a_shell
    }

    pub fn of(&self, process: Process) -> Origin {
        self.below(process, || Some(stat(process.pid)?.parent))
    }

    /// Places a process that has just been looked up.
    pub fn meet(&self, stat: Stat) {
        self.below(stat.process, || Some(stat.parent));
    }

    /// Forks are not trapped, so a new process takes after its nearest known ancestor.
    fn below(&self, process: Process, parent: impl FnOnce() -> Option<i32>) -> Origin {
        let known = &mut lock(&self.table).known;
        if let Some(origin) = known.get(&process) {
            return origin.clone();
        }
        // An orphan whose trail is lost must not pass for the agent's own.
        let mut origin = Origin {
            branch: Some(process),
            is_typed_into: true,
            ..Origin::default()
        };
        let keeper = self.tree.keeper();
        let ancestors = parent().into_iter().flat_map(ancestry);
        for ancestor in ancestors.take_while(|stat| Some(stat.process.pid) != keeper) {
            if let Some(nearest) = known.get(&ancestor.process) {
                origin = Origin {
                    branch: nearest.branch.or(origin.branch),
                    ..nearest.clone()
                };
                break;
            }
            origin.branch = Some(ancestor.process);
        }
        origin.process = Some(process);
        known.insert(process, origin.clone());
        origin
    }

    /// Whether so many processes have been met that it is worth forgetting the dead ones.
    pub fn is_due_for_pruning(&self) -> bool {
        let table = lock(&self.table);
        table.known.len() > 2 * table.size_after_pruning + 1024
    }

    /// Forgets dead processes, and returns the branches that are left.
    pub fn prune(&self) -> HashSet<Process> {
        let mut table = lock(&self.table);
        table.known.retain(|process, _| process.is_alive());
        table.size_after_pruning = table.known.len();
        let origins = table.known.values();
        origins.filter_map(|origin| origin.branch).collect()
    }
}
