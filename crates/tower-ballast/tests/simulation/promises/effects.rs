//! What was done, against what was allowed and what was reported.

use std::collections::{BTreeMap, BTreeSet};

use tower_ballast::{Effect, ErrorKind};

use super::Verdict;
use crate::scenario::{Layer, Scenario};
use crate::trace::{Note, Outcome, Trace};

pub(super) fn applied_once(_: &Scenario, trace: &Trace) -> Verdict {
    let (mut cases, mut applied) = (0, trace.per_call([false; 3]));
    for (_, note) in &trace.notes {
        if let Note::Applied { call } = *note
            && !trace.calls[call].job.safe
        {
            let (root, hop) = (trace.lineage(call).last().unwrap(), trace.calls[call].hop);
            case!(
                cases,
                !applied[root][hop],
                "call {root} was applied twice below hop {hop}"
            );
            applied[root][hop] = true;
        }
    }
    Ok(cases)
}

pub(super) fn not_applied_is_true(_: &Scenario, trace: &Trace) -> Verdict {
    // Work that is applied after the report counts too.
    let (mut cases, mut applied) = (0, trace.per_call(false));
    for (_, note) in &trace.notes {
        if let Note::Applied { call } = *note {
            trace.lineage(call).for_each(|call| applied[call] = true);
        }
    }
    for (_, note) in &trace.notes {
        if let Note::Ended {
            call,
            outcome:
                Outcome::Failed {
                    effect: Some(Effect::NotApplied),
                    ..
                },
        } = *note
        {
            case!(cases, !applied[call], "call {call} was applied");
        }
    }
    Ok(cases)
}

pub(super) fn once_per_key(scenario: &Scenario, trace: &Trace) -> Verdict {
    let first = &scenario.hops[0];
    if !first.has(Layer::Keys) && !first.server_keeps_keys {
        return Ok(0);
    }
    let key_of = |call| {
        let job = trace.calls[trace.lineage(call).last().unwrap()].job;
        job.key.filter(|_| !job.safe)
    };
    let (mut cases, mut applied, mut receipts) = (0, BTreeSet::new(), BTreeMap::new());
    for (_, note) in &trace.notes {
        match *note {
            Note::Applied { call } => {
                let Some(key) = key_of(call) else { continue };
                let is_first = applied.insert((key, trace.calls[call].hop));
                case!(cases, is_first, "call {call} applied key {key} again");
            }
            Note::Ended {
                call,
                outcome: Outcome::Done { receipt },
            } => {
                let Some(key) = key_of(call) else { continue };
                let first = *receipts.entry(key).or_insert(receipt);
                case!(
                    cases,
                    receipt == first,
                    "call {call} got a second result for key {key}"
                );
            }
            _ => {}
        }
    }
    Ok(cases)
}

pub(super) fn blocked_for_a_reason(scenario: &Scenario, trace: &Trace) -> Verdict {
    // A store that fails can lose the release of a key.
    if scenario.service_fault_rate > 0.0 {
        return Ok(0);
    }
    let (mut cases, mut sent) = (0, BTreeSet::new());
    for (_, note) in &trace.notes {
        match *note {
            Note::Sent { call, .. } => sent.extend(trace.calls[call].job.key),
            Note::Ended {
                call,
                outcome:
                    Outcome::Failed {
                        kind: Some(ErrorKind::OutcomeUnknown),
                        ..
                    },
            } => {
                let Some(key) = trace.calls[call].job.key else {
                    continue;
                };
                case!(
                    cases,
                    sent.contains(&key),
                    "call {call} found key {key} blocked"
                );
            }
            _ => {}
        }
    }
    Ok(cases)
}
