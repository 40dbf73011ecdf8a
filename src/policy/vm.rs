//! The settings of the `vm` back end.

use schemars::JsonSchema;
use serde::Deserialize;

use super::bytes::Bytes;
use super::paths::PathPattern;

/// The most that QEMU's boards take with no further device.
pub const MAX_CPUS: usize = 255;

#[derive(Debug, Default, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Accelerator {
    #[default]
    Kvm,
    /// Software emulation. It is slow, and QEMU does not count it as a boundary.
    Tcg,
}

/// It counts in no file of a project.
#[derive(Debug, Default, Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Vm {
    pub accelerator: Option<Accelerator>,
    /// The default is the one that this machine runs.
    pub kernel: Option<PathPattern>,
    /// That kernel's folder of modules.
    pub modules: Option<PathPattern>,
    /// The default is "4 GiB".
    pub memory: Option<Bytes>,
    /// The default is this machine's number, up to 4.
    #[schemars(range(min = 1, max = MAX_CPUS))]
    pub cpus: Option<usize>,
}

impl Vm {
    pub(super) fn merge(&mut self, upper: Self) {
        self.accelerator = upper.accelerator.or(self.accelerator);
        // Modules never go with another layer's kernel.
        if upper.kernel.is_some() {
            self.kernel = upper.kernel;
            self.modules = None;
        }
        self.modules = upper.modules.or(self.modules.take());
        self.memory = upper.memory.or(self.memory);
        self.cpus = upper.cpus.or(self.cpus);
    }
}
