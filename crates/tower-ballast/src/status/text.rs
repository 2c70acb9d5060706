//! A snapshot in words, for a terminal. The page shows the same cells.

use std::cmp::Reverse;
use std::fmt;
use std::time::Duration;

use super::{EndpointStatus, Figures, History, Limit, ServiceStatus, Snapshot};

pub(super) const HEADS: [&str; 8] = [
    "", "TOTAL", "FAILED", "RETRIES", "P50", "P99", "WAITING", "CODES",
];
/// The JSON has all that are kept.
const MAX_ENDPOINTS: usize = 20;
const MAX_LIMITS: usize = 20;
const MAX_CODES: usize = 4;
/// In calls a second. A smaller load triples by chance.
const LEAST_SURGE: f64 = 5.0;

/// One line of a service's table.
pub(super) struct Line<'a> {
    pub(super) cells: [String; HEADS.len()],
    #[cfg_attr(not(feature = "axum-08"), allow(dead_code))]
    pub(super) figures: &'a Figures,
}

impl Snapshot {
    pub(super) fn verdict(&self) -> String {
        match self.troubles.len() {
            0 => "Nothing is wrong".into(),
            1 => "1 thing is wrong".into(),
            count => format!("{count} things are wrong"),
        }
    }
}

impl ServiceStatus {
    pub(super) fn title(&self) -> String {
        let side = if self.side == "server" {
            " (server)"
        } else {
            ""
        };
        format!("{}{side}, in the last minute", self.service)
    }

    /// The calls, and then the attempts at each endpoint, worst first.
    pub(super) fn lines(&self) -> Vec<Line<'_>> {
        let mut endpoints = Vec::from_iter(&self.endpoints);
        endpoints.sort_by_key(|it| Reverse((it.breaker.is_some(), it.attempts.failed)));
        let endpoints = endpoints.into_iter().take(MAX_ENDPOINTS);
        let attempts = endpoints.map(|it| Line::new(it.label(), &it.attempts));
        std::iter::once(Line::new("calls".into(), &self.calls))
            .chain(attempts)
            .collect()
    }

    /// What goes under the table.
    pub(super) fn notes(&self) -> Vec<String> {
        let limits = self
            .limits
            .iter()
            .take(MAX_LIMITS)
            .map(|limit| match &*limit.endpoint {
                "" => format!("In force: {limit}"),
                endpoint => format!("In force at {endpoint}: {limit}"),
            });
        let (served, total) = (self.calls.fallbacks, self.calls.total());
        let fallbacks = (served > 0).then(|| format!("Fallbacks served {served} of {total} calls"));
        let hidden = [
            (
                self.endpoints.len().saturating_sub(MAX_ENDPOINTS),
                "endpoints",
            ),
            (self.limits.len().saturating_sub(MAX_LIMITS), "limits"),
        ];
        let hidden = hidden.into_iter().filter(|(count, _)| *count > 0);
        let hidden = hidden.map(|(count, what)| format!("The JSON has {count} more {what}"));
        let surge = self.calls.history.surge();
        surge
            .into_iter()
            .chain(limits)
            .chain(fallbacks)
            .chain(hidden)
            .collect()
    }
}

impl History {
    /// Says so if the load has tripled, which tells an overloaded backend from one that is merely slow.
    fn surge(&self) -> Option<String> {
        let steps = self.answered.iter().zip(&self.failed);
        let steps = steps.map(|(answered, failed)| f64::from(*answered) + f64::from(*failed));
        let per_second = steps.map(|calls| calls * 1000.0 / self.step_ms as f64);
        // The first step that has calls, and the last, are not whole.
        let mut rates = Vec::from_iter(per_second.skip_while(|rate| *rate == 0.0).skip(1));
        rates.pop();
        let latest = *rates.last()?;
        rates.retain(|rate| *rate > 0.0);
        rates.sort_by(f64::total_cmp);
        let usual = *rates.get(rates.len() / 4)?;
        (latest >= LEAST_SURGE.max(usual * 3.0)).then(|| {
            let (usual, latest) = (number(usual), number(latest));
            format!("The load has risen from {usual} to {latest} calls a second")
        })
    }
}

impl EndpointStatus {
    fn label(&self) -> String {
        let mut label = match &*self.endpoint {
            "" => "attempts".to_owned(),
            endpoint => format!("attempts at {endpoint}"),
        };
        label.extend(self.fallback.map(|group| format!(" (fallback {group})")));
        label.extend(
            self.breaker
                .iter()
                .map(|state| format!(" (breaker {state})")),
        );
        label
    }
}

impl<'a> Line<'a> {
    fn new(label: String, figures: &'a Figures) -> Self {
        let failed = match figures.failed {
            0 => "0".to_owned(),
            failed => format!("{failed} ({})", percent(failed, figures.total())),
        };
        let waiting = figures
            .waiting
            .iter()
            .map(|(cause, count)| format!("{count} for {cause}"));
        let mut codes = Vec::from_iter(&figures.codes);
        codes.sort_by_key(|(_, count)| Reverse(**count));
        let more = (codes.len() > MAX_CODES).then(|| "...".to_owned());
        let codes = codes
            .iter()
            .take(MAX_CODES)
            .map(|(code, count)| format!("{count} {code}"));
        let cells = [
            label,
            figures.total().to_string(),
            failed,
            figures.retries.to_string(),
            figures.p50_ms.map(latency).unwrap_or_default(),
            figures.p99_ms.map(latency).unwrap_or_default(),
            Vec::from_iter(waiting).join(", "),
            Vec::from_iter(codes.chain(more)).join(", "),
        ];
        let cells = cells.map(|cell| if cell.is_empty() { "-".into() } else { cell });
        Self { cells, figures }
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}.", self.verdict())?;
        for trouble in &self.troubles {
            writeln!(
                f,
                "  {}: {}.",
                printable(&trouble.service),
                printable(&trouble.sentence)
            )?;
        }
        self.services
            .iter()
            .try_for_each(|service| write!(f, "\n{service}"))
    }
}

impl fmt::Display for ServiceStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}:", printable(&self.title()))?;
        let mut table = vec![HEADS.map(String::from)];
        table.extend(
            self.lines()
                .iter()
                .map(|line| line.cells.each_ref().map(|cell| printable(cell))),
        );
        let mut lines = vec![String::new(); table.len()];
        for column in 0..HEADS.len() {
            let width = table
                .iter()
                .map(|row| row[column].chars().count())
                .fold(0, usize::max);
            for (line, row) in lines.iter_mut().zip(&table) {
                *line += &format!("  {:width$}", row[column]);
            }
        }
        lines.extend(
            self.notes()
                .iter()
                .map(|note| format!("  {}.", printable(note))),
        );
        lines
            .iter()
            .try_for_each(|line| writeln!(f, "{}", line.trim_end()))
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = number(self.value);
        match &*self.cause {
            "concurrency" => write!(f, "a limit of {value} at once"),
            "rate" => write!(f, "a limit of {value} attempts a second"),
            "tokens" => write!(f, "a limit of {value} tokens a second"),
            _ => write!(
                f,
                "a quota with {value} {} left",
                self.unit.as_deref().unwrap_or("units")
            ),
        }?;
        if !self.operation.is_empty() {
            write!(f, " for {}", self.operation)?;
        }
        f.write_str(match (&*self.source, &*self.cause) {
            ("learned", "concurrency") => ", learned because it is overloaded",
            ("learned", _) => ", learned from its throttling",
            ("shared", _) => ", this process's share of the policy's",
            ("reported", _) => ", as its replies say",
            _ => ", set by the policy",
        })?;
        match self.resets_in_ms.map(Duration::from_millis) {
            Some(time) => write!(f, ", whole again in {}", age(time)),
            None => Ok(()),
        }
    }
}

/// Names come from requests, and must not drive the terminal.
fn printable(text: &str) -> String {
    let escaped = text.chars().map(|it| match it.is_control() {
        true => it.escape_debug().to_string(),
        false => it.to_string(),
    });
    escaped.collect()
}

pub(crate) fn age(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds => format!("{} h", seconds / 3600),
    }
}

/// Only nothing is 0%, and only everything is 100%.
pub(super) fn percent(part: u64, whole: u64) -> String {
    match (part as f64 * 100.0 / whole as f64).round() {
        share if share < 1.0 && part > 0 => "under 1%".into(),
        share if part < whole => format!("{}%", share.min(99.0)),
        _ => "100%".into(),
    }
}

pub(super) fn latency(millis: f64) -> String {
    match millis {
        ..1000.0 => format!("{} ms", number(millis)),
        _ => format!("{} s", number(millis / 1000.0)),
    }
}

/// With at least two significant digits, and no zeros after the point.
pub(super) fn number(value: f64) -> String {
    let scale = 10_f64.powf((1.0 - value.log10().floor()).clamp(0.0, 6.0));
    ((value * scale).round() / scale).to_string()
}
