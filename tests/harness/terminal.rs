//! The user's terminal: a PTY, and an emulator to see what is on it.

use std::io::{Read, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use alacritty_terminal::event::{Event, EventListener};
use alacritty_terminal::grid::Dimensions;
use alacritty_terminal::index::Line;
use alacritty_terminal::term::cell::Cell;
use alacritty_terminal::term::test::TermSize;
use alacritty_terminal::term::{Config, Osc52, Term, TermMode};
use alacritty_terminal::vte::ansi::{Processor, Rgb};
use portable_pty::{Child, CommandBuilder, MasterPty, PtySize};

use super::{World, as_on_this_kernel, patiently};

pub const PREFIX: &str = "\x1d";

/// Answers queries, as a light terminal that has the kitty protocol, and keeps a clipboard.
#[derive(Clone)]
struct Desktop {
    keys: Arc<Mutex<Box<dyn Write + Send>>>,
    clipboard: Arc<Mutex<String>>,
}

impl EventListener for Desktop {
    fn send_event(&self, event: Event) {
        let answer = match event {
            Event::PtyWrite(text) => text,
            Event::ColorRequest(index, answer) => answer(Rgb {
                r: 0xfd,
                g: 0xf6,
                b: index as u8,
            }),
            Event::ClipboardLoad(_, answer) => answer(&self.clipboard.lock().unwrap()),
            Event::ClipboardStore(_, text) => return *self.clipboard.lock().unwrap() = text,
            _ => return,
        };
        let _ = self.keys.lock().unwrap().write_all(answer.as_bytes());
    }
}

pub struct Terminal {
    master: Box<dyn MasterPty + Send>,
    desktop: Desktop,
    child: Box<dyn Child + Send + Sync>,
    term: Arc<Mutex<Term<Desktop>>>,
    output: Arc<Mutex<Vec<u8>>>,
}

impl World {
    pub fn terminal(&self, (cols, rows): (u16, u16), argv: &[&str]) -> Terminal {
        let pair = portable_pty::native_pty_system()
            .openpty(PtySize {
                rows,
                cols,
                ..PtySize::default()
            })
            .unwrap();
        let mut command = CommandBuilder::from_argv(
            as_on_this_kernel(argv)
                .into_iter()
                .map(Into::into)
                .collect(),
        );
        command.env_clear();
        for (name, value) in &self.env {
            command.env(name, value);
        }
        command.cwd(&self.workspace);
        let desktop = Desktop {
            keys: Arc::new(pair.master.take_writer().unwrap().into()),
            clipboard: Arc::default(),
        };
        let config = Config {
            kitty_keyboard: true,
            osc52: Osc52::CopyPaste,
            ..Config::default()
        };
        let term = Term::new(
            config,
            &TermSize::new(cols.into(), rows.into()),
            desktop.clone(),
        );
        let mut reader = pair.master.try_clone_reader().unwrap();
        let terminal = Terminal {
            child: pair.slave.spawn_command(command).unwrap(),
            desktop,
            master: pair.master,
            term: Arc::new(Mutex::new(term)),
            output: Arc::default(),
        };
        let term = terminal.term.clone();
        let output = terminal.output.clone();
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
        self.desktop
            .keys
            .lock()
            .unwrap()
            .write_all(keys.as_bytes())
            .unwrap();
        self
    }

    /// Esc, in a form that cannot run together with the next key.
    pub fn escape(&mut self) -> &mut Self {
        self.press("\x1b[27u")
    }

    /// With the first button, between cells that count from 0.
    pub fn drag(&mut self, from: (usize, usize), to: (usize, usize)) -> &mut Self {
        let report = |code, (column, row): (usize, usize), last| {
            format!("\x1b[<{code};{};{}{last}", column + 1, row + 1)
        };
        let moved = if from == to {
            String::new()
        } else {
            report(32, to, 'M')
        };
        self.press(&[report(0, from, 'M'), moved, report(0, to, 'm')].concat())
    }

    #[track_caller]
    pub fn click(&mut self, text: &str) -> &mut Self {
        let place = self.place(text);
        self.drag(place, place)
    }

    #[track_caller]
    pub fn copies(&mut self, text: &str) -> &mut Self {
        patiently(|| (*self.desktop.clipboard.lock().unwrap() == text).then_some(()));
        assert_eq!(*self.desktop.clipboard.lock().unwrap(), text);
        self
    }

    /// The prefix, then `keys`.
    pub fn command(&mut self, keys: &str) -> &mut Self {
        self.press(&format!("{PREFIX}{keys}"))
    }

    /// Waits for an ask that shows `about`, and for as long as a new ask ignores answers.
    #[track_caller]
    pub fn asked(&mut self, about: &str) -> &mut Self {
        self.settles("Approval needed", " y allow", about)
    }

    /// The same for the ask that follows a trial.
    #[track_caller]
    pub fn tried(&mut self, about: &str) -> &mut Self {
        self.settles("Tried: keep it?", " y keep", about)
    }

    #[track_caller]
    fn settles(&mut self, title: &str, keys: &str, about: &str) -> &mut Self {
        let is_shown = |screen: &str| {
            let inside = screen
                .split_once(title)
                .and_then(|(_, rest)| rest.split_once(keys));
            inside.is_some_and(|(ask, _)| ask.contains(about))
        };
        self.until(&format!("an ask about {about}"), is_shown);
        std::thread::sleep(Duration::from_millis(600));
        self
    }

    pub fn screen(&self) -> String {
        let term = self.term.lock().unwrap();
        let row = |line| {
            term.grid()[Line(line as i32)]
                .into_iter()
                .map(|cell| cell.c)
                .collect::<String>()
        };
        (0..term.screen_lines())
            .map(|line| format!("{}\n", row(line).trim_end()))
            .collect()
    }

    #[track_caller]
    pub fn until(&mut self, what: &str, holds: impl Fn(&str) -> bool) -> &mut Self {
        let found = patiently(|| holds(&self.screen()).then_some(()));
        assert!(
            found.is_some(),
            "waited in vain for {what}:\n{}",
            self.screen()
        );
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

    /// The column and row at which `text` starts.
    #[track_caller]
    pub fn place(&mut self, text: &str) -> (usize, usize) {
        let place =
            |(line, row): (usize, &str)| Some((row[..row.find(text)?].chars().count(), line));
        self.shows(text);
        super::eventually(text, || self.screen().lines().enumerate().find_map(place))
    }

    #[track_caller]
    pub fn cell(&mut self, text: &str) -> Cell {
        let (column, line) = self.place(text);
        self.cells()[line][column].clone()
    }

    pub fn cells(&self) -> Vec<Vec<Cell>> {
        let term = self.term.lock().unwrap();
        (0..term.screen_lines())
            .map(|line| term.grid()[Line(line as i32)][..].to_vec())
            .collect()
    }

    pub fn mode(&self) -> TermMode {
        *self.term.lock().unwrap().mode()
    }

    /// Every byte that the terminal was sent.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&self.output.lock().unwrap()).into()
    }

    #[track_caller]
    pub fn is_sent(&mut self, codes: &str) -> &mut Self {
        super::eventually(codes.escape_debug().to_string().as_str(), || {
            self.output().contains(codes).then_some(())
        });
        self
    }

    pub fn pid(&self) -> rustix::process::Pid {
        rustix::process::Pid::from_raw(self.child.process_id().unwrap() as i32).unwrap()
    }

    /// To the command that it runs.
    pub fn signal(&mut self, signal: rustix::process::Signal) -> &mut Self {
        rustix::process::kill_process(self.pid(), signal).unwrap();
        self
    }

    pub fn resize(&mut self, (cols, rows): (u16, u16)) -> &mut Self {
        self.term
            .lock()
            .unwrap()
            .resize(TermSize::new(cols.into(), rows.into()));
        self.master
            .resize(PtySize {
                rows,
                cols,
                ..PtySize::default()
            })
            .unwrap();
        self
    }

    #[track_caller]
    pub fn exits(&mut self, status: u32) {
        let ended = patiently(|| self.child.try_wait().unwrap());
        assert_eq!(
            ended.map(|ended| ended.exit_code()),
            Some(status),
            "{}",
            self.screen()
        );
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
