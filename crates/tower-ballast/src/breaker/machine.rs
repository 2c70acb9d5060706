//! The breaker's states. It reads no clock and takes no lock.

use std::time::Duration;

use tokio::time::Instant;

use super::Settings;
use super::tally::Tally;
use crate::event::BreakerState;

/// What a caller is told to wait while all the probe slots are taken.
const PROBES_BUSY_WAIT: Duration = Duration::from_secs(1);

/// Proof of admission. It belongs to the state that issued it, so a late result changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ticket {
    pub(super) epoch: u64,
    pub(super) probe: Option<u32>,
}

/// What a call showed about the backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Evidence {
    Healthy,
    Unhealthy,
    None,
}

#[derive(Debug)]
enum Phase {
    Closed(Tally),
    Open {
        since: Instant,
    },
    HalfOpen {
        probes: Vec<(u32, Instant)>,
        issued: u32,
        successes: u32,
    },
}

#[derive(Debug)]
pub(super) struct Machine {
    phase: Phase,
    /// Counts changes of state.
    epoch: u64,
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            phase: Phase::Closed(Tally::default()),
            epoch: 0,
        }
    }
}

impl Machine {
    /// Admits a call, or says how long to wait.
    pub(super) fn admit(&mut self, settings: &Settings, now: Instant) -> Result<Ticket, Duration> {
        if let Phase::Open { .. } = self.phase {
            let wait = self.wait(settings, now);
            if !wait.is_zero() {
                return Err(wait);
            }
            self.enter(Phase::HalfOpen {
                probes: Vec::new(),
                issued: 0,
                successes: 0,
            });
        }
        let Phase::HalfOpen { probes, issued, .. } = &mut self.phase else {
            return Ok(Ticket {
                epoch: self.epoch,
                probe: None,
            });
        };
        probes.retain(|(_, started)| now - *started < settings.probe_limit());
        if probes.len() >= settings.half_open_max_calls as usize {
            return Err(PROBES_BUSY_WAIT);
        }
        *issued = issued.wrapping_add(1);
        probes.push((*issued, now));
        Ok(Ticket {
            epoch: self.epoch,
            probe: Some(*issued),
        })
    }

    pub(super) fn settle(
        &mut self,
        ticket: Ticket,
        evidence: Evidence,
        settings: &Settings,
        now: Instant,
    ) {
        if ticket.epoch != self.epoch {
            return;
        }
        let open = Phase::Open { since: now };
        match (&mut self.phase, evidence) {
            (Phase::Closed(tally), Evidence::Healthy) => tally.succeed(settings),
            (Phase::Closed(tally), Evidence::Unhealthy) => {
                if tally.fail(settings) {
                    self.enter(open);
                }
            }
            (Phase::HalfOpen { .. }, Evidence::Unhealthy) => self.enter(open),
            (
                Phase::HalfOpen {
                    probes, successes, ..
                },
                _,
            ) => {
                probes.retain(|(id, _)| Some(*id) != ticket.probe);
                *successes += u32::from(evidence == Evidence::Healthy);
                if *successes >= settings.success_threshold {
                    self.enter(Phase::Closed(Tally::default()));
                }
            }
            (Phase::Closed(_) | Phase::Open { .. }, _) => {}
        }
    }

    /// How much longer the breaker stays open.
    pub(super) fn wait(&self, settings: &Settings, now: Instant) -> Duration {
        match self.phase {
            Phase::Open { since } => settings.recovery_timeout.saturating_sub(now - since),
            _ => Duration::ZERO,
        }
    }

    pub(super) fn state(&self) -> BreakerState {
        match self.phase {
            Phase::Closed(_) => BreakerState::Closed,
            Phase::Open { .. } => BreakerState::Open,
            Phase::HalfOpen { .. } => BreakerState::HalfOpen,
        }
    }

    pub(super) fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Closed, and remembering no failure: as good as new.
    pub(super) fn is_clean(&self) -> bool {
        matches!(&self.phase, Phase::Closed(tally) if tally.is_clean())
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.epoch += 1;
    }
}
