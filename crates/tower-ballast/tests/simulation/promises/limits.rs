//! Deadlines and permits.

use super::Verdict;
use crate::scenario::{Layer, Scenario};
use crate::trace::{Note, Trace};

pub(super) fn nothing_sent_late(scenario: &Scenario, trace: &Trace) -> Verdict {
    let mut cases = 0;
    for (at, note) in &trace.notes {
        if let Note::Sent { call, expired } = *note
            && scenario.hops[trace.calls[call].hop].has_timeout()
        {
            // Keyed work has a deadline of its own, which is the ambient one.
            let callers = trace.calls[call]
                .deadline
                .filter(|_| !trace.calls[call].detached);
            let in_time = !expired && callers.is_none_or(|deadline| *at < deadline);
            case!(cases, in_time, "call {call} was sent at {at} ms");
        }
    }
    Ok(cases)
}

pub(super) fn nothing_waits_late(scenario: &Scenario, trace: &Trace) -> Verdict {
    let (mut cases, mut started) = (0, trace.per_call(0));
    for (at, note) in &trace.notes {
        match *note {
            Note::Started { call } => started[call] = *at,
            Note::Ended { call, .. } => {
                let Some(deadline) = trace.calls[call].deadline else {
                    continue;
                };
                case!(
                    cases,
                    *at <= deadline.max(started[call]),
                    "call {call} ended at {at} ms, not by {deadline} ms"
                );
            }
            Note::Answered { call, attempt, .. } => {
                let shape = &scenario.hops[trace.calls[call].hop];
                let outlives = trace.calls[call].detached
                    && shape.has_in_order(&[Layer::Attempt, Layer::Keys]);
                if shape.has(Layer::Attempt) && !outlives {
                    let took = at - trace.notes[attempt].0;
                    case!(
                        cases,
                        took <= shape.most(|s| s.attempt),
                        "an attempt of call {call} took {took} ms"
                    );
                }
            }
            _ => {}
        }
    }
    let ended = trace
        .notes
        .iter()
        .filter(|(_, note)| matches!(note, Note::Ended { .. }))
        .count();
    case!(cases, ended == trace.calls.len(), "a call never ended");
    Ok(cases)
}

pub(super) fn permits_come_back(_: &Scenario, trace: &Trace) -> Verdict {
    let mut cases = 0;
    for (_, note) in &trace.notes {
        if let Note::PermitsHeld { hop, count } = *note {
            case!(cases, count == 0, "hop {hop} still holds {count} permits");
        }
    }
    Ok(cases)
}
