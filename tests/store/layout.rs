//! Reads the store's content files from outside, without the index.

use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::PathBuf;

use super::STORE;
use crate::harness::World;

/// One record of a pack.
pub struct Packed {
    pub hash: blake3::Hash,
    pub is_list: bool,
    pub pack: PathBuf,
    pub offset: usize,
    pub length: usize,
}

fn files(world: &World, condition: &str) -> Vec<PathBuf> {
    let script = format!("find {STORE}/blobs -type f {condition} 2>/dev/null | sort");
    world.bare(&script).out.lines().map(Into::into).collect()
}

pub fn packs(world: &World) -> Vec<PathBuf> {
    files(world, "-name '*.pack'")
}

pub fn loose(world: &World) -> Vec<PathBuf> {
    files(world, "! -name '*.pack'")
}

pub fn records(world: &World) -> Vec<Packed> {
    let mut found = Vec::new();
    for pack in packs(world) {
        let bytes = std::fs::read(&pack).unwrap();
        let mut offset = 0;
        while let Some(header) = bytes.get(offset..offset + 41) {
            let length = 8 + u32::from_le_bytes(header[..4].try_into().unwrap()) as usize;
            found.push(Packed {
                hash: blake3::Hash::from_slice(&header[8..40]).unwrap(),
                is_list: header[40] == 1,
                pack: pack.clone(),
                offset,
                length,
            });
            offset += length;
        }
    }
    found
}

/// How many records and loose files there are.
pub fn count(world: &World) -> usize {
    records(world).len() + loose(world).len()
}

/// Where `content` is if it is loose, without the `.raw`.
pub fn loose_path(world: &World, content: &str) -> PathBuf {
    let name = blake3::hash(content.as_bytes()).to_hex();
    world.path(&format!("{STORE}/blobs/{}/{}", &name[..2], &name[2..]))
}

/// Changes one byte of the stored `content`: of its loose file, its record, or the chunk before its list.
pub fn damage(world: &World, content: &str) {
    let raw = loose_path(world, content).with_extension("raw");
    let (path, offset) = if raw.exists() {
        (raw, 11)
    } else {
        let records = records(world);
        let hash = blake3::hash(content.as_bytes());
        let at = records.iter().position(|found| found.hash == hash).unwrap();
        let record = &records[at - usize::from(records[at].is_list)];
        (record.pack.clone(), record.offset + record.length - 2)
    };
    let byte = std::fs::read(&path).unwrap()[offset];
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
    let file = std::fs::File::options().write(true).open(path).unwrap();
    file.write_all_at(&[!byte], offset as u64).unwrap();
}

/// In bytes, as `du` counts them.
pub fn disk_usage(world: &World, path: &str) -> u64 {
    let listed = world.bare(&format!("du -sB1 {path} | cut -f1")).ok().out;
    listed.trim().parse().unwrap()
}
