//! Learns from a node's throttles how many attempts a second it accepts. It reads no clock.
//!
//! Only calls like the throttled ones are counted or held. Prompt calls may use a little more than the
//! node accepts. Late calls get what those leave over, so they take no success from a prompt one.
//!
//! Holding new calls is an experiment. It first measures what the node accepts without it, and ends
//! if the node then accepts less.

use std::time::Duration;

use tokio::time::Instant;

use super::contention::Contention;
use crate::learning::{CatchUp, REST, Suspects, Tokens};
use crate::protocol::Traits;

/// Rates are counted over this long. As long with no throttle is a *calm*.
const PERIOD: Duration = Duration::from_secs(1);
/// All is forgotten after this long with no throttle, no waiting and no contention.
const MEMORY: Duration = Duration::from_secs(10);
/// The longest `Retry-After` for which it stays awake, to pace those who come back.
const LONGEST_HINT: Duration = Duration::from_secs(3_600);
/// No new call is held before this many attempts have been sent with no calm among them.
const LEAST_SAMPLE: f64 = 20.0;
/// After this many periods of holding new calls, going without is measured again.
const STINT: u32 = 11;
/// Sending more than is accepted is how a raised limit is found.
const OVERSHOOT: f64 = 1.25;
const LATE_OVERSHOOT: f64 = 1.1;
/// Where replies take this long, a new call has no time to lose in a queue.
const SLOW_REPLY: Duration = Duration::from_millis(1_700);
/// A few calls together need no pacing.
const BURST: f64 = 2.0;

/// How a call stands, as it asks for its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// A first attempt that has not waited.
    New,
    /// A retry, or a call that waits, which has lost little time so far.
    Prompt,
    Late,
    /// It has used up half of the time that it may wait.
    Overdue,
}

#[derive(Debug)]
pub(super) struct LearnedRate {
    suspects: Suspects,
    phase: Phase,
    period: Period,
    last_throttle: Instant,
    awake_until: Instant,
    /// What the node takes in a second, as far as is known.
    accepted: f64,
    /// What it took in the last period that had throttles.
    last_accepted: f64,
    /// The rate of late calls, and what it was when the node last throttled.
    spare: f64,
    safe_spare: f64,
    prompt_turns: Tokens,
    late_turns: Tokens,
    contention: Contention,
    catch_up: CatchUp,
    backlog: Backlog,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    /// New calls go freely, until the next throttle.
    Watching,
    /// They still do, and what the node accepts is counted.
    Measuring(Sample),
    /// New calls are held to the rate. `with` counts only the periods in which some were, and not the
    /// first, which shares one of the node's own windows with calls that went freely.
    Pacing {
        without: Sample,
        with: Sample,
        periods: u32,
    },
    /// Holding them has lost successes, so the throttles are not about our rate.
    Resting { without: Sample, until: Instant },
}

#[derive(Clone, Copy, Debug, Default)]
struct Sample {
    periods: f64,
    sent: f64,
    accepted: f64,
}

#[derive(Debug)]
struct Period {
    since: Instant,
    prompt: f64,
    late: f64,
    throttled: f64,
    /// Whether a prompt call has found no turn, and whether any call has found no late one.
    has_held: bool,
    has_waited: bool,
}

/// The calls that have had to ask for a turn, and have not had one. Those that gave up still count.
#[derive(Debug)]
struct Backlog {
    size: f64,
    at_last_throttle: f64,
    /// The most since the last long calm, and when that was reached.
    most: f64,
    grew_at: Instant,
}

impl Period {
    fn new(since: Instant) -> Self {
        Self {
            since,
            prompt: 0.0,
            late: 0.0,
            throttled: 0.0,
            has_held: false,
            has_waited: false,
        }
    }

    fn sent(&self) -> f64 {
        self.prompt + self.late
    }

    fn accepted(&self) -> f64 {
        (self.sent() - self.throttled).max(0.0)
    }

    fn has_lower_share_than(&self, sample: Sample) -> bool {
        self.accepted() * sample.sent < 0.85 * sample.accepted * self.sent()
    }
}

impl Sample {
    fn and(self, period: &Period) -> Self {
        Self {
            periods: self.periods + 1.0,
            sent: self.sent + period.sent(),
            accepted: self.accepted + period.accepted(),
        }
    }

    /// Whether less was accepted than in `other`, by more than chance would explain.
    fn is_worse_than(self, other: Self) -> bool {
        let scale = self.periods / other.periods;
        let expected = other.accepted * scale;
        self.accepted < 0.9 * expected - (expected * (1.0 + scale)).sqrt()
    }
}

impl LearnedRate {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            suspects: Suspects::default(),
            phase: Phase::Watching,
            period: Period::new(now),
            last_throttle: now,
            awake_until: now,
            accepted: 0.0,
            last_accepted: 0.0,
            spare: 0.0,
            safe_spare: 0.0,
            prompt_turns: Tokens::new(BURST, now),
            late_turns: Tokens::new(BURST, now),
            contention: Contention::new(now),
            catch_up: CatchUp::new(now),
            backlog: Backlog {
                size: 0.0,
                at_last_throttle: 0.0,
                most: 0.0,
                grew_at: now,
            },
        }
    }

    /// The rate that calls are held to, if any are.
    pub(super) fn rate(&self, has_waiters: bool) -> Option<f64> {
        (self.holds_new_calls() || has_waiters).then(|| self.prompt_rate())
    }

    pub(super) fn applies_to(&self, call: Option<&Traits>) -> bool {
        match self.holds_new_calls() {
            true => self.suspects.include(call),
            false => self.suspects.may_include(call),
        }
    }

    /// Whether a new call would go at once.
    pub(super) fn has_room(&self, now: Instant) -> bool {
        let (rate, mut turns) = (self.prompt_rate(), self.prompt_turns);
        !self.holds_new_calls() || turns.take(rate, rate + BURST, now).is_ok()
    }

    /// Takes note of a call, and says whether it may go without asking for a turn.
    pub(super) fn arrive(&mut self, urgency: Urgency, now: Instant) -> bool {
        if urgency == Urgency::New {
            self.contention.note_new_call(now);
        }
        // A batch that was sent before the first throttle shows its size only by its retries.
        if urgency == Urgency::New || self.contention.is_quiet(now) {
            self.catch_up.note_arrival(now);
        }
        let goes_freely = match self.phase {
            Phase::Resting { .. } => matches!(urgency, Urgency::New | Urgency::Prompt),
            _ => urgency == Urgency::New && !self.holds_new_calls(),
        };
        if goes_freely {
            // It leaves that much less for the retries.
            let _ = self.take_prompt_turn(now);
            self.note_sent(true);
            if urgency != Urgency::New {
                self.contention.note_retry();
            }
            return true;
        }
        self.backlog.size += 1.0;
        // Retries that come back together are no sign that the limit has gone.
        self.backlog.at_last_throttle += f64::from(urgency != Urgency::New);
        if self.backlog.size > self.backlog.most {
            self.backlog.most = self.backlog.size;
            self.backlog.grew_at = now;
        }
        false
    }

    /// Whether a call that has waited `since` should now go before newer ones. If the backlog is
    /// growing, that would only lose another call in its place, and make both late.
    pub(super) fn can_rescue(&self, since: Instant, now: Instant) -> bool {
        now - self.backlog.grew_at >= (now - since) / 2
    }

    /// Gives the first call in the queue its turn, or says when to ask again.
    pub(super) fn take_turn(&mut self, urgency: Urgency, now: Instant) -> Result<(), Instant> {
        let is_prompt = match urgency {
            Urgency::New | Urgency::Prompt => true,
            Urgency::Late => false,
            Urgency::Overdue => !self.is_calm(now),
        };
        let mut next = self.period.since + PERIOD;
        if is_prompt {
            match self.take_prompt_turn(now) {
                Ok(()) => {
                    self.leave_backlog(true);
                    return Ok(());
                }
                Err(at) => next = next.min(at),
            }
            self.period.has_held = true;
        }
        let is_resting = matches!(self.phase, Phase::Resting { .. });
        if urgency != Urgency::Late || is_resting || !self.contention.is_high(now) {
            match self.late_turns.take(self.spare, BURST, now) {
                Ok(()) => {
                    self.leave_backlog(false);
                    return Ok(());
                }
                Err(at) => next = next.min(at),
            }
            self.period.has_waited = true;
        }
        self.awake_until = self.awake_until.max(now + MEMORY);
        Err(next)
    }

    fn leave_backlog(&mut self, is_prompt: bool) {
        self.backlog.size -= 1.0;
        self.contention.note_retry();
        self.note_sent(is_prompt);
    }

    fn note_sent(&mut self, is_prompt: bool) {
        self.contention.note_sent(is_prompt);
        match is_prompt {
            true => self.period.prompt += 1.0,
            false => self.period.late += 1.0,
        }
    }

    pub(super) fn note_success(&mut self, call: Option<&Traits>, (sent, now): (Instant, Instant)) {
        if self.applies_to(call) {
            self.catch_up.note_success(now - sent);
            self.contention.note_success(now);
        }
        self.suspects.credit(call);
    }

    /// Of a failure that is no throttle.
    pub(super) fn note_failure(&mut self, now: Instant) {
        self.catch_up.note_failure(now);
    }

    /// Says whether a retry will be paced.
    pub(super) fn note_throttle(
        &mut self,
        call: Option<&Traits>,
        hint: Duration,
        (sent, now): (Instant, Instant),
    ) -> bool {
        let was_counted = self.applies_to(call);
        self.suspects.blame(call, now - sent, now);
        if !self.applies_to(call) {
            return false;
        }
        let starts_sample = match self.phase {
            Phase::Watching => true,
            // The sample lacks the calls of this kind that were accepted.
            Phase::Measuring(_) => !was_counted,
            Phase::Pacing { .. } | Phase::Resting { .. } => false,
        };
        if starts_sample {
            // A period that starts at a throttle takes in just one of the node's own windows.
            self.phase = Phase::Measuring(Sample::default());
            self.period = Period::new(now);
        }
        self.period.throttled += f64::from(was_counted);
        if !was_counted {
            self.contention.note_new_call(now);
        }
        self.contention.note_throttle();
        self.backlog.at_last_throttle = self.backlog.size;
        self.last_throttle = now;
        self.awake_until = self.awake_until.max(now + hint.min(LONGEST_HINT) + MEMORY);
        !matches!(self.phase, Phase::Resting { .. })
    }

    /// Ends the period if it is over, and says whether there is still a reason to stay awake.
    pub(super) fn advance(&mut self, now: Instant) -> bool {
        let is_on_trial = matches!(self.phase, Phase::Measuring(_) | Phase::Pacing { .. });
        if now - self.period.since >= PERIOD || (is_on_trial && self.is_calm(now)) {
            let ended = std::mem::replace(&mut self.period, Period::new(now));
            self.phase = self.next_phase(&ended, now);
            self.set_rates(&ended, now);
        }
        now < self.awake_until || self.contention.is_high(now)
    }

    fn next_phase(&self, ended: &Period, now: Instant) -> Phase {
        match self.phase {
            Phase::Resting { until, .. } if now < until => self.phase,
            Phase::Watching | Phase::Resting { .. } => Phase::Watching,
            _ if self.is_calm(now) => Phase::Watching,
            Phase::Measuring(sample) => match sample.and(ended) {
                sample if sample.sent < LEAST_SAMPLE => Phase::Measuring(sample),
                without => Phase::Pacing {
                    without,
                    with: Sample::default(),
                    periods: 0,
                },
            },
            Phase::Pacing {
                without,
                mut with,
                periods,
            } => {
                if ended.has_held && periods > 0 {
                    with = with.and(ended);
                }
                match periods + 1 {
                    _ if with.is_worse_than(without) => Phase::Resting {
                        without,
                        until: now + REST,
                    },
                    STINT => Phase::Watching,
                    periods => Phase::Pacing {
                        without,
                        with,
                        periods,
                    },
                }
            }
        }
    }

    fn set_rates(&mut self, ended: &Period, now: Instant) {
        let is_resting = matches!(self.phase, Phase::Resting { .. });
        if ended.throttled > 0.0 && !is_resting {
            // A burst that was sent before the first throttle came has left only its throttles.
            let guess = (ended.throttled - ended.sent()) / 8.0;
            // One period can straddle two of the node's own, so the rate falls only after two.
            let last = std::mem::replace(&mut self.last_accepted, ended.accepted());
            self.accepted = ended.accepted().max(last).max(guess);
            let left_over = (ended.accepted().max(guess) - ended.prompt).max(0.0);
            self.spare = left_over * LATE_OVERSHOOT + f64::from(ended.prompt == 0.0);
            self.safe_spare = self.spare;
        }
        if !is_resting && !self.is_calm(now) {
            return;
        }
        self.accepted = self.accepted.max(ended.accepted());
        // A pool whose workers all sleep makes short calms, while its backlog stays.
        if now - self.last_throttle >= MEMORY / 2 {
            self.backlog.most = self.backlog.size;
        }
        if ended.has_waited {
            let calm = (now - self.last_throttle).div_duration_f64(PERIOD);
            let growth = match self.phase {
                // If a smaller share gets through, the late calls are taking the place of others.
                Phase::Resting { without, .. } if ended.has_lower_share_than(without) => 0.25,
                Phase::Resting { .. } => 2.0,
                _ => (1.0 + calm / 4.0).min(2.0),
            };
            let most = self.catch_up.rate(now).max(self.safe_spare);
            // The node would have served the calls that were held during the calm.
            let held_in_vain = self.backlog.size - self.backlog.at_last_throttle;
            self.spare = (self.spare * growth + 1.0).min(most).max(held_in_vain);
        }
        self.backlog.at_last_throttle = self.backlog.size;
    }

    fn holds_new_calls(&self) -> bool {
        matches!(self.phase, Phase::Pacing { .. })
            && self.catch_up.latency() < SLOW_REPLY.as_secs_f64()
    }

    fn is_calm(&self, now: Instant) -> bool {
        now - self.last_throttle >= PERIOD
    }

    fn prompt_rate(&self) -> f64 {
        OVERSHOOT * self.accepted + 1.0
    }

    fn take_prompt_turn(&mut self, now: Instant) -> Result<(), Instant> {
        let rate = self.prompt_rate();
        self.prompt_turns.take(rate, rate + BURST, now)
    }
}
