//! Each promise, as a check of a finished trace.

/// Counts a case, and ends the check if the promise does not hold in it.
macro_rules! case {
    ($cases:ident, $holds:expr, $($breach:tt)+) => {{
        $cases += 1;
        let holds: bool = $holds;
        if !holds {
            return Err(format!($($breach)+));
        }
    }};
}

mod effects;
mod limits;
mod refusals;
mod retries;

use crate::scenario::{Layer, Scenario};
use crate::trace::{CallId, Trace};

/// How many cases were checked, or the first breach.
pub(crate) type Verdict = Result<usize, String>;
/// Its wording, and its check of what was drawn and what then happened.
pub(crate) type Promise<S, T> = (&'static str, fn(&S, &T) -> Verdict);

pub(crate) const PROMISES: [Promise<Scenario, Trace>; 16] = [
    ("unsafe work is never applied twice", effects::applied_once),
    (
        "applied work is never reported as not applied",
        effects::not_applied_is_true,
    ),
    (
        "a key has one execution and one result",
        effects::once_per_key,
    ),
    (
        "a key is blocked only if its work was sent",
        effects::blocked_for_a_reason,
    ),
    ("retries stay within the budget", retries::within_budget),
    (
        "retries do not multiply between layers",
        retries::within_max_attempts,
    ),
    (
        "retries do not multiply between hops",
        retries::exhaustion_travels,
    ),
    ("a hint is never undercut", retries::hints_are_kept),
    (
        "a pause holds back new calls to its node",
        retries::pauses_are_kept,
    ),
    (
        "nothing is sent after the deadline",
        limits::nothing_sent_late,
    ),
    (
        "nothing waits beyond the deadline",
        limits::nothing_waits_late,
    ),
    ("no readiness permit is leaked", limits::permits_come_back),
    (
        "an open breaker sends nothing",
        refusals::open_sends_nothing,
    ),
    (
        "a half-open breaker admits only its probes",
        refusals::probes_are_bounded,
    ),
    (
        "nothing is sent without consent, or after a denial",
        refusals::consent_is_kept,
    ),
    (
        "a ledger entry comes before its attempt",
        refusals::entry_comes_first,
    ),
];

/// Whether a retry layer may time out on this call's keyed work, and so never learn how it ended.
fn is_out_of_sight(scenario: &Scenario, trace: &Trace, call: CallId) -> bool {
    let call = &trace.calls[call];
    let hides =
        |timeout| scenario.hops[call.hop].has_in_order(&[Layer::Retry, timeout, Layer::Keys]);
    call.detached && (hides(Layer::Total) || hides(Layer::Attempt))
}
