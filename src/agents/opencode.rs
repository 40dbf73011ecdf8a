//! opencode and Kilo: config in its environment adds a plugin, which is the hook and takes its prompts over.

use std::ffi::OsStr;

use jsonc_parser::ParseOptions;
use jsonc_parser::cst::CstRootNode;
use serde_json::{Map, Value, json};

use super::install;
use super::start::Start;
use crate::error::{Error, Result};
use crate::policy::adapter_spec::Plugin;
use crate::policy::inherited::Brand;
use crate::policy::settings;

/// The keys that chiton writes. The others stay as they are written, since their order decides.
const OWN_KEYS: [&str; 3] = ["autoupdate", "plugin", "mcp"];

pub fn prepare(start: &mut Start, brand: &Brand) -> Result<()> {
    let plugin = start.temp.join("chiton.ts");
    install::write_plugin(&plugin, Plugin::Opencode)?;
    let variable = brand.config_variable();
    let wrong_shape = || {
        Error::new(format!(
            "{variable} is not a JSON object with a list for `plugin`"
        ))
        .hint("correct or unset it")
    };
    let given = match start.env.get(OsStr::new(&variable)) {
        Some(text) => text.as_encoded_bytes(),
        None => b"{}",
    };
    let mut config = settings::parse(variable.as_ref(), given).ok_or_else(wrong_shape)?;
    let mut properties =
        users_properties(&String::from_utf8_lossy(given)).ok_or_else(wrong_shape)?;

    config.insert("autoupdate".into(), false.into());
    let plugins = config.entry("plugin").or_insert(json!([]));
    let plugins = plugins.as_array_mut().ok_or_else(wrong_shape)?;
    plugins.push(format!("file://{}", plugin.display()).into());
    let servers = config.entry("mcp").or_insert(json!({}));
    add_gateways(start, servers.as_object_mut().ok_or_else(wrong_shape)?)?;

    for key in OWN_KEYS {
        properties.push(format!("\"{key}\":{}", config[key]));
    }
    let text = format!("{{{}}}", properties.join(","));
    start.env.insert(variable.into(), text.into());
    Ok(())
}

/// The text of each property of `config` that chiton does not write.
fn users_properties(config: &str) -> Option<Vec<String>> {
    let root = CstRootNode::parse(config, &ParseOptions::default()).ok()?;
    let Some(object) = root.object_value() else {
        return Some(Vec::new());
    };
    let mut kept = Vec::new();
    for property in object.properties() {
        let name = property.name().and_then(|name| name.decoded_value().ok());
        if name.is_none_or(|name| !OWN_KEYS.contains(&name.as_str())) {
            kept.push(property.to_string());
        }
    }
    Some(kept)
}

/// opencode lays these definitions over what its files say of the same servers.
fn add_gateways(start: &Start, servers: &mut Map<String, Value>) -> Result<()> {
    for (server, command) in start.gateway_commands(|_| true)? {
        let mut definition = servers
            .remove(&server.name)
            .filter(Value::is_object)
            .unwrap_or(json!({}));
        definition["type"] = "local".into();
        definition["command"] = command.into();
        servers.insert(server.name.clone(), definition);
    }
    Ok(())
}
