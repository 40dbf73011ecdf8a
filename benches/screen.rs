//! The screen, timed from the user's terminal.

use std::io::{Read, Write};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use alacritty_terminal::event::VoidListener;
use alacritty_terminal::index::{Column, Line, Point};
use alacritty_terminal::term::test::TermSize;
use alacritty_terminal::term::{Config, Term};
use alacritty_terminal::vte::ansi::Processor;
use portable_pty::{CommandBuilder, PtySize};

use crate::harness::World;
use crate::rounds::{Peer, compare, median, note_peak, scaled, words};

const COLUMNS: u16 = 200;
pub const ROWS: u16 = 50;

pub struct Screen {
    keys: Box<dyn Write + Send>,
    output: Receiver<Vec<u8>>,
    term: Term<VoidListener>,
    parser: Processor,
    child: Box<dyn portable_pty::Child + Send + Sync>,
}

impl Screen {
    pub fn open(world: &World, argv: &[&str]) -> Self {
        let pair = portable_pty::native_pty_system()
            .openpty(PtySize {
                rows: ROWS,
                cols: COLUMNS,
                ..PtySize::default()
            })
            .unwrap();
        let mut command = CommandBuilder::from_argv(argv.iter().map(Into::into).collect());
        command.env_clear();
        for (name, value) in &world.env {
            command.env(name, value);
        }
        command.cwd(&world.workspace);
        let mut reader = pair.master.try_clone_reader().unwrap();
        let (sender, output) = channel();
        std::thread::spawn(move || {
            let mut buffer = [0; 1 << 16];
            while reader
                .read(&mut buffer)
                .is_ok_and(|length| length > 0 && sender.send(buffer[..length].to_vec()).is_ok())
            {
            }
        });
        let term = Term::new(
            Config::default(),
            &TermSize::new(COLUMNS.into(), ROWS.into()),
            VoidListener,
        );
        Self {
            keys: pair.master.take_writer().unwrap(),
            output,
            term,
            parser: Processor::new(),
            child: pair.slave.spawn_command(command).unwrap(),
        }
    }

    pub fn text(&self) -> String {
        self.term.bounds_to_string(
            Point::default(),
            Point::new(Line(i32::from(ROWS) - 1), Column(usize::from(COLUMNS) - 1)),
        )
    }

    /// How long it takes from these keys until the screen is as wanted.
    pub fn time(&mut self, keys: &str, is_wanted: impl Fn(&str) -> bool) -> Duration {
        let began = Instant::now();
        self.keys.write_all(keys.as_bytes()).unwrap();
        while !is_wanted(&self.text()) {
            let bytes = self
                .output
                .recv_timeout(Duration::from_secs(30))
                .unwrap_or_else(|_| panic!("{}", self.text()));
            self.answer(&bytes);
            self.parser.advance(&mut self.term, &bytes);
        }
        began.elapsed()
    }

    /// The same until `mark` is sent, with no time spent on emulation.
    pub fn time_mark(&mut self, keys: &str, mark: char) -> Duration {
        let mark = mark.to_string();
        let began = Instant::now();
        self.keys.write_all(keys.as_bytes()).unwrap();
        loop {
            let bytes = self.output.recv_timeout(Duration::from_secs(600)).unwrap();
            if memchr::memmem::find(&bytes, mark.as_bytes()).is_some() {
                return began.elapsed();
            }
            self.answer(&bytes);
        }
    }

    /// Says what kind of terminal it is, when asked.
    fn answer(&mut self, bytes: &[u8]) {
        if memchr::memmem::find(bytes, b"\x1b[c").is_some() {
            self.keys.write_all(b"\x1b[?6c").unwrap();
        }
    }

    /// For chiton, that of the session, which is the child of the command that was typed.
    pub fn pid(&self) -> u32 {
        let own = self.child.process_id().unwrap();
        let children = format!("/proc/{own}/task/{own}/children");
        let child = || std::fs::read_to_string(&children).ok()?.trim().parse().ok();
        (0..50)
            .find_map(|_| {
                child().or_else(|| (std::thread::sleep(Duration::from_millis(10)), None).1)
            })
            .unwrap_or(own)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // A hang-up would only freeze a session.
        if let Ok(None) = self.child.try_wait() {
            let pid =
                rustix::process::Pid::from_raw(self.child.process_id().unwrap() as i32).unwrap();
            let _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL);
        }
        let _ = self.child.wait();
    }
}

fn multiplexers() -> [Peer; 2] {
    [
        (
            "tmux",
            words("tmux -S tmux.socket -f tmux.conf new-session"),
        ),
        ("chiton", words("chiton run --mode auto --")),
    ]
}

/// Runs a script, and waits until it has begun. tmux's server goes with its client.
fn show(world: &World, peer: &[String], script: &str) -> Screen {
    world
        .bare("rm -f tmux.socket; echo 'set -s exit-unattached on' >tmux.conf")
        .ok();
    let script = format!(r"printf '\316\250'; {script}");
    let mut screen = Screen::open(
        world,
        &peer
            .iter()
            .map(String::as_str)
            .chain(["sh", "-c", &script])
            .collect::<Vec<_>>(),
    );
    screen.time_mark("", 'Ψ');
    std::thread::sleep(Duration::from_millis(200));
    screen
}

pub fn keys() {
    let world = World::new();
    compare("a key to the screen", 11, &multiplexers(), |peer| {
        let mut screen = show(&world, peer, "stty raw -echo; cat");
        let press = |key: char| {
            std::thread::sleep(Duration::from_millis(23));
            screen.time_mark(&key.to_string(), key)
        };
        median(('а'..='я').map(press).collect())
    });
}

pub fn flood() {
    let world = World::new();
    let megabytes = scaled(50);
    let line = |n| {
        format!(
            "\x1b[32m{n:>12}\x1b[0m Compiling the module number {n}, with a message of an ordinary length\n"
        )
    };
    world.write(
        "output",
        &(0..)
            .map(line)
            .take(megabytes * 1_000_000 / line(500_000).len())
            .collect::<String>(),
    );
    compare(
        &format!("{megabytes} MB of output"),
        3,
        &multiplexers(),
        |peer| {
            let mut screen = show(
                &world,
                peer,
                r"read -r line; cat output; printf '\316\251'; sleep 600",
            );
            (screen.time_mark("\r", 'Ω'), note_peak(peer, screen.pid())).0
        },
    );
}
