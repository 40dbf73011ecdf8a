//! Writes the Seatbelt profile for the `static` back end of macOS. It denies by default.
//!
//! Of two rules that match, the later wins, so every denial follows every allowance.

use std::path::{Path, PathBuf};

use super::backend::Fixed;
use crate::error::{Error, Result};
use crate::policy::fixed::Confinement;
use crate::policy::{Shape, is_beneath};

const BASE: &str = include_str!("seatbelt.sb");
/// Where the system keeps what every program loads.
#[rustfmt::skip]
const SYSTEM: [&str; 9] = [
    "/System", "/Library/Apple", "/Library/Developer", "/Library/Frameworks", "/Library/Java", "/Applications/Xcode.app",
    "/private/var/db/dyld", "/private/var/db/timezone", "/private/var/select",
];
/// An agent whose log-in is in the keychain needs these two services, as well as the keychain's files.
const KEYCHAIN: &str = r#"(allow mach-lookup (global-name "com.apple.SecurityServer") (global-name "com.apple.securityd.xpc"))"#;

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""))
}

/// The kernel sees `/tmp`, `/var` and `/etc` only under `/private`.
fn resolved(path: &Path) -> Result<String> {
    let text = path
        .to_str()
        .filter(|text| !text.contains(char::is_control));
    let text = text.ok_or_else(|| {
        Error::new(format!("Seatbelt cannot be given the name {path:?}")).hint("rename it")
    })?;
    let is_private = ["/tmp", "/var", "/etc"]
        .iter()
        .any(|link| path.starts_with(link));
    Ok(format!(
        "{}{text}",
        if is_private { "/private" } else { "" }
    ))
}

/// Matches one character. Volumes ignore case, so a letter is matched in both cases.
fn literal(c: char) -> String {
    match c {
        c if c.is_ascii_alphabetic() => {
            format!("[{}{}]", c.to_ascii_lowercase(), c.to_ascii_uppercase())
        }
        c if r".^$*+?()[]{}|\".contains(c) => format!("\\{c}"),
        c => c.into(),
    }
}

/// A glob as an extended regular expression.
fn expression(mut glob: &str) -> String {
    let mut pattern = String::new();
    let mut braces = 0_u32;
    while let Some(c) = glob.chars().next() {
        let class = glob
            .get(2..)
            .and_then(|rest| rest.find(']'))
            .filter(|_| c == '[')
            .map(|end| &glob[..end + 3]);
        let (piece, taken) = if glob.starts_with("**/") {
            ("(.*/)?".into(), 3)
        } else if glob.starts_with("**") {
            (".*".into(), 2)
        } else if let Some(class) = class {
            (class.replacen("[!", "[^", 1), class.len())
        } else {
            match (c, glob.chars().nth(1)) {
                ('\\', Some(next)) => (literal(next), 1 + next.len_utf8()),
                ('*', _) => ("[^/]*".into(), 1),
                ('?', _) => ("[^/]".into(), 1),
                ('{', _) => ("(".into(), 1),
                ('}', _) if braces > 0 => (")".into(), 1),
                (',', _) if braces > 0 => ("|".into(), 1),
                (c, _) => (literal(c), c.len_utf8()),
            }
        };
        braces = braces + u32::from(piece == "(") - u32::from(piece == ")");
        pattern += &piece;
        glob = &glob[taken..];
    }
    pattern
}

/// A Seatbelt filter for a path or glob. With `beneath`, everything inside it matches too.
fn filter(shape: &Shape, beneath: bool) -> Result<String> {
    let start = resolved(&shape.start)?;
    let Some(glob) = &shape.glob else {
        return Ok(format!(
            "({} {})",
            if beneath { "subpath" } else { "literal" },
            quoted(&start)
        ));
    };
    let start: String = start
        .trim_end_matches('/')
        .chars()
        .map(|c| {
            if c.is_alphabetic() {
                c.into()
            } else {
                literal(c)
            }
        })
        .collect();
    Ok(format!(
        "(regex {})",
        quoted(&format!(
            "^{start}/{}{}$",
            expression(glob),
            if beneath { "(/.*)?" } else { "" }
        ))
    ))
}

/// A profile that is being written, one rule at a time.
struct Profile(String);

impl Profile {
    fn line(&mut self, text: &str) {
        self.0.push_str(text);
        self.0.push('\n');
    }

    fn rule(&mut self, head: &str, mut filters: Vec<String>) {
        // With no filter, the rule would hold for everything.
        if filters.is_empty() {
            return;
        }
        filters.sort();
        filters.dedup();
        self.line(&format!("({head}\n  {})", filters.join("\n  ")));
    }
}

fn filters(shapes: &[Shape], beneath: bool) -> Result<Vec<String>> {
    shapes.iter().map(|shape| filter(shape, beneath)).collect()
}

/// A filter for each of these trees. One that contains `home` leaves it out.
fn trees(paths: &[PathBuf], home: &Path) -> Result<Vec<String>> {
    let mut trees = Vec::new();
    for path in paths {
        let whole = filter(&path.clone().into(), true)?;
        if is_beneath(home, path) && path != home {
            let home = filter(&home.to_owned().into(), true)?;
            trees.push(format!("(require-all {whole} (require-not {home}))"));
        } else {
            trees.push(whole);
        }
    }
    Ok(trees)
}

/// The ports of this machine on which something listens, from `netstat -an`.
#[cfg(any(test, not(target_os = "linux")))]
pub(super) fn listening_ports(netstat: &str) -> Vec<u16> {
    let port = |line: &str| {
        line.split_whitespace()
            .nth(3)?
            .rsplit(['.', ':'])
            .next()?
            .parse()
            .ok()
    };
    netstat
        .lines()
        .filter(|line| line.starts_with("tcp") && line.trim_end().ends_with("LISTEN"))
        .filter_map(port)
        .collect()
}

/// `taken` are the ports of the host's servers. If they are not known, only chiton's ports are open.
pub fn profile(
    fixed: &Fixed,
    temp: &Path,
    terminal: Option<&Path>,
    taken: Option<&[u16]>,
) -> Result<String> {
    let confinement = &fixed.confinement;
    let mut profile = Profile(String::new());
    profile.line(BASE);
    allow_files(&mut profile, confinement, terminal)?;
    allow_network(&mut profile, &fixed.ports, temp, taken)?;
    profile.rule("allow file-read* file-write*", vec![users_folders(temp)?]);
    // TIOCSTI, which types into a terminal. Not every macOS knows it by name.
    profile.line("(deny file-ioctl (ioctl-command #x80017472))");
    profile.rule(
        "deny file-read* file-write*",
        filters(&confinement.hidden, true)?,
    );
    profile.rule("deny file-write*", filters(&confinement.protected, true)?);
    profile.rule(
        "deny file-write-unlink file-write-create",
        filters(&confinement.pinned, false)?,
    );
    Ok(profile.0)
}

/// `mktemp` and Apple's tools ask the system for the user's temp and cache folders, whatever `TMPDIR` says. With this
/// variable, they get a folder of the session's in each.
#[cfg(not(target_os = "linux"))]
pub const FOLDER_VARIABLE: &str = "DIRHELPER_USER_DIR_SUFFIX";

/// The session's own, in the user's temp and cache folders. They have the name of `temp`.
fn users_folders(temp: &Path) -> Result<String> {
    let name = temp.file_name().unwrap_or_default().to_string_lossy();
    filter(
        &Shape {
            start: "/var/folders".into(),
            glob: Some(format!("*/*/[0CT]/{name}")),
        },
        true,
    )
}

fn allow_files(
    profile: &mut Profile,
    confinement: &Confinement,
    terminal: Option<&Path>,
) -> Result<()> {
    let home = &confinement.home;
    let mut readable = trees(&SYSTEM.map(Into::into), home)?;
    readable.extend(trees(&confinement.read, home)?);
    for root in &confinement.write {
        for folder in root.ancestors().skip(1) {
            readable.push(filter(&folder.to_owned().into(), false)?);
        }
    }
    let mut writable = trees(&confinement.write, home)?;
    if confinement.keeps_login_in_keychain {
        profile.line(KEYCHAIN);
        writable.extend(trees(&[home.join("Library/Keychains")], home)?);
    }
    profile.rule("allow file-read*", readable);
    profile.rule("allow file-read* file-write*", writable);
    if let Some(device) = terminal {
        let device = filter(&device.to_owned().into(), false)?;
        profile.rule("allow file-read* file-write-data file-ioctl", vec![device]);
    }
    Ok(())
}

fn allow_network(
    profile: &mut Profile,
    ports: &[u16],
    temp: &Path,
    taken: Option<&[u16]>,
) -> Result<()> {
    let remote = |port: &u16| format!("(remote ip \"localhost:{port}\")");
    let own_sockets = format!("(subpath {})", quoted(&resolved(temp)?));
    profile.line("(allow system-socket (socket-domain AF_UNIX))");
    let local = vec![
        "(local ip \"*:*\")".into(),
        format!("(local unix-socket {own_sockets})"),
    ];
    profile.rule("allow network-bind network-inbound", local);
    let mut outbound: Vec<_> = ports.iter().map(remote).collect();
    outbound.push(format!("(remote unix-socket {own_sockets})"));
    profile.rule("allow network-outbound", outbound);
    // The agent's own servers may take any port, so all of loopback is open but the host's servers.
    if let Some(taken) = taken {
        profile.line("(allow network-outbound (remote tcp \"localhost:*\"))");
        let others = taken.iter().filter(|port| !ports.contains(port));
        profile.rule("deny network-outbound", others.map(remote).collect());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_profile_matches_its_snapshot() {
        let work = PathBuf::from(r#"/Users/a/my "work" (1)\"#);
        let temp = PathBuf::from("/tmp/chiton-x");
        let within = |glob: &str| Shape {
            start: work.clone(),
            glob: Some(glob.into()),
        };
        let confinement = Confinement {
            read: vec!["/usr".into(), "/Users".into()],
            write: vec![work.clone(), temp.clone()],
            home: "/Users/a".into(),
            hidden: vec![
                PathBuf::from("/Users/a/.ssh").into(),
                within("k/[!.]?.{pem,key}"),
            ],
            protected: vec![within("**/.git/hooks")],
            pinned: vec![within("**/.git")],
            keeps_login_in_keychain: true,
            ..Confinement::default()
        };
        let taken = listening_ports(
            "tcp4 0 0 127.0.0.1.5432 *.* LISTEN \ntcp46 0 0 *.4000 *.* LISTEN\ntcp4 0 0 10.0.0.2.7 1.1.1.1.443 ESTABLISHED",
        );
        let made = profile(
            &Fixed {
                confinement,
                ports: vec![4000],
            },
            &temp,
            Some(Path::new("/dev/ttys003")),
            Some(&taken),
        )
        .unwrap();
        let snapshot = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/snapshots/seatbelt.sb");
        if std::env::var_os("CHITON_TEST_UPDATE").is_some() {
            std::fs::write(snapshot, &made[BASE.len()..]).unwrap();
        }
        assert_eq!(
            made[BASE.len()..],
            std::fs::read_to_string(snapshot).unwrap()
        );
        assert!(resolved(Path::new("/a\n(allow default)")).is_err());
    }
}
