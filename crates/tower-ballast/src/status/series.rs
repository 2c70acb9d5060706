//! The figures of a service's calls, or of the attempts at one endpoint, in steps of five seconds.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Figures, History, Recorder};
use crate::support::{OTHER, clip};

pub(super) const STEP: Duration = Duration::from_secs(5);
pub(super) const MINUTE: usize = 12;
pub(super) const HISTORY: usize = 5 * MINUTE;

/// Further codes of one minute are counted as [`OTHER`].
const MAX_CODES: usize = 16;
/// Four to each doubling, from a microsecond to 18 minutes.
const BUCKETS: usize = 120;

/// The number of a [`STEP`].
pub(super) type Tick = u64;

/// A value for each of the last `N` ticks.
#[derive(Debug)]
struct Ring<T, const N: usize>([(Tick, T); N]);

impl<T: Default, const N: usize> Default for Ring<T, N> {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Default::default()))
    }
}

impl<T: Default, const N: usize> Ring<T, N> {
    /// `tick` must not be older than the ring.
    fn at(&mut self, tick: Tick) -> &mut T {
        let slot = &mut self.0[(tick % N as u64) as usize];
        if slot.0 != tick {
            *slot = (tick, T::default());
        }
        &mut slot.1
    }

    /// The `count` values up to `tick`, oldest first.
    fn last(&self, count: usize, tick: Tick) -> impl Iterator<Item = Option<&T>> {
        (0..count as u64).rev().map(move |age| {
            let wanted = tick.checked_sub(age)?;
            let (held, value) = &self.0[(wanted % N as u64) as usize];
            (*held == wanted).then_some(value)
        })
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counts {
    ok: u32,
    rejected: u32,
    failed: u32,
    pub(super) retries: u32,
    pub(super) fallbacks: u32,
    most_waiting: u32,
    /// Of the calls that the samples stand for.
    timed: f32,
    seconds: f32,
}

#[derive(Debug)]
struct Histogram([u32; BUCKETS]);

impl Default for Histogram {
    fn default() -> Self {
        Self([0; BUCKETS])
    }
}

/// Whose fault a failure is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Request,
    Other,
}

#[derive(Debug, Default)]
pub(super) struct Series {
    /// What is added goes to this step.
    tick: Tick,
    counts: Ring<Counts, HISTORY>,
    latency: Ring<Histogram, MINUTE>,
    codes: BTreeMap<Box<str>, Ring<u32, MINUTE>>,
    /// The calls that are waiting now, by cause.
    waiting: BTreeMap<&'static str, u32>,
    /// Every answer so far that was a success or the request's own fault.
    pub(super) answered: u64,
}

pub(super) fn add(count: &mut u32, more: u32) {
    *count = count.saturating_add(more);
}

impl Series {
    pub(super) fn starting_at(tick: Tick) -> Self {
        Self {
            tick,
            ..Self::default()
        }
    }

    pub(super) fn advance(&mut self, tick: Tick) {
        let waiting = self.waiting.values().sum();
        let first = (self.tick + 1).max(tick.saturating_sub(HISTORY as u64 - 1));
        for passed in first..=tick {
            self.counts.at(passed).most_waiting = waiting;
        }
        self.tick = tick;
        self.codes
            .retain(|_, counts| counts.last(MINUTE, tick).any(|count| count.is_some()));
    }

    pub(super) fn now(&mut self) -> &mut Counts {
        self.counts.at(self.tick)
    }

    pub(super) fn succeed(&mut self, count: u32) {
        add(&mut self.now().ok, count);
        self.answered += u64::from(count);
    }

    /// Takes back a success whose body was then cut, from the latest step that has one.
    pub(super) fn retract_success(&mut self) {
        let steps = self.counts.0.iter_mut().filter(|(_, counts)| counts.ok > 0);
        if let Some((_, counts)) = steps.max_by_key(|(tick, _)| *tick) {
            counts.ok -= 1;
        }
        self.answered = self.answered.saturating_sub(1);
    }

    pub(super) fn fail(&mut self, code: &str, fault: Fault) {
        match fault {
            Fault::Request => add(&mut self.now().rejected, 1),
            Fault::Other => add(&mut self.now().failed, 1),
        }
        self.answered += u64::from(fault == Fault::Request);
        let code = Some(clip(code))
            .filter(|code| self.codes.len() < MAX_CODES || self.codes.contains_key(*code))
            .unwrap_or(OTHER);
        let counts = match self.codes.get_mut(code) {
            Some(counts) => counts,
            None => self.codes.entry(code.into()).or_default(),
        };
        add(counts.at(self.tick), 1);
    }

    /// Notes a time that stands for `weight` calls.
    pub(super) fn time(&mut self, took: Duration, weight: u32) {
        let seconds = took.as_secs_f32();
        let bucket = ((seconds * 1e6).log2() * 4.0) as usize;
        let histogram = self.latency.at(self.tick);
        add(&mut histogram.0[bucket.min(BUCKETS - 1)], weight);
        self.now().timed += weight as f32;
        self.now().seconds += seconds * weight as f32;
    }

    pub(super) fn begin_wait(&mut self, cause: &'static str) {
        *self.waiting.entry(cause).or_default() += 1;
        let waiting = self.waiting.values().sum();
        self.now().most_waiting = self.now().most_waiting.max(waiting);
    }

    pub(super) fn end_wait(&mut self, cause: &'static str) {
        self.waiting.entry(cause).and_modify(|count| *count -= 1);
        self.waiting.retain(|_, count| *count > 0);
    }

    pub(super) fn waiting_for(&self, cause: &str) -> u32 {
        self.waiting.get(cause).copied().unwrap_or(0)
    }

    /// Whether any call waits for something other than its own retry.
    pub(super) fn has_queue(&self) -> bool {
        self.waiting.keys().any(|cause| *cause != Recorder::BACKOFF)
    }

    fn sum(&self, steps: usize, of: fn(&Counts) -> u32) -> u64 {
        let counts = self.counts.last(steps, self.tick).flatten();
        counts.map(|counts| u64::from(of(counts))).sum()
    }

    /// Whether at least one in `one_in` has failed, in the last two steps or in the minute.
    pub(super) fn fails_one_in(&self, one_in: u64) -> bool {
        [2, MINUTE].into_iter().any(|steps| {
            let answered = self.sum(steps, |it| it.ok.saturating_add(it.rejected));
            let failed = self.sum(steps, |it| it.failed);
            failed * one_in >= failed + answered
        })
    }

    pub(super) fn is_idle(&self) -> bool {
        self.sum(HISTORY, |it| {
            it.ok | it.rejected | it.failed | it.most_waiting
        }) == 0
    }

    pub(super) fn figures(&self) -> Figures {
        let codes = self.codes.iter().map(|(code, counts)| {
            let counts = counts.last(MINUTE, self.tick).flatten();
            (code.to_string(), counts.map(|it| u64::from(*it)).sum())
        });
        let waiting = self.waiting.iter();
        let steps =
            || (self.counts.last(HISTORY, self.tick)).map(|it| it.copied().unwrap_or_default());
        let mean = |it: Counts| (it.timed > 0.0).then(|| millis(f64::from(it.seconds / it.timed)));
        Figures {
            ok: self.sum(MINUTE, |it| it.ok),
            rejected: self.sum(MINUTE, |it| it.rejected),
            failed: self.sum(MINUTE, |it| it.failed),
            codes: codes.collect(),
            retries: self.sum(MINUTE, |it| it.retries),
            fallbacks: self.sum(MINUTE, |it| it.fallbacks),
            p50_ms: self.percentile(50),
            p99_ms: self.percentile(99),
            waiting: waiting
                .map(|(cause, count)| (cause.to_string(), *count))
                .collect(),
            history: History {
                step_ms: STEP.as_millis() as u64,
                answered: steps()
                    .map(|it| it.ok.saturating_add(it.rejected))
                    .collect(),
                failed: steps().map(|it| it.failed).collect(),
                mean_ms: steps().map(mean).collect(),
                waiting: steps().map(|it| it.most_waiting).collect(),
            },
        }
    }

    fn percentile(&self, percent: u64) -> Option<f64> {
        let mut buckets = [0; BUCKETS];
        for histogram in self.latency.last(MINUTE, self.tick).flatten() {
            for (sum, count) in buckets.iter_mut().zip(histogram.0) {
                *sum += u64::from(count);
            }
        }
        let rank = (buckets.iter().sum::<u64>() * percent).div_ceil(100).max(1);
        let mut seen = 0;
        let bucket = buckets.iter().position(|count| {
            seen += count;
            seen >= rank
        })?;
        Some(millis(((bucket as f64 + 0.5) / 4.0).exp2() / 1e6))
    }
}

/// To the microsecond.
fn millis(seconds: f64) -> f64 {
    (seconds * 1e6).round() / 1e3
}
