//! Where things go on the live screen. Nothing that the agent does changes its size.

use ratatui::layout::{Constraint, Layout, Rect};

use crate::policy::Arrangement;
use crate::terminal::Size;

/// From this width on there is room for the panes beside an agent of 80 columns.
const WIDE: u16 = 120;

pub struct Areas {
    /// The one in force, for which there is room.
    pub arrangement: Arrangement,
    pub agent: Rect,
    /// When they are hidden, one row that sums up the latest call.
    pub panes: Rect,
    /// Everything above the status line.
    pub body: Rect,
    pub status: Rect,
}

impl Areas {
    pub fn new(screen: Rect, wanted: Arrangement) -> Self {
        let last_row = Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]);
        let [body, status] = last_row.areas(screen);
        let (arrangement, layout) = match wanted {
            Arrangement::Beside if screen.width >= WIDE => {
                let side = (screen.width - 80).min(screen.width / 5 * 2);
                (
                    wanted,
                    Layout::horizontal([Constraint::Fill(1), Constraint::Length(side)]),
                )
            }
            Arrangement::Below if screen.height >= 16 => (
                wanted,
                Layout::vertical([Constraint::Fill(3), Constraint::Fill(2)]),
            ),
            _ => (Arrangement::Hidden, last_row),
        };
        let [agent, panes] = layout.areas(body);
        Self {
            arrangement,
            agent,
            panes,
            body,
            status,
        }
    }

    pub fn agent_size(&self) -> Size {
        Size::new(self.agent.width, self.agent.height)
    }
}
