//! Installs the hook as `[adapter.install]` says: with arguments, variables, and files in the session's temp folder.

use std::path::{Component, Path};

use serde_json::{Map, Value};

use super::configured::MAX_SETTINGS_BYTES;
use super::start::Start;
use super::template::{fill, fill_text, replace_texts};
use crate::error::{Context, Error, Result};
use crate::policy::adapter_spec::{AdapterSpec, HookEvent, InstalledFile, Plugin};
use crate::policy::document::read_small;
use crate::policy::inherited::options::Options;
use crate::policy::settings;

pub fn prepare(start: &mut Start) -> Result<()> {
    let options = start.options();
    let is_management = options
        .first()
        .is_some_and(|word| start.spec.is_management(word));
    let Some(install) = start.spec.install.as_ref().filter(|_| !is_management) else {
        return Ok(());
    };
    let (folder, hook) = (start.temp.join("chiton-adapter"), start.hook_command()?);
    let values = [("{folder}", &*folder.to_string_lossy()), ("{hook}", &*hook)];
    for (name, file) in &install.files {
        if !Path::new(name)
            .components()
            .all(|part| matches!(part, Component::Normal(_)))
        {
            return Err(Error::new(format!(
                "[adapter.install.files]: `{name}` leaves the adapter's folder"
            ))
            .hint("write a relative name with no `..`"));
        }
        write_file(start, &folder.join(name), file, &values)?;
    }
    for folder in install
        .folders
        .iter()
        .filter_map(|folder| start.places.expand(folder))
    {
        std::fs::create_dir_all(&folder)
            .context(format_args!("cannot create {}", folder.display()))?;
    }
    for (name, value) in &install.env {
        start
            .env
            .insert(name.into(), fill_text(value, &values).into());
    }
    let flags: Vec<_> = install.keeps_prompts.iter().map(String::as_str).collect();
    let no_prompts = install
        .no_prompts
        .iter()
        .filter(|_| !Options(&options).has(&flags));
    let words = install.arguments.iter().chain(no_prompts);
    start.insert(
        1,
        words
            .map(|word| fill_text(word, &values))
            .collect::<Vec<_>>(),
    );
    Ok(())
}

/// What registers `hook`, under the agent's name for each event.
pub fn entries(spec: &AdapterSpec, hook: &str) -> Map<String, Value> {
    let entry_for = |(event, name): (HookEvent, &str)| {
        let install = spec.install.as_ref()?;
        let own = install
            .before_tool_entry
            .as_ref()
            .filter(|_| event == HookEvent::BeforeTool);
        let entry = own.or(install.entry.as_ref())?;
        Some((name.into(), fill(entry, &[("{hook}", hook)])))
    };
    spec.events().filter_map(entry_for).collect()
}

fn write_file(
    start: &Start,
    path: &Path,
    file: &InstalledFile,
    values: &[(&str, &str)],
) -> Result<()> {
    match file {
        InstalledFile::Plugin { plugin } => write_plugin(path, *plugin),
        InstalledFile::Text { text } => write(path, &fill_text(text, values)),
        InstalledFile::Json { json, replaces } => {
            let hooks = entries(start.spec, &start.hook_command()?);
            let own = replace_texts(json, &|text| match text {
                "{hooks}" => hooks.clone().into(),
                _ => fill_text(text, values).into(),
            });
            let mut paths = replaces.iter().filter_map(|path| start.places.expand(path));
            let mut all = own;
            if let Some(replaced) = paths.find(|path| path.exists()) {
                lay_over(&mut all, read_settings(&replaced)?);
            }
            write(path, &all.to_string())
        }
    }
}

/// They may hold limits, so the session does not start without them.
fn read_settings(file: &Path) -> Result<Value> {
    let content = read_small(file, MAX_SETTINGS_BYTES)
        .context(format_args!("cannot read {}", file.display()))?;
    let settings = settings::parse(file, &content).ok_or_else(|| {
        Error::new(format!("{} is not a JSON object", file.display()))
            .hint("correct it, as chiton must pass it on")
    })?;
    Ok(settings.into())
}

/// Lists add up, and single values are replaced.
fn lay_over(lower: &mut Value, upper: Value) {
    match (lower, upper) {
        (Value::Object(lower), Value::Object(upper)) => {
            for (key, value) in upper {
                lay_over(lower.entry(key).or_insert(Value::Null), value);
            }
        }
        (Value::Array(lower), Value::Array(upper)) => lower.extend(upper),
        (lower, upper) => *lower = upper,
    }
}

/// Each plugin imports the link to chiton from beside it.
pub fn write_plugin(path: &Path, plugin: Plugin) -> Result<()> {
    write(
        &path.with_file_name("chiton-link.ts"),
        include_str!("../../profiles/plugins/chiton-link.ts"),
    )?;
    let text = match plugin {
        Plugin::Opencode => include_str!("../../profiles/plugins/opencode.ts"),
        Plugin::Pi => include_str!("../../profiles/plugins/pi.ts"),
    };
    write(path, text)
}

fn write(path: &Path, text: &str) -> Result<()> {
    std::fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| std::fs::write(path, text))
        .context(format_args!(
            "cannot write {} for the agent",
            path.display()
        ))
}
