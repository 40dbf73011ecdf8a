//! Paths and file states as the timeline keeps them.

use std::ffi::OsString;
use std::fmt;
use std::fs::Metadata;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::os::FileIdentity;

/// A path that survives JSON. A byte that is not UTF-8 is written as U+10FF00 plus its value.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FilePath(pub PathBuf);

const BYTE_PLANE: u32 = 0x10_FF00;

fn escaped_byte(c: char) -> Option<u8> {
    u8::try_from(u32::from(c).checked_sub(BYTE_PLANE)?).ok()
}

impl FilePath {
    pub fn relocate(&mut self, from: &Path, to: &Path) {
        if let Ok(inside) = self.0.strip_prefix(from) {
            self.0 = to.iter().chain(inside).collect();
        }
    }

    pub fn encode(&self) -> String {
        let escape = |byte: &u8| char::from_u32(BYTE_PLANE + u32::from(*byte));
        if let Some(plain) = self.0.to_str().filter(|text| text.is_ascii()) {
            return plain.into();
        }
        let mut text = String::new();
        for chunk in self.0.as_os_str().as_bytes().utf8_chunks() {
            for c in chunk.valid().chars() {
                match escaped_byte(c) {
                    Some(_) => text.extend(c.to_string().as_bytes().iter().filter_map(escape)),
                    None => text.push(c),
                }
            }
            text.extend(chunk.invalid().iter().filter_map(escape));
        }
        text
    }

    pub fn decode(text: &str) -> Self {
        if text.is_ascii() {
            return Self(text.into());
        }
        let mut bytes = Vec::with_capacity(text.len());
        for c in text.chars() {
            match escaped_byte(c) {
                Some(byte) => bytes.push(byte),
                None => bytes.extend(c.encode_utf8(&mut [0; 4]).as_bytes()),
            }
        }
        Self(OsString::from_vec(bytes).into())
    }
}

impl Deref for FilePath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl<P: AsRef<Path>> From<P> for FilePath {
    fn from(path: P) -> Self {
        Self(path.as_ref().to_owned())
    }
}

impl Serialize for FilePath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.encode())
    }
}

impl<'de> Deserialize<'de> for FilePath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(|text| Self::decode(&text))
    }
}

/// The BLAKE3 hash of some content. In JSON it is hex.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct BlobId([u8; 32]);

impl BlobId {
    pub fn of(content: &[u8]) -> Self {
        blake3::hash(content).into()
    }

    /// For an id that was read back from the store. A damaged one gives an id that no content has.
    pub fn from_hex(hex: impl AsRef<str>) -> Self {
        let hex = hex.as_ref();
        match blake3::Hash::from_hex(hex) {
            Ok(hash) => hash.into(),
            Err(_) => Self(blake3::derive_key("chiton damaged id", hex.as_bytes())),
        }
    }

    pub fn as_hex(&self) -> String {
        blake3::Hash::from_bytes(self.0).to_hex().as_str().into()
    }
}

impl From<blake3::Hash> for BlobId {
    fn from(hash: blake3::Hash) -> Self {
        Self(hash.into())
    }
}

impl fmt::Debug for BlobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.as_hex())
    }
}

impl Serialize for BlobId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.as_hex())
    }
}

impl<'de> Deserialize<'de> for BlobId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(Self::from_hex)
    }
}

/// Some content, by its hash and its length in bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ContentId {
    pub blob: BlobId,
    pub size: u64,
}

/// A file's inode number, size and ctime. It changes whenever the file does, and needs no read.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stamp(Box<str>);

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        let text = format!(
            "{} {} {}.{}",
            metadata.ino(),
            metadata.len(),
            metadata.ctime(),
            metadata.ctime_nsec()
        );
        Self(text.into())
    }

    pub fn at(path: &Path) -> Option<Self> {
        path.symlink_metadata().ok().as_ref().map(Self::of)
    }

    /// Whether the file at `path` still has this stamp.
    pub fn matches(&self, path: &Path) -> bool {
        Self::at(path).as_ref() == Some(self)
    }

    pub fn size(&self) -> Option<u64> {
        self.0.split(' ').nth(1)?.parse().ok()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum FileState {
    Absent,
    File {
        blob: BlobId,
        size: u64,
        mode: u32,
        #[serde(default, skip_serializing_if = "Links::is_empty")]
        links: Links,
    },
    Symlink {
        target: FilePath,
    },
    Folder {
        mode: u32,
    },
    /// A FIFO or the name of a socket. The mode includes the type.
    Node {
        mode: u32,
    },
    /// Something was there, and its content was not kept.
    NotKept {
        why: String,
        /// For a file that was too large to keep, what tells whether it has changed since.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        stamp: Option<Stamp>,
        /// Stays the same through a rename, so that undo can move the file back.
        #[serde(default, rename = "inode", skip_serializing_if = "Option::is_none")]
        identity: Option<FileIdentity>,
    },
}

/// The other names that a file had in the workspace. They say nothing about its content, so they
/// take no part in comparisons.
#[derive(Debug, Clone, Default, Eq, Serialize, Deserialize)]
pub struct Links(pub Box<[FilePath]>);

impl Links {
    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl PartialEq for Links {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Hash for Links {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl FileState {
    pub fn is_folder(&self) -> bool {
        matches!(self, Self::Folder { .. })
    }

    pub fn blob(&self) -> Option<&BlobId> {
        if let Self::File { blob, .. } = self {
            Some(blob)
        } else {
            None
        }
    }

    pub fn why_not_kept(&self) -> Option<&str> {
        if let Self::NotKept { why, .. } = self {
            Some(why)
        } else {
            None
        }
    }

    /// What tells a file that was not kept from any other.
    pub fn identity(&self) -> Option<&FileIdentity> {
        match self {
            Self::NotKept { identity, .. } => identity.as_ref(),
            _ => None,
        }
    }

    /// None for anything but a file whose content was kept.
    pub fn content_id(&self) -> Option<ContentId> {
        match self {
            Self::File { blob, size, .. } => Some(ContentId {
                blob: blob.clone(),
                size: *size,
            }),
            _ => None,
        }
    }

    pub fn links(&self) -> &[FilePath] {
        if let Self::File { links, .. } = self {
            &links.0
        } else {
            &[]
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Change {
    pub path: FilePath,
    pub before: FileState,
    pub after: FileState,
}

impl Change {
    /// False if the content was not kept, since equal states may then hide different content.
    pub fn is_noop(&self) -> bool {
        self.before == self.after
            && self.is_kept()
            && self.before.links().is_empty() == self.after.links().is_empty()
    }

    pub fn relocate(&mut self, from: &Path, to: &Path) {
        self.path.relocate(from, to);
        for state in [&mut self.before, &mut self.after] {
            if let FileState::File { links, .. } = state {
                for name in &mut links.0 {
                    name.relocate(from, to);
                }
            }
        }
    }

    pub fn reverse(&mut self) {
        std::mem::swap(&mut self.before, &mut self.after);
    }

    pub fn reversed(&self) -> Self {
        Self {
            path: self.path.clone(),
            before: self.after.clone(),
            after: self.before.clone(),
        }
    }

    /// Whether the content of both sides was kept.
    pub fn is_kept(&self) -> bool {
        self.before.why_not_kept().is_none() && self.after.why_not_kept().is_none()
    }

    /// The `.git` folder that holds this path, by its name alone. `changes::git::Layout` knows the others.
    pub fn git_folder(&self) -> Option<&Path> {
        self.path
            .ancestors()
            .find(|folder| folder.ends_with(".git"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_survives_json() {
        for bytes in [
            &b"plain/caf\xc3\xa9"[..],
            b"bad\xff\xfe",
            "\u{10FF41}".as_bytes(),
            b"\xc3",
        ] {
            let path = FilePath(OsString::from_vec(bytes.to_vec()).into());
            let json = serde_json::to_string(&path).unwrap();
            assert_eq!(serde_json::from_str::<FilePath>(&json).unwrap(), path);
        }
        assert_eq!(FilePath::from("café").encode(), "café");
    }

    /// An undo holds one for each file.
    #[test]
    fn a_change_is_small() {
        assert!(size_of::<Change>() <= 152, "{}", size_of::<Change>());
    }

    #[test]
    fn a_stamp_and_an_identity_are_stored_as_plain_text() {
        let json = r#"{"type":"not_kept","why":"large","stamp":"7 4096 12.5","inode":"1:7:0"}"#;
        let state: FileState = serde_json::from_str(json).unwrap();
        assert_eq!(serde_json::to_string(&state).unwrap(), json);
        let FileState::NotKept { stamp, .. } = state else {
            panic!("{state:?}")
        };
        assert_eq!(stamp.unwrap().size(), Some(4096));
    }
}
