//! Energy and carbon per run: RAPL counters where readable, else an estimate from CPU time.

use std::{
    collections::BTreeMap,
    fmt, fs,
    path::{Path, PathBuf},
    time::Instant,
};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const JOULES_PER_KWH: f64 = 3.6e6;
/// `USER_HZ`, the unit of the times in `/proc`.
const TICKS_PER_SECOND: f64 = 100.0;

/// The assumptions behind the figures. The defaults are round numbers, not measurements.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Factors {
    watts_per_core: f64,
    grams_per_kwh: f64,
}

impl Factors {
    pub(crate) fn from_env(env: &BTreeMap<String, String>) -> Result<Self> {
        let read = |name: &str, default: f64| match env.get(name) {
            None => Ok(default),
            Some(text) => text
                .trim()
                .parse()
                .ok()
                .filter(|value| (0.0..1e6).contains(value))
                .ok_or_else(|| {
                    Error::usage(format_args!(
                        "{name} is {text:?}; give a number such as {default}"
                    ))
                }),
        };
        Ok(Self {
            watts_per_core: read("BALLAST_WATTS_PER_CORE", 10.0)?,
            grams_per_kwh: read("BALLAST_GRAMS_CO2E_PER_KWH", 450.0)?,
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Method {
    Rapl,
    CpuTime,
    WallTime,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Energy {
    joules: f64,
    grams_co2e: f64,
    cpu_seconds: f64,
    method: Method,
    estimate: bool,
    factors: Factors,
}

impl Energy {
    /// Adds an earlier stretch of the same run. The total is as rough as its roughest part.
    pub(crate) fn plus(mut self, earlier: &Self) -> Self {
        self.joules += earlier.joules;
        self.grams_co2e += earlier.grams_co2e;
        self.cpu_seconds += earlier.cpu_seconds;
        self.method = self.method.max(earlier.method);
        self.estimate |= earlier.estimate;
        self
    }
}

impl fmt::Display for Energy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            joules,
            grams_co2e,
            cpu_seconds,
            factors:
                Factors {
                    watts_per_core,
                    grams_per_kwh,
                },
            ..
        } = self;
        match self.method {
            Method::Rapl => write!(f, "{joules:.2} J (RAPL, all CPU packages of the machine)"),
            Method::CpuTime => write!(
                f,
                "{joules:.2} J (estimate: {cpu_seconds:.2} s of CPU at {watts_per_core} W)"
            ),
            Method::WallTime => write!(
                f,
                "{joules:.2} J (estimate: elapsed time at {watts_per_core} W)"
            ),
        }?;
        write!(
            f,
            ", {grams_co2e:.6} g CO2e (estimate: {grams_per_kwh} g/kWh)"
        )
    }
}

#[derive(Debug)]
struct Counter {
    file: PathBuf,
    last: u64,
    range: u64,
}

#[derive(Debug)]
pub(crate) struct Meter {
    factors: Factors,
    counters: Vec<Counter>,
    cpu: Option<f64>,
    since: Instant,
}

impl Meter {
    pub(crate) fn start(factors: Factors) -> Self {
        Self::with_counters(factors, Path::new("/sys/class/powercap"))
    }

    fn with_counters(factors: Factors, powercap: &Path) -> Self {
        let package = |zone: PathBuf| {
            // Sub-zones and the `intel-rapl-mmio` twins would count the same energy twice.
            zone.file_name()?.to_str()?.strip_prefix("intel-rapl:")?;
            fs::read_to_string(zone.join("name"))
                .ok()
                .filter(|name| name.starts_with("package"))?;
            let file = zone.join("energy_uj");
            Some(Counter {
                last: number(&file)?,
                range: number(&zone.join("max_energy_range_uj"))?,
                file,
            })
        };
        let zones = fs::read_dir(powercap).into_iter().flatten().flatten();
        let counters = zones.filter_map(|zone| package(zone.path())).collect();
        Self {
            factors,
            counters,
            cpu: cpu_seconds(),
            since: Instant::now(),
        }
    }

    /// What was used since the last reading. RAPL counters wrap, so read every few minutes.
    pub(crate) fn read(&mut self) -> Energy {
        let elapsed = std::mem::replace(&mut self.since, Instant::now()).elapsed();
        let before = std::mem::replace(&mut self.cpu, cpu_seconds());
        let cpu = self.cpu.zip(before).map(|(now, before)| now - before);
        let (method, joules) = match (self.microjoules(), cpu) {
            (Some(used), _) => (Method::Rapl, used as f64 / 1e6),
            (None, Some(seconds)) => (Method::CpuTime, seconds * self.factors.watts_per_core),
            (None, None) => (
                Method::WallTime,
                elapsed.as_secs_f64() * self.factors.watts_per_core,
            ),
        };
        Energy {
            joules,
            grams_co2e: joules / JOULES_PER_KWH * self.factors.grams_per_kwh,
            cpu_seconds: cpu.unwrap_or_default(),
            method,
            estimate: method != Method::Rapl,
            factors: self.factors,
        }
    }

    fn microjoules(&mut self) -> Option<u64> {
        if self.counters.is_empty() {
            return None;
        }
        let used = |counter: &mut Counter| {
            let now = number(&counter.file)?;
            let last = std::mem::replace(&mut counter.last, now);
            Some(
                now.checked_sub(last)
                    .unwrap_or(counter.range.saturating_sub(last) + now),
            )
        };
        self.counters.iter_mut().map(used).sum()
    }
}

fn number(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

/// User and system time of this process and of the children that it has waited for.
fn cpu_seconds() -> Option<f64> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(4);
    times
        .map(|ticks| Some(ticks.parse::<f64>().ok()? / TICKS_PER_SECOND))
        .sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn zone(root: &Path, folder: &str, name: &str, microjoules: u64) {
        let zone = root.join(folder);
        fs::create_dir_all(&zone).unwrap();
        fs::write(zone.join("name"), name).unwrap();
        fs::write(zone.join("energy_uj"), format!("{microjoules}\n")).unwrap();
        fs::write(zone.join("max_energy_range_uj"), "10000000\n").unwrap();
    }

    #[test]
    fn rapl_counts_each_package_once_and_survives_a_wrap() {
        let root = tempfile::tempdir().unwrap();
        let set = |first, second| {
            zone(root.path(), "intel-rapl:0", "package-0", first);
            zone(root.path(), "intel-rapl:0:0", "core", first);
            zone(root.path(), "intel-rapl-mmio:0", "package-0", first);
            zone(root.path(), "intel-rapl:1", "package-1", second);
        };
        set(1_000_000, 9_000_000);
        let mut meter =
            Meter::with_counters(Factors::from_env(&BTreeMap::new()).unwrap(), root.path());
        set(4_000_000, 1_000_000);
        let energy = meter.read();
        assert_eq!((energy.joules, energy.estimate), (5.0, false));
    }

    #[test]
    fn without_rapl_the_figure_is_labelled_an_estimate() {
        let env = BTreeMap::from([("BALLAST_WATTS_PER_CORE".into(), "7".into())]);
        let root = tempfile::tempdir().unwrap();
        let energy = Meter::with_counters(Factors::from_env(&env).unwrap(), root.path()).read();
        assert!(
            energy.estimate && energy.to_string().contains("at 7 W"),
            "{energy}"
        );
    }
}
