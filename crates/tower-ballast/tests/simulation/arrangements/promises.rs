//! What must hold whatever stands between the layers.

use std::collections::BTreeSet;

use tower_ballast::Effect;

use super::plan::{Backend, FAILURE_THRESHOLD, MAX_ATTEMPTS, Plan};
use super::world::{Call, Facts};
use crate::promises::{Promise, Verdict};

pub(crate) const PROMISES: [Promise<Plan, Facts>; 6] = [
    ("no arrangement applies unsafe work twice", applied_once),
    (
        "no arrangement reports applied work as not applied",
        not_applied_is_true,
    ),
    (
        "retries do not multiply across middleware",
        within_max_attempts,
    ),
    ("a hung backend opens the breaker", |plan, facts| {
        breaker_opens(Backend::Hangs, plan, facts)
    }),
    (
        "a backend whose bodies fail opens the breaker",
        |plan, facts| breaker_opens(Backend::FailsLate, plan, facts),
    ),
    (
        "a body that fails late is not retried",
        late_failure_is_final,
    ),
];

fn calls(facts: &Facts) -> impl Iterator<Item = (usize, &Call)> {
    facts.0.iter().enumerate().skip(1)
}

fn applied_once(_: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    for (id, call) in calls(facts).filter(|(_, call)| !call.safe) {
        let mut done = BTreeSet::new();
        for work @ (place, _) in &call.applied {
            case!(
                cases,
                done.insert(work),
                "part {place} applied call {id} twice"
            );
        }
    }
    Ok(cases)
}

fn not_applied_is_true(plan: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    for (id, call) in calls(facts) {
        // Out of sight, a bare 429 hides the attempts at safe work that came before it.
        if call.reported == Some(Effect::NotApplied) && (!call.safe || plan.is_in_sight()) {
            case!(
                cases,
                call.applied.is_empty(),
                "part {} applied call {id}",
                call.applied[0].0
            );
        }
    }
    Ok(cases)
}

fn within_max_attempts(plan: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    for (id, call) in calls(facts).filter(|_| plan.is_in_sight()) {
        for branch in BTreeSet::from_iter(&call.sent) {
            let sent = call.sent.iter().filter(|sent| *sent == branch).count();
            case!(
                cases,
                sent <= MAX_ATTEMPTS as usize,
                "call {id} was sent {sent} times"
            );
        }
    }
    Ok(cases)
}

/// The calls come one after another, and each that is sent is at least one failure.
fn breaker_opens(backend: Backend, plan: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    if plan.backend == backend {
        let reached = calls(facts)
            .filter(|(_, call)| !call.sent.is_empty())
            .count();
        let allowed = 1..=FAILURE_THRESHOLD as usize;
        case!(
            cases,
            allowed.contains(&reached),
            "{reached} calls reached the backend"
        );
    }
    Ok(cases)
}

fn late_failure_is_final(plan: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    for (id, call) in calls(facts).filter(|_| plan.backend == Backend::FailsLate) {
        case!(cases, call.sent.len() <= 1, "call {id} was sent again");
    }
    Ok(cases)
}
