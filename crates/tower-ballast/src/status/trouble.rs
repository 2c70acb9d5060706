//! Spells of trouble: when one begins, when it is over, and the sentence that describes it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::series::Series;
use super::text::{age, percent};
use super::{Causes, Trouble};

/// Trouble is over when it has not been seen for this long, and something has been answered since.
const QUIET: Duration = Duration::from_secs(30);
/// With no answer since, it is taken to be over after this long.
const FORGOTTEN: Duration = Duration::from_secs(300);
/// A sentence says when its trouble was last seen, if that is longer ago than this.
const RECENT: Duration = Duration::from_secs(5);
/// This many rejected credentials are trouble, if they are four in five of the answers.
const REJECTIONS: u64 = 10;

/// In the order in which they are shown: causes before their effects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    StoreDown,
    /// The store does not renew a share of a fleet's limit.
    ShareStale,
    GovernanceDown,
    Injecting,
    FallbackKey,
    FallbackUnfit,
    Unauthorized,
    QuotaSpent,
    Throttled,
    Failing,
    /// With what the calls wait for.
    Waiting(&'static str),
    Shedding,
    FallingBack,
    GivingUp,
    UnknownOutcome,
}

impl Kind {
    /// Its name in JSON and in the log.
    fn name(self) -> &'static str {
        match self {
            Self::StoreDown | Self::ShareStale => "store-down",
            Self::GovernanceDown => "governance-down",
            Self::Injecting => "injecting",
            Self::FallbackKey | Self::FallbackUnfit => "fallback-unusable",
            Self::Unauthorized => "unauthorized",
            Self::QuotaSpent => "quota-spent",
            Self::Throttled => "throttled",
            Self::Failing => "failing",
            Self::Waiting(_) => "waiting",
            Self::Shedding => "shedding",
            Self::FallingBack => "falling-back",
            Self::GivingUp => "giving-up",
            Self::UnknownOutcome => "unknown-outcome",
        }
    }

    fn headline(self) -> &'static str {
        match self {
            Self::StoreDown | Self::ShareStale => "the store is failing",
            Self::GovernanceDown => "governance cannot check or record calls",
            Self::Injecting => "the policy injects failures",
            Self::FallbackKey | Self::FallbackUnfit => "a fallback is unusable",
            Self::Unauthorized => "credentials are rejected",
            Self::QuotaSpent => "a quota is spent",
            Self::Throttled => "attempts are throttled",
            Self::Failing => "attempts are failing",
            Self::Waiting(_) => "calls are waiting",
            Self::Shedding => "calls are shed",
            Self::FallingBack => "calls go to a fallback",
            Self::GivingUp => "calls are given up",
            Self::UnknownOutcome => "outcomes are unknown",
        }
    }

    /// Every backend fails now and then. For these kinds, trouble takes this many failures, which are
    /// at least one in so many calls.
    fn threshold(self) -> Option<(u64, u64)> {
        match self {
            Self::Failing | Self::Throttled => Some((3, 20)),
            Self::GivingUp => Some((1, 100)),
            _ => None,
        }
    }
}

/// A kind, and its endpoint unless it is about the whole service.
pub(super) type Key = (Kind, Option<Arc<str>>);

/// One sign of trouble.
#[derive(Clone, Copy)]
pub(super) struct Sign<'a> {
    pub(super) code: &'a str,
    /// It is trouble by itself, whatever the threshold.
    pub(super) is_grave: bool,
    /// The words of an error, or advice.
    pub(super) detail: Option<&'a str>,
}

impl<'a> Sign<'a> {
    pub(super) fn of(code: &'a str) -> Self {
        Self {
            code,
            is_grave: false,
            detail: None,
        }
    }
}

#[derive(Debug)]
struct Spell {
    since: Instant,
    last_seen: Instant,
    causes: Causes,
    detail: Option<String>,
    /// [`Series::answered`] at the start, and at the last sign.
    answered: (u64, u64),
    /// It has passed its threshold.
    is_announced: bool,
}

/// The start or the end of a spell, to be logged once the books are unlocked.
#[derive(Debug)]
pub(super) struct News {
    key: Key,
    cause: String,
    lasted: Option<Duration>,
}

impl News {
    pub(super) fn log(&self, service: &str) {
        let ((kind, endpoint), cause) = (&self.key, &*self.cause);
        let (headline, trouble) = (kind.headline(), kind.name());
        let endpoint = endpoint.as_deref().filter(|name| !name.is_empty());
        match self.lasted.map(age) {
            None => tracing::info!(
                service,
                trouble,
                endpoint,
                cause,
                "trouble began: {headline}"
            ),
            Some(time) => tracing::info!(
                service,
                trouble,
                endpoint,
                cause,
                "trouble ended after {time}"
            ),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Troubles {
    spells: BTreeMap<Key, Spell>,
    pub(super) news: Vec<News>,
}

impl Troubles {
    /// `series` has the figures of the key's endpoint or service, with this sign in them.
    pub(super) fn note(&mut self, key: Key, sign: Sign<'_>, series: &Series, now: Instant) {
        let new = || Spell {
            since: now,
            last_seen: now,
            causes: Causes::default(),
            detail: None,
            answered: (series.answered, series.answered),
            is_announced: false,
        };
        let spell = self.spells.entry(key.clone()).or_insert_with(new);
        let threshold = key.0.threshold().filter(|_| !sign.is_grave);
        // Earlier failures that were this sparse are not the start of this trouble.
        let is_sparse = |(_, one_in)| spell.answered_since(series) > spell.causes.total() * one_in;
        // Rejections count as answers. A client that is challenged before each request gets one in two.
        let is_rejection = key.0 == Kind::Unauthorized;
        let is_mixed = is_rejection && spell.answered_since(series) * 4 > spell.causes.total() * 5;
        if !spell.is_announced && (is_mixed || key.0.threshold().is_some_and(is_sparse)) {
            *spell = new();
        }
        spell.causes.add(sign.code);
        if let Some(detail) = sign.detail {
            spell.detail = Some(detail.to_owned());
        }
        let is_trouble = match threshold {
            Some((least, one_in)) => spell.causes.total() >= least && series.fails_one_in(one_in),
            None if is_rejection => spell.causes.total() >= REJECTIONS && !is_mixed,
            None => true,
        };
        if is_trouble || !spell.is_announced {
            (spell.last_seen, spell.answered.1) = (now, series.answered);
        }
        if is_trouble && !std::mem::replace(&mut spell.is_announced, true) {
            self.news.push(News {
                cause: spell.cause(key.0),
                key,
                lasted: None,
            });
        }
    }

    /// Ends the spells that are over. `series` finds the figures that a key is about.
    pub(super) fn review<'a>(&mut self, series: impl Fn(&Key) -> Option<&'a Series>, now: Instant) {
        self.spells.retain(|key, spell| {
            let series = series(key);
            if series.is_some_and(|series| waiting(key.0, series) > 0) {
                spell.last_seen = now;
            }
            let has_answered = series.is_none_or(|series| series.answered > spell.answered.1);
            let is_over = now - spell.last_seen >= if has_answered { QUIET } else { FORGOTTEN };
            if is_over && spell.is_announced {
                self.news.push(News {
                    key: key.clone(),
                    cause: spell.cause(key.0),
                    lasted: Some(spell.last_seen - spell.since),
                });
            }
            !is_over
        });
    }

    /// `limit` describes what holds back the calls that wait at an endpoint for some cause.
    pub(super) fn describe<'a>(
        &self,
        service: &str,
        series: impl Fn(&Key) -> Option<&'a Series>,
        limit: impl Fn(&str, &str) -> Option<String>,
        now: Instant,
    ) -> Vec<Trouble> {
        let spells = self.spells.iter().filter(|(_, spell)| spell.is_announced);
        let described = spells.filter_map(|(key @ (kind, endpoint), spell)| {
            let (series, endpoint) = (series(key)?, endpoint.as_deref().unwrap_or_default());
            let (what, waiting) = (spell.what(*kind, endpoint, series), waiting(*kind, series));
            let cause = match kind {
                // The queue that calls are in now stands for those that they were in before.
                Kind::Waiting(_) if waiting == 0 && series.has_queue() => return None,
                Kind::Waiting(cause) => limit(endpoint, cause),
                _ => None,
            };
            let (cause, quiet) = (
                cause.unwrap_or_else(|| spell.cause(*kind)),
                now - spell.last_seen,
            );
            let latest = match kind {
                Kind::Waiting(_) if waiting > 0 => format!("; {waiting} waiting now"),
                _ if quiet > RECENT => format!("; last seen {} ago", age(quiet)),
                _ => String::new(),
            };
            let lasted = now - spell.since;
            let sentence = format!("{what} for {}: {cause}{latest}", age(lasted));
            Some(Trouble::new(
                service,
                endpoint,
                kind.name(),
                lasted,
                sentence,
            ))
        });
        described.collect()
    }
}

fn waiting(kind: Kind, series: &Series) -> u32 {
    match kind {
        Kind::Waiting(cause) => series.waiting_for(cause),
        _ => 0,
    }
}

impl Spell {
    fn answered_since(&self, series: &Series) -> u64 {
        series.answered.saturating_sub(self.answered.0)
    }

    fn what(&self, kind: Kind, endpoint: &str, series: &Series) -> String {
        let (count, answered) = (self.causes.total(), self.answered_since(series));
        let share = percent(count, count + answered);
        let attempts = match answered {
            0 => "every attempt".to_owned(),
            _ => format!("{share} of attempts"),
        };
        let who = if endpoint.is_empty() {
            "the backend"
        } else {
            endpoint
        };
        match kind {
            Kind::StoreDown => "the store of idempotency keys has been failing".into(),
            Kind::ShareStale => "the store of shared limits has been failing".into(),
            Kind::GovernanceDown => "governance has been unable to check or record calls".into(),
            Kind::Injecting => "the policy's [inject] has been failing attempts on purpose".into(),
            Kind::FallbackKey | Kind::FallbackUnfit => {
                format!("the fallback {who} has been unusable")
            }
            Kind::Unauthorized => format!("{who} has been rejecting credentials"),
            Kind::QuotaSpent => format!("{who} has been reporting spent quota or credit"),
            Kind::Throttled => format!("{who} has been throttling {attempts}"),
            Kind::Failing => format!("{who} has been failing {attempts}"),
            Kind::Waiting(_) if endpoint.is_empty() => "calls have been queuing".into(),
            Kind::Waiting(_) => format!("calls to {who} have been queuing"),
            Kind::Shedding => format!("{share} of calls have been shed"),
            Kind::FallingBack => "calls have been going to a fallback".into(),
            Kind::GivingUp if answered == 0 => "every call has been failing".into(),
            Kind::GivingUp => format!("{share} of calls have been failing"),
            Kind::UnknownOutcome => "keyed work has been ending with no known outcome".into(),
        }
    }

    fn cause(&self, kind: Kind) -> String {
        let count = self.causes.total();
        let s = if count == 1 { "" } else { "s" };
        let cause = match kind {
            Kind::StoreDown => format!("{count} error{s}, and keyed calls do not run without it"),
            Kind::ShareStale => format!("{count} error{s}, so this process keeps its last share"),
            Kind::Injecting => format!("{count} attempt{s}"),
            Kind::FallbackKey => {
                "it rejects the key that it is sent, or that key's credit is spent".into()
            }
            Kind::FallbackUnfit => {
                "it lacks the model or the route, or its key may not use it".into()
            }
            Kind::Waiting(cause) => format!("they wait for {}", awaited(cause)),
            Kind::UnknownOutcome => {
                format!("{count} key{s}; see `ballast keys list --state unknown`")
            }
            _ => self.causes.to_string(),
        };
        match &self.detail {
            Some(detail) => format!("{cause} ({detail})"),
            None => cause,
        }
    }
}

fn awaited(cause: &str) -> &str {
    match cause {
        "breaker" => "its open breaker",
        "concurrency" => "room under the concurrency limit",
        "rate" => "the rate limit",
        "tokens" => "the token limit",
        "quota" => "the quota that its replies say is nearly spent",
        "pause" => "the end of a pause that it asked for",
        "warmup" => "it to start",
        "overload" => "it to have room for a retry",
        "endpoint" => "the service to have an endpoint",
        other => other,
    }
}
