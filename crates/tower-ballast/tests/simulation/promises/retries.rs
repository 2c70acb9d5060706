//! How many retries there are, and how soon.

use tower_ballast::ErrorKind;

use super::{Verdict, is_out_of_sight};
use crate::scenario::{Layer, NODES, Scenario, Settings};
use crate::trace::{Answer, Note, Outcome, Trace};

/// For each note, whether it is the sending of a retry. Another look at a node that is starting is
/// not one.
pub(super) fn retries(scenario: &Scenario, trace: &Trace) -> Vec<bool> {
    let mut has_tried = trace.per_call(false);
    let is_retry = |(_, note): &(_, Note)| match *note {
        Note::Sent { call, .. } => std::mem::replace(&mut has_tried[call], true),
        Note::Answered {
            call,
            answer: Some(Answer { starting: true, .. }),
            ..
        } => {
            has_tried[call] &= !scenario.hops[trace.calls[call].hop].warmup;
            false
        }
        _ => false,
    };
    trace.notes.iter().map(is_retry).collect()
}

/// For each note, whether it is a retry that was paid for. One that succeeds is refunded, and that may
/// be the last of any call whose caller did not get the backend's failure.
fn paid_retries(scenario: &Scenario, trace: &Trace) -> Vec<bool> {
    let (mut last_sent, mut has_failed) = (trace.per_call(None), trace.per_call(false));
    for (index, (_, note)) in trace.notes.iter().enumerate() {
        match *note {
            Note::Sent { call, .. } => last_sent[call] = Some(index),
            Note::Ended {
                call,
                outcome:
                    Outcome::Failed {
                        kind: None | Some(ErrorKind::Service),
                        ..
                    },
            } => has_failed[call] = true,
            _ => {}
        }
    }
    let mut paid = retries(scenario, trace);
    // Under a policy a learned rate paces the retry of a throttle, in place of the budget.
    let mut may_be_paced = trace.per_call(false);
    for ((_, note), paid) in trace.notes.iter().zip(&mut paid) {
        match *note {
            Note::Answered { call, answer, .. } => {
                let learns = !scenario.hops[trace.calls[call].hop].by_hand;
                may_be_paced[call] = learns && answer.is_some_and(|it| it.throttled);
            }
            Note::Sent { call, .. } => *paid &= !may_be_paced[call],
            _ => {}
        }
    }
    for (last, has_failed) in last_sent.into_iter().zip(has_failed) {
        if let Some(last) = last {
            paid[last] &= has_failed;
        }
    }
    paid
}

pub(super) fn within_budget(scenario: &Scenario, trace: &Trace) -> Verdict {
    let mut cases = 0;
    let mut counts = vec![[(0.0, 0.0); NODES.len()]; scenario.hops.len()];
    for ((at, note), is_retry) in trace.notes.iter().zip(paid_retries(scenario, trace)) {
        let (Note::Started { call } | Note::Sent { call, .. }) = *note else {
            continue;
        };
        let (hop, node) = (trace.calls[call].hop, trace.calls[call].job.node);
        let ((calls, retries), shape) = (&mut counts[hop][node], &scenario.hops[hop]);
        if let Note::Started { .. } = note {
            *calls += 1.0;
        // Each retry layer has a budget of its own.
        } else if is_retry && !shape.has_in_order(&[Layer::Retry, Layer::Retry]) {
            *retries += 1.0;
            let allowed = f64::from(shape.most(|s| s.burst))
                + shape.most(|s| s.ratio) * *calls
                + shape.most(|s| s.per_second) * *at as f64 / 1e3;
            case!(
                cases,
                *retries <= allowed + 1e-6,
                "call {call} made retry {retries} of {allowed} allowed"
            );
        }
    }
    Ok(cases)
}

pub(super) fn within_max_attempts(scenario: &Scenario, trace: &Trace) -> Verdict {
    let (mut cases, mut attempts) = (0, trace.per_call(1));
    for ((_, note), is_retry) in trace.notes.iter().zip(retries(scenario, trace)) {
        if let (Note::Sent { call, .. }, true) = (*note, is_retry) {
            attempts[call] += 1;
            let allowed = scenario.hops[trace.calls[call].hop].most(|s| s.max_attempts);
            case!(
                cases,
                attempts[call] <= allowed,
                "call {call} made more than {allowed} attempts"
            );
        }
    }
    Ok(cases)
}

/// Once a client has a response from a server whose own call retried and failed, it sends no more.
pub(super) fn exhaustion_travels(scenario: &Scenario, trace: &Trace) -> Verdict {
    let mut cases = 0;
    let (mut retried, mut was_told) = (trace.per_call(false), trace.per_call(false));
    let (mut gave_up, mut tells) = (
        vec![false; trace.notes.len()],
        vec![false; trace.notes.len()],
    );
    for ((_, note), is_retry) in trace.notes.iter().zip(retries(scenario, trace)) {
        match *note {
            Note::Sent { call, .. } if was_told[call] => {
                return Err(format!("call {call} retried what the next hop had retried"));
            }
            Note::Sent { call, .. } => retried[call] |= is_retry,
            Note::Ended {
                call,
                outcome: Outcome::Failed { .. },
            } => {
                if let Some((_, attempt)) = trace.calls[call].parent {
                    gave_up[attempt] = retried[call];
                }
            }
            Note::Served { attempt, .. } => tells[attempt] = gave_up[attempt],
            Note::Answered {
                call,
                attempt,
                answer: Some(_),
            } if tells[attempt] => {
                // What this call was told, its own caller must be told in turn.
                (was_told[call], retried[call]) = (true, true);
                cases += 1;
            }
            _ => {}
        }
    }
    Ok(cases)
}

pub(super) fn hints_are_kept(scenario: &Scenario, trace: &Trace) -> Verdict {
    let (mut cases, mut not_before) = (0, trace.per_call(None));
    for (at, note) in &trace.notes {
        match *note {
            Note::Answered {
                call,
                answer: Some(answer),
                ..
            } if !is_out_of_sight(scenario, trace, call) => {
                not_before[call] = answer.hint.map(|hint| at + hint);
            }
            Note::Sent { call, .. } => {
                let Some(due) = not_before[call].take() else {
                    continue;
                };
                case!(
                    cases,
                    *at >= due,
                    "call {call} came back at {at} ms, not {due} ms"
                );
            }
            _ => {}
        }
    }
    Ok(cases)
}

pub(super) fn pauses_are_kept(scenario: &Scenario, trace: &Trace) -> Verdict {
    let (mut cases, mut not_before) = (0, trace.per_call(0));
    let mut paused_until = vec![[0; NODES.len()]; scenario.hops.len()];
    for (at, note) in &trace.notes {
        let (Note::Started { call } | Note::Sent { call, .. } | Note::Answered { call, .. }) =
            *note
        else {
            continue;
        };
        let (hop, node) = (trace.calls[call].hop, trace.calls[call].job.node);
        let (until, shape) = (&mut paused_until[hop][node], &scenario.hops[hop]);
        match *note {
            // By hand, layers that wait may stand between the backend and the retry layer.
            _ if !shape.pause_on_throttle || shape.by_hand => {}
            Note::Answered {
                answer:
                    Some(Answer {
                        hint: Some(hint),
                        is_about_node: true,
                        ..
                    }),
                ..
            } => {
                *until = (*until).max(at + hint.min(Settings::MAX_HINT));
            }
            Note::Started { .. } if *until > *at => not_before[call] = *until,
            Note::Sent { .. } if not_before[call] > 0 => {
                case!(
                    cases,
                    *at >= not_before[call],
                    "call {call} was sent during a pause"
                );
            }
            _ => {}
        }
    }
    Ok(cases)
}
