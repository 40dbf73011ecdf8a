//! Google's application default credentials, and the file that stands in for them.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::document::{MAX_BYTES, read_small};
use super::paths::{Places, canonical};
use super::settings;
use crate::event::Host;

pub const FILE_VARIABLE: &str = "GOOGLE_APPLICATION_CREDENTIALS";
pub const TOKEN_URL: &str = "https://oauth2.googleapis.com/token";
/// The proxy answers a request with this refresh token itself, with the session's stand-in.
pub const REFRESH_TOKEN: &str = "ask-chiton-for-a-stand-in";

pub fn token_host() -> Option<Host> {
    Host::of_url(TOKEN_URL)
}

/// Where Google's libraries look, by the user's variables.
pub fn credentials_file(variable: impl Fn(&str) -> Option<String>, places: &Places) -> PathBuf {
    let folder = variable("CLOUDSDK_CONFIG")
        .map_or_else(|| places.home.join(".config/gcloud"), PathBuf::from);
    let file = variable(FILE_VARIABLE).map_or_else(
        || folder.join("application_default_credentials.json"),
        PathBuf::from,
    );
    canonical(&places.workspace.join(file))
}

pub fn read(file: &Path) -> Option<Value> {
    let bytes = read_small(file, MAX_BYTES).ok()?;
    settings::parse(Path::new(""), &bytes).map(Value::Object)
}

/// It keeps the projects that `file` names, and nothing else of it.
pub fn stand_in_for(file: &Path) -> Value {
    let real = read(file).unwrap_or_default();
    let mut stand_in = json!({
        "type": "authorized_user",
        "client_id": "chiton",
        "client_secret": "none",
        "refresh_token": REFRESH_TOKEN,
    });
    for key in ["project_id", "quota_project_id"] {
        if real[key].is_string() {
            stand_in[key] = real[key].clone();
        }
    }
    stand_in
}
