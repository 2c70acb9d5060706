//! The strategies side by side.

use std::fmt;

use serde::Serialize;

use super::scenario::Scenario;
use super::tally::Outcome;

#[derive(Debug, Serialize)]
pub(crate) struct Report {
    pub(super) service: String,
    #[serde(serialize_with = "by_name")]
    pub(super) scenario: Scenario,
    pub(super) seed: u64,
    pub(super) seconds: usize,
    /// The sections of the policy that were not simulated.
    pub(super) left_out: Vec<&'static str>,
    pub(super) results: Vec<Outcome>,
}

fn by_name<S: serde::Serializer>(scenario: &Scenario, serializer: S) -> Result<S::Ok, S::Error> {
    scenario.name.serialize(serializer)
}

impl Report {
    pub(super) fn title(&self) -> String {
        match self.scenario.description.as_str() {
            "" => self.scenario.name.clone(),
            description => format!("{}: {description}", self.scenario.name),
        }
    }

    pub(super) fn conditions(&self) -> String {
        let Report {
            service,
            scenario,
            seed,
            seconds,
            ..
        } = self;
        format!(
            "simulated: policy {service}, {} calls a second for {seconds} s, seed {seed}",
            scenario.rate
        )
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n{}", self.title(), self.conditions())?;
        if !self.left_out.is_empty() {
            writeln!(f, "left out of the policy: {}", self.left_out.join(", "))?;
        }
        writeln!(f)?;
        let mut row = |label: &str, cell: &dyn Fn(&Outcome) -> String| {
            write!(f, "{label:<26}")?;
            self.results
                .iter()
                .try_for_each(|outcome| write!(f, "{:>16}", cell(outcome)))?;
            writeln!(f)
        };
        row("", &|o| o.strategy.to_owned())?;
        row("calls that succeeded", &|o| percent(o.all.success_rate))?;
        row("succeeded within 5 s", &|o| {
            percent(o.all.success_within_5s_rate)
        })?;
        row("requests for each call", &|o| format!("{:.2}", o.load))?;
        row("peak requests a second", &|o| {
            o.peak_requests_per_second.to_string()
        })?;
        row("calls run more than once", &|o| o.all.repeated.to_string())?;
        row("time to succeed, p50", &|o| {
            time(o.all.success_latency_ms.map(|ms| ms.p50), "-")
        })?;
        row("time to succeed, p90", &|o| {
            time(o.all.success_latency_ms.map(|ms| ms.p90), "-")
        })?;
        row("time to succeed, p95", &|o| {
            time(o.all.success_latency_ms.map(|ms| ms.p95), "-")
        })?;
        row("time to succeed, p99", &|o| {
            time(o.all.success_latency_ms.map(|ms| ms.p99), "-")
        })?;
        row("time to fail, p50", &|o| {
            time(o.all.failure_latency_ms.map(|ms| ms.p50), "-")
        })?;
        row("time to recover", &|o| {
            time(o.recovery_ms, "not in the run")
        })?;

        let kinds = &self.scenario.kinds;
        for (index, kind) in kinds.iter().enumerate().filter(|_| kinds.len() > 1) {
            row(&format!("{}:", kind.name.escape_debug()), &|_| {
                String::new()
            })?;
            row("  calls that succeeded", &|o| {
                percent(o.kinds[index].figures.success_rate)
            })?;
            row("  succeeded within 5 s", &|o| {
                percent(o.kinds[index].figures.success_within_5s_rate)
            })?;
            row("  time to succeed, p50", &|o| {
                time(
                    o.kinds[index].figures.success_latency_ms.map(|ms| ms.p50),
                    "-",
                )
            })?;
        }
        Ok(())
    }
}

/// Rounded down, so that only a perfect run shows 100%.
pub(super) fn percent(share: f64) -> String {
    format!("{:.1}%", (share * 1_000.0).floor() / 10.0)
}

fn time(millis: Option<u64>, otherwise: &str) -> String {
    match millis {
        None => otherwise.to_owned(),
        Some(millis @ 1..1_000) => format!("{millis} ms"),
        Some(millis) => format!("{} s", (millis as f64 / 100.0).round() / 10.0),
    }
}
