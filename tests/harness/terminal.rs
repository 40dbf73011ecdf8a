//! The user's terminal: a PTY, and an emulator to see what is on it.

use std::io::{Read, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use alacritty_terminal::event::VoidListener;
use alacritty_terminal::grid::Dimensions;
use alacritty_terminal::index::{Column, Line};
use alacritty_terminal::term::cell::Cell;
use alacritty_terminal::term::test::TermSize;
use alacritty_terminal::term::{Config, Term, TermMode};
use alacritty_terminal::vte::ansi::Processor;
use portable_pty::{Child, CommandBuilder, MasterPty, PtySize};

use super::{World, as_on_this_kernel, patiently};

pub const PREFIX: &str = "\x1d";

pub struct Terminal {
    master: Box<dyn MasterPty + Send>,
    keys: Box<dyn Write + Send>,
    child: Box<dyn Child + Send + Sync>,
    term: Arc<Mutex<Term<VoidListener>>>,
    output: Arc<Mutex<Vec<u8>>>,
}

impl World {
    pub fn terminal(&self, (cols, rows): (u16, u16), argv: &[&str]) -> Terminal {
        let pair =
            portable_pty::native_pty_system().openpty(PtySize { rows, cols, ..PtySize::default() }).unwrap();
        let mut command =
            CommandBuilder::from_argv(as_on_this_kernel(argv).into_iter().map(Into::into).collect());
        command.env_clear();
        self.env.iter().for_each(|(name, value)| command.env(name, value));
        command.cwd(&self.workspace);
        let term = Term::new(Config::default(), &TermSize::new(cols.into(), rows.into()), VoidListener);
        let mut reader = pair.master.try_clone_reader().unwrap();
        let terminal = Terminal {
            child: pair.slave.spawn_command(command).unwrap(),
            keys: pair.master.take_writer().unwrap(),
            master: pair.master,
            term: Arc::new(Mutex::new(term)),
            output: Arc::default(),
        };
        let (term, output) = (terminal.term.clone(), terminal.output.clone());
        std::thread::spawn(move || {
            let (mut parser, mut buffer): (Processor, _) = (Processor::new(), [0; 1 << 14]);
            while let Ok(length @ 1..) = reader.read(&mut buffer) {
                output.lock().unwrap().extend(&buffer[..length]);
                parser.advance(&mut *term.lock().unwrap(), &buffer[..length]);
            }
        });
        terminal
    }
}

impl Terminal {
    pub fn press(&mut self, keys: &str) -> &mut Self {
        self.keys.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// The prefix, then `keys`.
    pub fn command(&mut self, keys: &str) -> &mut Self {
        self.press(&format!("{PREFIX}{keys}"))
    }

    /// Waits for an ask that shows `about`, and for as long as a new ask ignores answers.
    #[track_caller]
    pub fn asked(&mut self, about: &str) -> &mut Self {
        let is_shown = |screen: &str| {
            screen.split_once("Approval needed").is_some_and(|(_, rest)| {
                rest.split_once(" y allow").is_some_and(|(ask, _)| ask.contains(about))
            })
        };
        self.until(&format!("an ask about {about}"), is_shown);
        std::thread::sleep(Duration::from_millis(600));
        self
    }

    pub fn screen(&self) -> String {
        let term = self.term.lock().unwrap();
        let row = |line| term.grid()[Line(line as i32)].into_iter().map(|cell| cell.c).collect::<String>();
        (0..term.screen_lines()).map(|line| format!("{}\n", row(line).trim_end())).collect()
    }

    #[track_caller]
    pub fn until(&mut self, what: &str, holds: impl Fn(&str) -> bool) -> &mut Self {
        let found = patiently(|| holds(&self.screen()).then_some(()));
        assert!(found.is_some(), "waited in vain for {what}:\n{}", self.screen());
        self
    }

    #[track_caller]
    pub fn shows(&mut self, text: &str) -> &mut Self {
        self.until(text, |screen| screen.contains(text))
    }

    #[track_caller]
    pub fn drops(&mut self, text: &str) -> &mut Self {
        self.until(&format!("no {text}"), |screen| !screen.contains(text))
    }

    /// The cell at which `text` starts.
    #[track_caller]
    pub fn cell(&mut self, text: &str) -> Cell {
        let screen = self.shows(text).screen();
        let place = |(line, row): (usize, &str)| Some((line, row[..row.find(text)?].chars().count()));
        let (line, column) = screen.lines().enumerate().find_map(place).unwrap();
        self.term.lock().unwrap().grid()[Line(line as i32)][Column(column)].clone()
    }

    pub fn mode(&self) -> TermMode {
        *self.term.lock().unwrap().mode()
    }

    /// Every byte that the terminal was sent.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&self.output.lock().unwrap()).into()
    }

    pub fn resize(&mut self, (cols, rows): (u16, u16)) -> &mut Self {
        self.term.lock().unwrap().resize(TermSize::new(cols.into(), rows.into()));
        self.master.resize(PtySize { rows, cols, ..PtySize::default() }).unwrap();
        self
    }

    #[track_caller]
    pub fn exits(&mut self, status: u32) {
        let ended = patiently(|| self.child.try_wait().unwrap());
        assert_eq!(ended.map(|ended| ended.exit_code()), Some(status), "{}", self.screen());
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if self.child.try_wait().is_ok_and(|ended| ended.is_none()) {
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}
