//! The script of a simulation: the callers, the backend, and what goes wrong when.

use std::fs::File;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use tower_ballast::policy::{Problem, reading::parse_duration};

use crate::output::WrongCall;

const BUILT_IN: [(&str, &str); 12] = [
    ("blip", include_str!("scenarios/blip.toml")),
    ("outage", include_str!("scenarios/outage.toml")),
    ("flaky", include_str!("scenarios/flaky.toml")),
    ("slow", include_str!("scenarios/slow.toml")),
    ("throttled", include_str!("scenarios/throttled.toml")),
    ("overload", include_str!("scenarios/overload.toml")),
    ("saturated", include_str!("scenarios/saturated.toml")),
    ("rate-limited", include_str!("scenarios/rate-limited.toml")),
    ("replica-dead", include_str!("scenarios/replica-dead.toml")),
    (
        "replica-failing",
        include_str!("scenarios/replica-failing.toml"),
    ),
    ("replica-slow", include_str!("scenarios/replica-slow.toml")),
    ("tail", include_str!("scenarios/tail.toml")),
];

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_CALLS: f64 = 2e6;
const MAX_FAULTS: usize = 1_000;
const MAX_TIME: Duration = Duration::from_secs(86_400);

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Scenario {
    #[serde(skip)]
    pub(crate) name: String,
    pub(crate) description: String,
    /// Calls a second, on average.
    pub(crate) rate: f64,
    #[serde(deserialize_with = "optional_time")]
    duration: Option<Duration>,
    /// Whether the calls are safe to repeat.
    pub(crate) safe: bool,
    /// The policy's operation that the calls belong to.
    pub(crate) operation: String,
    pub(crate) backend: Capacity,
    pub(crate) faults: Vec<Fault>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Capacity {
    #[serde(deserialize_with = "time")]
    pub(crate) latency: Duration,
    /// Requests worked on at once. Unlimited if unset.
    pub(crate) workers: Option<usize>,
    /// Requests that may wait for a worker.
    pub(crate) queue: usize,
    /// Each has these workers and this queue. Faults strike the first.
    pub(crate) replicas: usize,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Fault {
    #[serde(deserialize_with = "time")]
    pub(crate) from: Duration,
    #[serde(deserialize_with = "time")]
    pub(crate) until: Duration,
    #[serde(default)]
    pub(crate) error_rate: f64,
    pub(crate) code: Option<String>,
    #[serde(default, deserialize_with = "optional_time")]
    pub(crate) latency: Option<Duration>,
    /// The share of requests that take `latency`. All, if unset.
    pub(crate) slow_share: Option<f64>,
    /// The backend's workers that are left.
    pub(crate) workers: Option<usize>,
    pub(crate) rate_limit: Option<f64>,
    #[serde(default, deserialize_with = "optional_time")]
    pub(crate) retry_after: Option<Duration>,
}

impl Default for Scenario {
    fn default() -> Self {
        Scenario {
            name: String::new(),
            description: String::new(),
            rate: 20.0,
            duration: None,
            safe: true,
            operation: String::new(),
            backend: Capacity::default(),
            faults: Vec::new(),
        }
    }
}

impl Default for Capacity {
    fn default() -> Self {
        Capacity {
            latency: Duration::from_millis(50),
            workers: None,
            queue: 1_000,
            replicas: 1,
        }
    }
}

impl Scenario {
    /// A built-in scenario, or else the file of that name.
    pub(crate) fn find(name: &str) -> anyhow::Result<Self> {
        if let Some((name, text)) = BUILT_IN
            .iter()
            .find(|(known, _)| known.eq_ignore_ascii_case(name))
        {
            return Self::parse(name, text);
        }
        if !Path::new(name).exists() {
            let known = BUILT_IN.map(|(name, _)| name).join(", ");
            return Err(
                WrongCall(format!("`{name}` is neither a file nor one of: {known}")).into(),
            );
        }
        Self::read(Path::new(name)).context(name.to_owned())
    }

    /// For `ballast check`.
    pub(crate) fn check(path: &Path) -> Vec<Problem> {
        let error = Self::read(path).err();
        error
            .map(|error| Problem::error(format!("{error:#}").trim_end()).in_file(path, None))
            .into_iter()
            .collect()
    }

    fn read(path: &Path) -> anyhow::Result<Self> {
        let mut text = String::new();
        File::open(path)?
            .take(MAX_FILE_BYTES + 1)
            .read_to_string(&mut text)?;
        ensure!(
            text.len() as u64 <= MAX_FILE_BYTES,
            "is larger than 1 MiB, the limit for a scenario"
        );
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        Self::parse(name.trim_end_matches(".scenario"), &text)
    }

    fn parse(name: &str, text: &str) -> anyhow::Result<Self> {
        let scenario = Scenario {
            name: name.to_owned(),
            ..toml::from_str(text)?
        };
        within("rate", scenario.rate, 0.01..=100_000.0)?;
        within(
            "backend.workers",
            scenario.backend.workers.unwrap_or(1) as f64,
            1.0..=1e6,
        )?;
        within(
            "backend.replicas",
            scenario.backend.replicas as f64,
            1.0..=100.0,
        )?;
        within("backend.queue", scenario.backend.queue as f64, 0.0..=1e6)?;
        ensure!(
            !scenario.backend.latency.is_zero(),
            "`backend.latency` must be above zero"
        );
        ensure!(
            (1..=MAX_FAULTS).contains(&scenario.faults.len()),
            "needs 1 to {MAX_FAULTS} [[faults]]"
        );
        let mut previous_end = Duration::ZERO;
        for (index, fault) in scenario.faults.iter().enumerate() {
            fault
                .validate(previous_end, &scenario.backend)
                .with_context(|| format!("fault {}", index + 1))?;
            previous_end = fault.until;
        }
        ensure!(
            scenario.duration.is_none_or(|end| end >= previous_end),
            "`duration` ends before the last fault"
        );
        scenario.seconds(Duration::ZERO)?;
        Ok(scenario)
    }

    /// The length of the run. Unless it is given, a breaker with this `recovery` has time to close.
    pub(crate) fn seconds(&self, recovery: Duration) -> anyhow::Result<usize> {
        let aftermath = recovery.min(Duration::from_secs(3_600)) + Duration::from_secs(120);
        let seconds = self
            .duration
            .unwrap_or(self.faults_end() + aftermath)
            .as_secs_f64()
            .ceil();
        let calls = seconds * self.rate;
        ensure!(
            calls <= MAX_CALLS,
            "makes {calls:.0} calls, over the limit of {MAX_CALLS}: lower `rate` or `duration`"
        );
        Ok(seconds as usize)
    }

    pub(crate) fn faults_end(&self) -> Duration {
        self.faults
            .last()
            .map(|fault| fault.until)
            .unwrap_or_default()
    }

    pub(crate) fn fault_at(&self, time: Duration) -> Option<&Fault> {
        let next = self.faults.partition_point(|fault| fault.until <= time);
        self.faults.get(next).filter(|fault| fault.from <= time)
    }

    /// The requests a second that the healthy backend can serve, if that is limited.
    pub(crate) fn capacity(&self) -> Option<f64> {
        self.backend.workers.map(|workers| {
            (workers * self.backend.replicas) as f64 / self.backend.latency.as_secs_f64()
        })
    }
}

impl Fault {
    fn validate(&self, previous_end: Duration, backend: &Capacity) -> anyhow::Result<()> {
        ensure!(self.from < self.until, "`until` must be later than `from`");
        ensure!(
            self.from >= previous_end,
            "begins before the fault above it ends"
        );
        if let Some(share) = self.slow_share {
            self.latency.context("`slow_share` needs `latency`")?;
            within("slow_share", share, 0.0..=1.0)?;
        }
        within("error_rate", self.error_rate, 0.0..=1.0)?;
        within(
            "rate_limit",
            self.rate_limit.unwrap_or(0.0),
            0.0..=u32::MAX.into(),
        )?;
        if let Some(left) = self.workers {
            let all = backend
                .workers
                .context("`workers` needs `backend.workers`")?;
            within("workers", left as f64, 1.0..=all as f64)?;
        }
        ensure!(
            self.error_rate > 0.0
                || self.latency.is_some()
                || self.workers.is_some()
                || self.rate_limit.is_some(),
            "does nothing: set `error_rate`, `latency`, `workers` or `rate_limit`"
        );
        Ok(())
    }
}

fn within(key: &str, value: f64, range: RangeInclusive<f64>) -> anyhow::Result<()> {
    let refusal = || {
        anyhow!(
            "`{key}` is {value}; allowed: {} to {}",
            range.start(),
            range.end()
        )
    };
    range.contains(&value).then_some(()).ok_or_else(refusal)
}

fn time<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let text = match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => text,
        other => other.to_string(),
    };
    match parse_duration(&text) {
        Ok(time) if time <= MAX_TIME => Ok(time),
        Ok(_) => Err(D::Error::custom("is longer than a day")),
        Err(error) => Err(D::Error::custom(error.problems()[0].message())),
    }
}

fn optional_time<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    time(deserializer).map(Some)
}
