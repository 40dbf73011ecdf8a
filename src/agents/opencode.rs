//! opencode: config in its environment turns its prompts off, and adds a plugin that is the hook.

use serde_json::{Value, json};

use super::{Start, Ways};
use crate::error::{Context, Error, Result};
use crate::policy::settings;

pub const CONFIG_VARIABLE: &str = "OPENCODE_CONFIG_CONTENT";

pub fn prepare(start: &mut Start) -> Result<Ways> {
    let plugin = start.temp.join("chiton.ts");
    std::fs::write(&plugin, include_str!("opencode.ts")).context("cannot write the plugin for opencode")?;
    let own = start
        .env
        .get(std::ffi::OsStr::new(CONFIG_VARIABLE))
        .map_or(&b"{}"[..], |text| text.as_encoded_bytes());
    let misshapen = || {
        Error::new(format!("{CONFIG_VARIABLE} is not a JSON object with a list for `plugin`"))
            .hint("correct or unset it")
    };
    let mut config = settings::parse(CONFIG_VARIABLE.as_ref(), own).ok_or_else(misshapen)?;

    // A plugin that fails to load is ignored.
    start.is_supervised.then(|| config.insert("permission".into(), "allow".into()));
    config.insert("autoupdate".into(), false.into());
    let plugins = config.entry("plugin").or_insert(json!([])).as_array_mut().ok_or_else(misshapen)?;
    plugins.push(format!("file://{}", plugin.display()).into());
    let servers = config.entry("mcp").or_insert(json!({})).as_object_mut().ok_or_else(misshapen)?;
    for (server, command) in start.fronted(|_| true)? {
        // This is laid over what the files say of it.
        let mut own = servers.remove(&server.name).filter(Value::is_object).unwrap_or(json!({}));
        (own["type"], own["command"]) = ("local".into(), command.into());
        servers.insert(server.name.clone(), own);
    }
    start.env.insert(CONFIG_VARIABLE.into(), Value::Object(config).to_string().into());
    Ok(Ways::default())
}
