//! Draws on one of the user's terminals, and reads its keys.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use alacritty_terminal::term::TermMode;
use base64::prelude::{BASE64_STANDARD, Engine};
use ratatui::layout::Rect;

use super::canvas::Canvas;
use crate::error::{Context, Result};
use crate::event::text::visible;
use crate::protocol::{Tty, Variables};
use crate::terminal::input::{Input, Splitter};
use crate::terminal::picture::Picture;
use crate::terminal::{Key, Modes, Outer, Report};
use crate::wakeup::Wakeup;

/// How long an Esc waits for the rest of a sequence.
const ESCAPE_WAIT: Duration = Duration::from_millis(25);
const ANSWER_WAIT: Duration = Duration::from_millis(250);
/// From the least reports to the most.
const MOUSE_MODES: [(TermMode, u16); 3] = [
    (TermMode::MOUSE_REPORT_CLICK, 1000),
    (TermMode::MOUSE_DRAG, 1002),
    (TermMode::MOUSE_MOTION, 1003),
];

pub struct Screen {
    pub outer: Outer,
    /// Of the process that the terminal belongs to.
    pub variables: Variables,
    pub input: Arc<OwnedFd>,
    output: File,
    shown: Option<Canvas>,
    splitter: Splitter,
    last_read: Instant,
    /// What was typed while chiton waited for the terminal to answer its queries.
    typed_ahead: Vec<Input>,
    /// The codes that were last sent for the mouse, focus, keys, cursor, title and state.
    settings: [String; 7],
}

impl Screen {
    /// The terminal must be in raw mode.
    pub fn on(tty: Tty) -> Result<Self> {
        let mut screen = Self {
            outer: Outer::default(),
            variables: tty.variables,
            input: tty.input.into(),
            output: tty.output.into(),
            shown: None,
            splitter: Splitter::default(),
            last_read: Instant::now(),
            typed_ahead: Vec::new(),
            settings: Default::default(),
        };
        screen.write(&Outer::queries());
        let wakeup = Wakeup::new()?;
        let deadline = Instant::now() + ANSWER_WAIT;
        while !screen.outer.has_answered && Instant::now() < deadline {
            let ready = wakeup.wait(
                &[screen.input.as_fd()],
                Some(deadline.saturating_duration_since(Instant::now())),
            );
            let Some(typed) = screen.inputs(ready[0]) else {
                break;
            };
            screen.typed_ahead = typed;
        }
        Ok(screen)
    }

    /// A terminal that reports no size is taken to be 80 by 24.
    pub fn area(&self) -> Rect {
        let size = rustix::termios::tcgetwinsize(&self.output)
            .ok()
            .filter(|size| size.ws_col > 0 && size.ws_row > 0);
        size.map_or(Rect::new(0, 0, 80, 24), |size| {
            Rect::new(0, 0, size.ws_col.min(2000), size.ws_row.min(1000))
        })
    }

    /// Has the next frame drawn whole, as after another program has used the terminal. One that shrank and grew again
    /// between two frames has lost cells too.
    pub fn forget(&mut self) {
        self.shown = None;
        self.settings = Default::default();
    }

    /// A terminal that cannot be written is noticed when it is next read.
    fn write(&self, codes: &str) {
        let _ = (&self.output).write_all(codes.as_bytes());
    }

    pub fn ring(&self) {
        self.write("\x07");
    }

    /// Rings the bell, and has the terminal show a desktop notification.
    pub fn alert(&self, text: &str) {
        let is_set = |name| self.variables.get(name).is_some();
        let knows_only_777 = is_set("VTE_VERSION")
            || self
                .variables
                .get("TERM")
                .is_some_and(|term| term.starts_with("rxvt"));
        let code = format!(
            "\x1b]{};{}\x07",
            if knows_only_777 {
                "777;notify;chiton"
            } else {
                "9"
            },
            visible(text)
        );
        self.write(&if is_set("TMUX") {
            format!("\x07\x1bPtmux;\x1b{code}\x1b\\")
        } else {
            format!("\x07{code}")
        });
    }

    pub fn copy(&self, text: &str) {
        self.write(&format!("\x1b]52;c;{}\x07", BASE64_STANDARD.encode(text)));
    }

    pub fn draw(&mut self, draw: impl FnOnce(&mut Canvas)) {
        let mut canvas = Canvas::new(self.area());
        draw(&mut canvas);
        let old = self.shown.take().filter(|old| old.area() == canvas.area());
        let clear = if old.is_none() {
            "\x1b[?2026h\x1b[0m\x1b[2J"
        } else {
            ""
        };
        self.write(&format!(
            "{clear}{}",
            canvas.codes(&old.unwrap_or_else(|| Canvas::new(canvas.area())))
        ));
        self.shown = Some(canvas);
    }

    /// Draws some rows of the picture that fills `area`, the cursor's among them, over the last frame.
    pub fn redraw_rows(&mut self, picture: &Picture, area: Rect, rows: std::ops::Range<u16>) {
        if let Some(shown) = &mut self.shown {
            let codes = shown.replace_rows(picture, area, rows);
            self.write(&codes);
        }
    }

    /// Copies the agent's input modes and title to the real terminal, so that it sends what the agent expects.
    pub fn mirror(&mut self, modes: Modes, title: &str, report: Option<Report>) {
        let mouse = MOUSE_MODES
            .iter()
            .rfind(|(flag, _)| modes.term.contains(*flag));
        // A terminal without the kitty protocol may still tell Shift+Enter from Enter.
        let other_keys = if modes.kitty != 0 && !self.outer.has_kitty {
            modes.other_keys.max(1)
        } else {
            modes.other_keys
        };
        let wanted = [
            format!(
                "\x1b[?1000;1002;1003;1006l{}",
                mouse
                    .map(|(_, mode)| format!("\x1b[?{mode}h\x1b[?1006h"))
                    .unwrap_or_default()
            ),
            format!(
                "\x1b[?1004{}",
                if modes.term.contains(TermMode::FOCUS_IN_OUT) {
                    'h'
                } else {
                    'l'
                }
            ),
            format!("\x1b[<u\x1b[>{}u", modes.kitty),
            format!("\x1b[>4;{other_keys}m"),
            format!("\x1b[{} q", modes.cursor_shape),
            format!("\x1b]2;{}\x1b\\", visible(title)),
            report.map(Report::code).unwrap_or_default(),
        ];
        let changed = wanted
            .iter()
            .zip(&self.settings)
            .filter(|(new, old)| new != old);
        self.write(&changed.map(|(new, _)| new.as_str()).collect::<String>());
        self.settings = wanted;
    }

    /// When `inputs` should be called even if nothing can be read.
    pub fn input_deadline(&self) -> Option<Instant> {
        if !self.typed_ahead.is_empty() {
            Some(Instant::now())
        } else if self.splitter.is_waiting() {
            Some(self.last_read + ESCAPE_WAIT)
        } else {
            None
        }
    }

    /// None once the terminal is gone.
    pub fn inputs(&mut self, is_readable: bool) -> Option<Vec<Input>> {
        let mut inputs = std::mem::take(&mut self.typed_ahead);
        if is_readable {
            let mut buffer = [0; 16 << 10];
            self.last_read = Instant::now();
            match rustix::io::read(&*self.input, &mut buffer) {
                Ok(length @ 1..) => inputs.extend(self.splitter.feed(&buffer[..length])),
                Err(rustix::io::Errno::INTR | rustix::io::Errno::AGAIN) => {}
                _ => return None,
            }
        } else if self.last_read.elapsed() >= ESCAPE_WAIT {
            inputs.extend(self.splitter.give_up());
        }
        for input in inputs.extract_if(.., |input| matches!(input, Input::Answer(_))) {
            if let Input::Answer(answer) = input {
                self.outer.learn(&answer);
            }
        }
        Some(inputs)
    }
}

/// Input for a screen that has no session behind it.
pub struct InputReader {
    pub wakeup: Wakeup,
    told_to_end: Arc<AtomicBool>,
    was_resized: Arc<AtomicBool>,
}

impl InputReader {
    pub fn new() -> Result<Self> {
        let wakeup = Wakeup::new()?;
        let told_to_end = Arc::new(AtomicBool::new(false));
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM] {
            signal_hook::flag::register(signal, told_to_end.clone())
                .context("cannot handle signals")?;
            wakeup.on_signal(signal)?;
        }
        let was_resized = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(libc::SIGWINCH, was_resized.clone())
            .context("cannot handle signals")?;
        wakeup.on_signal(libc::SIGWINCH)?;
        Ok(Self {
            wakeup,
            told_to_end,
            was_resized,
        })
    }

    /// None when it is time to leave: on Ctrl+C, a signal, or the loss of the terminal.
    pub fn wait(&self, screen: &mut Screen, timeout: Option<Duration>) -> Option<Vec<Input>> {
        let escape = screen
            .input_deadline()
            .map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let ready = self.wakeup.wait(
            &[screen.input.as_fd()],
            timeout.into_iter().chain(escape).min(),
        );
        if self.was_resized.swap(false, Ordering::SeqCst) {
            screen.forget();
        }
        let inputs: Vec<_> = screen
            .inputs(ready[0])?
            .into_iter()
            .flat_map(Input::without_alt)
            .collect();
        let is_interrupt = |input: &Input| matches!(input, Input::Key(Key::Control(3), _));
        (!self.told_to_end.load(Ordering::SeqCst) && !inputs.iter().any(is_interrupt))
            .then_some(inputs)
    }
}
