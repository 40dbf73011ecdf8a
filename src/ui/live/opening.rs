//! Sets up the live screen on a terminal, and keeps what it showed for the next one.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use ratatui::layout::Rect;

use super::earlier::EarlierSessions;
use super::images::Images;
use super::layout::Areas;
use super::requests::Requests;
use super::turn_card::TurnCard;
use super::{Exit, Focus, Live, Typing};
use crate::error::Result;
use crate::policy::{Arrangement, Policy};
use crate::protocol::{Connection, Status, Tty, Variables};
use crate::review::Review;
use crate::sync::{Waker, lock};
use crate::terminal::{Outer, Size};
use crate::timeline::Store;
use crate::ui::UiConfig;
use crate::ui::dialog::Query;
use crate::ui::panes::Panes;
use crate::ui::screen::Screen;

/// What the agent's terminal is made for until one is attached.
const UNSEEN: Rect = Rect::new(0, 0, 120, 35);

/// What a screen showed when it closed.
struct Parked {
    review: Review,
    last_seq: u64,
    panes: Panes,
    arrangement: Arrangement,
    turn_card: TurnCard,
}

/// The screens of one session.
pub struct Screens {
    policy: Arc<Policy>,
    parked: Mutex<Option<Parked>>,
    first_notice: Mutex<Option<String>>,
}

pub struct LiveScreen {
    screens: Arc<Screens>,
    config: Arc<UiConfig>,
    screen: Screen,
}

impl Screens {
    /// Fails on a mistake in the user's keys or theme.
    pub fn new(policy: Arc<Policy>, first_notice: Option<String>) -> Result<Arc<Self>> {
        UiConfig::new(&policy.ui, &policy.places, &Variables::own())?;
        Ok(Arc::new(Self {
            policy,
            parked: Mutex::default(),
            first_notice: first_notice.into(),
        }))
    }

    pub fn open(self: &Arc<Self>, tty: Tty) -> Result<LiveScreen> {
        let policy = &self.policy;
        let (config, screen) =
            UiConfig::new(&policy.ui, &policy.places, &tty.variables)?.open_screen(tty)?;
        Ok(LiveScreen {
            screens: self.clone(),
            config,
            screen,
        })
    }

    /// What the agent's PTY should be like at the start.
    pub fn agents_terminal(&self, first: Option<&LiveScreen>) -> (Size, Outer) {
        let (area, outer) = match first {
            Some(LiveScreen { screen, .. }) => (screen.area(), screen.outer.clone()),
            None => (UNSEEN, Outer::default()),
        };
        let arrangement = self.policy.ui.panes.unwrap_or_default();
        (Areas::new(area, arrangement).agent_size(), outer)
    }
}

impl LiveScreen {
    fn unpark(&self, store: &Arc<Store>, wake: &Waker) -> Parked {
        let (store, config, wake) = (store.clone(), self.config.clone(), wake.clone());
        if let Some(mut parked) = lock(&self.screens.parked).take() {
            parked.panes.move_to(store, config, wake);
            return parked;
        }
        let policy = &self.screens.policy;
        let mut panes = Panes::new(store, config, wake);
        panes.welcome = policy.overview().into();
        Parked {
            review: Review::default(),
            last_seq: 0,
            panes,
            arrangement: policy.ui.panes.unwrap_or_default(),
            turn_card: TurnCard::default(),
        }
    }

    /// Shows the session until it ends, or the terminal leaves it.
    pub fn show(mut self, session: &mut dyn Connection) -> Result<Exit> {
        let (store, wake) = (session.store(), session.waker());
        let parked = self.unpark(&store, &wake);
        let policy = self.screens.policy.clone();
        let notice = lock(&self.screens.first_notice).take();
        let variables = &self.screen.variables;
        let own = Variables::own();
        let is_on_own_desktop = ["DISPLAY", "WAYLAND_DISPLAY"]
            .iter()
            .all(|name| variables.get(name) == own.get(name));
        let mut live = Live {
            earlier: EarlierSessions::new(store.clone(), wake),
            turn_card: parked.turn_card,
            link: session.link(parked.last_seq),
            store,
            status: Status::default(),
            requests: Requests::default(),
            images: Images::new(policy.clone(), session.temp()),
            panes: parked.panes,
            config: self.config,
            review: parked.review,
            last_seq: parked.last_seq,
            arrangement: parked.arrangement,
            policy,
            is_on_own_desktop,
            ssh_agent: variables.get("SSH_AUTH_SOCK").map(PathBuf::from),
            ask: None,
            focus: Focus::Agent,
            dialog: None,
            search: Query::default(),
            after_prefix: None,
            notice: notice.map(|text| (text, Instant::now())),
            area: self.screen.area(),
            agent_area: Rect::ZERO,
            rows_cut: 0,
            echo_base: None,
            typing: Typing::default(),
            to_copy: None,
            wish: None,
        };
        let exit = live.run(session, &mut self.screen)?;
        *lock(&self.screens.parked) = Some(Parked {
            review: live.review,
            last_seq: live.last_seq,
            panes: live.panes,
            arrangement: live.arrangement,
            turn_card: live.turn_card,
        });
        Ok(exit)
    }
}
