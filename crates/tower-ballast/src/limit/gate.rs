//! One node's concurrency and rate limits, stated and learned, with the queues before them.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tokio::time::Instant;

use super::Limits;
use super::concurrency::LearnedConcurrency;
use super::rate::{LearnedRate, Urgency};
use crate::context::earliest;
use crate::outcome::{Category, Failure};
use crate::protocol::{Names, Traits};
use crate::queue::{Place, Queue, QueueRequest, Turn};
use crate::support::lock;
use crate::telemetry::{Events, LimitGauges};

/// A call whose timer fired this late does not push the next one back. Timers are not finer.
const TIMER_SLACK: Duration = Duration::from_millis(5);
/// How long an idle server remembers how quickly it can answer.
const SERVER_MEMORY: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub(crate) struct Gate {
    /// Given by the first call that passes.
    name: OnceLock<Name>,
    /// The calls that wait for the learned rate. Calls of other kinds pass them.
    backlog: Arc<Queue>,
    /// The calls that wait for any other limit.
    queue: Arc<Queue>,
    state: Mutex<State>,
}

impl Default for Gate {
    fn default() -> Self {
        Self {
            name: OnceLock::new(),
            backlog: Arc::new(Queue::newest_first()),
            queue: Arc::default(),
            state: Mutex::default(),
        }
    }
}

#[derive(Debug)]
struct Name {
    node: String,
    operation: Arc<str>,
    is_server: bool,
    gauges: Option<LimitGauges>,
}

#[derive(Debug, Default)]
struct State {
    in_flight: u32,
    /// Those of them whose heads have not come. A learned limit counts only these, since an open
    /// stream is in no queue.
    unanswered: u32,
    /// When the stated rate allows the next attempt.
    next_at: Option<Instant>,
    last_used: Option<Instant>,
    /// The stated limits, as the last call had them.
    max_concurrency: Option<u32>,
    max_rate: Option<f64>,

    rate: Option<LearnedRate>,
    concurrency: Option<LearnedConcurrency>,
}

/// A gate at one moment.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub(crate) struct GateReading {
    pub(crate) node: String,
    pub(crate) operation: String,
    pub(crate) side: &'static str,
    pub(crate) in_flight: u32,
    pub(crate) waiting: usize,
    #[serde(skip)]
    pub(crate) backlog: usize,
    pub(crate) concurrency: Option<u32>,
    pub(crate) rate: Option<f64>,
    /// The limits of the policy. Any other that is in force has been learned.
    #[serde(skip)]
    pub(crate) stated: (Option<u32>, Option<f64>),
}

impl State {
    fn advance(&mut self, is_server: bool, now: Instant) {
        self.rate.take_if(|rate| !rate.advance(now));
        self.concurrency
            .take_if(|learned| !learned.advance(is_server, now) && !is_server);
    }

    fn adopt(&mut self, limits: &Limits, now: Instant) {
        if self.max_rate != limits.max_rate {
            // After a reload, the gap that the old rate asked for no longer holds.
            let gap = limits
                .max_rate
                .map(|rate| Duration::from_secs_f64(rate.recip()));
            self.next_at = self.last_used.zip(gap).map(|(at, gap)| at + gap);
        }
        (self.max_concurrency, self.max_rate) = (limits.max_concurrency, limits.max_rate);

        if !limits.learn {
            (self.rate, self.concurrency) = (None, None);
        } else if limits.is_server {
            self.concurrency
                .get_or_insert_with(|| LearnedConcurrency::new(now));
        }
        self.advance(limits.is_server, now);
    }

    fn learned_concurrency(&self) -> Option<u32> {
        self.concurrency.as_ref()?.limit()
    }

    fn concurrency(&self) -> Option<u32> {
        earliest(self.max_concurrency, self.learned_concurrency())
    }

    fn rate(&self, has_backlog: bool) -> Option<f64> {
        let learned = self.rate.as_ref().and_then(|rate| rate.rate(has_backlog));
        self.max_rate.into_iter().chain(learned).reduce(f64::min)
    }

    fn rate_for(&mut self, call: Option<&Traits>) -> Option<&mut LearnedRate> {
        self.rate.as_mut().filter(|rate| rate.applies_to(call))
    }

    fn is_full(&self, call: Option<&Traits>) -> bool {
        let learned = self.concurrency.as_ref().and_then(|it| it.limit_for(call));
        self.max_concurrency
            .is_some_and(|limit| self.in_flight >= limit)
            || learned.is_some_and(|limit| self.unanswered >= limit)
    }

    fn too_soon(&self, now: Instant) -> Option<Instant> {
        self.next_at
            .filter(|at| *at > now && self.max_rate.is_some())
    }

    /// Takes a slot and the stated rate's token together, so that neither is held while waiting for the
    /// other. Gives the time that the token stands for.
    fn enter(&mut self, call: Option<&Traits>, now: Instant) -> Result<Duration, Option<Instant>> {
        if self.is_full(call) {
            if let Some(learned) = self.concurrency.as_mut().filter(|it| it.limit().is_some()) {
                learned.note_trouble(now);
            }
            return Err(None);
        }
        if let Some(at) = self.too_soon(now) {
            return Err(Some(at));
        }
        let gap = self
            .max_rate
            .map_or(Duration::ZERO, |rate| Duration::from_secs_f64(rate.recip()));
        self.next_at = Some(
            self.next_at
                .filter(|at| now - *at <= TIMER_SLACK)
                .unwrap_or(now)
                + gap,
        );
        self.in_flight += 1;
        self.unanswered += 1;
        self.last_used = Some(now);
        Ok(gap)
    }

    /// See [`Slot::learn`].
    fn learn(
        &mut self,
        failure: Option<&Failure>,
        call: Option<&Traits>,
        is_server: bool,
        (sent, now): (Instant, Instant),
    ) -> bool {
        if let Some(rate) = &mut self.rate
            && failure.is_some_and(Failure::counts_against_backend)
        {
            rate.note_failure(now);
        }
        match failure {
            None => {
                if let Some(rate) = &mut self.rate {
                    rate.note_success(call, (sent, now));
                }
                if let Some(learned) = &mut self.concurrency {
                    learned.note_success(sent, now, self.unanswered);
                }
            }
            // A handler's throttle is about one caller, and must not slow the others.
            Some(failure) if failure.is_throttle() && !is_server => {
                let rate = self.rate.get_or_insert_with(|| LearnedRate::new(now));
                return rate.note_throttle(call, failure.hint().unwrap_or_default(), (sent, now));
            }
            Some(failure) if failure.category() == Category::Timeout => {
                let learned = self
                    .concurrency
                    .get_or_insert_with(|| LearnedConcurrency::new(now));
                learned.note_timeout(call, (sent, now), self.unanswered);
            }
            Some(_) => {}
        }
        false
    }
}

impl Gate {
    pub(crate) fn name_once(&self, names: Names<'_>, limits: &Limits, events: &Events) {
        self.name.get_or_init(|| {
            let node = if limits.is_server {
                ""
            } else {
                names.public_node()
            };
            Name {
                gauges: events.with_meters(|meters| {
                    meters.limit_gauges(node, &limits.operation, events.side())
                }),
                node: node.to_owned(),
                operation: limits.operation.clone(),
                is_server: limits.is_server,
            }
        });
    }

    /// Waits for the learned rate. The call has waited `since`, or has just come.
    pub(crate) fn poll_rate(
        &self,
        call: Option<&Traits>,
        mut urgency: Urgency,
        place: &mut Option<Place>,
        mut queue_request: QueueRequest<'_>,
        (since, now): (Instant, Instant),
    ) -> Turn<()> {
        let mut state = lock(&self.state);
        state.advance(self.is_server(), now);
        if place.is_none()
            && state
                .rate_for(call)
                .is_none_or(|rate| rate.arrive(urgency, now))
        {
            return Turn::Go(());
        }
        let can_rescue = state
            .rate
            .as_ref()
            .is_some_and(|rate| rate.can_rescue(since, now));
        drop(state);
        if urgency == Urgency::Overdue && !can_rescue {
            urgency = Urgency::Late;
        }
        queue_request.rank.1 = urgency == Urgency::Overdue;
        self.backlog.poll_turn(place, queue_request, || {
            let rate = &mut lock(&self.state).rate;
            rate.as_mut()
                .map_or(Ok(()), |rate| rate.take_turn(urgency, now).map_err(Some))
        })
    }

    /// Waits for the other limits.
    pub(crate) fn poll_turn(
        self: &Arc<Self>,
        limits: &Limits,
        names: Names<'_>,
        place: &mut Option<Place>,
        queue_request: QueueRequest<'_>,
        now: Instant,
    ) -> Turn<Slot> {
        let has_backlog = self.backlog.len() > 0;
        self.queue.poll_turn(place, queue_request, || {
            let mut state = lock(&self.state);
            state.adopt(limits, now);
            let token = state.enter(names.traits(), now);
            self.show(&state, has_backlog);
            Ok(Slot {
                token: token?,
                gate: self.clone(),
                traits: names.traits.cloned(),
                learns: limits.learn,
                progress: Progress::Unsent,
            })
        })
    }

    /// Whether a new call would pass at once.
    pub(crate) fn has_room(&self, call: Option<&Traits>, now: Instant) -> bool {
        let has_waiters = self.queue.len() > 0;
        let mut state = lock(&self.state);
        state.advance(self.is_server(), now);
        // Under a learned concurrency limit the newest call goes first.
        (!has_waiters || state.learned_concurrency().is_some())
            && !state.is_full(call)
            && state.too_soon(now).is_none()
            && state.rate_for(call).is_none_or(|rate| rate.has_room(now))
    }

    /// Whether the node's throttles have all been of calls unlike this one.
    pub(crate) fn throttles_only_others(&self, call: Option<&Traits>) -> bool {
        let rate = &lock(&self.state).rate;
        rate.as_ref().is_some_and(|rate| !rate.applies_to(call))
    }

    /// About how long a new call would wait, if nothing but the stated rate holds it back.
    pub(crate) fn wait_for_stated_rate(&self, now: Instant) -> Option<Duration> {
        let waiting = self.queue.len() as f64;
        let state = lock(&self.state);
        let rate = state
            .max_rate
            .filter(|rate| !state.is_full(None) && state.rate(false) == Some(*rate))?;
        let own = state.too_soon(now).map_or(Duration::ZERO, |at| at - now);
        Some(own + Duration::from_secs_f64(waiting / rate))
    }

    /// Whether a learned concurrency limit is in force.
    pub(crate) fn is_overloaded(&self) -> bool {
        lock(&self.state).learned_concurrency().is_some()
    }

    /// Whether the node has lately thrown throttles or been overloaded.
    pub(crate) fn is_in_trouble(&self) -> bool {
        self.is_overloaded() || lock(&self.state).rate.is_some()
    }

    /// Whether an attempt that timed out may be sent again now.
    pub(crate) fn allows_retry(&self, now: Instant) -> bool {
        lock(&self.state)
            .concurrency
            .as_mut()
            .is_none_or(|learned| learned.retry_room.take(now))
    }

    pub(crate) fn is_full(&self, call: Option<&Traits>) -> bool {
        lock(&self.state).is_full(call)
    }

    pub(crate) fn wake(
        &self,
        failure: &Failure,
        call: Option<&Traits>,
        (sent, now): (Instant, Instant),
    ) -> bool {
        self.change(now, |state| {
            state.learn(Some(failure), call, false, (sent, now))
        })
    }

    pub(crate) fn wake_front(&self) {
        self.change(Instant::now(), |_| ());
        self.backlog.wake_front(true);
    }

    pub(crate) fn is_as_good_as_new(&self, now: Instant) -> bool {
        let is_empty = self.queue.len() + self.backlog.len() == 0;
        let mut state = lock(&self.state);
        state.advance(self.is_server(), now);
        let is_forgotten =
            self.is_server() && state.last_used.is_none_or(|at| now - at > SERVER_MEMORY);
        is_empty
            && state.too_soon(now).is_none()
            && state.rate.is_none()
            && (state.concurrency.is_none() || is_forgotten)
    }

    pub(crate) fn read(&self) -> Option<GateReading> {
        let (name, backlog) = (self.name.get()?, self.backlog.len());
        let waiting = self.queue.len() + backlog;
        self.change(Instant::now(), |state| {
            Some(GateReading {
                node: name.node.clone(),
                operation: name.operation.to_string(),
                side: if name.is_server { "server" } else { "client" },
                in_flight: state.in_flight,
                stated: (state.max_concurrency, state.max_rate),
                waiting,
                backlog,
                concurrency: state.concurrency(),
                rate: state.rate(backlog > 0),
            })
        })
    }

    fn is_server(&self) -> bool {
        self.name.get().is_some_and(|name| name.is_server)
    }

    fn change<R>(&self, now: Instant, f: impl FnOnce(&mut State) -> R) -> R {
        let has_backlog = self.backlog.len() > 0;
        let mut state = lock(&self.state);
        state.advance(self.is_server(), now);
        let result = f(&mut state);
        // Old calls have the least time left, so under overload the newest goes first.
        let is_overloaded = state.learned_concurrency().is_some();
        self.show(&state, has_backlog);
        drop(state);
        self.queue.wake_front(is_overloaded);
        result
    }

    fn show(&self, state: &State, has_backlog: bool) {
        if let Some(gauges) = self.name.get().and_then(|name| name.gauges.as_ref()) {
            gauges.set(state.concurrency(), state.rate(has_backlog));
        }
    }
}

/// One attempt's share of a node's limits. It is held until the attempt's body has ended.
#[derive(Debug)]
pub(crate) struct Slot {
    gate: Arc<Gate>,
    token: Duration,
    traits: Option<Arc<Traits>>,
    learns: bool,
    progress: Progress,
}

#[derive(Debug)]
enum Progress {
    Unsent,
    Sent(Instant),
    Answered,
}

impl Slot {
    pub(crate) fn note_sent(&mut self, now: Instant) {
        self.progress = Progress::Sent(now);
    }

    /// For an attempt whose traits were not known when it was admitted.
    pub(crate) fn set_traits(&mut self, traits: &Arc<Traits>) {
        self.traits = Some(traits.clone());
    }

    /// Learns from the attempt's head, and says whether a learned rate will pace its retry.
    pub(crate) fn learn(&mut self, failure: Option<&Failure>) -> bool {
        let (Progress::Sent(sent), true) = (&self.progress, self.learns) else {
            return false;
        };
        let (times, is_server) = ((*sent, Instant::now()), self.gate.is_server());
        self.progress = Progress::Answered;
        self.gate.change(times.1, |state| {
            let is_paced = state.learn(failure, self.traits.as_deref(), is_server, times);
            state.unanswered -= 1;
            is_paced
        })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // A caller's hanging up is all that a server sees of its timeout.
        if matches!(self.progress, Progress::Sent(_)) && self.gate.is_server() {
            self.learn(Some(&Failure::from_code(Failure::TIMEOUT)));
        }
        self.gate.change(Instant::now(), |state| {
            state.in_flight -= 1;
            state.unanswered -= u32::from(!matches!(self.progress, Progress::Answered));
            if let Progress::Unsent = self.progress {
                state.next_at = state.next_at.and_then(|at| at.checked_sub(self.token));
            }
        });
    }
}
