//! Where each process hangs in the agent's tree.

use std::collections::HashMap;
use std::sync::Arc;

use crate::policy::base_name;
use crate::process::{Process, ancestry, stat};

/// Who is behind a request.
#[derive(Debug, Clone)]
pub struct Origin {
    pub process: Process,
    /// The child of the agent that it descends from. None for the agent itself, and for a shell that is
    /// typed into, whose children start branches too.
    pub(super) branch: Option<Process>,
    pub(super) argv: Arc<[String]>,
    pub(super) reader: crate::lineage::Reader,
    /// The process that ran `argv`.
    pub(super) runner: Option<i32>,
    /// Whether it runs, or descends from, a command that the gate has passed.
    pub(super) judged: bool,
    /// Whether it is, or descends from, a shell that is typed into.
    pub(super) typed: bool,
    /// If it is, or descends from, one of the user's helpers.
    pub(super) needs: Option<Arc<super::Needs>>,
}

impl Origin {
    pub(super) fn new(process: Process) -> Self {
        let (branch, argv, reader, runner, judged, typed, needs) = Default::default();
        Self {
            process,
            branch,
            argv,
            reader,
            runner,
            judged,
            typed,
            needs,
        }
    }
    pub(super) fn is_agent(&self) -> bool {
        self.branch.is_none() && !self.typed
    }

    pub fn program(&self) -> String {
        self.argv
            .first()
            .map_or("?", |program| base_name(program))
            .into()
    }

    /// Whether its command line mentions this file, as opposed to coming across it.
    pub(super) fn names(&self, path: &std::path::Path) -> bool {
        self.argv
            .iter()
            .skip(1)
            .any(|word| std::path::Path::new(word).file_name() == path.file_name())
    }
}

#[derive(Default)]
pub(super) struct Table {
    keeper: i32,
    root: Option<Process>,
    known: HashMap<Process, Origin>,
    /// How many programs the root process has run, the launched one included.
    pub root_execs: u32,
    size_after_pruning: usize,
}

impl Table {
    pub fn plant(&mut self, keeper: i32, root: Process) {
        self.keeper = keeper;
        self.root = Some(root);
        self.insert(Origin::new(root));
    }

    pub fn is_root(&self, process: Process) -> bool {
        self.root == Some(process)
    }

    pub fn is_root_a_shell(&self) -> bool {
        self.root
            .and_then(|root| self.known.get(&root))
            .is_some_and(|root| root.reader == crate::lineage::Reader::Shell)
    }

    pub fn insert(&mut self, origin: Origin) {
        self.known.insert(origin.process, origin);
    }

    pub fn origin(&mut self, process: Process) -> Origin {
        self.origin_below(process, || Some(stat(process.pid)?.parent))
    }

    /// Forks are not trapped, so a new process takes after its nearest known ancestor.
    pub fn origin_below(
        &mut self,
        process: Process,
        parent: impl FnOnce() -> Option<i32>,
    ) -> Origin {
        if let Some(origin) = self.known.get(&process) {
            return origin.clone();
        }
        // An orphan whose trail is lost must not pass for the agent's own.
        let mut origin = Origin {
            branch: Some(process),
            typed: true,
            ..Origin::new(process)
        };
        for ancestor in parent()
            .into_iter()
            .flat_map(ancestry)
            .take_while(|stat| stat.process.pid != self.keeper)
        {
            if let Some(known) = self.known.get(&ancestor.process) {
                origin = Origin {
                    process,
                    branch: known.branch.or(origin.branch),
                    ..known.clone()
                };
                break;
            }
            origin.branch = Some(ancestor.process);
        }
        self.insert(origin.clone());
        origin
    }

    /// Forgets dead processes once there are many. Returns the branches that are left.
    pub fn prune(&mut self) -> Option<std::collections::HashSet<Process>> {
        (self.known.len() > 2 * self.size_after_pruning + 1024).then(|| {
            self.known.retain(|process, _| process.is_alive());
            self.size_after_pruning = self.known.len();
            self.known
                .values()
                .filter_map(|origin| origin.branch)
                .collect()
        })
    }
}
