//! Rules that span several keys or sources.

use std::time::Duration;

use super::adaptive;
use super::breakers::OnOpen;
use super::key::{Key, join};
use super::overlay::OperationOverlay;
use super::problem::{Problem, Problems};
use super::source::Source;
use super::table;
use super::values::Values;
use crate::credential::{self, Secrecy};
use crate::idempotency::Scope;

/// Checks the effective `values` of a service, or of the operation whose table `prefix` gave `own`.
pub(super) fn settings(values: &Values, own: &Values, prefix: &str, problems: &mut Problems) {
    let mut check = Check {
        values,
        own,
        prefix,
        problems,
    };
    check.required_keys();
    check.traffic();
    check.scope();

    if values.is_on("timeout") {
        let why = "the total covers every attempt and sleep, so raise it or shorten the attempt";
        check.no_longer("timeout.attempt", "timeout.total", Problem::error, why);
        if values.is_on("warmup") {
            let why = "the total limit ends the wait first";
            check.no_longer("warmup.max", "timeout.total", Problem::warning, why);
        }
    }
    if values.is_on("retry") {
        let why = "every sleep is limited by `max_delay`, so sleeps will not grow";
        check.no_longer("retry.base_delay", "retry.max_delay", Problem::warning, why);
        for path in ["retry.base_delay", "retry.max_delay"] {
            if values.get(path) == Some(Duration::ZERO) {
                check.report(
                    &[path],
                    Problem::warning("retries will follow one another without a sleep"),
                );
            }
        }
        if values.is_on("retry.budget") && values.get("retry.budget.burst") == Some(0_u32) {
            let problem =
                Problem::warning("nothing is retried, whatever `ratio` and `per_second` earn")
                    .suggesting(Some(
                        "a retry must be saved up before it is spent, so write 1 or more",
                    ));
            check.report(&["retry.budget.burst"], problem);
        }
        let codes = |path| values.get::<Vec<String>>(path).unwrap_or_default();
        let never = codes("retry.never_retry");
        for code in codes("retry.also_retry") {
            if never.iter().any(|other| other.eq_ignore_ascii_case(&code)) {
                let message =
                    format!("{code} is in both `also_retry` and `never_retry`, and is not retried");
                check.report(
                    &["retry.also_retry", "retry.never_retry"],
                    Problem::warning(message),
                );
            }
        }
    }
}

struct Check<'a> {
    values: &'a Values,
    own: &'a Values,
    prefix: &'a str,
    problems: &'a mut Problems,
}

impl Check<'_> {
    /// Points at whichever of `paths` the user wrote. For an operation that only inherits the
    /// fault, this is the service's own report again, which is listed once.
    fn report(&mut self, paths: &[&str], problem: Problem) {
        let written = |values: &Values| {
            paths.iter().find_map(|path| {
                let source = &values.entry(path)?.source;
                source.is_written().then(|| (*path, source.clone()))
            })
        };
        let problem = match (written(self.own), written(self.values)) {
            (Some((path, source)), _) => problem.at(&source).for_key(&join(self.prefix, path)),
            (None, Some((path, source))) => problem.at(&source).for_key(path),
            (None, None) => problem,
        };
        self.problems.push(problem);
    }

    fn no_longer(&mut self, short: &str, long: &str, severity: fn(String) -> Problem, why: &str) {
        let time = |path| Some((self.values.get::<Duration>(path)?, self.values.entry(path)?));
        if let (Some((a, first)), Some((b, second))) = (time(short), time(long))
            && a > b
        {
            let message = format!(
                "{short} ({}, {}) is longer than {long} ({}, {})",
                first.value, first.source, second.value, second.source
            );
            let section = short.split('.').next().unwrap_or(short);
            self.report(
                &[short, long, section],
                severity(message).suggesting(Some(why)),
            );
        }
    }

    fn scope(&mut self) {
        if let Some(Scope::Header(name)) = self.values.get("idempotency.scope")
            && credential::header(&name, b"") == Secrecy::Unclear
            && self.values.get("idempotency.public_scope") != Some(true)
        {
            let why =
                "it would be stored; if it is no secret, set `idempotency.public_scope = true`";
            let problem = Problem::error(format!("`{name}` may be a credential"));
            self.report(&["idempotency.scope"], problem.suggesting(Some(why)));
        }
    }

    fn traffic(&mut self) {
        let values = self.values;
        if values.is_on("inject") {
            let problem = Problem::warning("fails or delays calls on purpose");
            self.report(
                &["inject"],
                problem.suggesting(Some("keep it out of production")),
            );
        }
        if values.is_on("endpoints") {
            let has_urls = values
                .get::<Vec<String>>("endpoints.urls")
                .is_none_or(|urls| !urls.is_empty());
            if has_urls == values.is_on("endpoints.dns") {
                self.report(
                    &["endpoints"],
                    Problem::error("needs either `urls` or `dns`"),
                );
            }
        }
        if values.is_on("breaker") && values.get("breaker.on_open") == Some(OnOpen::Wait) {
            for path in adaptive::TIMING_KEYS {
                if values
                    .entry(path)
                    .is_some_and(|entry| entry.source.is_services_own())
                {
                    let problem = Problem::warning(
                        "has no effect on a waiting breaker, which probes at least once a second",
                    );
                    self.report(
                        &[path],
                        problem.suggesting(Some("remove it, or write `on_open = \"refuse\"`")),
                    );
                }
            }
        }
    }

    fn required_keys(&mut self) {
        for (path, key) in table::all() {
            if let Some((section, _)) = path.rsplit_once('.')
                && key.is_required(&path)
                && self.values.is_on(section)
                && self.values.entry(&path).is_none()
            {
                let problem =
                    Problem::error(format!("needs `{}`", key.name)).suggesting(Some(key.doc));
                self.report(&[section], problem.allowing(key.allowed()));
            }
        }
    }
}

impl Key {
    fn is_required(&self, path: &str) -> bool {
        let derived = path == "breaker.slow_after";
        self.default.is_none() && !self.optional && self.kind.keys().is_none() && !derived
    }
}

pub(super) fn shadowed_defaults(
    service: &str,
    defaults: &Values,
    values: &Values,
    problems: &mut Problems,
) {
    for (path, default) in defaults.iter() {
        if let Some(winner) = values.entry(path)
            && matches!(winner.source, Source::Preset(_))
            && winner.value != default.value
        {
            let message = format!(
                "does not apply to `{service}`, whose {} sets {}",
                winner.source, winner.value
            );
            let problem =
                Problem::warning(message).suggesting(Some("set it in the service's own file"));
            problems.push(problem.at(&default.source).for_key(path));
        }
    }
}

pub(super) fn operations(operations: &[OperationOverlay], problems: &mut Problems) {
    let (mut names, mut earlier) = (Vec::new(), Vec::new());
    for later in operations {
        let Some(matcher) = &later.matcher else {
            continue;
        };
        if let Some(takers) = matcher.hidden_by(&earlier) {
            let verb = if takers.len() == 1 { "takes" } else { "take" };
            let takers: Vec<_> = takers
                .iter()
                .map(|at| format!("`{}`", names[*at]))
                .collect();
            let problem = Problem::warning(format!(
                "matches no request: {} {verb} them all",
                takers.join(" and ")
            ))
            .suggesting(Some(
                "the first match wins, so put the narrower operation first",
            ));
            problems.push(
                problem
                    .at(&later.source)
                    .for_key(&join("operations", &later.name)),
            );
        }
        names.push(&later.name);
        earlier.push(matcher);
    }
}
