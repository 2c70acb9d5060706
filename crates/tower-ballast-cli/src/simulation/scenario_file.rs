//! Finds a scenario, and reads its file with the reader of policies.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use tower_ballast::policy::reading::{self, Field, Problems};
use tower_ballast::policy::{PolicyError, Problem};

use super::scenario::{Burst, Capacity, Fault, Kind, Scenario};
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

const MAX_FAULTS: usize = 1_000;
const MAX_KINDS: usize = 100;
const MAX_BURSTS: usize = 1_000;
const MAX_COUNT: usize = 1_000_000;
const MAX_TIME: Duration = Duration::from_secs(86_400);

/// A built-in scenario, or else the file of that name.
pub(crate) fn find(name: &str) -> anyhow::Result<Scenario> {
    let mut built_in = BUILT_IN.iter();
    if let Some((name, text)) = built_in.find(|(known, _)| known.eq_ignore_ascii_case(name)) {
        return Ok(parse(Path::new(name), text, Problems::default())?);
    }
    if !Path::new(name).exists() {
        let known = BUILT_IN.map(|(name, _)| name).join(", ");
        return Err(WrongCall(format!("`{name}` is neither a file nor one of: {known}")).into());
    }
    Ok(load(Path::new(name))?)
}

/// For `ballast check`.
pub(crate) fn check(path: &Path) -> Vec<Problem> {
    load(path).map_or_else(|error| error.problems().to_vec(), |_| Vec::new())
}

fn load(path: &Path) -> Result<Scenario, PolicyError> {
    let mut problems = Problems::default();
    match reading::read(path, &mut problems) {
        Some(text) => parse(path, &text, problems),
        None => Err(problems
            .finish()
            .expect_err("the file's problem is an error")),
    }
}

fn parse(path: &Path, text: &str, mut problems: Problems) -> Result<Scenario, PolicyError> {
    let name = path.file_stem().unwrap_or_default().to_string_lossy();
    let name = name.trim_end_matches(".scenario");
    let scenario = reading::read_toml(path, text, &mut problems, |top| scenario(name, top));
    problems.finish().map(|_| scenario)
}

/// A bad value is reported and its default taken, so the result is sound only if nothing was reported.
fn scenario(name: &str, top: &Field<'_>) -> Scenario {
    top.only(&[
        "description",
        "rate",
        "duration",
        "safe",
        "operation",
        "callers",
        "processes",
        "kinds",
        "bursts",
        "backend",
        "fallback",
        "faults",
    ]);
    let backend = top
        .get("backend")
        .map_or_else(Capacity::default, |it| capacity(&it, 100));
    let kinds = kinds(top);
    let scenario = Scenario {
        name: name.to_owned(),
        description: text(top, "description").unwrap_or_default(),
        rate: number(top, "rate", 0.01, 100_000.0).unwrap_or(20.0),
        duration: time(top, "duration"),
        safe: flag(top, "safe").unwrap_or(true),
        operation: text(top, "operation").unwrap_or_default(),
        callers: count(top, "callers", 1, MAX_COUNT),
        processes: count(top, "processes", 1, 100).unwrap_or(1),
        bursts: bursts(top),
        fallback: top.get("fallback").map(|it| capacity(&it, 1)),
        faults: faults(top, &kinds, &backend),
        kinds,
        backend,
    };
    if let Some(duration) = top.get("duration")
        && scenario
            .duration
            .is_some_and(|end| end < scenario.faults_end())
    {
        duration.report(Problem::error("ends before the last fault"));
    }
    if let Err(too_long) = scenario.seconds(Duration::ZERO) {
        top.report(Problem::error(too_long.to_string()));
    }
    scenario
}

fn capacity(table: &Field<'_>, most_replicas: usize) -> Capacity {
    table.only(&[
        "latency",
        "slow_share",
        "slow_latency",
        "workers",
        "queue",
        "replicas",
    ]);
    needs(table, "slow_share", "slow_latency");
    needs(table, "slow_latency", "slow_share");
    let default = Capacity::default();
    let latency = table.get("latency");
    let latency = latency.and_then(|it| it.duration_in(Duration::from_micros(1)..=MAX_TIME));
    Capacity {
        latency: latency.unwrap_or(default.latency),
        slow_share: number(table, "slow_share", 0.0, 1.0).unwrap_or(default.slow_share),
        slow_latency: time(table, "slow_latency"),
        workers: count(table, "workers", 1, MAX_COUNT),
        queue: count(table, "queue", 0, MAX_COUNT).unwrap_or(default.queue),
        replicas: count(table, "replicas", 1, most_replicas).unwrap_or(default.replicas),
    }
}

fn kinds(top: &Field<'_>) -> Vec<Kind> {
    let mut names = Vec::new();
    let kinds = tables(top, "kinds", MAX_KINDS, |table| {
        table.only(&["name", "weight", "safe", "operation", "latency", "stream"]);
        let name = table.require("name")?.word()?;
        if names.contains(&name) {
            return table.refuse(format!("two kinds are named `{name}`"));
        }
        names.push(name.clone());
        Some(Kind {
            name,
            weight: number(table, "weight", 1e-6, 1e6),
            safe: flag(table, "safe"),
            operation: text(table, "operation"),
            latency: time(table, "latency"),
            stream: time(table, "stream").unwrap_or_default(),
        })
    });
    if kinds.is_empty() {
        vec![Kind::default()]
    } else {
        kinds
    }
}

fn bursts(top: &Field<'_>) -> Vec<Burst> {
    let mut previous = Duration::ZERO;
    tables(top, "bursts", MAX_BURSTS, |table| {
        table.only(&["at", "calls"]);
        let at = required_time(table, "at")?;
        let calls = table.require("calls")?.integer(0..=u32::MAX)?;
        if at < std::mem::replace(&mut previous, at) {
            return table.refuse("comes before the burst above it");
        }
        Some(Burst { at, calls })
    })
}

fn faults(top: &Field<'_>, kinds: &[Kind], backend: &Capacity) -> Vec<Fault> {
    // Where the last fault ended, for each kind and for those that strike all.
    let names = kinds.iter().map(|kind| Some(kind.name.clone()));
    let mut ends: HashMap<_, _> = names
        .chain([None])
        .map(|name| (name, Duration::ZERO))
        .collect();
    let mut listed = 0;
    let faults = tables(top, "faults", MAX_FAULTS, |table| {
        listed += 1;
        let fault = fault(table, backend)?;
        let Some(end) = ends.get_mut(&fault.kind) else {
            return table.refuse("`kind` is not the name of one of the [[kinds]]");
        };
        if fault.from < std::mem::replace(end, fault.until) {
            return table.refuse("begins before the end of a fault above it for the same kind");
        }
        Some(fault)
    });
    if listed == 0 {
        top.report(Problem::error(format!(
            "needs 1 to {MAX_FAULTS} [[faults]]"
        )));
    }
    faults
}

fn fault(table: &Field<'_>, backend: &Capacity) -> Option<Fault> {
    table.only(&[
        "from",
        "until",
        "kind",
        "error_rate",
        "code",
        "latency",
        "slow_share",
        "workers",
        "rate_limit",
        "retry_after",
    ]);
    needs(table, "slow_share", "latency");
    let effects = ["error_rate", "latency", "workers", "rate_limit"];
    if effects.iter().all(|key| table.get(key).is_none()) {
        table.report(Problem::error(
            "does nothing: set `error_rate`, `latency`, `workers` or `rate_limit`",
        ));
    }
    let workers = table.get("workers").and_then(|left| match backend.workers {
        _ if table.get("kind").is_some() => left.refuse("are shared by every `kind`"),
        Some(all) => left.integer(1..=all),
        None => left.refuse("needs `backend.workers`"),
    });
    let (from, until) = (required_time(table, "from"), required_time(table, "until"));
    let fault = Fault {
        kind: text(table, "kind"),
        error_rate: number(table, "error_rate", 0.0, 1.0).unwrap_or_default(),
        code: text(table, "code"),
        latency: time(table, "latency"),
        slow_share: number(table, "slow_share", 0.0, 1.0),
        workers,
        rate_limit: number(table, "rate_limit", 0.0, u32::MAX.into()),
        retry_after: time(table, "retry_after"),
        from: from?,
        until: until?,
    };
    if fault.from >= fault.until {
        return table.refuse("`until` must be later than `from`");
    }
    Some(fault)
}

/// Reads each `[[key]]`.
fn tables<T>(
    top: &Field<'_>,
    key: &str,
    most: usize,
    read: impl FnMut(&Field<'_>) -> Option<T>,
) -> Vec<T> {
    let Some(list) = top.get(key) else {
        return Vec::new();
    };
    let tables = list.list(|table| Some(table.clone()));
    if tables.len() > most {
        list.report(Problem::error(format!(
            "a scenario has at most {most} of these"
        )));
    }
    tables.iter().take(most).filter_map(read).collect()
}

fn needs(table: &Field<'_>, key: &str, other: &str) {
    if let Some(field) = table.get(key)
        && table.get(other).is_none()
    {
        field.report(Problem::error(format!("needs `{other}`")));
    }
}

fn text(table: &Field<'_>, key: &str) -> Option<String> {
    table.get(key)?.text().map(str::to_owned)
}

fn flag(table: &Field<'_>, key: &str) -> Option<bool> {
    table.get(key)?.boolean()
}

fn count(table: &Field<'_>, key: &str, least: usize, most: usize) -> Option<usize> {
    table.get(key)?.integer(least..=most)
}

fn number(table: &Field<'_>, key: &str, least: f64, most: f64) -> Option<f64> {
    table.get(key)?.number(least..=most)
}

fn time(table: &Field<'_>, key: &str) -> Option<Duration> {
    table.get(key)?.duration_in(Duration::ZERO..=MAX_TIME)
}

fn required_time(table: &Field<'_>, key: &str) -> Option<Duration> {
    table.require(key)?;
    time(table, key)
}
