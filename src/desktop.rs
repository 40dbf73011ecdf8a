//! The user's browser, editor and clipboard, which the sandbox cannot reach. chiton uses them when the user says so.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::error::{Context, Error, Result};
use crate::policy::known::KNOWN;
use crate::policy::programs::is_among;
use crate::policy::{Policy, base_name};

const MAX_IMAGE_BYTES: u64 = 32 << 20;
const CLIPBOARD_WAIT: Duration = Duration::from_secs(2);
const CLIPBOARD_READERS: [(&str, &str, &[&str]); 2] = [
    ("WAYLAND_DISPLAY", "wl-paste", &["--type", "image/png"]),
    (
        "DISPLAY",
        "xclip",
        &["-selection", "clipboard", "-t", "image/png", "-o"],
    ),
];

const CLIPBOARD_WRITERS: [(&str, &str, &[&str]); 3] = [
    ("WAYLAND_DISPLAY", "wl-copy", &[]),
    ("DISPLAY", "xclip", &["-selection", "clipboard"]),
    ("HOME", "pbcopy", &[]),
];

/// Gives the agent an `xdg-open` to run. The gate steps in before it starts.
pub fn add_link_opener(temp: &Path, env: &mut BTreeMap<OsString, OsString>) -> Result<()> {
    let opener = temp.join("bin/xdg-open");
    let made = std::fs::create_dir(temp.join("bin"))
        .and_then(|()| std::os::unix::fs::symlink("/bin/false", &opener));
    env.entry("PATH".into())
        .and_modify(|path| path.extend([OsStr::new(":"), temp.join("bin").as_os_str()]));
    env.insert("BROWSER".into(), opener.into());
    made.context("cannot prepare the temp folder")
}

pub fn open_link(policy: &Policy, url: &str) -> Result<()> {
    let usual = if cfg!(target_os = "macos") {
        "open"
    } else {
        "xdg-open"
    };
    let mut names = std::env::var_os("BROWSER")
        .into_iter()
        .chain([usual.into()]);
    let browser = names.find_map(|name| policy.host_program(&name));
    let browser = browser
        .ok_or_else(|| Error::new("found no browser; set BROWSER, or open the link yourself"))?;
    detach(
        Command::new("/bin/sh")
            .args(["-c", r#"umask 022; "$0" "$1" &"#])
            .arg(browser)
            .arg(url)
            .stdin(Stdio::null()),
    )
}

/// Runs the user's editor on this terminal, and waits for it.
pub fn edit(file: &Path, line: usize) -> Result<()> {
    let set = |name| {
        std::env::var(name)
            .ok()
            .filter(|editor| !editor.trim().is_empty())
    };
    let editor = set("VISUAL").or_else(|| set("EDITOR"));
    let editor = editor.ok_or_else(|| Error::new("Set EDITOR to open a file from here."))?;
    let program = base_name(editor.split_whitespace().next().unwrap_or_default());
    let mut known = KNOWN.editor_arguments.iter();
    let usual = ["+{line}".to_owned(), "{file}".to_owned()];
    let arguments = known
        .find(|(names, _)| is_among(names, program))
        .map_or(&usual[..], |(_, own)| own);
    let fill = |word: &String| {
        let word = word.replace("{line}", &line.to_string());
        match word.strip_prefix("{file}") {
            Some(rest) => [file.as_os_str(), rest.as_ref()].into_iter().collect(),
            None => OsString::from(word),
        }
    };
    // As git does, this lets the variable hold arguments. The file's name is never part of the script.
    let mut shell = Command::new("/bin/sh");
    shell
        .arg("-c")
        .arg(format!("{editor} \"$@\""))
        .arg(program)
        .args(arguments.iter().map(fill));
    match shell.status().context("cannot start /bin/sh")?.code() {
        Some(126 | 127) => Err(Error::new(format!("Cannot run your editor, `{editor}`."))),
        _ => Ok(()),
    }
}

/// Runs a shell that starts a program and leaves it.
fn detach(shell: &mut Command) -> Result<()> {
    shell
        .current_dir("/")
        .process_group(0)
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let started = crate::process::leaving_orphans(|| shell.status())?;
    started.map(drop).context("cannot start /bin/sh")
}

/// For the terminals that do not take a copy by OSC 52.
pub fn copy(policy: &Policy, text: &str) {
    let program = |(variable, name, arguments): &(&str, &str, &'static [&str])| {
        Some((
            std::env::var_os(variable).and_then(|_| policy.host_program(name.as_ref()))?,
            *arguments,
        ))
    };
    let Some((program, arguments)) = CLIPBOARD_WRITERS.iter().find_map(program) else {
        return;
    };
    let Ok(mut content) = tempfile::tempfile() else {
        return;
    };
    if content
        .write_all(text.as_bytes())
        .and_then(|()| content.rewind())
        .is_ok()
    {
        let _ = detach(
            Command::new("/bin/sh")
                .args(["-c", r#"exec 3<&0; "$0" "$@" <&3 &"#])
                .arg(program)
                .args(arguments)
                .stdin(content),
        );
    }
}

/// Saves the picture on the clipboard in `folder`. None if it holds anything else.
pub fn save_clipboard_image(policy: &Policy, folder: &Path) -> Option<PathBuf> {
    let read = |(variable, name, arguments): &(&str, &str, &[&str])| {
        let mut reader = Command::new(
            std::env::var_os(variable).and_then(|_| policy.host_program(name.as_ref()))?,
        );
        let mut reader = reader
            .args(*arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .ok()?;
        let output = reader.stdout.take();
        let (sender, receiver) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            let mut image = Vec::new();
            output?.take(MAX_IMAGE_BYTES).read_to_end(&mut image).ok()?;
            sender.send(image).ok()
        });
        let image = receiver.recv_timeout(CLIPBOARD_WAIT);
        let _ = reader.kill().and_then(|()| reader.wait());
        image.ok().filter(|image| image.starts_with(b"\x89PNG"))
    };
    let image = CLIPBOARD_READERS.iter().find_map(read)?;
    // The agent could have put a link in the folder's place.
    let mut file = tempfile::Builder::new()
        .prefix("pasted-")
        .suffix(".png")
        .tempfile_in(Some(folder).filter(|folder| !folder.is_symlink())?)
        .ok()?;
    file.write_all(&image).ok()?;
    file.keep().ok().map(|(_, path)| path)
}
