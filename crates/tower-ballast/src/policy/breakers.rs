//! `[breaker]`, and `[breakers.NAME]`: the same keys, with built-in values that depend on a `kind`.

use std::sync::LazyLock;
use std::time::Duration;

use super::document::Raw;
use super::key::{DAY, Key, Kind, MILLISECOND, days, join, section, words};
use super::parse::is_made_of;
use super::problem::{Problem, Problems};
use super::source::Source;
use super::values::{Read, Value, Values};
use crate::breaker::KeyPart;
use crate::event::DEFAULT_BREAKER;

const SECTION: &str = "breakers";
const MAX_BREAKERS: usize = 64;
const MAX_NAME: usize = 64;

section! {
    /// `[breaker]`, or one `[breakers.NAME]`.
    BreakerSettings {
        /// `false` never refuses a call.
        enabled: bool = Kind::Flag => "true",
        /// `wait` probes often and holds callers briefly. `refuse` turns them away for `recovery_timeout`, and is built in once a timing key is stated.
        on_open: OnOpen = OnOpen::KIND => "wait",
        /// What gets a breaker of its own. An empty list is one breaker for the service.
        key: Vec<KeyPart> = Kind::List(&KeyPart::KIND) => "node",
        /// Opens after this many failures in a row. Built in: 20 for a waiting breaker, and otherwise 5.
        failure_threshold: u32 = Kind::Count(1, 1_000_000) => "5",
        /// Also opens when this share of the last `window` calls failed.
        failure_rate: Option<f64> = Kind::Number(0.001, 1.0),
        /// How many calls `failure_rate` looks back on.
        window: u32 = Kind::Count(1, 100_000) => "100",
        /// How long an open breaker refuses calls before it probes.
        recovery_timeout: Duration = Kind::Duration(MILLISECOND, days(30)) => "300s",
        /// Each wait is longer by a random part of this share of it, so that nodes do not probe together.
        recovery_jitter: f64 = Kind::Number(0.0, 1.0) => "0",
        /// How many probes are let through at once.
        half_open_max_calls: u32 = Kind::Count(1, 10_000) => "3",
        /// How many probes must succeed to close it.
        success_threshold: u32 = Kind::Count(1, 10_000) => "2",
        /// A timeout that the caller shortened counts only after this long. Built in: half of `timeout.attempt`.
        slow_after: Duration = Kind::Duration(Duration::ZERO, days(30)),
        /// The most breakers kept at once.
        max_keys: usize = Kind::Count(1, 10_000_000) => "10000",
    } and {
        /// The failure domain that it guards. That of `[breaker]` is a node.
        kind: BreakerKind,
        /// The further keys of `kind = "component"`.
        component: Option<ComponentSettings>,
        /// The further keys of `kind = "daemon"`.
        daemon: Option<DaemonSettings>,
        /// The further keys of `kind = "cluster"`.
        cluster: Option<ClusterSettings>,
    }
}

words!(impl KeyPart { Node = "node", Transport = "transport", Stage = "stage", Operation = "operation" });
words! {
    /// `breakers.NAME.kind`
    #[derive(Default)]
    BreakerKind {
        #[default]
        Node = "node",
        Operation = "operation",
        Stage = "stage",
        Transport = "transport",
        CrossTransport = "cross-transport",
        Component = "component",
        Daemon = "daemon",
        Cluster = "cluster",
        Custom = "custom",
    }
}
words! {
    /// `breaker.on_open`
    OnOpen { Refuse = "refuse", Wait = "wait" }
}
words! {
    /// `breakers.NAME.mode`
    BrakeMode { Signal = "signal", Block = "block" }
}

section! {
    /// What every `[breakers.NAME]` has.
    #[allow(unreachable_pub)]
    Identity in BreakerSettings {
        /// The failure domain that it guards, which also decides the built-in values. Required.
        kind: BreakerKind = BreakerKind::KIND,
    }
}

section! {
    /// `kind = "component"`
    #[derive(Copy)]
    ComponentSettings in BreakerSettings {
        /// For a component: the threshold when every node is open. Built in: half of `failure_threshold`.
        degraded_threshold: u32 = Kind::Count(1, 1_000_000),
    }
}

section! {
    /// `kind = "daemon"`
    #[derive(Copy)]
    DaemonSettings in BreakerSettings {
        /// For a daemon: the pause before each restart.
        restart_delay: Duration = Kind::Duration(MILLISECOND, DAY) => "1s",
        /// For a daemon: a run that lasts this long is a success.
        stable_after: Duration = Kind::Duration(MILLISECOND, DAY) => "60s",
    }
}

section! {
    /// `kind = "cluster"`
    #[derive(Copy)]
    ClusterSettings in BreakerSettings {
        /// For a cluster: it is tripped while this share of the nodes, or more, is open.
        open_share: f64 = Kind::Number(0.001, 1.0) => "0.5",
        /// For a cluster: it does not trip until this many nodes have been called.
        min_nodes: usize = Kind::Count(1, 10_000_000) => "1",
        /// For a cluster: `signal` only reports, and `block` also refuses every call.
        mode: BrakeMode = BrakeMode::KIND => "signal",
    }
}

/// The effective settings of one `[breakers.NAME]`.
#[derive(Clone, Debug, PartialEq)]
pub struct NamedBreaker {
    /// The `NAME`.
    pub name: String,
    /// Its keys.
    pub settings: BreakerSettings,
    /// Only `defaults.toml` names it, so a server has not asked for it.
    pub(crate) inherited: bool,
}

impl BreakerKind {
    /// Where its built-in values differ from those of `[breaker]`.
    fn built_in(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Node | Self::Custom => &[],
            Self::Operation => &[("key", "operation"), ("recovery_timeout", "60s")],
            Self::Stage => &[("key", "stage")],
            Self::Transport => &[
                ("key", "node, transport"),
                ("failure_threshold", "3"),
                ("recovery_timeout", "120s"),
                ("half_open_max_calls", "1"),
                ("success_threshold", "1"),
            ],
            Self::CrossTransport => &[
                ("failure_threshold", "3"),
                ("recovery_timeout", "120s"),
                ("half_open_max_calls", "1"),
                ("success_threshold", "1"),
            ],
            Self::Component => &[
                ("key", ""),
                ("failure_threshold", "20"),
                ("recovery_timeout", "60s"),
            ],
            Self::Daemon => &[
                ("key", ""),
                ("half_open_max_calls", "1"),
                ("success_threshold", "1"),
            ],
            Self::Cluster => &[("key", ""), ("recovery_timeout", "60s")],
        }
    }

    fn own_keys(self) -> &'static [Key] {
        match self {
            Self::Component => ComponentSettings::KEYS,
            Self::Daemon => DaemonSettings::KEYS,
            Self::Cluster => ClusterSettings::KEYS,
            _ => &[],
        }
    }

    /// The keys that have an effect on it.
    fn keys(self) -> impl Iterator<Item = &'static Key> {
        let idle: &[&str] = match self {
            Self::Daemon => &["key", "slow_after", "max_keys"],
            Self::Cluster => &[
                "key",
                "failure_threshold",
                "failure_rate",
                "window",
                "success_threshold",
                "slow_after",
                "max_keys",
            ],
            _ => &[],
        };
        let all = [Identity::KEYS, BreakerSettings::KEYS, self.own_keys()];
        all.into_iter()
            .flatten()
            // Callers wait for one breaker, and that is `[breaker]`.
            .filter(|key| !idle.contains(&key.name) && key.name != "on_open")
    }
}

/// The description of any one `[breakers.NAME]`.
pub(super) fn section() -> &'static Key {
    static KEYS: LazyLock<Vec<Key>> = LazyLock::new(|| {
        let all = [
            Identity::KEYS,
            BreakerSettings::KEYS,
            ComponentSettings::KEYS,
            DaemonSettings::KEYS,
            ClusterSettings::KEYS,
        ];
        let without_default = |key: &Key| Key {
            default: None,
            ..key.clone()
        };
        all.into_iter().flatten().map(without_default).collect()
    });
    static KEY: LazyLock<Key> = LazyLock::new(|| Key {
        name: "NAME",
        doc: "A further breaker.",
        kind: Kind::Section(&KEYS),
        default: None,
        optional: false,
    });
    &KEY
}

/// A name goes into paths, variables and metric labels, so it is kept plain.
pub(super) fn bad_name(name: &str) -> Option<Problem> {
    if name.eq_ignore_ascii_case(DEFAULT_BREAKER) {
        Some(Problem::error("is the name of [breaker]").suggesting(Some("choose another name")))
    } else if name.len() > MAX_NAME || !is_made_of(name, "-_") {
        let allowed = format!("up to {MAX_NAME} letters, digits, `-` and `_`");
        Some(Problem::error("is not a valid name for a breaker").allowing(allowed))
    } else {
        None
    }
}

/// The name, and the rest of the path, of anything under `breakers`.
fn split(path: &str) -> Option<(&str, &str)> {
    let rest = path.strip_prefix(SECTION)?.strip_prefix('.')?;
    Some(rest.split_once('.').unwrap_or((rest, "")))
}

fn names(values: &Values) -> impl Iterator<Item = &str> {
    let paths = values.iter().filter_map(|(path, _)| split(path));
    paths
        .filter(|(_, key)| key.is_empty())
        .map(|(name, _)| name)
}

/// `variables`, with each breaker's name spelled as in `so_far`, since a variable has neither `-`
/// nor letter case. One for a breaker that only other `operations` have is left out.
pub(super) fn respell(variables: &Values, so_far: &Values, operations: &[&Values]) -> Values {
    let mut respelled = Values::default();
    for (path, entry) in variables.iter() {
        let mut path = path.to_owned();
        if let Some((name, key)) = split(&path) {
            let same = |known: &&str| known.replace('-', "_").eq_ignore_ascii_case(name);
            let mut elsewhere = operations.iter().copied().flat_map(names);
            match names(so_far).find(same) {
                Some(known) if key.is_empty() => path = join(SECTION, known),
                Some(known) => path = format!("{SECTION}.{known}.{key}"),
                None if elsewhere.any(|known| same(&known)) => continue,
                None => {}
            }
        }
        respelled.set(&path, entry.value.clone(), entry.source.clone());
    }
    respelled
}

/// Checks each breaker against its kind, and fills in what no source gave.
pub(super) fn complete(values: &mut Values, problems: &mut Problems) {
    let paths: Vec<_> = names(values).map(|name| join(SECTION, name)).collect();
    for (index, path) in paths.iter().enumerate() {
        let mut report = |at: &str, problem: Problem| {
            if let Some(entry) = values.entry(at) {
                problems.push(problem.at(&entry.source).for_key(at));
            }
        };
        if index == MAX_BREAKERS {
            let message = format!("more than {MAX_BREAKERS} breakers");
            return report(path, Problem::error(message));
        }
        // A variable can name a breaker too.
        if let Some(problem) = bad_name(&path[SECTION.len() + 1..]) {
            report(path, problem);
        }
        if values.entry(&join(path, "kind")).is_none() {
            let kinds = BreakerKind::KIND.allowed();
            report(path, Problem::error("needs `kind`").allowing(kinds));
        }
        let Some(Identity { kind }) = values.get(path) else {
            continue;
        };
        let allowed: Vec<_> = kind.keys().map(|key| key.name).collect();
        for key in section().kind.keys().unwrap_or_default() {
            if !allowed.contains(&key.name) {
                let message = format!("has no effect on a breaker of kind \"{}\"", kind.word());
                let problem = Problem::error(message).allowing(allowed.join(", "));
                report(&join(path, key.name), problem);
            }
        }
        fill(values, path, kind, problems);
    }
}

fn fill(values: &mut Values, path: &str, kind: BreakerKind, problems: &mut Problems) {
    for key in BreakerSettings::KEYS.iter().chain(kind.own_keys()) {
        let path = join(path, key.name);
        let mut of_kind = kind.built_in().iter().chain(&[("on_open", "refuse")]);
        let of_kind = of_kind.find(|(name, _)| *name == key.name);
        if values.entry(&path).is_none()
            && let Some(raw) = of_kind
                .map(|(_, text)| *text)
                .or(key.default)
                .map(Raw::text)
        {
            key.assign(values, &path, &path, &raw, Source::BuiltIn, problems);
        }
    }
    let degraded = join(path, "degraded_threshold");
    if kind == BreakerKind::Component
        && values.entry(&degraded).is_none()
        && let Some(healthy) = values.get::<u32>(&join(path, "failure_threshold"))
    {
        let half = Value::Count(healthy.div_ceil(2).into());
        let source = Source::Derived("half of failure_threshold");
        values.set(&degraded, half, source);
    }
}

/// The path of `[breaker]` and of each `[breakers.NAME]`.
pub(super) fn sections(values: &Values) -> Vec<String> {
    let named = names(values).map(|name| join(SECTION, name));
    named.chain(["breaker".to_owned()]).collect()
}

/// Whether `path` is a key that its breaker's kind ignores.
pub(super) fn is_idle(values: &Values, path: &str) -> bool {
    split(path).is_some_and(|(name, key)| {
        let identity = values.get::<Identity>(&join(SECTION, name));
        identity.is_some_and(|identity| identity.kind.keys().all(|used| used.name != key))
    })
}

/// Every `[breakers.NAME]`, by name.
impl Read for Vec<NamedBreaker> {
    fn read(values: &Values, _: &str) -> Option<Self> {
        let read = |name: &str| {
            let path = join(SECTION, name);
            let entry = values.entry(&path).filter(|e| e.value == Value::Section)?;
            Some(NamedBreaker {
                name: name.to_owned(),
                settings: BreakerSettings {
                    kind: values.get::<Identity>(&path)?.kind,
                    component: values.get(&path),
                    daemon: values.get(&path),
                    cluster: values.get(&path),
                    ..values.get(&path)?
                },
                inherited: entry.source.is_defaults(),
            })
        };
        names(values).map(read).collect()
    }
}
