//! Something that the user should look at.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Low,
    #[default]
    Medium,
    High,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub rule: String,
    #[serde(default)]
    pub severity: Severity,
    pub detail: String,
    #[serde(default)]
    pub evidence: Vec<String>,
}

impl Finding {
    pub fn new(
        rule: &str,
        severity: Severity,
        detail: impl Into<String>,
        evidence: Vec<String>,
    ) -> Self {
        Self {
            rule: rule.into(),
            severity,
            detail: detail.into(),
            evidence,
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{}, {}]", self.detail, self.rule, self.severity)
    }
}
