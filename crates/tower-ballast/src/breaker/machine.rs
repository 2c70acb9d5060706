//! The breaker's states. It reads no clock and takes no lock.

use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::Instant;

use super::BreakerSettings;
use super::counts::FailureCounts;
use super::outage::Outage;
use crate::event::BreakerState;
use crate::protocol::Traits;

/// What a caller is told to wait while all the probe slots are taken.
const PROBES_BUSY_WAIT: Duration = Duration::from_secs(1);

/// A waiting breaker probes after a tenth of the outage's age, within these bounds.
const LEAST_PROBE_GAP: Duration = Duration::from_millis(100);
pub(crate) const LONGEST_PROBE_GAP: Duration = Duration::from_secs(1);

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

impl Evidence {
    pub(super) fn unhealthy_if(shown: bool) -> Self {
        if shown { Self::Unhealthy } else { Self::None }
    }
}

/// What an operator can do to a breaker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Command {
    ForceOpen,
    ForceClosed,
    Reset,
}

#[derive(Debug)]
enum Phase {
    Closed(FailureCounts),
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
    /// An operator holds the breaker in its phase.
    forced: bool,
    /// With the epoch, it decides the jitter of each opening.
    seed: u64,
    /// When a waiting breaker last sent a probe.
    last_probe: Option<Instant>,
    /// Only a waiting breaker keeps this.
    outage: Option<Box<Outage>>,
}

impl Machine {
    pub(super) fn new(seed: u64) -> Self {
        Self {
            phase: Phase::Closed(FailureCounts::default()),
            epoch: 0,
            forced: false,
            seed,
            last_probe: None,
            outage: None,
        }
    }

    /// Admits a call, or says how long to wait.
    pub(super) fn admit(
        &mut self,
        settings: &BreakerSettings,
        now: Instant,
    ) -> Result<Ticket, Duration> {
        if let Some(wait) = self.refusal(settings, now) {
            return Err(wait);
        }
        if let Some(probe) = self.admit_probe(settings) {
            self.last_probe = Some(now);
            return Ok(probe);
        }
        if let Phase::Open { .. } = self.phase {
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
        *issued = issued.wrapping_add(1);
        probes.push((*issued, now));
        Ok(Ticket {
            epoch: self.epoch,
            probe: Some(*issued),
        })
    }

    /// A waiting breaker stays open while it probes. Its probes may overlap, so they hold nothing.
    pub(super) fn admit_probe(&self, settings: &BreakerSettings) -> Option<Ticket> {
        let probes = settings.waits() && !self.forced && self.state() == BreakerState::Open;
        probes.then_some(Ticket {
            epoch: self.epoch,
            probe: Some(0),
        })
    }

    /// Whether an open, waiting breaker has no evidence against `call`, which then goes as a probe.
    pub(super) fn spares(
        &self,
        settings: &BreakerSettings,
        call: Option<&Traits>,
        now: Instant,
    ) -> bool {
        let is_unlike = || self.outage.as_ref().is_some_and(|it| !it.is_about(call));
        self.admit_probe(settings).is_some()
            && (self.evidence_ends(now).is_some_and(|end| end <= now) || is_unlike())
    }

    /// Whether calls like `call` are among those that have been failing.
    pub(super) fn blames(&self, call: Option<&Traits>) -> bool {
        self.outage.as_ref().is_some_and(|it| it.is_about(call))
    }

    /// See [`Outage::evidence_ends`].
    pub(super) fn evidence_ends(&self, came: Instant) -> Option<Instant> {
        self.outage.as_ref()?.evidence_ends(came, self.probe_gap())
    }

    pub(super) fn note_waiter(&mut self, now: Instant) {
        self.outage.iter_mut().for_each(|it| it.note_waiter(now));
    }

    /// Lets a call that waits go, and says whether as a probe. Or else says when to ask again.
    pub(super) fn release(
        &mut self,
        settings: &BreakerSettings,
        now: Instant,
    ) -> Result<bool, Option<Instant>> {
        if let Some(wait) = self.refusal(settings, now) {
            return Err(now.checked_add(wait));
        }
        let is_probe = self.admit_probe(settings).is_some();
        match &mut self.outage {
            _ if is_probe => self.last_probe = Some(now),
            Some(outage) => outage.release(now).map_err(Some)?,
            None => {}
        }
        Ok(is_probe)
    }

    /// Called while no call waits.
    pub(super) fn forget_outage_if_over(&mut self) {
        if matches!(&self.phase, Phase::Closed(counts) if counts.in_a_row() == 0) {
            self.outage = None;
        }
    }

    fn probe_gap(&self) -> Duration {
        let age = match (&self.phase, self.last_probe) {
            (Phase::Open { since }, Some(last)) => last - *since,
            _ => Duration::ZERO,
        };
        (age / 10).clamp(LEAST_PROBE_GAP, LONGEST_PROBE_GAP)
    }

    pub(super) fn settle(
        &mut self,
        ticket: Ticket,
        evidence: Evidence,
        call: Option<&Traits>,
        settings: &BreakerSettings,
        threshold: u32,
        (sent, now): (Instant, Instant),
    ) {
        if self.forced {
            return;
        }
        match (evidence, &mut self.outage) {
            (Evidence::Unhealthy, outage) if settings.waits() => {
                let outage = outage.get_or_insert_with(|| Box::new(Outage::new(now)));
                outage.note_failure(call, (sent, now));
            }
            (Evidence::Healthy, Some(outage)) => outage.note_success(now - sent),
            _ => {}
        }
        // Any request that was sent during the outage is as good as a probe, unless the outage is of
        // another kind of call and goes on.
        if evidence == Evidence::Healthy
            && matches!(self.phase, Phase::Open { since } if settings.waits() && sent >= since)
            && !self
                .outage
                .as_ref()
                .is_some_and(|it| it.goes_on_beside(call, now))
        {
            let mut counts = FailureCounts::default();
            counts.succeed(settings, (sent, now));

            self.outage
                .iter_mut()
                .for_each(|it| it.end(now - sent, now));
            return self.enter(Phase::Closed(counts));
        }
        if ticket.epoch != self.epoch {
            return;
        }
        let open = Phase::Open { since: now };
        match (&mut self.phase, evidence) {
            (Phase::Closed(counts), Evidence::Healthy) => {
                counts.succeed(settings, (sent, now));
            }
            (Phase::Closed(counts), Evidence::Unhealthy) => {
                if counts.fail(settings, threshold, (sent, now)) {
                    let since = counts
                        .streak_since
                        .filter(|_| settings.waits())
                        .unwrap_or(now);
                    self.enter(Phase::Open { since });
                    self.last_probe = Some(sent);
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
                    self.enter(Phase::Closed(FailureCounts::default()));
                }
            }
            (Phase::Closed(_) | Phase::Open { .. }, _) => {}
        }
    }

    /// Opens or closes a brake, which is told its state instead of counting failures.
    pub(super) fn follow(&mut self, tripped: bool, now: Instant) {
        match (self.state(), tripped) {
            _ if self.forced => {}
            (BreakerState::Closed, true) => self.enter(Phase::Open { since: now }),
            (BreakerState::Closed, false) | (_, true) => {}
            (_, false) => self.enter(Phase::Closed(FailureCounts::default())),
        }
    }

    pub(super) fn obey(&mut self, command: Command, now: Instant) {
        self.forced = command != Command::Reset;
        self.outage = None;
        self.enter(match command {
            Command::ForceOpen => Phase::Open { since: now },
            Command::ForceClosed | Command::Reset => Phase::Closed(FailureCounts::default()),
        });
    }

    /// What a call would be told to wait, or `None` if it would be admitted.
    pub(super) fn refusal(&self, settings: &BreakerSettings, now: Instant) -> Option<Duration> {
        match &self.phase {
            Phase::Closed(_) => None,
            Phase::Open { .. } if self.forced || settings.only_signals() => {
                Some(settings.recovery_timeout)
            }
            Phase::Open { .. } if settings.waits() => {
                let wait = self.probe_gap().saturating_sub(now - self.last_probe?);
                (!wait.is_zero()).then_some(wait)
            }
            Phase::Open { since } => {
                let wait = self.recovery(settings).saturating_sub(now - *since);
                (!wait.is_zero()).then_some(wait)
            }
            Phase::HalfOpen { probes, .. } => {
                let running = probes
                    .iter()
                    .filter(|(_, at)| now - *at < settings.probe_limit());
                (running.count() >= settings.half_open_max_calls as usize)
                    .then_some(PROBES_BUSY_WAIT)
            }
        }
    }

    /// How long the present opening lasts. Jitter only adds to it.
    fn recovery(&self, settings: &BreakerSettings) -> Duration {
        let draw: f64 = SmallRng::seed_from_u64(self.seed.wrapping_add(self.epoch)).random();
        let extra = settings.recovery_timeout.as_secs_f64() * settings.recovery_jitter * draw;
        let extra = Duration::try_from_secs_f64(extra).unwrap_or_default();
        settings.recovery_timeout.saturating_add(extra)
    }

    /// Whether forgetting this breaker would undo an operator's choice, or let through calls that it
    /// is holding back.
    pub(super) fn must_be_kept(&self, settings: &BreakerSettings, now: Instant) -> bool {
        self.forced || (self.state() == BreakerState::Open && self.refusal(settings, now).is_some())
    }

    pub(super) fn is_forced(&self) -> bool {
        self.forced
    }

    pub(super) fn failures(&self) -> u32 {
        match &self.phase {
            Phase::Closed(counts) => counts.in_a_row(),
            _ => 0,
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
        self.outage.is_none() && matches!(&self.phase, Phase::Closed(counts) if counts.is_clean())
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.epoch += 1;
    }
}
