//! `chiton grant`

use std::path::PathBuf;

use super::{Which, output};
use crate::control::Live;
use crate::error::{Context, Error, Result};
use crate::event::Access;
use crate::policy::canonical;
use crate::policy::hosts::HostPattern;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  chiton grant --read ~/notes --allow-host 127.0.0.1:5432")]
#[command(group = clap::ArgGroup::new("what").required(true).multiple(true))]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Let the agent read this file or folder
    #[arg(long, value_name = "PATH", group = "what")]
    read: Vec<PathBuf>,
    /// Let the agent change this file or folder
    #[arg(long, value_name = "PATH", group = "what")]
    write: Vec<PathBuf>,
    /// Let the agent reach this host
    #[arg(long, value_name = "HOST[:PORT]", group = "what")]
    allow_host: Vec<HostPattern>,
}

pub fn run(args: &Args) -> Result<u8> {
    let (store, info) = args.which.open()?;
    if !info.running {
        return Err(
            Error::new(format!("session {} has ended", info.id)).hint("give the same flags to `chiton run`")
        );
    }
    let resolve = |path| std::path::absolute(path).map(|path| canonical(&path)).context("bad path");
    let mut wanted = Vec::new();
    for (paths, access) in
        [(&args.read, Access::read as fn(&std::path::Path) -> Access), (&args.write, Access::write)]
    {
        for path in paths {
            wanted.push(access(&resolve(path)?));
        }
    }
    for pattern in &args.allow_host {
        let hosts = pattern
            .hosts()
            .ok_or_else(|| Error::new("a running session takes no `*.`").hint("name each host"))?;
        wanted.extend(hosts.into_iter().map(Access::Connect));
    }
    for access in wanted {
        let what = access.describe(&info.workspace);
        Live { store: &store, session: &info.id }.grant(access)?;
        output::say(&format!("session {} may now {what}", info.id));
    }
    Ok(0)
}
