//! Patterns for the method and path of an HTTP request.

use percent_encoding::percent_decode_str;

use super::patterns::wildcard_matches;
use crate::event::HttpRequest;
use crate::event::text::suggestion;

const METHODS: [&str; 22] = [
    "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "CONNECT", "QUERY",
    "PURGE", "COPY", "MOVE", "LOCK", "UNLOCK", "LINK", "UNLINK", "LIST", "MERGE", "REPORT",
    "SEARCH", "MKCOL",
];

/// An empty list stands for any method, or any path.
#[derive(Debug, Clone, Default)]
pub struct RequestPattern {
    methods: Vec<String>,
    paths: Vec<String>,
}

impl RequestPattern {
    pub fn new(methods: Option<&[String]>, paths: Option<&[String]>) -> Result<Self, String> {
        if methods.into_iter().chain(paths).any(<[String]>::is_empty) {
            return Err(
                "an empty list of `methods` or `paths` matches nothing; leave it out".into(),
            );
        }
        let methods = methods.unwrap_or_default();
        let paths = paths.unwrap_or_default();
        let is_method = |word: &&String| {
            !word.is_empty()
                && word
                    .bytes()
                    .all(|byte| byte.is_ascii_alphabetic() || byte == b'-')
        };
        if let Some(bad) = methods.iter().find(|word| !is_method(word)) {
            return Err(format!(
                "`{bad}` is not an HTTP method; write one such as \"GET\""
            ));
        }
        let methods: Vec<_> = methods.iter().map(|word| word.to_uppercase()).collect();
        // A slip in a deny rule would let everything pass.
        let mut unknown = methods
            .iter()
            .filter(|word| !METHODS.contains(&word.as_str()));
        if let Some((bad, known)) =
            unknown.find_map(|word| Some((word, suggestion(word, METHODS)?)))
        {
            return Err(format!(
                "`{bad}` is not an HTTP method; did you mean `{known}`?"
            ));
        }
        if let Some(bad) = paths
            .iter()
            .find(|path| !path.starts_with('/') || path.contains(['?', '#', ' ']))
        {
            return Err(format!(
                "`{bad}` is not a URL's path; write one such as \"/repos/*\", with no query"
            ));
        }
        let paths = paths.iter().map(|path| path.replace("**", "*")).collect();
        Ok(Self { methods, paths })
    }

    /// For what allows: a path that a server could read as another one matches no pattern.
    pub fn matches(&self, HttpRequest { method, target, .. }: &HttpRequest) -> bool {
        (self.methods.is_empty() || self.methods.contains(method))
            && (self.paths.is_empty()
                || !climbs(target) && self.paths.iter().any(|path| wildcard_matches(path, target)))
    }

    pub fn is_within(&self, wider: &Self) -> bool {
        let is_part = |own: &[String], wider: &[String]| {
            wider.is_empty()
                || !own.is_empty()
                    && own
                        .iter()
                        .all(|one| wider.iter().any(|wide| wildcard_matches(wide, one)))
        };
        is_part(&self.methods, &wider.methods) && is_part(&self.paths, &wider.paths)
    }

    /// For what asks or denies: however the request is spelled.
    pub fn matches_loosely(&self, HttpRequest { method, target, .. }: &HttpRequest) -> bool {
        let plain = simplest(target);
        let forms = [target.to_lowercase(), format!("{plain}/"), plain];
        let fits = |path: &String| {
            forms
                .iter()
                .any(|form| wildcard_matches(&decoded(path).to_lowercase(), form))
        };
        (self.methods.is_empty() || self.methods.contains(&method.to_uppercase()))
            && (self.paths.is_empty() || self.paths.iter().any(fits))
    }
}

pub(super) fn climbs(path: &str) -> bool {
    segments(path).iter().any(|segment| segment == "..")
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}

/// Some servers decode twice, take a backslash for a slash, or drop what follows a semicolon.
fn segments(path: &str) -> Vec<String> {
    let path = decoded(&decoded(path));
    path.split(['/', '\\'])
        .map(|part| part.split([';', '\0']).next().unwrap_or_default().into())
        .collect()
}

fn simplest(path: &str) -> String {
    let mut kept = Vec::new();
    for segment in segments(path) {
        match &*segment {
            "" | "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(segment),
        }
    }
    format!("/{}", kept.join("/")).to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::Host;

    fn request(method: &str, target: &str) -> HttpRequest {
        HttpRequest {
            method: method.into(),
            host: Host::new("a.test", 443).unwrap(),
            target: target.into(),
        }
    }

    #[test]
    fn a_misspelt_method_is_an_error_and_a_rare_one_is_not() {
        let pattern = |method: &str| RequestPattern::new(Some(&[method.into()]), None);
        assert!(
            pattern("delet")
                .unwrap_err()
                .contains("did you mean `DELETE`")
        );
        assert!(pattern("PROPFIND").is_ok() && pattern("PROPPATCH").is_ok());
    }

    #[test]
    fn no_spelling_widens_an_allow_or_slips_past_a_deny() {
        let pattern =
            RequestPattern::new(Some(&["get".into()]), Some(&["/repos/mine/*".into()])).unwrap();
        assert!(pattern.matches(&request("GET", "/repos/mine/a/b")));
        assert!(!pattern.matches(&request("POST", "/repos/mine/a")));
        for escape in [
            "/../x",
            "/%2e%2E/x",
            "/a%2f..%2f..%2fx",
            "/..;/x",
            "/..\\x",
            "/%252e%252e/x",
        ] {
            assert!(
                !pattern.matches(&request("GET", &format!("/repos/mine{escape}"))),
                "{escape}"
            );
        }
        for spelling in [
            "//repos/./mine/a",
            "/Repos/%6dine/a",
            "/x/../repos/mine;v=1/a",
            "/repos/mine",
        ] {
            assert!(
                pattern.matches_loosely(&request("get", spelling)),
                "{spelling}"
            );
        }
        assert!(!pattern.matches_loosely(&request("GET", "/repos/miner")));
    }
}
