//! The tree of settings. Policy files fill it, and the layers read it.
//!
//! Each struct is one table of a policy, and each field one key. Read them from
//! [`Policy::settings`](super::Policy::settings), and set them with a file or a
//! [`Config`](super::Config).

// Every key is described once: `name: Type = what is allowed => "built-in value"`. Its doc comment
// is also shown in the JSON Schema. Breakers are in `breakers.rs`.

use std::path::PathBuf;
use std::time::Duration;

pub use super::breakers::{
    BrakeMode, BreakerKind, BreakerSettings, ClusterSettings, ComponentSettings, DaemonSettings,
    NamedBreaker, OnOpen,
};
pub use super::fallback::Fallback;
use super::into_setting::spelled;
use super::key::{DAY, Kind, MILLISECOND, SECOND, days, section, words};
use super::presets;
use super::quantity::format_duration;
pub use super::restriction::Restriction;
use super::values::{FromValue, Value};
use crate::context::Priority;
use crate::idempotency::Scope;
use crate::outcome::Repeat;
use crate::protocol::Endpoint;

section! {
    /// The effective settings of a service, or of one of its operations.
    Settings {
        /// Starting values for a kind of backend.
        preset: Option<String> = Kind::Word(presets::NAMES),
        /// `false` chooses the timed breaker, learns no limits and resumes no downloads. A stated key wins.
        adaptive: bool = Kind::Flag => "true",
        /// Which calls go first in a queue, unless their `Context` says.
        priority: Priority = Priority::KIND => "normal",
        /// The pipeline stage of calls that name none, for breakers that are keyed by it.
        stage: Option<String> = Kind::Name,
        /// Whether a call that may have had an effect can be repeated. `auto` asks the protocol; `inference` adds the inference routes of model servers.
        repeat: RepeatSetting = RepeatSetting::KIND => "auto",
        /// Repeats calls that failed for a passing reason, when that is safe.
        retry: RetrySettings = Kind::Section(RetrySettings::KEYS),
        /// Waits for a backend that is starting, at no cost in attempts or budget. Off until named.
        warmup: Option<WarmupSettings> = Kind::OptionalSection(WarmupSettings::KEYS),
        /// Limits on time.
        timeout: TimeoutSettings = Kind::Section(TimeoutSettings::KEYS),
        /// Stops calling a backend that keeps failing.
        breaker: BreakerSettings = Kind::Section(BreakerSettings::KEYS),
        /// Further breakers by name, each with a `kind`. A call takes all of their permits or none.
        breakers: Vec<NamedBreaker> = Kind::Breakers,
        /// Limits on concurrency and rate, and on waiting.
        limit: LimitSettings = Kind::Section(LimitSettings::KEYS),
        /// The replicas that calls are spread over. Off until named.
        endpoints: Option<EndpointSettings> = Kind::OptionalSection(EndpointSettings::KEYS),
        /// Groups that take a call, in order, when those before them are down or throttled.
        fallback: Option<Vec<Fallback>> = Kind::Fallbacks,
        /// Sends a second attempt beside a slow one, if the request is safe. Off until named.
        hedge: Option<HedgeSettings> = Kind::OptionalSection(HedgeSettings::KEYS),
        /// Fails or delays attempts on purpose, for tests. Off until named.
        inject: Option<InjectSettings> = Kind::OptionalSection(InjectSettings::KEYS),
        /// How much of an HTTP body is held in memory.
        http: HttpSettings = Kind::Section(HttpSettings::KEYS),
        /// Which calls get spans.
        telemetry: TelemetrySettings = Kind::Section(TelemetrySettings::KEYS),
        /// Runs keyed work once and stores its result. Off until named; needs a store.
        idempotency: Option<IdempotencySettings> = Kind::OptionalSection(IdempotencySettings::KEYS),
        /// Checks and audits calls. Off until named.
        governance: Option<GovernanceSettings> = Kind::OptionalSection(GovernanceSettings::KEYS),
        /// How `ballast proxy` serves this service. Libraries ignore it.
        proxy: Option<ProxySettings> = Kind::OptionalSection(ProxySettings::KEYS),
    }
}

section! {
    /// `[retry]`
    RetrySettings {
        /// `false` sends every call once.
        enabled: bool = Kind::Flag => "true",
        /// The most attempts for one call, counting the first.
        max_attempts: u32 = Kind::Count(1, 1_000) => "5",
        /// The longest sleep before the first retry. It doubles with each retry.
        base_delay: Duration = Kind::Duration(Duration::ZERO, DAY) => "500ms",
        /// Where the doubling stops.
        max_delay: Duration = Kind::Duration(Duration::ZERO, DAY) => "30s",
        /// The longest wait that a server may ask for. Beyond it, the caller gets the failure at once.
        max_hint: Duration = Kind::Duration(Duration::ZERO, DAY) => "2m",
        /// Each sleep is drawn evenly between zero and its limit.
        jitter: String = Kind::Word(&["full"]) => "full",
        /// Failure codes or globs to treat as transient, beside the built-in ones.
        also_retry: Vec<String> = Kind::List(&Kind::Code) => "",
        /// Failure codes or globs never to retry. It adds to an earlier list, which only `[]` lifts.
        never_retry: Vec<String> = Kind::List(&Kind::Code) => "",
        /// The exact list of transient codes or globs, in place of the built-in ones.
        only_retry: Option<Vec<String>> = Kind::List(&Kind::Code),
        /// The backend runs a request once for each Idempotency-Key, which makes POST safe to repeat.
        upstream_honors_key: bool = Kind::Flag => "false",
        /// Writes a generated Idempotency-Key in quotes, as the IETF draft requires.
        quote_key: bool = Kind::Flag => "false",
        /// One call's Retry-After holds back every call to that node.
        pause_on_throttle: bool = Kind::Flag => "false",
        /// A node may spend burst + ratio * calls + per_second * seconds on retries.
        budget: BudgetSettings = Kind::Section(BudgetSettings::KEYS),
    }
}

section! {
    /// `retry.budget`
    #[derive(Copy)]
    BudgetSettings {
        /// `false` leaves retries limited only by `max_attempts`, which can overload a backend.
        enabled: bool = Kind::Flag => "true",
        /// Retries earned by each call.
        ratio: f64 = Kind::Number(0.0, 1_000.0) => "0.2",
        /// Retries earned each second.
        per_second: f64 = Kind::Number(0.0, 1_000_000.0) => "1",
        /// Retries that can be saved up.
        burst: u32 = Kind::Count(0, 1_000_000) => "100",
    }
}

section! {
    /// `[warmup]`
    #[derive(Copy)]
    WarmupSettings {
        /// `false` turns the section off.
        enabled: bool = Kind::Flag => "true",
        /// The longest wait for a backend that is starting.
        max: Duration = Kind::Duration(MILLISECOND, DAY) => "5m",
        /// A refused connection also means that the backend is starting.
        refused: bool = Kind::Flag => "false",
    }
}

section! {
    /// `[timeout]`
    TimeoutSettings {
        /// `false` sets no limits on time.
        enabled: bool = Kind::Flag => "true",
        /// The limit for one attempt, through its response body.
        attempt: Duration = Kind::Duration(MILLISECOND, days(30)) => "10s",
        /// The limit for a call, over all its attempts and sleeps.
        total: Duration = Kind::Duration(MILLISECOND, days(30)) => "2m",
        /// The longest gap in a body. The other limits then leave out a steady upload, and end at the response head.
        idle: Option<Duration> = Kind::Duration(MILLISECOND, days(30)),
        /// The request headers that tell the backend how many milliseconds are left.
        headers: Vec<String> = Kind::List(&Kind::HeaderName) => "x-request-timeout-ms",
        /// Wait for the inner service to be ready under the total limit, instead of in `poll_ready`.
        wait_for_ready: bool = Kind::Flag => "false",
    }
}

section! {
    /// `[limit]`
    LimitSettings {
        /// `false` sets and learns no limit.
        enabled: bool = Kind::Flag => "true",
        /// Learns a rate from throttles and a concurrency from timeouts. Both sleep while all is well.
        learn: bool = Kind::Flag => "true",
        /// The most attempts at once for each endpoint, each until its body has ended.
        max_concurrency: Option<u32> = Kind::Count(1, 10_000_000),
        /// The most attempts a second for each endpoint, evenly spaced.
        max_rate: Option<f64> = Kind::Rate,
        /// The most that the calls to each endpoint may cost, such as "120000/min".
        max_tokens: Option<crate::quota::TokenQuota> = Kind::Quota,
        /// How many calls may start together under `max_rate` and `max_tokens`, after a quiet time.
        burst: u32 = Kind::Count(1, 1_000_000) => "1",
        /// The stated limits are for all the processes on one store together. Needs a store.
        shared: bool = Kind::Flag => "false",
        /// The longest wait in a queue. Built in: 250ms on a server; for a client, most of the time left, but `timeout.attempt` and 1s while the backend is down or overloaded.
        max_wait: Option<Duration> = Kind::Duration(Duration::ZERO, days(30)),
        /// The most calls in one queue. Further ones are refused at once.
        max_waiting: usize = Kind::Count(0, 10_000_000) => "10000",
        /// The request header that may say `high`, `normal` or `low`. Trust it only from your own callers.
        priority_header: Option<String> = Kind::HeaderName,
    }
}

section! {
    /// `[endpoints]`
    EndpointSettings {
        /// `false` sends each request to its own address.
        enabled: bool = Kind::Flag => "true",
        /// The replicas. A request's path follows the path of the URL.
        urls: Vec<Endpoint> = Kind::List(&Kind::Url) => "",
        /// In place of `urls`: a URL whose host has one address for each replica.
        dns: Option<Endpoint> = Kind::Url,
        /// How often `dns` is looked up again.
        refresh: Duration = Kind::Duration(MILLISECOND, DAY) => "10s",
    }
}

section! {
    /// `[hedge]`
    HedgeSettings {
        /// `false` turns the section off.
        enabled: bool = Kind::Flag => "true",
        /// How long an attempt runs alone: a duration, or `p95` of the last 1,000 successes.
        after: HedgeAfter = Kind::DurationOr("p95") => "p95",
    }
}

section! {
    /// `[inject]`
    InjectSettings {
        /// `false` turns the section off.
        enabled: bool = Kind::Flag => "true",
        /// The share of attempts that fail without being sent.
        error_rate: f64 = Kind::Number(0.0, 1.0) => "0",
        /// The failure that they get.
        code: String = Kind::Code => "HTTP_503",
        /// The delay before each attempt. One as long as `timeout.attempt` is a timeout.
        latency: Duration = Kind::Duration(Duration::ZERO, DAY) => "0s",
    }
}

section! {
    /// `[http]`
    HttpSettings {
        /// `false` sets both limits to zero, and resumes nothing.
        enabled: bool = Kind::Flag => "true",
        /// A streamed request longer than this is sent once, whole, and not retried.
        replay_limit: usize = Kind::Size => "16MiB",
        /// A response this short is read within the attempt, so that a cut one is retried.
        buffer_limit: usize = Kind::Size => "0B",
        /// Asks for the rest of a download that is cut, if it has a strong ETag and a length.
        resume: bool = Kind::Flag => "true",
    }
}

section! {
    /// `[telemetry]`
    TelemetrySettings {
        /// `false` makes no spans.
        enabled: bool = Kind::Flag => "true",
        /// `auto` traces a call that is exported, is made inside a span, fails or waits; or all, at DEBUG.
        spans: Spans = Spans::KIND => "auto",
    }
}

section! {
    /// `[idempotency]`
    IdempotencySettings {
        /// `false` turns the section off.
        enabled: bool = Kind::Flag => "true",
        /// Whose key it is: `none`, `header:NAME`, or `code` for a closure. Required.
        scope: Scope = Kind::Scope,
        /// The scope is no secret, although its header's name or its value suggests one. It is stored.
        public_scope: bool = Kind::Flag => "false",
        /// Refuse a call that is not safe to repeat and has no key.
        required: bool = Kind::Flag => "false",
        /// How long a result is kept.
        ttl: Duration = Kind::Duration(SECOND, days(3_650)) => "24h",
        /// How long a claim outlives an owner that stopped renewing it.
        lease: Duration = Kind::Duration(Duration::from_millis(10), DAY) => "30s",
        /// The largest result that is stored. A larger one still blocks a second run.
        max_result: usize = Kind::Size => "1MiB",
        /// What a repeat does when nobody knows whether the first run had an effect.
        on_unknown: OnUnknown = OnUnknown::KIND => "block",
        /// Serve a repeat only if it has the first call's credentials. A scope from code implies `false`.
        same_credentials: bool = Kind::Flag => "true",
        /// Headers that a repeat may change, beside the well-known ones such as `traceparent`.
        ignore_headers: Vec<String> = Kind::List(&Kind::AnyHeaderName) => "",
    }
}

section! {
    /// `[governance]`
    GovernanceSettings {
        /// `false` turns the section off.
        enabled: bool = Kind::Flag => "true",
        /// What the ledger records: `retries` (with denials and give-ups), `all`, or `none`.
        audit: Audit = Audit::KIND => "retries",
        /// What must hold for each attempt. It adds to an earlier list, which only `[]` lifts.
        require: Vec<Requirement> = Kind::List(&Requirement::KIND) => "",
        /// What consent is asked for, unless the request declares it. Built in: the service's name.
        purpose: Option<String> = Kind::Name,
        /// These calls erase the subject's data, and so need no consent.
        erasure: bool = Kind::Flag => "false",
        /// The dataset that these calls carry.
        dataset: Option<String> = Kind::Name,
        /// Where restricted datasets may go, each as `DATASET -> DESTINATION`. `DATASET` alone may go nowhere. It adds to an earlier list, which only `[]` lifts.
        restricted: Vec<Restriction> = Kind::List(&Kind::Restriction) => "",
        /// How long a gate, the consent records or the ledger may take before the attempt is denied.
        timeout: Duration = Kind::Duration(MILLISECOND, DAY) => "5s",
        /// Files of Cedar rules, relative to the file that names them. Each must allow an attempt. It adds to an earlier list, which only `[]` lifts.
        rules: Vec<PathBuf> = Kind::List(&Kind::File) => "",
    }
}

section! {
    /// `[proxy]`. The proxy checks the addresses.
    ProxySettings {
        /// `false` turns the section off.
        enabled: bool = Kind::Flag => "true",
        /// Where callers connect, such as `127.0.0.1:8080`.
        listen: Option<String> = Kind::Name,
        /// Where requests go, such as `https://api.example.com/v1`.
        upstream: Option<String> = Kind::Url,
        /// Take only requests for these hosts, such as `api.internal` or `*.example.com`.
        hosts: Vec<String> = Kind::List(&Kind::Name) => "",
        /// Take only requests under this path, which is removed from them.
        path_prefix: Option<String> = Kind::Name,
        /// Send the caller's Host header, as a SigV4 signature needs.
        preserve_host: bool = Kind::Flag => "false",
        /// Speak only HTTP/2 to the upstream, even without TLS.
        http2: bool = Kind::Flag => "false",
        /// How long the name look-up, TCP and TLS may take together.
        connect_timeout: Duration = Kind::Duration(MILLISECOND, DAY) => "5s",
        /// PEM certificates to trust instead of the system's.
        ca_file: Option<PathBuf> = Kind::File,
        /// A PEM certificate chain to present to the upstream.
        client_cert: Option<PathBuf> = Kind::File,
        /// Its private key, unless that is in the same file.
        client_key: Option<PathBuf> = Kind::File,
        /// A PEM certificate chain with which to serve callers over TLS.
        tls_cert: Option<PathBuf> = Kind::File,
        /// Its private key, unless that is in the same file.
        tls_key: Option<PathBuf> = Kind::File,
    }
}

words! {
    /// `repeat`
    RepeatSetting { Auto = "auto", Inference = "inference", Safe = "safe", Never = "never" }
}
words! {
    /// `telemetry.spans`
    Spans { Always = "always", Auto = "auto", Never = "never" }
}
words! {
    /// `idempotency.on_unknown`
    OnUnknown { Block = "block", Rerun = "rerun" }
}
words! {
    /// `governance.audit`
    Audit { Retries = "retries", All = "all", None = "none" }
}
words! {
    /// One item of `governance.require`.
    Requirement { Consent = "consent", Masked = "masked", Validated = "validated", Gate = "gate" }
}
words!(impl Priority { High = "high", Normal = "normal", Low = "low" });

impl RepeatSetting {
    /// `None` leaves it to the protocol.
    pub(crate) fn stated(self) -> Option<Repeat> {
        match self {
            Self::Auto | Self::Inference => None,
            Self::Safe => Some(Repeat::Safe),
            Self::Never => Some(Repeat::Never),
        }
    }
}

spelled!(Repeat as RepeatSetting: |repeat| match repeat {
    Repeat::Safe => "safe",
    Repeat::Never => "never",
});

impl FromValue for Scope {
    fn from_value(value: &Value) -> Option<Self> {
        match value.as_text()? {
            "none" => Some(Self::None),
            "code" => Some(Self::Code),
            other => Some(Self::Header(other.strip_prefix("header:")?.to_owned())),
        }
    }
}

spelled!(Scope as Scope: |scope| match scope {
    Scope::None => "none".to_owned(),
    Scope::Code => "code".to_owned(),
    Scope::Header(name) => format!("header:{name}"),
});

/// `hedge.after`
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HedgeAfter {
    /// The 95th percentile of the last 1,000 successes.
    P95,
    /// This long.
    Fixed(Duration),
}

impl HedgeAfter {
    pub(crate) fn fixed(self) -> Option<Duration> {
        match self {
            Self::P95 => None,
            Self::Fixed(time) => Some(time),
        }
    }
}

impl FromValue for HedgeAfter {
    fn from_value(value: &Value) -> Option<Self> {
        let after = Duration::from_value(value).map_or(Self::P95, Self::Fixed);
        (*value != Value::Invalid).then_some(after)
    }
}

spelled!(HedgeAfter as HedgeAfter: |after| after.fixed().map_or("p95".to_owned(), format_duration));
spelled!(Duration as HedgeAfter: |time| format_duration(time));
