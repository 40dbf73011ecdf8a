//! One line of the report.

use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(into = "&str")]
pub enum Area {
    Isolation,
    Egress,
    CredentialScope,
    HostIntegrations,
    Approval,
    ToolCoverage,
}

impl From<Area> for &str {
    fn from(area: Area) -> Self {
        match area {
            Area::Isolation => "isolation",
            Area::Egress => "egress",
            Area::CredentialScope => "credential scope",
            Area::HostIntegrations => "host integrations",
            Area::Approval => "approval",
            Area::ToolCoverage => "tool coverage",
        }
    }
}

#[derive(Serialize)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum Status {
    Evidenced,
    Assumed { fix: String },
    Open { fix: String },
}

#[derive(Serialize)]
pub struct Check {
    pub area: Area,
    #[serde(flatten)]
    pub status: Status,
    pub claim: String,
    pub enforced_by: &'static str,
}

impl Check {
    pub fn is_evidenced(&self) -> bool {
        matches!(self.status, Status::Evidenced)
    }
}
