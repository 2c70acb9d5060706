//! The script of a simulation: the callers, the backend, and what goes wrong when.

use std::collections::HashMap;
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

const BUILT_IN: [(&str, &str); 14] = [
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
    ("noisy-tenant", include_str!("scenarios/noisy-tenant.toml")),
    (
        "failing-route",
        include_str!("scenarios/failing-route.toml"),
    ),
];

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_CALLS: f64 = 2e6;
const MAX_FAULTS: usize = 1_000;
const MAX_KINDS: usize = 100;
const MAX_BURSTS: usize = 1_000;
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
    /// The calls that may be under way at once, as in a fixed pool of workers. Unlimited if unset.
    pub(crate) callers: Option<usize>,
    /// Client processes, each with breakers and limits of its own.
    pub(crate) processes: usize,
    /// One, with no name, unless the file lists some.
    pub(crate) kinds: Vec<Kind>,
    pub(crate) bursts: Vec<Burst>,
    pub(crate) backend: Capacity,
    /// What answers for the policy's `[[fallback]]` groups. No fault strikes it.
    pub(crate) fallback: Option<Capacity>,
    pub(crate) faults: Vec<Fault>,
}

/// A kind of call. What it leaves unset is as the scenario and its backend say.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Kind {
    pub(crate) name: String,
    /// Its part of `rate`, against the other kinds' weights. 1 if unset.
    weight: Option<f64>,
    pub(crate) safe: Option<bool>,
    pub(crate) operation: Option<String>,
    #[serde(default, deserialize_with = "optional_time")]
    pub(crate) latency: Option<Duration>,
    /// How long a reply goes on after its head.
    #[serde(default, deserialize_with = "time")]
    pub(crate) stream: Duration,
}

/// Calls that come all at once, beside those of `rate`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Burst {
    #[serde(deserialize_with = "time")]
    pub(crate) at: Duration,
    pub(crate) calls: u32,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Capacity {
    #[serde(deserialize_with = "time")]
    pub(crate) latency: Duration,
    /// The share of healthy replies that take `slow_latency` instead.
    pub(crate) slow_share: f64,
    #[serde(deserialize_with = "optional_time")]
    pub(crate) slow_latency: Option<Duration>,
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
    /// The one kind of call that it strikes. All, if unset.
    pub(crate) kind: Option<String>,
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
            callers: None,
            processes: 1,
            kinds: vec![Kind::default()],
            bursts: Vec::new(),
            backend: Capacity::default(),
            fallback: None,
            faults: Vec::new(),
        }
    }
}

impl Default for Capacity {
    fn default() -> Self {
        Capacity {
            latency: Duration::from_millis(50),
            slow_share: 0.0,
            slow_latency: None,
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
        within("callers", scenario.callers.unwrap_or(1) as f64, 1.0..=1e6)?;
        within("processes", scenario.processes as f64, 1.0..=100.0)?;
        scenario.backend.validate("backend")?;
        if let Some(fallback) = &scenario.fallback {
            fallback.validate("fallback")?;
            within("fallback.replicas", fallback.replicas as f64, 1.0..=1.0)?;
        }
        ensure!(
            scenario.bursts.len() <= MAX_BURSTS && scenario.bursts.is_sorted_by_key(|it| it.at),
            "may have up to {MAX_BURSTS} [[bursts]], in order of time"
        );
        scenario.validate_kinds_and_faults()?;
        scenario.seconds(Duration::ZERO)?;
        Ok(scenario)
    }

    fn validate_kinds_and_faults(&self) -> anyhow::Result<()> {
        ensure!(
            (1..=MAX_KINDS).contains(&self.kinds.len()),
            "may have 1 to {MAX_KINDS} [[kinds]]"
        );
        // Where the last fault ended, for each kind and for those that strike all.
        let mut ends = HashMap::from([(None, Duration::ZERO)]);
        for kind in &self.kinds {
            within("kinds.weight", kind.weight(), 1e-6..=1e6)?;
            let is_new = ends.insert(Some(&*kind.name), Duration::ZERO).is_none();
            ensure!(is_new, "has two [[kinds]] named `{}`", kind.name);
        }
        ensure!(
            (1..=MAX_FAULTS).contains(&self.faults.len()),
            "needs 1 to {MAX_FAULTS} [[faults]]"
        );
        for (index, fault) in self.faults.iter().enumerate() {
            ends.get_mut(&fault.kind.as_deref())
                .context("`kind` is not the name of one of the [[kinds]]")
                .and_then(|end| fault.validate(std::mem::replace(end, fault.until), &self.backend))
                .with_context(|| format!("fault {}", index + 1))?;
        }
        ensure!(
            self.duration.is_none_or(|end| end >= self.faults_end()),
            "`duration` ends before the last fault"
        );
        Ok(())
    }

    pub(crate) fn operation_of<'a>(&'a self, kind: &'a Kind) -> &'a str {
        kind.operation.as_deref().unwrap_or(&self.operation)
    }

    /// The length of the run. Unless it is given, a breaker with this `recovery` has time to close.
    pub(crate) fn seconds(&self, recovery: Duration) -> anyhow::Result<usize> {
        let aftermath = recovery.min(Duration::from_secs(3_600)) + Duration::from_secs(120);
        let seconds = self
            .duration
            .unwrap_or(self.faults_end() + aftermath)
            .as_secs_f64()
            .ceil();
        let in_bursts: f64 = self.bursts.iter().map(|it| f64::from(it.calls)).sum();
        let calls = seconds * self.rate + in_bursts;
        ensure!(
            calls <= MAX_CALLS,
            "makes {calls:.0} calls, over the limit of {MAX_CALLS}: lower `rate` or `duration`"
        );
        Ok(seconds as usize)
    }

    pub(crate) fn faults_end(&self) -> Duration {
        let ends = self.faults.iter().map(|fault| fault.until);
        ends.max().unwrap_or_default()
    }

    /// The requests a second that the healthy backend can serve, if that is limited.
    pub(crate) fn capacity(&self) -> Option<f64> {
        self.backend.workers.map(|workers| {
            (workers * self.backend.replicas) as f64 / self.backend.latency.as_secs_f64()
        })
    }
}

impl Kind {
    pub(crate) fn weight(&self) -> f64 {
        self.weight.unwrap_or(1.0)
    }
}

impl Capacity {
    fn validate(&self, table: &str) -> anyhow::Result<()> {
        let within = |key, value, range| within(&format!("{table}.{key}"), value, range);
        within("workers", self.workers.unwrap_or(1) as f64, 1.0..=1e6)?;
        within("replicas", self.replicas as f64, 1.0..=100.0)?;
        within("queue", self.queue as f64, 0.0..=1e6)?;
        within("slow_share", self.slow_share, 0.0..=1.0)?;
        ensure!(
            !self.latency.is_zero(),
            "`{table}.latency` must be above zero"
        );
        ensure!(
            self.slow_latency.is_some() == (self.slow_share > 0.0),
            "`{table}.slow_share` and `{table}.slow_latency` need each other"
        );
        Ok(())
    }
}

impl Fault {
    fn validate(&self, previous_end: Duration, backend: &Capacity) -> anyhow::Result<()> {
        ensure!(self.from < self.until, "`until` must be later than `from`");
        ensure!(
            self.from >= previous_end,
            "begins before the end of a fault above it for the same kind"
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
            ensure!(self.kind.is_none(), "`workers` are shared by every `kind`");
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
