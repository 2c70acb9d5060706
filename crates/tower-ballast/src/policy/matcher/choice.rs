//! Which operation a request belongs to.
//!
//! Nobody here knows how the server will read a path, and rewriting it would break signatures and
//! object keys. So each reading names a candidate, and the most careful candidate applies.
#![cfg_attr(not(feature = "http-core"), allow(dead_code))]

use super::{Fit, readings};
use crate::policy::{Policy, Settings, safeguards};

/// An operation's index, or `None` for the service's own settings.
type Candidate = Option<usize>;

impl Policy {
    /// The index of the operation that takes this request. A plain path allocates nothing.
    pub(crate) fn operation_matching(&self, method: &str, path: &str) -> Option<usize> {
        if self.operations.is_empty() {
            return None;
        }
        let mut others = Vec::new();
        let as_written = self.first_fit(method, path, &mut others);
        for reading in readings::others(path) {
            let exact = self.first_fit(method, &reading, &mut others);
            others.push(exact);
        }
        if others.iter().all(|other| *other == as_written) {
            return as_written;
        }
        others.push(as_written);
        others.sort_by_key(|other| (other.is_none(), *other != as_written, *other));
        others.dedup();
        self.most_careful(&others)
    }

    /// The same, for a request whose path a router has shortened from the one that was `sent`.
    #[cfg(feature = "axum-08")]
    pub(crate) fn operation_matching_either(
        &self,
        method: &str,
        sent: &str,
        path: &str,
    ) -> Option<usize> {
        match [sent, path].map(|path| self.operation_matching(method, path)) {
            both @ [Some(_), Some(_)] => self.most_careful(&both),
            [by_sent, by_own] => by_sent.or(by_own),
        }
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

    /// The first that keeps all the others' safeguards, or else all their governance.
    fn most_careful(&self, candidates: &[Candidate]) -> Candidate {
        let settings = |at: &Candidate| at.map_or(&self.base, |at| &self.operations[at].settings);
        let keeping = |lost: fn(&Settings, &Settings) -> Vec<&'static str>| {
            candidates.iter().find(|chosen| {
                let kept = |other| lost(settings(other), settings(chosen)).is_empty();
                candidates.iter().all(kept)
            })
        };
        let governed = || {
            candidates
                .iter()
                .find(|at| settings(at).governance.is_some())
        };
        *keeping(safeguards::lost)
            .or_else(|| keeping(safeguards::lost_governance))
            .or_else(governed)?
    }
}
