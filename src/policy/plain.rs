//! Whether the name and value of a variable are plainly harmless: a word, a number, paths, flags, or a URL
//! with no credentials.

use std::path::Path;

use super::known::KNOWN;
use crate::event::secrets;

/// In place of a password, so that a program fails to log in instead of using some other server.
pub const STAND_IN: &str = "withheld-by-chiton";
const MAX_BYTES: usize = 32 << 10;
const PUNCTUATION: &str = "_-+=.,:;/~@%*?&[]";

/// The words of `API_KEY`, `signing.password` or `mapsApiKey` count alike.
pub fn has_secret_word(name: &str) -> bool {
    let name = name.to_uppercase();
    let mut words = name.split(|c: char| !c.is_alphabetic());
    words.any(|word| KNOWN.variables.secret_words.contains(word))
}

/// Whether some part of it could be a token.
pub fn looks_random(text: &str) -> bool {
    let is_random = |run: &str| {
        let class = |byte: &u8| (byte.is_ascii_digit(), byte.is_ascii_uppercase());
        // A capital and what follows it are one word.
        let is_change = |pair: &&[u8]| {
            class(&pair[0]) != class(&pair[1])
                && !(pair[0].is_ascii_uppercase() && pair[1].is_ascii_lowercase())
        };
        let changes = run.as_bytes().windows(2).filter(is_change).count();
        let has_digit = run.contains(|c: char| c.is_ascii_digit());
        run.len() >= 32
            || run.len() >= 16 && has_digit
            || run.len() >= 8 && changes >= 4 && 3 * changes >= run.len()
    };
    let is_uuid = |run: &str| run.len() >= 32 && run.contains(|c: char| c.is_ascii_digit());
    // Base64 has slashes in it, as a path does.
    let is_base64 = || {
        let is_its = |c: char| c.is_ascii_alphanumeric() || "+/=".contains(c);
        let capitals = text.bytes().filter(u8::is_ascii_uppercase).count();
        let share = if text.len() >= 32 { 7 } else { 3 };
        text.len() >= 20 && text.chars().all(is_its) && share * capitals >= text.len()
    };
    is_base64()
        || text
            .split(|c: char| !c.is_ascii_alphanumeric())
            .any(is_random)
        || text
            .split(|c: char| !c.is_ascii_hexdigit() && c != '-')
            .any(is_uuid)
}

/// Installers put hashes into the names of their folders.
fn is_path(text: &str) -> bool {
    let top = Path::new(text)
        .ancestors()
        .find(|folder| folder.parent() == Some("/".as_ref()));
    top.is_some_and(Path::exists)
}

pub fn is_plain(value: &str) -> bool {
    let is_flags = value.starts_with('-');
    let is_usual = |c: char| {
        c.is_alphanumeric()
            || c == ' '
            || PUNCTUATION.contains(c)
            || is_flags && "\"'$()".contains(c)
    };
    let is_list_of_paths = || value.split(':').all(is_path) && !value.contains(char::is_control);
    if value.len() > MAX_BYTES || secrets::replace(value, "") != value {
        return false;
    }
    if is_list_of_paths() {
        return true;
    }
    // Several bare words could be a passphrase.
    let is_phrase = value.split_whitespace().count() > 2
        && !value
            .split(' ')
            .any(|word| word.starts_with(['-', '/', '~']) || word.contains('='));
    let is_telling = |part: &str| !is_path(part) && (looks_random(part) || names_a_secret(part));
    let hosts_left_out = value
        .split("://")
        .enumerate()
        .map(|(index, part)| match index {
            0 => part,
            _ => part
                .trim_start_matches(|c| !"/?, ;".contains(c))
                .trim_start_matches('/'),
        });
    let mut parts = hosts_left_out.flat_map(|part| part.split([' ', ':', '=', ',', ';']));
    value.chars().all(is_usual) && !is_phrase && !shows_a_login(value) && !parts.any(is_telling)
}

/// As in `pass=…`, `Authorization:…`, `--user me:…`, `-uroot -p…` and `me/…@database`.
fn shows_a_login(value: &str) -> bool {
    let is_secrets_name =
        |piece: &str| piece.ends_with(['=', ':']) && !piece.contains('/') && has_secret_word(piece);
    let has_flag = |start: &str| value.split(' ').any(|word| word.starts_with(start));
    let before_host = value
        .split_once('@')
        .map(|(login, _)| login)
        .filter(|login| !login.contains("://"));
    value
        .split_inclusive([' ', '=', ':', ',', ';'])
        .any(is_secrets_name)
        || has_flag("--user")
        || has_flag("-u") && (has_flag("-p") || value.contains(':'))
        || before_host.is_some_and(|login| login.matches('/').count() == 1 && !login.ends_with('/'))
}

/// As in `--password hunter2`, where the secret comes next.
fn names_a_secret(part: &str) -> bool {
    let lower = part.to_lowercase();
    part.starts_with('-') && has_secret_word(part)
        || !part.contains('/')
            && ["secret", "password", "token"]
                .iter()
                .any(|word| lower.contains(word))
}

/// A URL or a connection string with a stand-in for each password in it. None if it has no password, or if
/// chiton cannot tell where one ends.
pub fn with_stand_ins(value: &str) -> Option<String> {
    if value.len() > MAX_BYTES || value.contains(char::is_control) || value.starts_with(['{', '['])
    {
        return None;
    }
    let is_url = value.contains("://") || !value.contains([' ', '=']);
    let without_login = Some(value).filter(|_| is_url).and_then(replace_login);
    let text = without_login.as_deref().unwrap_or(value);
    let replaced = match replace_parameters(text) {
        Some(_) if text.contains(['"', '\'', '{']) => return None,
        Some(replaced) => replaced,
        None => without_login?,
    };
    Some(secrets::replace(&replaced, STAND_IN))
}

/// `USER:PASSWORD@`, or a token as the user. People leave a `/` or an `@` in a password unescaped.
fn replace_login(value: &str) -> Option<String> {
    let mut parts: Vec<String> = value.split("://").map(Into::into).collect();
    let has_scheme = parts.len() > 1;
    let mut has_replaced = false;
    for part in parts.iter_mut().skip(usize::from(has_scheme)) {
        let Some((login, rest)) = part.rsplit_once('@') else {
            continue;
        };
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        // As in `host:4873/@scope/name`.
        let is_in_path = user.contains('/')
            || password.starts_with(|c: char| c.is_ascii_digit()) && password.ends_with('/');
        if is_in_path || password.is_empty() && !has_scheme {
            continue;
        }
        let is_token = looks_random(user) && password.len() < 16 || user.len() >= 20;
        let login = match (password.is_empty(), is_token) {
            (true, false) if !names_a_secret(user) => continue,
            (true, _) => STAND_IN.into(),
            (false, true) if !user.contains('.') => format!("{STAND_IN}:{STAND_IN}"),
            (false, _) => format!("{user}:{STAND_IN}"),
        };
        *part = format!("{login}@{rest}");
        has_replaced = true;
    }
    has_replaced.then(|| parts.join("://"))
}

/// `password=…` in a query, or among settings that `;` or spaces keep apart.
fn replace_parameters(value: &str) -> Option<String> {
    let separators: &[char] = match (value.contains("://"), value.contains(';')) {
        (true, _) => &['?', '&', ';'],
        (false, true) => &[';'],
        (false, false) => &[' '],
    };
    let mut replaced = String::new();
    for piece in value.split_inclusive(separators) {
        let setting = piece.trim_end_matches(separators);
        match setting.split_once('=') {
            Some((name, _)) if has_secret_word(name) && !name.contains('/') => {
                replaced.extend([name, "=", STAND_IN, &piece[setting.len()..]]);
            }
            _ => replaced += piece,
        }
    }
    (replaced != value && value.contains(separators)).then_some(replaced)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_numbers_paths_flags_and_urls_are_plain() {
        for value in [
            "",
            "test",
            "8080",
            "x86_64-unknown-linux-gnu",
            "src:../lib",
            "/usr/a8f3k2j9d0s7h6g5f4d3-python/lib:/usr/My Files (old)",
            "-C target-cpu=native -Dwarnings",
            "-XX:+HeapDumpOnOutOfMemoryError -Xmx2g",
            "code --wait",
            "ccache gcc",
            "-O2 -DNAME=\"app\" -Wl,-rpath,$ORIGIN/../lib",
            "postgres://app@db-a1b2c3d4e5f6.example.test:5432/test?sslmode=require",
            "http://localhost:4873/@scope/name",
            "rs=0:di=01;34:*.tar=01;31",
            "me@example.test",
        ] {
            assert!(
                with_stand_ins(value).is_none() && is_plain(value),
                "{value}"
            );
        }
        for value in [
            "9f8e7d6c5b4a39281706f5e4d3c2b1a0",
            "123e4567-e89b-12d3-a456-426614174000",
            "/JalrXUtnFEMI/K7MDENG/bPxRfiCYxq",
            "correct horse battery staple",
            "p@ss!w0rd#",
            "{\"user\": \"me\"}",
            "--user me --password hunter2",
            "password=hunter2",
            "9f3ac1d7:04be62a8",
            "scott/tiger@orcl",
            "-uroot -phunter2",
            ":sftp,host=h,pass=hunter2:",
            "-H Authorization:hunter2",
            "pjompNGiTyAXiF/JOUO7iAH+qUyxcJgMaWxbbdEh",
            "https://hooks.example.test/services/T024BE7LD/x9Kq2mPz7RtY4wLs",
            "line\nline",
        ] {
            assert!(
                with_stand_ins(value).is_none() && !is_plain(value),
                "{value}"
            );
        }
    }

    #[test]
    fn a_password_gives_way_and_the_shape_stays() {
        for shape in [
            "postgres://app:#@localhost:5432/test",
            "redis://:#@localhost/2",
            "mongodb://a:#@one.test,two.test/db?authSource=admin",
            "jdbc:postgresql://localhost/test?user=app&password=#&ssl=true",
            "app:#@tcp(localhost:3306)/test",
            "Server=localhost;User Id=sa;Password=#;Database=test",
            "host=localhost password=# dbname=test",
        ] {
            for password in ["hunter2", "12/b@c", "a:b"] {
                let shown = with_stand_ins(&shape.replace('#', password));
                assert_eq!(shown, Some(shape.replace('#', STAND_IN)), "{password}");
            }
        }
        assert_eq!(
            with_stand_ins("https://9f8e7d6c5b4a39281706@errors.example.test/1"),
            Some(format!("https://{STAND_IN}@errors.example.test/1"))
        );
        let quoted = "host=localhost password='a b'";
        assert!(with_stand_ins(quoted).is_none() && !is_plain(quoted));
    }
}
