//! What breakers and governance must hold back.

use tower_ballast::breaker::BreakerState;

use super::retries::retries;
use super::{Verdict, is_out_of_sight};
use crate::scenario::{Hop, Layer, Millis, NODES, Scenario, Settings};
use crate::trace::{Note, NoteId, Trace};

fn shortest_recovery(shape: &Hop) -> Millis {
    shape.versions[0].recovery.min(shape.versions[1].recovery)
}

pub(super) fn open_sends_nothing(scenario: &Scenario, trace: &Trace) -> Verdict {
    let mut cases = 0;
    let mut breakers = vec![[(BreakerState::Closed, None); NODES.len()]; scenario.hops.len()];
    for (at, note) in &trace.notes {
        match *note {
            Note::Breaker {
                hop,
                node,
                state,
                since,
            } => {
                let (current, opened) = &mut breakers[hop][node];
                *current = state;
                if state == BreakerState::Open {
                    *opened = Some(since);
                }
            }
            Note::Passed { call } => {
                let hop = trace.calls[call].hop;
                let (state, Some(opened)) = breakers[hop][trace.calls[call].job.node] else {
                    continue;
                };
                let has_waited = *at >= opened + shortest_recovery(&scenario.hops[hop]);
                case!(
                    cases,
                    state != BreakerState::Open && has_waited,
                    "call {call} passed a breaker that opened at {opened} ms"
                );
            }
            _ => {}
        }
    }
    Ok(cases)
}

pub(super) fn probes_are_bounded(scenario: &Scenario, trace: &Trace) -> Verdict {
    let (mut cases, mut versions) = (0, vec![0; scenario.hops.len()]);
    let mut half_open: Vec<[Option<Vec<NoteId>>; NODES.len()]> =
        vec![Default::default(); scenario.hops.len()];
    let mut returned = vec![false; trace.notes.len()];
    for (id, (at, note)) in trace.notes.iter().enumerate() {
        match *note {
            Note::Reloaded { hop, version } => versions[hop] = version,
            Note::Returned { pass } => returned[pass] = true,
            Note::Breaker {
                hop, node, state, ..
            } => half_open[hop][node] = (state == BreakerState::HalfOpen).then(Vec::new),
            Note::Passed { call } => {
                let hop = trace.calls[call].hop;
                let Some(probes) = &mut half_open[hop][trace.calls[call].job.node] else {
                    continue;
                };
                let shape = &scenario.hops[hop];
                // A probe that hangs gives up its slot.
                let hung_after = shortest_recovery(shape).max(2 * Settings::SLOW_AFTER);
                probes.retain(|pass| !returned[*pass] && at - trace.notes[*pass].0 < hung_after);
                probes.push(id);
                let (running, allowed) =
                    (probes.len(), shape.versions[versions[hop]].probes as usize);
                case!(
                    cases,
                    running <= allowed,
                    "call {call} was probe {running} of {allowed}"
                );
            }
            _ => {}
        }
    }
    Ok(cases)
}

/// Whether governance stands below every retry layer, and so sees each attempt.
fn governs_attempts(shape: &Hop) -> bool {
    shape.has(Layer::Governance) && !shape.has_in_order(&[Layer::Governance, Layer::Retry])
}

pub(super) fn consent_is_kept(scenario: &Scenario, trace: &Trace) -> Verdict {
    let mut cases = 0;
    let (mut allowed, mut denied) = (trace.per_call(false), trace.per_call(false));
    for (_, note) in &trace.notes {
        match *note {
            Note::Consent { call, given: true } => allowed[call] = true,
            Note::Consent { call, given: false } => {
                denied[call] = !is_out_of_sight(scenario, trace, call)
            }
            Note::Sent { call, .. } => {
                let shape = &scenario.hops[trace.calls[call].hop];
                if shape.has(Layer::Governance) {
                    case!(cases, !denied[call], "call {call} was sent after a denial");
                    case!(
                        cases,
                        allowed[call],
                        "call {call} was sent without a check of its own"
                    );
                    allowed[call] = !governs_attempts(shape);
                }
            }
            _ => {}
        }
    }
    Ok(cases)
}

pub(super) fn entry_comes_first(scenario: &Scenario, trace: &Trace) -> Verdict {
    let (mut cases, mut recorded) = (0, trace.per_call(false));
    for ((_, note), is_retry) in trace.notes.iter().zip(retries(scenario, trace)) {
        match *note {
            Note::Recorded { call } => recorded[call] = true,
            Note::Sent { call, .. } => {
                let shape = &scenario.hops[trace.calls[call].hop];
                if governs_attempts(shape) && (is_retry || shape.audit_all) {
                    case!(
                        cases,
                        recorded[call],
                        "call {call} was sent before its entry"
                    );
                }
                recorded[call] = false;
            }
            _ => {}
        }
    }
    Ok(cases)
}
