//! opencode: config in its environment adds a plugin, which is the hook and takes its prompts over.

use jsonc_parser::cst::CstRootNode;
use serde_json::{Value, json};

use super::{Start, Ways};
use crate::error::{Context, Error, Result};
use crate::policy::inherited::OPENCODE_CONFIG as CONFIG_VARIABLE;
use crate::policy::settings;

/// The keys that chiton writes. The others stay as they are written, since their order decides.
const OWN_KEYS: [&str; 3] = ["autoupdate", "plugin", "mcp"];

pub fn prepare(start: &mut Start) -> Result<Ways> {
    let plugin = start.temp.join("chiton.ts");
    std::fs::write(&plugin, include_str!("opencode.ts"))
        .context("cannot write the plugin for opencode")?;
    let own = start
        .env
        .get(std::ffi::OsStr::new(CONFIG_VARIABLE))
        .map_or(&b"{}"[..], |text| text.as_encoded_bytes());
    let misshapen = || {
        Error::new(format!(
            "{CONFIG_VARIABLE} is not a JSON object with a list for `plugin`"
        ))
        .hint("correct or unset it")
    };
    let mut config = settings::parse(CONFIG_VARIABLE.as_ref(), own).ok_or_else(misshapen)?;
    let root = CstRootNode::parse(
        &String::from_utf8_lossy(own),
        &jsonc_parser::ParseOptions::default(),
    )
    .map_err(|_| misshapen())?;
    let kept = root
        .object_value()
        .into_iter()
        .flat_map(|config| config.properties())
        .filter(|property| {
            property
                .name()
                .and_then(|name| name.decoded_value().ok())
                .is_none_or(|name| !OWN_KEYS.contains(&&*name))
        });
    let mut properties = kept
        .map(|property| property.to_string())
        .collect::<Vec<_>>();

    config.insert("autoupdate".into(), false.into());
    let plugins = config
        .entry("plugin")
        .or_insert(json!([]))
        .as_array_mut()
        .ok_or_else(misshapen)?;
    plugins.push(format!("file://{}", plugin.display()).into());
    let servers = config
        .entry("mcp")
        .or_insert(json!({}))
        .as_object_mut()
        .ok_or_else(misshapen)?;
    for (server, command) in start.fronted(|_| true)? {
        // This is laid over what the files say of it.
        let mut own = servers
            .remove(&server.name)
            .filter(Value::is_object)
            .unwrap_or(json!({}));
        own["type"] = "local".into();
        own["command"] = command.into();
        servers.insert(server.name.clone(), own);
    }
    properties.extend(OWN_KEYS.map(|key| format!("\"{key}\":{}", config[key])));
    start.env.insert(
        CONFIG_VARIABLE.into(),
        format!("{{{}}}", properties.join(",")).into(),
    );
    Ok(Ways::default())
}
