//! The mouse. An agent that asks for it gets it in its own pane; otherwise it scrolls and selects there.

use alacritty_terminal::term::TermMode;

use super::{Focus, Live, shown};
use crate::terminal::input::{Gesture, Input, Mouse};
use crate::terminal::{Key, Terminal};
use crate::ui::board::View;

impl Live {
    /// Returns what the agent should get for it.
    pub(super) fn point(&mut self, mouse: Mouse, terminal: &Terminal) -> Option<Input> {
        let gesture = mouse.gesture();
        let area = self.agent_area;
        // A drag belongs to where it began.
        let continues =
            self.typing.is_dragging && matches!(gesture, Gesture::Drag | Gesture::Release);
        self.typing.is_dragging &= gesture != Gesture::Release;
        if self.dialog.is_some()
            || area.is_empty()
            || !continues && self.board.covers(mouse) && !self.skin.uses_mouse
        {
            return None;
        }
        if !continues
            && (self.board.point(mouse, shown!(self))
                || !area.contains((mouse.column, mouse.row).into()))
        {
            if let (Gesture::Wheel(rows), Some(ask), false) =
                (gesture, &mut self.ask, self.board.covers(mouse))
            {
                ask.scroll = ask.scroll.saturating_add_signed(rows.into());
            }
            return None;
        }
        if gesture == Gesture::Press {
            self.typing.is_dragging = true;
            self.board.leave();
            self.focus = if self.focus == Focus::Ask {
                Focus::Agent
            } else {
                self.focus
            };
        }
        let mut inside = mouse;
        inside.column = mouse.column.clamp(area.x, area.right() - 1) - area.x;
        inside.row = mouse.row.clamp(area.y, area.bottom() - 1) - area.y + self.rows_cut;
        let mut emulator = terminal.emulator();
        let mode = emulator.modes().term;
        match gesture {
            _ if mode.intersects(TermMode::MOUSE_MODE) && self.focus != Focus::Scrollback => {
                return Some(Input::Mouse(inside));
            }
            Gesture::Wheel(rows)
                if mode.contains(TermMode::ALT_SCREEN | TermMode::ALTERNATE_SCROLL) =>
            {
                let arrow = Input::Key(
                    Key::Other,
                    if rows < 0 { b"\x1b[A" } else { b"\x1b[B" }.into(),
                );
                return Some(Input::Key(
                    Key::Other,
                    arrow
                        .encode(emulator.modes())
                        .repeat(rows.unsigned_abs().into()),
                ));
            }
            Gesture::Wheel(rows) => emulator.scroll(rows.into()),
            Gesture::Press => emulator.drag((inside.column, inside.row), true),
            Gesture::Drag if continues => {
                emulator.drag((inside.column, inside.row), false);
            }
            Gesture::Release if continues => self.to_copy = emulator.take_selected(),
            _ => {}
        }
        None
    }
}
