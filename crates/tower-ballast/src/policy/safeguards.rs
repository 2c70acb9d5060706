//! The settings that keep work from being repeated, or data from being sent, and what weakens them.

use super::fallback;
use super::key::join;
use super::problem::{PolicyError, Problem};
use super::resolve::Policy;
use super::restriction::Restriction;
use super::set::PolicySet;
use super::settings::{Audit, OnUnknown, RepeatSetting, Requirement, Settings};
use super::source::Source;
use super::values::{Value, Values};

/// The keys or sections in which `new` allows something that `old` does not.
fn lost(old: &Settings, new: &Settings) -> Vec<&'static str> {
    let kinds = [lost_governance, lost_idempotency, lost_retry_rules];
    kinds.iter().flat_map(|lost| lost(old, new)).collect()
}

pub(super) fn lost_retry_rules(old: &Settings, new: &Settings) -> Vec<&'static str> {
    let repeats = |settings: &Settings| match settings.repeat {
        RepeatSetting::Never => 0,
        RepeatSetting::Auto => 1,
        RepeatSetting::Inference => 2,
        RepeatSetting::Safe => 3,
    };
    let trusts_keys = new.retry.upstream_honors_key && !old.retry.upstream_honors_key;
    let (was, now) = (&old.retry, &new.retry);
    let lifts_a_code = (was.never_retry.iter()).any(|code| !now.never_retry.contains(code));
    let lifts_the_list = was.only_retry.is_some() && now.only_retry.is_none();
    let began_retrying =
        (!was.enabled || was.max_attempts == 1) && now.enabled && now.max_attempts > 1;
    named([
        ("retry.enabled", began_retrying && !was.enabled),
        ("retry.max_attempts", began_retrying && was.enabled),
        ("retry.never_retry", lifts_a_code),
        ("retry.only_retry", lifts_the_list),
        ("repeat", repeats(new) > repeats(old)),
        ("retry.upstream_honors_key", trusts_keys),
    ])
}

pub(super) fn lost_governance(old: &Settings, new: &Settings) -> Vec<&'static str> {
    let [old, new] = [old, new].map(|all| all.governance.as_ref().filter(|it| it.enabled));
    let (Some(old), Some(new)) = (old, new) else {
        return named([("governance", old.is_some())]);
    };
    let recorded = |audit: &Audit| match audit {
        Audit::None => 0,
        Audit::Retries => 1,
        Audit::All => 2,
    };
    let asked_consent = old.require.contains(&Requirement::Consent) && !old.erasure;
    let goes_further = |was: &Restriction| {
        let mut routes = new
            .restricted
            .iter()
            .filter(|now| now.dataset == was.dataset)
            .peekable();
        routes.peek().is_none()
            || routes.any(|now| now.destination.is_some() && !old.restricted.contains(now))
    };
    named([
        (
            "governance.require",
            old.require.iter().any(|it| !new.require.contains(it)),
        ),
        (
            "governance.audit",
            recorded(&new.audit) < recorded(&old.audit),
        ),
        ("governance.erasure", asked_consent && new.erasure),
        (
            "governance.purpose",
            asked_consent && new.purpose != old.purpose,
        ),
        (
            "governance.dataset",
            old.dataset.is_some() && new.dataset != old.dataset,
        ),
        (
            "governance.restricted",
            old.restricted.iter().any(goes_further),
        ),
        (
            "governance.rules",
            old.rules.iter().any(|file| !new.rules.contains(file)),
        ),
    ])
}

pub(super) fn lost_idempotency(old: &Settings, new: &Settings) -> Vec<&'static str> {
    let [old, new] = [old, new].map(|all| all.idempotency.as_ref().filter(|it| it.enabled));
    let (Some(old), Some(new)) = (old, new) else {
        return named([("idempotency", old.is_some())]);
    };
    let reruns = new.on_unknown == OnUnknown::Rerun && new.on_unknown != old.on_unknown;
    named([
        ("idempotency.scope", new.scope != old.scope),
        ("idempotency.required", old.required && !new.required),
        ("idempotency.ttl", new.ttl < old.ttl),
        ("idempotency.on_unknown", reruns),
        (
            "idempotency.same_credentials",
            old.same_credentials && !new.same_credentials,
        ),
    ])
}

fn named<const N: usize>(keys: [(&'static str, bool); N]) -> Vec<&'static str> {
    keys.into_iter()
        .filter_map(|(key, is_lost)| is_lost.then_some(key))
        .collect()
}

impl PolicySet {
    /// A file that was cut short can only leave things out. So a safeguard of `before` may be
    /// overruled here, but not dropped in silence.
    pub(crate) fn refuse_omitted_safeguards(&self, before: &PolicySet) -> Result<(), PolicyError> {
        for old in before.iter() {
            if let Some(key) = self.get(old.name()).ok().and_then(|new| omitted(old, new)) {
                let problem = Problem::error(format!(
                    "the policy of `{}` has lost `{key}`, as a half-written file would",
                    old.name()
                ));
                let help =
                    "if that is meant, write the weaker value or `enabled = false`, or restart";
                return Err(problem.suggesting(Some(help)).into());
            }
        }
        Ok(())
    }
}

fn omitted(old: &Policy, new: &Policy) -> Option<String> {
    let unstated = |was: (&Settings, &Values), now: (&Settings, &Values)| {
        if let (Some(before), Some(after)) = (&was.0.fallback, &now.0.fallback)
            && fallback::omits_a_removal(before, after)
        {
            return Some("fallback.remove");
        }
        lost(was.0, now.0).into_iter().find(|key| {
            let key = match now.1.entry(key) {
                Some(entry) if entry.value == Value::Section => join(key, "enabled"),
                _ => (*key).to_owned(),
            };
            let inherits = |policy: &Policy| policy.inherited_lists.contains(&key.as_str());
            precedence(new, now.1, &key) < precedence(old, was.1, &key).max(1)
                || (inherits(old) && !inherits(new))
        })
    };
    if let Some(key) = unstated((&old.base, &old.values), (&new.base, &new.values)) {
        return Some(key.to_owned());
    }
    old.operations.iter().find_map(|was| {
        let table = join("operations", &was.name);
        let named = new.operations.iter().find(|now| now.name == was.name);
        let renamed = || {
            (new.operations.iter()).find(|now| now.matcher.is_some() && now.matcher == was.matcher)
        };
        let Some(now) = named.or_else(renamed) else {
            return unstated((&was.settings, &was.values), (&new.base, &new.values)).map(|_| table);
        };
        // With no `match` its requests fall to the service; with half of one it takes the service's.
        let moved = match (&was.matcher, &now.matcher) {
            (Some(_), None) => lost(&now.settings, &new.base),
            (Some(before), Some(after)) if after.omits_part_of(before) => {
                lost(&new.base, &now.settings)
            }
            _ => Vec::new(),
        };
        let key = unstated((&was.settings, &was.values), (&now.settings, &now.values));
        Some(join(&table, key.or(moved.first().map(|_| "match"))?))
    })
}

/// How late the source of `key` comes among those that override one another.
fn precedence(policy: &Policy, values: &Values, key: &str) -> u8 {
    let entry = values.entry(key);
    match entry.map(|entry| &entry.source) {
        None | Some(Source::BuiltIn | Source::Derived(_)) => 0,
        Some(source) if source.is_defaults() => 1,
        Some(Source::Preset(_)) => 2,
        Some(Source::File { .. } | Source::Program(_)) if entry == policy.values.entry(key) => 3,
        Some(Source::File { .. } | Source::Program(_)) => 4,
        Some(Source::Variable(_)) => 5,
    }
}
