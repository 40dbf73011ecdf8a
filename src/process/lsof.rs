//! Open files as `lsof` shows them, for systems with no `/proc`.

use crate::os::FileId;

#[cfg(not(target_os = "linux"))]
pub fn writers(files: &std::collections::HashSet<FileId>) -> Vec<super::Writer> {
    let listed = std::process::Command::new("/usr/sbin/lsof")
        .args(["-nPw", "-FpcfaDi"])
        .env_clear()
        .output();
    let listed = listed.map(|output| output.stdout).unwrap_or_default();
    let writer = |(pid, program, file): (i32, &str, FileId)| {
        Some(super::Writer {
            process: super::stat(pid)?.process,
            program: program.into(),
            file,
        })
    };
    let listed = String::from_utf8_lossy(&listed);
    parse(&listed)
        .into_iter()
        .filter(|(_, _, file)| files.contains(file))
        .filter_map(writer)
        .collect()
}

/// The pid, program and file of each writable descriptor. A line is one field, named by its first letter.
fn parse(listed: &str) -> Vec<(i32, &str, FileId)> {
    let mut pid = None;
    let mut program = "";
    let mut is_writable = false;
    let mut device = None;
    let mut found = Vec::new();
    for (field, value) in listed.lines().filter_map(|line| line.split_at_checked(1)) {
        match field {
            "p" => pid = value.parse().ok(),
            "c" => program = value,
            "f" => (is_writable, device) = (false, None),
            "a" => is_writable = value == "w" || value == "u",
            "D" => device = u64::from_str_radix(value.trim_start_matches("0x"), 16).ok(),
            "i" if is_writable => {
                if let (Some(pid), Some(device), Ok(inode)) = (pid, device, value.parse()) {
                    found.push((pid, program, FileId { device, inode }));
                }
            }
            _ => {}
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_writable_descriptors_count() {
        let listed = "p7\ncnode\nfcwd\na \nD0x10\ni2\nf3\nau\nD0x10\ni41\nf4\nar\nD0x10\ni42\np9\nctee\nf1\naw\nD0x1f\ni5\n";
        let expected = [
            (
                7,
                "node",
                FileId {
                    device: 16,
                    inode: 41,
                },
            ),
            (
                9,
                "tee",
                FileId {
                    device: 31,
                    inode: 5,
                },
            ),
        ];
        assert_eq!(parse(listed), expected);
    }
}
