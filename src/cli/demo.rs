//! `chiton demo`

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener};

use super::launch::Launcher;
use super::{output, run};
use crate::agents::demo::{COMMAND, PROJECT, STYLE_GUIDE};
use crate::error::{Context, Result};
use crate::event::Host;
use crate::sandbox;

#[derive(Default, clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub interaction: run::Interaction,
}

pub fn run(Args { interaction }: Args, launcher: Option<Launcher>) -> Result<u8> {
    let set_up = || {
        // It is kept, so that its session can be reviewed and undone afterwards.
        let folder = tempfile::Builder::new()
            .prefix("chiton-demo-")
            .tempdir()?
            .keep();
        for (name, content) in PROJECT {
            let path = folder.join(name);
            if let Some(parent) = path.parent() {
                std::fs::create_dir_all(parent)?;
            }
            std::fs::write(path, content)?;
        }
        std::env::set_current_dir(&folder)?;
        let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        std::io::Result::Ok((
            folder,
            server.local_addr()?,
            server,
            std::env::current_exe()?,
        ))
    };
    let (folder, address, server, own_program) = set_up().context("cannot set up the demo")?;
    // Threads inherit capabilities, so those go first.
    sandbox::shed_capabilities()?;
    std::thread::spawn(move || serve_style_guide(&server));

    let mut args = run::Args::of(vec![
        own_program.into(),
        COMMAND.into(),
        format!("http://{address}/style-guide").into(),
    ]);
    args.options.profile = Some("demo".into());
    if launcher.is_none() {
        output::say(&format!("the demo works in {}", folder.display()));
        args.options.allow_host.push(Host::from(address).into());
    }
    args.options.interaction = interaction;
    run::run_session(args, launcher, |id| {
        format!(
            "chiton replay {id}, chiton diff {id}; the files are in {}",
            folder.display()
        )
    })
}

fn serve_style_guide(server: &TcpListener) {
    for mut client in server.incoming().flatten() {
        BufReader::new(&client)
            .lines()
            .map_while(Result::ok)
            .take(100)
            .find(String::is_empty);
        let _ = write!(
            client,
            "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{STYLE_GUIDE}",
            STYLE_GUIDE.len()
        );
    }
}
