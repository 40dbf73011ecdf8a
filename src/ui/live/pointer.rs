//! The mouse. An agent that asks for it gets it in its own pane; otherwise it scrolls and selects there.

use alacritty_terminal::term::TermMode;

use super::{Focus, Live, panes_view};
use crate::terminal::input::{Gesture, Input, Mouse};
use crate::terminal::{Key, Terminal};
use crate::ui::panes::View;

impl Live {
    /// Returns what the agent should get for it.
    pub(super) fn handle_mouse(&mut self, mouse: Mouse, terminal: &Terminal) -> Option<Input> {
        let gesture = mouse.gesture();
        let area = self.agent_area;
        // A drag belongs to where it began.
        let continues_drag =
            self.typing.is_dragging && matches!(gesture, Gesture::Drag | Gesture::Release);
        if gesture == Gesture::Release {
            self.typing.is_dragging = false;
        }
        if self.dialog.is_some()
            || area.is_empty()
            || !continues_drag && self.panes.covers(mouse) && !self.config.uses_mouse
        {
            return None;
        }
        if !continues_drag
            && (self.panes.handle_mouse(mouse, panes_view!(self))
                || !area.contains((mouse.column, mouse.row).into()))
        {
            if let Gesture::Wheel(rows) = gesture
                && let Some(ask) = &mut self.ask
                && !self.panes.covers(mouse)
            {
                ask.scroll = ask.scroll.saturating_add_signed(rows.into());
            }
            return None;
        }
        if gesture == Gesture::Press {
            self.typing.is_dragging = true;
            self.panes.leave();
            if self.focus == Focus::Ask {
                self.focus = Focus::Agent;
            }
        }
        let mut inside = mouse;
        inside.column = mouse.column.clamp(area.x, area.right() - 1) - area.x;
        inside.row = mouse.row.clamp(area.y, area.bottom() - 1) - area.y + self.rows_cut;
        self.mouse_on_agent(inside, continues_drag, terminal)
    }

    /// The position of `inside` counts from the corner of the agent's own screen.
    fn mouse_on_agent(
        &mut self,
        inside: Mouse,
        continues_drag: bool,
        terminal: &Terminal,
    ) -> Option<Input> {
        let mut emulator = terminal.emulator();
        let mode = emulator.modes().term;
        if mode.intersects(TermMode::MOUSE_MODE) && self.focus != Focus::Scrollback {
            return Some(Input::Mouse(inside));
        }
        match inside.gesture() {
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
            Gesture::Drag if continues_drag => {
                emulator.drag((inside.column, inside.row), false);
            }
            Gesture::Release if continues_drag => self.to_copy = emulator.take_selected(),
            _ => {}
        }
        None
    }
}
