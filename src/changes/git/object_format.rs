//! SHA-1 or SHA-256.

use std::path::Path;

use crate::policy::git::Repository;

/// How a repository names its objects.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ObjectFormat {
    Sha1,
    Sha256,
}

impl ObjectFormat {
    /// Of the repository that `git apply` would use in `workspace`.
    pub fn around(workspace: &Path) -> Self {
        Self::of(&Repository::around(workspace, Path::new("/")))
    }

    pub fn of(repository: &Repository) -> Self {
        match repository.setting("extensions.objectformat") {
            Some(name) if name == "sha256" => Self::Sha256,
            _ => Self::Sha1,
        }
    }

    pub fn of_id(hex: &str) -> Self {
        if hex.len() == 64 {
            Self::Sha256
        } else {
            Self::Sha1
        }
    }

    /// All zeros for no file.
    pub fn blob_id(self, content: Option<&[u8]>) -> String {
        let algorithm = match self {
            Self::Sha1 => &ring::digest::SHA1_FOR_LEGACY_USE_ONLY,
            Self::Sha256 => &ring::digest::SHA256,
        };
        let Some(content) = content else {
            return "00".repeat(algorithm.output_len());
        };
        let mut hasher = ring::digest::Context::new(algorithm);
        hasher.update(format!("blob {}\0", content.len()).as_bytes());
        hasher.update(content);
        hex::encode(hasher.finish())
    }
}
