//! One service's metrics.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use metrics::{Counter, Gauge, Histogram, Unit, counter, gauge, histogram};

use super::labels::ByLabel;
use super::outcome::Outcome;
use crate::event::{BreakerKey, BreakerState, EventKind, Side};
use crate::outcome::Failure;
use crate::seldom_replaced::SeldomReplaced;

const CALLS: &str = "ballast_calls_total";
const DURATION: &str = "ballast_call_duration_seconds";
const IN_FLIGHT: &str = "ballast_calls_in_flight";
const ATTEMPTS: &str = "ballast_attempts_total";
const RETRIES: &str = "ballast_retries_total";
const RESUMES: &str = "ballast_resumes_total";
const FAILURES: &str = "ballast_attempt_failures_total";
const GIVE_UPS: &str = "ballast_give_ups_total";
const UNKNOWN: &str = "ballast_unknown_outcomes_total";
const TIMEOUTS: &str = "ballast_timeouts_total";
const WARMUPS: &str = "ballast_warmup_waits_total";
const REFUSALS: &str = "ballast_refusals_total";
const KEYED: &str = "ballast_keyed_calls_total";
const TRANSITIONS: &str = "ballast_breaker_transitions_total";
const OPEN: &str = "ballast_breakers_open";
const WAITING: &str = "ballast_calls_waiting";
const WAITS: &str = "ballast_wait_duration_seconds";
const CONCURRENCY_LIMIT: &str = "ballast_concurrency_limit";
const RATE_LIMIT: &str = "ballast_rate_limit";
const QUOTA: &str = "ballast_quota_share";
const TOKENS: &str = "ballast_tokens_total";
const HEDGES: &str = "ballast_hedges_total";
const FALLBACKS: &str = "ballast_fallbacks_total";
const INJECTED: &str = "ballast_injected_failures_total";

const STATES: [BreakerState; 3] = [
    BreakerState::Closed,
    BreakerState::Open,
    BreakerState::HalfOpen,
];

fn describe() {
    for (name, help) in [
        (CALLS, "Calls that have ended."),
        (ATTEMPTS, "Attempts sent, counting first tries."),
        (RETRIES, "Attempts sent after a call's first."),
        (RESUMES, "Requests for the rest of a download that was cut."),
        (FAILURES, "Attempts that were sent and failed."),
        (GIVE_UPS, "Failed calls, by why retrying stopped."),
        (UNKNOWN, "Unrepeatable calls that may have been applied."),
        (TIMEOUTS, "Time limits that ran out."),
        (WARMUPS, "Calls that waited for a node to start."),
        (REFUSALS, "Calls that a layer in this process refused."),
        (KEYED, "Calls that carried an idempotency key."),
        (TRANSITIONS, "Breaker changes, by the new state."),
        (TOKENS, "Tokens that successful calls have used."),
        (HEDGES, "Attempts sent beside a slow one."),
        (FALLBACKS, "Calls that moved on to a fallback group."),
        (INJECTED, "Attempts failed on purpose by the policy."),
    ] {
        metrics::describe_counter!(name, help);
    }
    metrics::describe_gauge!(IN_FLIGHT, "Calls that have begun and not ended.");
    metrics::describe_gauge!(OPEN, "Breakers that are open or half-open.");
    metrics::describe_gauge!(WAITING, "Calls in a queue, by what they wait for.");
    metrics::describe_gauge!(CONCURRENCY_LIMIT, "The limit in force, or 0 for none.");
    metrics::describe_gauge!(
        RATE_LIMIT,
        "The limit in force, in attempts a second, or 0 for none."
    );
    metrics::describe_gauge!(QUOTA, "What this process may use of a stated quota.");
    metrics::describe_histogram!(WAITS, Unit::Seconds, "Time in a queue.");
    metrics::describe_histogram!(DURATION, Unit::Seconds, "Call time, with retries.");
}

/// Tells the recorder in force from any other, or `None` if there is none.
#[inline]
pub(crate) fn recorder_id() -> Option<usize> {
    // The facade has no way to ask. Its stand-in for a missing recorder is a static with no size. An
    // installed recorder is boxed, and a box with no size has its alignment for an address.
    metrics::with_recorder(|recorder| {
        let address = std::ptr::from_ref(recorder).addr();
        (size_of_val(recorder) > 0 || address == align_of_val(recorder)).then_some(address)
    })
}

/// Keeps a service's handles for as long as the recorder stays the same, so that a recorder may be
/// installed after the layers are built.
#[derive(Debug, Default)]
pub(super) struct MeterCache(OnceLock<SeldomReplaced<Meters>>);

impl MeterCache {
    pub(super) const fn new() -> Self {
        Self(OnceLock::new())
    }

    #[inline(never)]
    pub(super) fn with<R>(
        &self,
        recorder: usize,
        service: &str,
        f: impl FnOnce(&Arc<Meters>) -> R,
    ) -> R {
        let make = || Meters::new(recorder, service);
        let cache = self.0.get_or_init(|| SeldomReplaced::new(make()));
        let cached = cache.load();
        if cached.recorder == recorder {
            return f(&cached);
        }
        let fresh = Arc::new(make());
        cache.store(fresh.clone());
        f(&fresh)
    }
}

/// The limits in force at one node. They read 0 once it is forgotten.
#[derive(Debug)]
pub(crate) struct LimitGauges([Gauge; 2]);

impl LimitGauges {
    pub(crate) fn set(&self, concurrency: Option<u32>, rate: Option<f64>) {
        self.0[0].set(concurrency.unwrap_or(0));
        self.0[1].set(rate.unwrap_or(0.0));
    }
}

impl Drop for LimitGauges {
    fn drop(&mut self) {
        self.set(None, None);
    }
}

/// What this process may use at one node: requests and tokens a second, and slots.
#[derive(Debug)]
pub(crate) struct QuotaGauges([Gauge; 3]);

impl QuotaGauges {
    pub(crate) fn set(&self, shares: [f64; 3]) {
        self.0
            .iter()
            .zip(shares)
            .for_each(|(gauge, share)| gauge.set(share));
    }
}

impl Drop for QuotaGauges {
    fn drop(&mut self) {
        self.set([0.0; 3]);
    }
}

/// By whether the backend reported them, and then by direction.
#[derive(Clone, Debug)]
pub(crate) struct TokenCounters([[Counter; 2]; 2]);

impl TokenCounters {
    pub(crate) fn add(&self, input: u64, output: u64, is_reported: bool) {
        let [of_input, of_output] = &self.0[usize::from(is_reported)];
        of_input.increment(input);
        of_output.increment(output);
    }
}

/// One open breaker's or waiting call's part in a gauge. It ends on drop, so that one which is
/// forgotten or cancelled does not stay counted.
#[derive(Debug)]
pub(crate) struct Counted(Gauge);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}

#[derive(Debug)]
pub(crate) struct Meters {
    recorder: usize,
    service: String,
    client_calls: ByLabel<Arc<CallSeries>>,
    server_calls: ByLabel<Arc<CallSeries>>,
    attempts: Counter,
    retries: Counter,
    resumes: Counter,
    unknown: Counter,
    timeouts: Counter,
    warmups: Counter,
    give_ups: ByLabel<Counter>,
    refusals: ByLabel<Counter>,
    keyed: ByLabel<Counter>,
    hedges: Counter,
    /// Made by the first call that has a cost.
    tokens: OnceLock<TokenCounters>,
    injected: Counter,
    fallbacks: ByLabel<Counter>,
    waits: ByLabel<(Gauge, Histogram)>,
    /// The nodes that the limits' gauges name, which bounds them.
    limited_nodes: ByLabel<String>,
    /// By code, then category.
    failures: ByLabel<Group<Counter>>,
    /// By node, then breaker, then state.
    transitions: ByLabel<Group<[Counter; STATES.len()]>>,
}

/// The counters that share a value of their first label.
#[derive(Debug)]
struct Group<T> {
    value: String,
    counters: ByLabel<T>,
}

impl<T> Group<T> {
    fn new(value: String) -> Self {
        let counters = ByLabel::default();
        Self { value, counters }
    }
}

/// The handles for the calls of one operation.
#[derive(Debug)]
pub(super) struct CallSeries {
    service: Weak<Meters>,
    side: Side,
    in_flight: Gauge,
    duration: Histogram,
    outcomes: [Counter; Outcome::ALL.len()],
}

impl CallSeries {
    pub(super) fn stop(&self, took: Duration) {
        self.in_flight.decrement(1);
        self.duration.record(took);
    }

    /// Counts a call by the end of its body, which is also the end of its last attempt.
    pub(super) fn count_stream(&self, failure: Option<&Failure>) {
        self.count(Outcome::of(failure), None);
        if let Some(failure) = failure.filter(|_| self.side != Side::Server)
            && let Some(meters) = self.service.upgrade()
        {
            meters.count_failure(failure);
        }
    }

    pub(super) fn count(&self, outcome: Outcome, failure: Option<&Failure>) {
        self.outcomes[outcome as usize].increment(1);
        if let Some(refusal) = failure.filter(|failure| failure.is_refusal())
            && let Some(meters) = self.service.upgrade()
        {
            meters.count(&meters.refusals, REFUSALS, ("code", refusal.code()));
        }
    }
}

impl Meters {
    // A series that starts at zero lets Prometheus see its first increase.
    fn new(recorder: usize, service: &str) -> Self {
        describe();
        let plain = |name: &'static str| counter!(name, "service" => service.to_owned());
        Self {
            recorder,
            service: service.to_owned(),
            client_calls: ByLabel::default(),
            server_calls: ByLabel::default(),
            attempts: plain(ATTEMPTS),
            retries: plain(RETRIES),
            resumes: plain(RESUMES),
            unknown: plain(UNKNOWN),
            timeouts: plain(TIMEOUTS),
            warmups: plain(WARMUPS),
            give_ups: ByLabel::default(),
            refusals: ByLabel::default(),
            keyed: ByLabel::default(),
            hedges: plain(HEDGES),
            tokens: Default::default(),
            injected: plain(INJECTED),
            fallbacks: ByLabel::default(),
            waits: ByLabel::default(),
            limited_nodes: ByLabel::default(),
            failures: ByLabel::default(),
            transitions: ByLabel::default(),
        }
    }

    fn labels<const N: usize>(&self, more: [(&'static str, &str); N]) -> Vec<metrics::Label> {
        let all = [("service", &*self.service)].into_iter().chain(more);
        all.map(|(key, value)| metrics::Label::new(key, value.to_owned()))
            .collect()
    }

    pub(super) fn begin_call(self: &Arc<Self>, side: Side, operation: &str) -> Arc<CallSeries> {
        let (calls, label) = match side {
            Side::Server => (&self.server_calls, ("side", "server")),
            Side::Client | Side::ByHand => (&self.client_calls, ("side", "client")),
        };
        let series = calls.get(operation, |operation| {
            let operation = ("operation", &*operation);
            Arc::new(CallSeries {
                service: Arc::downgrade(self),
                side,
                in_flight: gauge!(IN_FLIGHT, self.labels([label])),
                duration: histogram!(DURATION, self.labels([label, operation])),
                outcomes: Outcome::ALL.map(|outcome| {
                    counter!(
                        CALLS,
                        self.labels([label, operation, ("outcome", outcome.as_str())])
                    )
                }),
            })
        });
        series.in_flight.increment(1);
        series.clone()
    }

    pub(super) fn count_attempt(&self, number: u32, failure: Option<&Failure>) {
        self.attempts.increment(1);
        if number > 1 {
            self.retries.increment(1);
        }
        failure.inspect(|failure| self.count_failure(failure));
    }

    fn count_failure(&self, failure: &Failure) {
        let code = self.failures.get(failure.code(), Group::new);
        let category = failure.category().as_str();
        let labels = [("code", &*code.value), ("category", category)];
        let register = |_| counter!(FAILURES, self.labels(labels));
        code.counters.get(category, register).increment(1);
    }

    /// Counts one more open key of a section. Both labels come from the policy, which bounds them.
    pub(crate) fn count_as_open(&self, breaker: &str, kind: &str) -> Counted {
        let gauge = gauge!(OPEN, self.labels([("breaker", breaker), ("kind", kind)]));
        gauge.increment(1);
        Counted(gauge)
    }

    pub(crate) fn count_as_waiting(&self, cause: &str) -> Counted {
        let (gauge, _) = self.waits(cause);
        gauge.increment(1);
        Counted(gauge.clone())
    }

    fn waits(&self, cause: &str) -> &(Gauge, Histogram) {
        let labels = || self.labels([("cause", cause)]);
        self.waits.get(cause, |_| {
            (gauge!(WAITING, labels()), histogram!(WAITS, labels()))
        })
    }

    pub(crate) fn limit_gauges(&self, node: &str, operation: &str, side: Side) -> LimitGauges {
        let side = if side == Side::Server {
            "server"
        } else {
            "client"
        };
        let node = self.limited_nodes.get(node, |node| node);
        let labels = [("side", side), ("node", node), ("operation", operation)];
        LimitGauges([CONCURRENCY_LIMIT, RATE_LIMIT].map(|name| gauge!(name, self.labels(labels))))
    }

    pub(crate) fn quota_gauges(&self, side: &str, node: &str, operation: &str) -> QuotaGauges {
        let node = self.limited_nodes.get(node, |node| node);
        QuotaGauges(["rate", "tokens", "concurrency"].map(|limit| {
            let labels = [
                ("side", side),
                ("node", node),
                ("operation", operation),
                ("limit", limit),
            ];
            gauge!(QUOTA, self.labels(labels))
        }))
    }

    pub(crate) fn token_counters(&self) -> TokenCounters {
        let of_source = |source| {
            ["input", "output"].map(|direction| {
                counter!(
                    TOKENS,
                    self.labels([("direction", direction), ("source", source)])
                )
            })
        };
        let register = || TokenCounters(["estimate", "usage"].map(of_source));
        self.tokens.get_or_init(register).clone()
    }

    pub(super) fn count_event(&self, kind: &EventKind, side: Side) {
        match kind {
            EventKind::Failed { report } if side != Side::Server => {
                if let Some(stop) = report.stop() {
                    self.count(&self.give_ups, GIVE_UPS, ("reason", stop.as_str()));
                }
                self.unknown.increment(report.is_outcome_unknown().into());
            }
            EventKind::Key { outcome } => self.count(&self.keyed, KEYED, ("outcome", outcome)),
            EventKind::Resuming { .. } => self.resumes.increment(1),
            EventKind::Waited { cause, time } => self.waits(cause).1.record(*time),
            EventKind::Hedged {} => self.hedges.increment(1),
            EventKind::Injected {} => self.injected.increment(1),
            EventKind::FellBack { group } => {
                self.count(&self.fallbacks, FALLBACKS, ("group", &group.to_string()))
            }
            EventKind::WarmingUp {} => self.warmups.increment(1),
            EventKind::TimedOut { .. } => self.timeouts.increment(1),
            EventKind::Breaker { key, state } => self.count_transition(key, *state),
            _ => {}
        }
    }

    fn count(&self, counters: &ByLabel<Counter>, name: &'static str, label: (&'static str, &str)) {
        let register = |value: String| counter!(name, self.labels([(label.0, &value)]));
        counters.get(label.1, register).increment(1);
    }

    /// Starts a breaker's series at zero, so that Prometheus sees its first opening. Half of the
    /// labels are kept for nodes whose breakers do open.
    pub(crate) fn introduce_breaker(&self, key: &BreakerKey) {
        if self.transitions.is_half_empty() {
            self.transitions_of(key);
        }
    }

    fn count_transition(&self, key: &BreakerKey, state: BreakerState) {
        for (each, counter) in STATES.into_iter().zip(self.transitions_of(key)) {
            counter.increment((each == state).into());
        }
    }

    fn transitions_of(&self, key: &BreakerKey) -> &[Counter; STATES.len()] {
        let node = self.transitions.get(key.names().public_node(), Group::new);
        node.counters.get(key.breaker(), |breaker| {
            STATES.map(|state| {
                let labels = [
                    ("breaker", &*breaker),
                    ("node", &*node.value),
                    ("state", state.as_str()),
                ];
                counter!(TRANSITIONS, self.labels(labels))
            })
        })
    }
}
