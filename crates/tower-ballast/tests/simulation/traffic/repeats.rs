//! The promises about a call's further attempts: retries, hedges, and what is reported of them.

use tower_ballast::{EventKind, Stop};

use super::plan::{ATTEMPT, HEDGE_AFTER, Plan};
use super::promises::answered;
use super::world::Facts;
use crate::promises::Verdict;

/// Whether the caller's ending is that of one call to a client's stack.
fn is_plain_client(plan: &Plan) -> bool {
    !plan.is_server && !plan.has_outer_retry
}

pub(super) fn none_after_the_reload(plan: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    if !plan.reload_forbids_repeats || !is_plain_client(plan) {
        return Ok(cases);
    }
    for number in 0..facts.calls.len() {
        let mut since_work = facts.visits_of(number).skip_while(|it| !it.does_work);
        if since_work.next().is_some() {
            let repeat = since_work.find(|it| it.at > facts.reloaded_at);
            case!(cases, repeat.is_none(), "{repeat:?}");
        }
    }
    Ok(cases)
}

pub(super) fn hedge_is_awaited(plan: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    if !plan.hedges || !is_plain_client(plan) {
        return Ok(cases);
    }
    let faults = [
        "HTTP_502",
        "HTTP_429",
        "ConnectionResetError",
        "ReadTimeoutError",
    ];
    for (number, call, ending) in answered(facts) {
        if !faults.contains(&&*ending.outcome) || ending.at + ATTEMPT >= call.deadline {
            continue;
        }
        for hedge in facts.visits_of(number).filter(|it| it.beside_of_call > 0) {
            let had_its_time = hedge.ended >= Some(hedge.at + ATTEMPT);
            case!(cases, hedge.was_answered || had_its_time, "{hedge:?}");
        }
    }
    Ok(cases)
}

pub(super) fn slow_call_is_hedged(plan: &Plan, facts: &Facts) -> Verdict {
    /// The hedges that a new stack may send before it has earned any.
    const ALLOWED_AT_FIRST: usize = 10;
    let mut cases = 0;
    if !plan.hedges || plan.has_faults || plan.is_server || plan.has_replicas {
        return Ok(cases);
    }
    let slow = facts.visits.iter().filter(|visit| {
        let is_first = facts.visits_of(visit.call).next() == Some(visit);
        is_first && facts.calls[visit.call].is_safe && visit.head_after > HEDGE_AFTER
    });
    for first in slow.take(ALLOWED_AT_FIRST) {
        let due = first.at + HEDGE_AFTER;
        if first.ended > Some(due) && due < facts.reloaded_at {
            let received = facts
                .visits_of(first.call)
                .nth(1)
                .and_then(|hedge| hedge.received);
            case!(
                cases,
                received == Some(facts.calls[first.call].upload),
                "{first:?}"
            );
        }
    }
    Ok(cases)
}

pub(super) fn attempts_are_counted(plan: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    // Keyed work goes on after its caller has been answered.
    for (number, _, ending) in answered(facts).filter(|it| is_plain_client(plan) && !it.1.has_key) {
        let sent = facts.visits_of(number).count();
        case!(
            cases,
            ending.attempts as usize == sent,
            "call: {number} got {ending:?}"
        );
    }
    Ok(cases)
}

pub(super) fn announced_retry_is_real(_: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    for (index, (at, call, event)) in facts.events.iter().enumerate() {
        let EventKind::Retrying { delay, .. } = event else {
            continue;
        };
        let due = at + delay.as_millis() as u64;
        let too_soon = facts.events[index..].iter().find(|(then, other, event)| {
            let is_refused = matches!(event, EventKind::Failed { report, .. } if report.stop() == Some(Stop::Refused));
            other == call && is_refused && *then < due
        });
        case!(
            cases,
            too_soon.is_none(),
            "call: {call} announced {event:?}, and then {too_soon:?}"
        );
    }
    Ok(cases)
}
