//! One session, as the dashboard lists it.

use std::path::PathBuf;

use ratatui::style::Style;
use ratatui::text::{Line, Span};
use unicode_width::UnicodeWidthStr;

use crate::event::text::{count, local_time, rounded};
use crate::protocol::{Activity, Overview};
use crate::timeline::SessionInfo;
use crate::ui::draw::{fit, fit_end, span};
use crate::ui::theme::{Role, Theme};

pub struct SessionRow {
    pub info: SessionInfo,
    /// For a fork, what it is a copy of.
    pub project: PathBuf,
    pub agent: String,
    /// None if it has ended, or does not answer.
    pub overview: Option<Overview>,
    pub prompt: Option<String>,
    pub files: Option<usize>,
    pub tokens: u64,
    pub fork: Option<ForkRow>,
}

pub struct ForkRow {
    pub name: String,
    pub is_merged: bool,
    /// A line for each other fork that has changed some of the same files.
    pub overlaps: Vec<String>,
}

const STATE_WIDTH: usize = 17;

fn padded(text: String, width: usize) -> String {
    let gap = width.saturating_sub(text.width()) + 1;
    text + &" ".repeat(gap)
}

impl SessionRow {
    pub fn is_asking(&self) -> bool {
        self.overview
            .as_ref()
            .is_some_and(|overview| !overview.asks.is_empty())
    }

    fn state(&self) -> (String, Option<Role>) {
        let activity = self.overview.as_ref().map(|overview| overview.activity);
        let (text, role) = match (activity, self.info.status) {
            (Some(Activity::Working), _) => ("● working", Some(Role::Focus)),
            (Some(Activity::Waiting), _) => ("? waiting for you", Some(Role::Ask)),
            (Some(Activity::Idle), _) => ("○ idle", None),
            (Some(Activity::Frozen), _) if self.is_asking() => {
                ("? frozen, asking", Some(Role::Ask))
            }
            (Some(Activity::Frozen), _) => ("‖ frozen", Some(Role::Ask)),
            (None, _) if self.info.running => ("· not answering", Some(Role::Quiet)),
            (None, _) if self.fork.as_ref().is_some_and(|fork| fork.is_merged) => {
                ("✓ done, merged", Some(Role::Quiet))
            }
            (None, Some(0)) => ("✓ done", Some(Role::Quiet)),
            (None, Some(status)) => return (format!("✗ done, exit {status}"), Some(Role::Quiet)),
            (None, None) => ("✗ cut off", Some(Role::Quiet)),
        };
        (text.into(), role)
    }

    pub fn place(&self) -> String {
        let project = self
            .project
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        match &self.fork {
            Some(fork) if fork.overlaps.is_empty() => format!("{project}:{}", fork.name),
            Some(fork) => format!("{project}:{} ⚠", fork.name),
            None => project.into(),
        }
    }

    fn doing(&self) -> &str {
        let overview = self.overview.as_ref();
        let asked = overview.and_then(|overview| Some(&overview.asks.first()?.summary));
        let doing = asked.or(overview.and_then(|overview| overview.call.as_ref()));
        doing.or(self.prompt.as_ref()).unwrap_or(&self.info.command)
    }

    /// What a search looks through.
    pub fn text(&self) -> String {
        format!(
            "{} {} {} {} {}",
            self.info.id,
            self.state().0,
            self.place(),
            self.info.command,
            self.doing()
        )
    }

    pub fn line(&self, width: usize, place_width: usize, theme: &Theme) -> Line<'static> {
        let quiet = theme.style(Role::Quiet);
        let (state, role) = self.state();
        let mut spans = vec![
            Span::styled(
                padded(format!(" {state}"), STATE_WIDTH + 1),
                role.map_or(Style::new(), |role| theme.style(role)),
            ),
            Span::styled(
                padded(fit_end(&self.place(), place_width), place_width),
                theme.style(Role::Key),
            ),
            Span::raw(padded(fit(&self.agent, 8), 8)),
        ];
        let ports = self
            .overview
            .iter()
            .flat_map(|overview| overview.ports.iter().take(2));
        let mut tail: Vec<_> = ports.map(|port| format!(":{}", port.outside)).collect();
        tail.extend(
            self.files
                .map(|files| format!("{:>8}", count(files, "file"))),
        );
        if self.tokens > 0 && width >= 100 {
            tail.push(format!("{} tokens", rounded(self.tokens)));
        }
        if width >= 100 {
            tail.push(format!(
                "{}  {}",
                local_time(self.info.started, "%m-%d %H:%M"),
                self.info.id
            ));
        }
        let tail = tail.join("  ");
        let room =
            width.saturating_sub(spans.iter().map(Span::width).sum::<usize>() + tail.width() + 1);
        spans.extend([
            Span::raw(padded(fit(self.doing(), room), room)),
            span(&tail, quiet),
        ]);
        Line::from(spans)
    }

    /// What the row has no room for.
    pub fn details(&self) -> Vec<String> {
        let mut lines = vec![format!(
            "{}  {}  in {}",
            self.info.id,
            self.info.command,
            self.project.display()
        )];
        lines.extend(self.prompt.iter().map(|prompt| format!("› {prompt}")));
        if self.tokens > 0 {
            lines.push(format!("used {} tokens", rounded(self.tokens)));
        }
        for port in self.overview.iter().flat_map(|overview| &overview.ports) {
            lines.push(format!(
                "port {} is at http://localhost:{}",
                port.inside, port.outside
            ));
        }
        lines.extend(
            self.fork
                .iter()
                .flat_map(|fork| &fork.overlaps)
                .map(|overlap| format!("⚠ {overlap}")),
        );
        lines
    }
}
