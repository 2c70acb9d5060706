//! Which operation a request belongs to.
//!
//! Nobody here knows how the server will read a path, and rewriting it would break signatures and
//! object keys. So each reading names a candidate, and the most careful candidate applies.
#![cfg_attr(not(feature = "http-core"), allow(dead_code))]

use super::{Fit, readings};
use crate::policy::{Audit, Policy, Settings, safeguards};

/// An operation's index, or `None` for the service's own settings.
type Candidate = Option<usize>;

#[derive(Clone, Copy, Default)]
pub(crate) struct Choice {
    pub(crate) operation: Candidate,
    pub(crate) lacks: Lacks,
}

/// Which of the other candidates' safeguards the chosen one does not have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Lacks {
    #[default]
    Nothing,
    /// The request must then not be repeated.
    RetryRules,
    /// Nothing can stand in for these, so the request must be refused.
    GovernanceOrKeys,
}

impl Policy {
    /// The operation that takes this request. A plain path allocates nothing.
    #[inline]
    pub(crate) fn operation_matching(&self, method: &str, path: &str) -> Choice {
        match self.operations.is_empty() {
            true => Choice::default(),
            false => self.choose(method, path),
        }
    }

    fn choose(&self, method: &str, path: &str) -> Choice {
        let mut others = Vec::new();
        let as_written = self.first_fit(method, path, &mut others);
        for reading in readings::others(path) {
            let exact = self.first_fit(method, &reading, &mut others);
            others.push(exact);
        }
        if others.iter().all(|other| *other == as_written) {
            return Choice {
                operation: as_written,
                lacks: Lacks::Nothing,
            };
        }
        others.push(as_written);
        others.sort_by_key(|other| (other.is_none(), *other != as_written, *other));
        others.dedup();
        self.most_careful(method, &others)
    }

    /// The same, for a request whose path a router has shortened from the one that was `sent`.
    #[cfg(feature = "axum-08")]
    pub(crate) fn operation_matching_either(&self, method: &str, sent: &str, path: &str) -> Choice {
        let [by_sent, by_own] = [sent, path].map(|path| self.operation_matching(method, path));
        let mut choice = match [by_sent.operation, by_own.operation] {
            both @ [Some(_), Some(_)] => self.most_careful(method, &both),
            [Some(_), None] => by_sent,
            [None, _] => by_own,
        };
        choice.lacks = choice.lacks.max(by_sent.lacks).max(by_own.lacks);
        choice
    }

    /// The first exact fit. Loose ones before it are added to `loose`.
    fn first_fit(&self, method: &str, path: &str, loose: &mut Vec<Candidate>) -> Candidate {
        for (at, operation) in self.operations.iter().enumerate() {
            match operation
                .matcher
                .as_ref()
                .map(|matcher| matcher.fit(method, path))
            {
                Some(Fit::Exact) => return Some(at),
                Some(Fit::Loose) => loose.push(Some(at)),
                Some(Fit::No) | None => {}
            }
        }
        None
    }

    /// The first of those that lack the least.
    fn most_careful(&self, method: &str, candidates: &[Candidate]) -> Choice {
        let takes_keys = !matches!(method, "GET" | "HEAD" | "OPTIONS" | "TRACE" | "QUERY");
        let settings = |at: Candidate| at.map_or(&self.base, |at| &self.operations[at].settings);
        let choices = candidates.iter().map(|&operation| {
            let lacks = (candidates.iter())
                .map(|&other| lacks(settings(operation), settings(other), takes_keys));
            Choice {
                operation,
                lacks: lacks.max().unwrap_or_default(),
            }
        });
        // A refusal goes to an operation that can record it.
        let is_unrecorded = |it: &Choice| {
            let governance = settings(it.operation).governance.as_ref();
            it.lacks == Lacks::GovernanceOrKeys
                && governance.is_none_or(|it| it.audit == Audit::None)
        };
        (choices.min_by_key(|it| (it.lacks, is_unrecorded(it)))).unwrap_or_default()
    }
}

fn lacks(chosen: &Settings, other: &Settings, takes_keys: bool) -> Lacks {
    if !safeguards::lost_governance(other, chosen).is_empty()
        || (takes_keys && !safeguards::lost_idempotency(other, chosen).is_empty())
    {
        Lacks::GovernanceOrKeys
    } else if !safeguards::lost_retry_rules(other, chosen).is_empty() {
        Lacks::RetryRules
    } else {
        Lacks::Nothing
    }
}
