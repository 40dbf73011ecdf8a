//! The user's real terminal: taken over, read, and always given back.

use std::io::{Stdout, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use alacritty_terminal::term::TermMode;
use ratatui::backend::CrosstermBackend;
use ratatui::layout::Rect;
use ratatui::{Frame, Terminal};

use crate::error::{Context, Result};
use crate::event::text::visible;
use crate::session::Wakeup;
use crate::terminal::input::{Input, Key, Splitter};

/// How long an Esc waits for the rest of a sequence.
const ESCAPE_WAIT: Duration = Duration::from_millis(25);
/// Saves the title, and turns on the alternate screen and bracketed paste.
const ENTER: &str = "\x1b[22;2t\x1b[?1049h\x1b[?2004h";
const LEAVE: &str = "\x1b[?2026l\x1b[?1000;1002;1003;1006;1004;2004l\x1b[0m\x1b[?25h\x1b[?1049l\x1b[23;2t";
/// Reports that are turned on only while the agent wants them.
const MIRRORED: [(TermMode, u16); 5] = [
    (TermMode::MOUSE_REPORT_CLICK, 1000),
    (TermMode::MOUSE_DRAG, 1002),
    (TermMode::MOUSE_MOTION, 1003),
    (TermMode::MOUSE_MODE, 1006),
    (TermMode::FOCUS_IN_OUT, 1004),
];

static TAKEN: AtomicBool = AtomicBool::new(false);

/// Safe to call at any time, from any thread.
pub fn restore_terminal() {
    if TAKEN.swap(false, Ordering::SeqCst) {
        // Not through `stdout()`, whose lock a panicking thread may hold.
        let _ = rustix::io::write(rustix::stdio::stdout(), LEAVE.as_bytes());
        let _ = crossterm::terminal::disable_raw_mode();
    }
}

pub struct Screen {
    terminal: std::mem::ManuallyDrop<Terminal<CrosstermBackend<std::io::BufWriter<Stdout>>>>,
    splitter: Splitter,
    last_read: Instant,
    mirrored: Vec<u16>,
}

/// A terminal that reports no size is taken for the classic one.
pub fn area() -> Rect {
    let size = rustix::termios::tcgetwinsize(rustix::stdio::stdout())
        .ok()
        .filter(|size| size.ws_col > 0 && size.ws_row > 0);
    size.map_or(Rect::new(0, 0, 80, 24), |size| Rect::new(0, 0, size.ws_col, size.ws_row))
}

impl Screen {
    pub fn take() -> Result<Self> {
        const STEP: &str = "cannot set up the terminal";
        let options = ratatui::TerminalOptions { viewport: ratatui::Viewport::Fixed(area()) };
        let backend = CrosstermBackend::new(std::io::BufWriter::with_capacity(1 << 16, std::io::stdout()));
        // Its own drop would print to a terminal that may be gone; `restore_terminal` does that work.
        let terminal = std::mem::ManuallyDrop::new(Terminal::with_options(backend, options).context(STEP)?);
        crossterm::terminal::enable_raw_mode().context(STEP)?;
        TAKEN.store(true, Ordering::SeqCst);
        let mut screen =
            Self { terminal, splitter: Splitter::default(), last_read: Instant::now(), mirrored: Vec::new() };
        screen.write(&format!("{ENTER}\x1b[2J"));
        Ok(screen)
    }

    /// A terminal that cannot be written is noticed when it is next read.
    pub fn write(&mut self, codes: &str) {
        let out = self.terminal.backend_mut();
        let _ = out.write_all(codes.as_bytes()).and_then(|()| out.flush());
    }

    pub fn set_title(&mut self, title: &str) {
        self.write(&format!("\x1b]2;{}\x1b\\", visible(title)));
    }

    /// Rings the bell, and has the terminal show a desktop notification.
    pub fn alert(&mut self, text: &str) {
        let is_set = |name| std::env::var_os(name).is_some();
        let knows_only_777 =
            is_set("VTE_VERSION") || std::env::var("TERM").is_ok_and(|term| term.starts_with("rxvt"));
        let code =
            format!("\x1b]{};{}\x07", if knows_only_777 { "777;notify;chiton" } else { "9" }, visible(text));
        self.write(&if is_set("TMUX") {
            format!("\x07\x1bPtmux;\x1b{code}\x1b\\")
        } else {
            format!("\x07{code}")
        });
    }

    pub fn draw(&mut self, draw: impl FnOnce(&mut Frame)) {
        if !TAKEN.load(Ordering::SeqCst) {
            return;
        }
        let _ = self.terminal.backend_mut().write_all(b"\x1b[?2026h");
        if self.terminal.get_frame().area() != area() {
            let _ = self.terminal.resize(area());
        }
        let _ = self.terminal.draw(draw);
        self.write("\x1b[?2026l");
    }

    pub fn mirror(&mut self, mode: TermMode) {
        let wanted: Vec<u16> =
            MIRRORED.iter().filter(|(flag, _)| mode.intersects(*flag)).map(|(_, number)| *number).collect();
        if wanted != self.mirrored {
            let codes = self
                .mirrored
                .iter()
                .map(|n| format!("\x1b[?{n}l"))
                .chain(wanted.iter().map(|n| format!("\x1b[?{n}h")));
            self.write(&codes.collect::<String>());
            self.mirrored = wanted;
        }
    }

    /// When `inputs` should be called even if nothing can be read.
    pub fn input_deadline(&self) -> Option<Instant> {
        self.splitter.is_waiting().then(|| self.last_read + ESCAPE_WAIT)
    }

    /// None once the terminal is gone.
    pub fn inputs(&mut self, is_readable: bool) -> Option<Vec<Input>> {
        if !is_readable {
            let is_overdue = self.input_deadline().is_some_and(|deadline| deadline <= Instant::now());
            return Some(is_overdue.then(|| self.splitter.give_up()).flatten().into_iter().collect());
        }
        let mut buffer = [0; 16 << 10];
        self.last_read = Instant::now();
        match rustix::io::read(rustix::stdio::stdin(), &mut buffer) {
            Ok(length @ 1..) => Some(self.splitter.feed(&buffer[..length])),
            Err(rustix::io::Errno::INTR | rustix::io::Errno::AGAIN) => Some(Vec::new()),
            _ => None,
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore_terminal();
    }
}

/// Keys for a screen that has no session behind it.
pub struct Keys {
    wakeup: Wakeup,
    told_to_end: Arc<AtomicBool>,
}

impl Keys {
    pub fn new() -> Result<Self> {
        let (wakeup, told_to_end) = (Wakeup::new()?, Arc::new(AtomicBool::new(false)));
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM] {
            signal_hook::flag::register(signal, told_to_end.clone()).context("cannot handle signals")?;
            wakeup.on_signal(signal)?;
        }
        wakeup.on_signal(libc::SIGWINCH).map(|()| Self { wakeup, told_to_end })
    }

    /// None when it is time to leave: on Ctrl+C, a signal, or the loss of the terminal.
    pub fn wait(&self, screen: &mut Screen, timeout: Option<Duration>) -> Option<Vec<Key>> {
        let escape =
            screen.input_deadline().map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let ready = self.wakeup.wait(&[rustix::stdio::stdin()], timeout.into_iter().chain(escape).min());
        let key = |input| if let Input::Key(key, _) = input { Some(key) } else { None };
        let keys: Vec<Key> = screen.inputs(ready[0])?.into_iter().filter_map(key).collect();
        (!self.told_to_end.load(Ordering::SeqCst) && !keys.contains(&Key::Control(3))).then_some(keys)
    }
}
