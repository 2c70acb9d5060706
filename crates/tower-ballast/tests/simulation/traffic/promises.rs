//! Each promise of traffic control, as a check of the notes.

use std::collections::{BTreeMap, BTreeSet};

use super::plan::{FALLBACKS, Plan};
use super::repeats;
use super::world::{Call, Ending, Facts};
use crate::promises::{Promise, Verdict};

pub(crate) const PROMISES: [Promise<Plan, Facts>; 17] = [
    (
        "a node never has more at once than its limit, bodies included",
        within_concurrency,
    ),
    ("a node never gets more than its rate", within_rate),
    ("a queue keeps its bound", within_queue_bound),
    ("no slot is idle while a call waits for it", no_idle_slot),
    ("nobody waits or is sent past the deadline", within_deadline),
    ("a call that was shed was never sent", shed_means_unsent),
    (
        "work that was done is never reported as not applied",
        not_applied_is_true,
    ),
    ("unsafe work is done once, over all endpoints", done_once),
    (
        "only a safe call is hedged, and by one attempt",
        only_safe_is_hedged,
    ),
    (
        "a reload that forbids repeats stops those that wait",
        repeats::none_after_the_reload,
    ),
    (
        "a call fails only when none of its attempts is in flight",
        repeats::hedge_is_awaited,
    ),
    (
        "a slow call is hedged, with its whole body",
        repeats::slow_call_is_hedged,
    ),
    (
        "the attempts reported are those that were sent",
        repeats::attempts_are_counted,
    ),
    (
        "a retry that is announced is waited for",
        repeats::announced_retry_is_real,
    ),
    (
        "each credential goes only where it belongs",
        credentials_stay,
    ),
    ("an endpoint that has left gets no new call", only_members),
    ("nothing is left waiting or held", nothing_left),
];

const SHED: [&str; 5] = [
    "ConcurrencyLimit",
    "RateLimit",
    "QueueFull",
    "NoEndpoint",
    "BreakerOpen",
];

/// The calls whose callers stayed for the answer.
pub(super) fn answered(facts: &Facts) -> impl Iterator<Item = (usize, &Call, &Ending)> {
    let calls = facts.calls.iter().enumerate();
    calls.filter_map(|(number, call)| Some((number, call, call.ending.as_ref()?)))
}

fn within_concurrency(plan: &Plan, facts: &Facts) -> Verdict {
    let (mut cases, Some(limit)) = (0, plan.max_concurrency) else {
        return Ok(0);
    };
    for visit in facts
        .visits
        .iter()
        .filter(|it| it.beside_at_node + 1 >= limit)
    {
        case!(cases, visit.beside_at_node < limit, "{visit:?}");
    }
    Ok(cases)
}

fn within_rate(plan: &Plan, facts: &Facts) -> Verdict {
    /// An attempt that was this late may be followed on time.
    const SLACK: u64 = 5;
    let (mut cases, Some(gap)) = (0, plan.rate_gap) else {
        return Ok(0);
    };
    let mut due = BTreeMap::new();
    for visit in &facts.visits {
        let due = due.entry(&visit.node).or_insert(0);
        case!(
            cases,
            visit.at + SLACK >= *due,
            "{visit:?} was due at {due}"
        );
        *due = visit.at.max(*due) + gap;
    }
    Ok(cases)
}

fn within_queue_bound(plan: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    for length in facts.queues.iter().filter(|it| **it >= plan.max_waiting) {
        case!(cases, *length <= plan.max_waiting, "{length} calls waited");
    }
    Ok(cases)
}

fn no_idle_slot(plan: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    if plan.is_adaptive || plan.rate_gap.is_some() || plan.is_routed() {
        return Ok(cases);
    }
    for (number, call) in facts.calls.iter().enumerate() {
        if let Some(first) = facts
            .visits_of(number)
            .next()
            .filter(|it| it.at > call.began)
        {
            let was_just_freed = facts.visits.iter().any(|it| it.ended == Some(first.at));
            case!(cases, was_just_freed, "{first:?}");
        }
    }
    Ok(cases)
}

fn within_deadline(plan: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    for (number, call, ending) in answered(facts) {
        case!(
            cases,
            ending.at <= call.deadline,
            "call: {number} ended at {}",
            ending.at
        );
    }
    for visit in &facts.visits {
        let call = &facts.calls[visit.call];
        // Once some of it may have been done, a client's keyed work has a deadline of its own.
        let mut earlier = facts.visits_of(visit.call).take_while(|it| *it != visit);
        let may_be_done = earlier.any(|it| it.does_work || !it.was_answered);
        if !may_be_done || plan.is_server || !call.has_key {
            case!(cases, visit.at < call.deadline, "{visit:?}");
        }
    }
    Ok(cases)
}

/// So a call that was sent, and whose retry waited in vain, is told of its real failure.
fn shed_means_unsent(plan: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    // An outer retry is a new call to the stack, and a timed breaker refuses a retry at once.
    if plan.has_outer_retry || (plan.has_timed_breaker && !plan.is_adaptive) {
        return Ok(cases);
    }
    for (number, _, ending) in answered(facts).filter(|it| SHED.contains(&&*it.2.outcome)) {
        let is_unsent = facts.visits_of(number).next().is_none();
        case!(
            cases,
            is_unsent && ending.is_not_applied,
            "call: {number} got {ending:?}"
        );
    }
    Ok(cases)
}

fn not_applied_is_true(_: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    for (number, ..) in answered(facts).filter(|it| it.2.is_not_applied) {
        case!(
            cases,
            !facts.visits_of(number).any(|it| it.does_work),
            "call: {number}"
        );
    }
    Ok(cases)
}

fn done_once(plan: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    for number in (0..facts.calls.len()).filter(|it| !facts.calls[*it].is_safe) {
        let since_work = Vec::from_iter(facts.visits_of(number).skip_while(|it| !it.does_work));
        let nodes = BTreeSet::from_iter(since_work.iter().map(|it| &it.node));
        // A node that honours the key does the work once, however often it is asked.
        let times = if plan.honors_key || plan.has_outer_retry {
            nodes.len()
        } else {
            since_work.len()
        };
        if times > 0 {
            case!(cases, times == 1, "call: {number} went on to {nodes:?}");
        }
    }
    Ok(cases)
}

fn only_safe_is_hedged(plan: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    for visit in facts.visits.iter().filter(|it| it.beside_of_call > 0) {
        let may_be_hedged = plan.hedges && !plan.is_server && facts.calls[visit.call].is_safe;
        case!(
            cases,
            may_be_hedged && visit.beside_of_call == 1,
            "{visit:?}"
        );
    }
    Ok(cases)
}

fn credentials_stay(plan: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    for visit in facts.visits.iter().filter(|_| plan.fallbacks > 0) {
        let owner = FALLBACKS.into_iter().find(|node| *node == visit.node);
        case!(
            cases,
            visit.authorization == owner.unwrap_or("caller"),
            "{visit:?}"
        );
    }
    Ok(cases)
}

fn only_members(plan: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    let to_replicas = |node: &str| plan.has_replicas && !FALLBACKS.contains(&node);
    for visit in facts.visits.iter().filter(|it| to_replicas(&it.node)) {
        let began = facts.calls[visit.call].began;
        let first = facts
            .sets
            .iter()
            .rposition(|(at, _)| *at < began)
            .unwrap_or(0);
        let mut sets = facts.sets[first..]
            .iter()
            .take_while(|(at, _)| *at <= visit.at);
        let was_member = sets.any(|(_, set)| set.contains(&&*visit.node));
        case!(cases, was_member, "{visit:?}");
    }
    Ok(cases)
}

fn nothing_left(_: &Plan, facts: &Facts) -> Verdict {
    let mut cases = 0;
    case!(
        cases,
        facts.left_over == 0,
        "{} slots and places",
        facts.left_over
    );
    let running = facts.visits.iter().find(|visit| visit.ended.is_none());
    case!(cases, running.is_none(), "{running:?}");
    Ok(cases)
}
