//! Each effective setting, where it came from, and the worst that the settings allow.

use std::fmt;
use std::time::Duration;

use serde::{Serialize, Serializer};
use serde_json::json;

use super::key::Kind;
use super::matcher::Matcher;
use super::quantity::format_duration;
use super::resolve::{Operation, Policy};
use super::settings::{BudgetSettings, Settings};
use super::source::Source;
use super::values::{Entry, Value, Values};
use super::{breakers, table};

/// What a policy comes to. It prints as a table, and serializes with durations in milliseconds
/// and sizes in bytes.
#[derive(Clone, Debug, Serialize)]
pub struct Explanation {
    service: String,
    settings: Rows,
    worst_case: WorstCase,
    operations: Vec<OperationExplanation>,
}

#[derive(Clone, Debug, Serialize)]
struct OperationExplanation {
    name: String,
    #[serde(rename = "match")]
    matcher: Option<Matcher>,
    settings: Rows,
    worst_case: WorstCase,
}

impl Policy {
    /// Each effective setting with its source, and the worst case in time and load.
    pub fn explain(&self) -> Explanation {
        let explain = |operation: &Operation| OperationExplanation {
            name: operation.name.to_string(),
            matcher: operation.matcher.clone(),
            settings: Rows::of(&operation.values),
            worst_case: WorstCase::of(&operation.settings),
        };
        Explanation {
            service: self.name.clone(),
            settings: Rows::of(&self.values),
            worst_case: WorstCase::of(&self.base),
            operations: self.operations.iter().map(explain).collect(),
        }
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "service {}", self.service)?;
        write!(f, "{}\n{}", self.settings, self.worst_case)?;
        for operation in &self.operations {
            let applies = operation
                .matcher
                .as_ref()
                .map_or("named in code".to_owned(), Matcher::to_string);
            let mut changed = operation.settings.clone();
            changed.0.retain(|row| !self.settings.0.contains(row));
            write!(f, "\noperation {} ({applies})\n{changed}", operation.name)?;
            if operation.worst_case != self.worst_case {
                write!(f, "\n{}", operation.worst_case)?;
            }
        }
        Ok(())
    }
}

#[derive(Clone, Debug)]
struct Rows(Vec<(String, Entry)>);

impl Rows {
    fn of(values: &Values) -> Self {
        let built_in = |value| Entry {
            value,
            source: Source::BuiltIn,
        };
        let mut rows = Vec::new();
        for (path, key) in table::all() {
            let in_use = path
                .rsplit_once('.')
                .is_none_or(|(section, _)| values.entry(section).is_some());
            match (&key.kind, values.entry(&path)) {
                (Kind::OptionalSection(_), None) => {
                    rows.push((format!("{path}.enabled"), built_in(Value::Flag(false))));
                }
                (Kind::Breakers, _) => {}
                (kind, _) if kind.keys().is_some() || !in_use => {}
                (_, entry) => rows.push((path, entry.cloned().unwrap_or(built_in(Value::Off)))),
            }
        }
        // Named sections have keys that the table cannot list.
        for (path, entry) in values.iter() {
            if entry.value != Value::Section && !rows.iter().any(|(listed, _)| listed == path) {
                rows.push((path.to_owned(), entry.clone()));
            }
        }
        rows.retain(|(path, _)| !breakers::is_idle(values, path));
        Rows(rows)
    }
}

impl Serialize for Rows {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(path, entry)| {
            let (value, source) = (entry.value.to_json(), entry.source.to_string());
            (path, json!({ "value": value, "source": source }))
        }))
    }
}

impl fmt::Display for Rows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lengths = self.0.iter().map(|(path, _)| path.len());
        let width = lengths.fold(28, usize::max);
        for (path, Entry { value, source }) in &self.0 {
            writeln!(f, "  {path:<width$} {:<24} {source}", value.to_string())?;
        }
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq)]
struct WorstCase {
    attempts: u32,
    /// Every attempt times out and every sleep is its longest. `None` without timeouts.
    time: Option<Duration>,
    /// Waits that a server asks for can stretch a call to this.
    limit: Option<Duration>,
    streams: bool,
    /// `None` without retries, or without a budget.
    budget: Option<BudgetSettings>,
}

impl WorstCase {
    fn of(settings: &Settings) -> Self {
        let (retry, timeout) = (&settings.retry, &settings.timeout);
        let attempts = if retry.enabled { retry.max_attempts } else { 1 };
        let sleep = |n| {
            retry
                .base_delay
                .saturating_mul(2u32.saturating_pow(n))
                .min(retry.max_delay)
        };
        let time = timeout.attempt * attempts + (0..attempts - 1).map(sleep).sum::<Duration>();
        WorstCase {
            attempts,
            time: timeout.enabled.then(|| time.min(timeout.total)),
            limit: timeout.enabled.then_some(timeout.total),
            streams: timeout.enabled && timeout.idle.is_some(),
            budget: (attempts > 1 && retry.budget.enabled).then_some(retry.budget),
        }
    }

    /// Attempts for each call in a long outage, leaving out the budget's fixed allowance.
    fn sustained_load(&self) -> f64 {
        let load = 1.0
            + self
                .budget
                .as_ref()
                .map_or(f64::INFINITY, |budget| budget.ratio);
        (load.min(self.attempts.into()) * 1e6).round() / 1e6
    }
}

impl Serialize for WorstCase {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let millis = |time: Option<Duration>| time.map(|time| Value::Duration(time).to_json());
        let budget = self.budget.as_ref();
        json!({
            "attempts": self.attempts,
            "time_ms": millis(self.time),
            "limit_ms": millis(self.limit),
            "sustained_load": self.sustained_load(),
            "extra_retries_per_second": budget.map_or(0.0, |budget| budget.per_second),
            "burst_retries": budget.map_or(0, |budget| budget.burst),
        })
        .serialize(serializer)
    }
}

impl fmt::Display for WorstCase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("  worst-case time: ")?;
        match self.time.zip(self.limit) {
            Some((time, limit)) if time < limit => write!(
                f,
                "{} if every attempt times out; {} if the server asks for waits",
                format_duration(time),
                format_duration(limit)
            )?,
            Some((_, limit)) => f.write_str(&format_duration(limit))?,
            None => f.write_str("unlimited, because timeouts are off")?,
        }
        if self.streams {
            f.write_str("; then the body may stream for as long as it keeps moving")?;
        }
        f.write_str("\n  worst-case load: ")?;
        match &self.budget {
            Some(budget) => writeln!(
                f,
                "{} attempts for one call; in a long outage {} for each call, plus {} a second and {} at first, per node",
                self.attempts,
                self.sustained_load(),
                budget.per_second,
                budget.burst
            ),
            None if self.attempts > 1 => writeln!(
                f,
                "{} attempts for every call, because the budget is off",
                self.attempts
            ),
            None => writeln!(f, "one attempt for each call"),
        }
    }
}
