//! Writes the Seatbelt profile for the `static` back end of macOS. It denies by default.
//!
//! Of two rules that match, the later wins, so every denial follows every allowance.

use std::path::{Path, PathBuf};

use super::backend::Fixed;
use crate::error::{Error, Result};
use crate::policy::{Shape, is_beneath};

const BASE: &str = include_str!("seatbelt.sb");
/// Where the system keeps what every program loads.
#[rustfmt::skip]
const SYSTEM: [&str; 9] = [
    "/System", "/Library/Apple", "/Library/Developer", "/Library/Frameworks", "/Library/Java", "/Applications/Xcode.app",
    "/private/var/db/dyld", "/private/var/db/timezone", "/private/var/select",
];
/// A log-in there needs the keychain's two services, and its files.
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

/// Volumes ignore case, so a name is matched in both.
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
        let (piece, taken) = match (c, class, glob.chars().nth(1)) {
            _ if glob.starts_with("**/") => ("(.*/)?".into(), 3),
            _ if glob.starts_with("**") => (".*".into(), 2),
            (_, Some(class), _) => (class.replacen("[!", "[^", 1), class.len()),
            ('\\', _, Some(next)) => (literal(next), 1 + next.len_utf8()),
            ('*', ..) => ("[^/]*".into(), 1),
            ('?', ..) => ("[^/]".into(), 1),
            ('{', ..) => ("(".into(), 1),
            ('}', ..) if braces > 0 => (")".into(), 1),
            (',', ..) if braces > 0 => ("|".into(), 1),
            (c, ..) => (literal(c), c.len_utf8()),
        };
        braces = braces + u32::from(piece == "(") - u32::from(piece == ")");
        pattern += &piece;
        glob = &glob[taken..];
    }
    pattern
}

/// With `beneath`, what lies in it matches too.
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

fn rule(head: &str, mut filters: Vec<String>) -> Option<String> {
    filters.sort();
    filters.dedup();
    // With no filter, it would hold for everything.
    (!filters.is_empty()).then(|| format!("({head}\n  {})", filters.join("\n  ")))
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

/// `taken` are the ports of the host's servers. If they are not known, no port but chiton's is open.
pub fn profile(
    Fixed { confinement, ports }: &Fixed,
    temp: &Path,
    terminal: Option<&Path>,
    taken: Option<&[u16]>,
) -> Result<String> {
    let home = &confinement.home;
    let tree = |path: &PathBuf| {
        let whole = filter(&path.clone().into(), true)?;
        let is_above_home = is_beneath(home, path) && path != home;
        Ok(if is_above_home {
            format!(
                "(require-all {whole} (require-not {}))",
                filter(&home.clone().into(), true)?
            )
        } else {
            whole
        })
    };
    let trees = |paths: &[PathBuf]| paths.iter().map(tree).collect::<Result<Vec<_>>>();
    let filters = |shapes: &[Shape], beneath| {
        shapes
            .iter()
            .map(|shape| filter(shape, beneath))
            .collect::<Result<Vec<_>>>()
    };
    let keychain = confinement
        .keeps_login_in_keychain
        .then(|| home.join("Library/Keychains"));
    let above = confinement
        .write
        .iter()
        .flat_map(|root| root.ancestors().skip(1))
        .map(|folder| folder.to_owned().into())
        .collect::<Vec<_>>();
    let remote = |port: &u16| format!("(remote ip \"localhost:{port}\")");
    let others = taken
        .iter()
        .copied()
        .flatten()
        .filter(|port| !ports.contains(port));
    let own_sockets = format!("(subpath {})", quoted(&resolved(temp)?));
    let rules = [
        Some(BASE.into()),
        keychain.as_ref().map(|_| KEYCHAIN.into()),
        rule(
            "allow file-read*",
            [
                trees(&SYSTEM.map(Into::into))?,
                trees(&confinement.read)?,
                filters(&above, false)?,
            ]
            .concat(),
        ),
        rule(
            "allow file-read* file-write*",
            [trees(&confinement.write)?, trees(keychain.as_slice())?].concat(),
        ),
        rule(
            "allow file-read* file-write-data file-ioctl",
            filters(
                terminal.map(|device| device.to_owned().into()).as_slice(),
                false,
            )?,
        ),
        Some("(allow system-socket (socket-domain AF_UNIX))".into()),
        rule(
            "allow network-bind network-inbound",
            vec![
                "(local ip \"*:*\")".into(),
                format!("(local unix-socket {own_sockets})"),
            ],
        ),
        rule(
            "allow network-outbound",
            ports
                .iter()
                .map(remote)
                .chain([format!("(remote unix-socket {own_sockets})")])
                .collect(),
        ),
        taken.map(|_| "(allow network-outbound (remote tcp \"localhost:*\"))".into()),
        rule("deny network-outbound", others.map(remote).collect()),
        Some("(deny file-ioctl (ioctl-command TIOCSTI))".into()),
        rule(
            "deny file-read* file-write*",
            filters(&confinement.hidden, true)?,
        ),
        rule("deny file-write*", filters(&confinement.protected, true)?),
        rule(
            "deny file-write-unlink file-write-create",
            filters(&confinement.pinned, false)?,
        ),
    ];
    Ok(rules.into_iter().flatten().collect::<Vec<_>>().join("\n") + "\n")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixed::Confinement;

    #[test]
    fn the_profile_is_as_it_was() {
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
        std::env::var_os("CHITON_TEST_UPDATE")
            .map(|_| std::fs::write(snapshot, &made[BASE.len()..]))
            .transpose()
            .unwrap();
        assert_eq!(
            made[BASE.len()..],
            std::fs::read_to_string(snapshot).unwrap()
        );
        assert!(resolved(Path::new("/a\n(allow default)")).is_err());
    }
}
