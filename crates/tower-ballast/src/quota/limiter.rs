//! One node's stated quota, the queue before it, and the task that renews a fleet's lease.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use super::allowance::Allowance;
use super::share::{RENEWAL, REQUESTS, SLOTS, TOKENS};
use super::{Cost, Shares, Stated};
use crate::outcome::BoxError;
use crate::queue::{Place, Queue, QueueRequest, Turn};
use crate::status::{Kind, Limit};
use crate::support::lock;
use crate::telemetry::{Events, QuotaGauges};

/// A process with no calls for this long gives up its lease.
const IDLE: Duration = Duration::from_secs(60);
/// How long the store may take over one renewal.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(5);
/// What a call waits for when it is short of each limit.
const CAUSES: [&str; 3] = ["rate", "tokens", "concurrency"];

#[derive(Debug)]
pub(crate) struct Limiter {
    /// The same in every process of a fleet.
    name: String,
    /// The side, the node and the operation.
    place: [String; 3],
    gauges: Option<QuotaGauges>,
    queue: Arc<Queue>,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    allowance: Allowance,
    last_used: Instant,
    /// The limit that last held a call back.
    short_of: usize,
    renewing: Option<JoinHandle<()>>,
    /// The account of the last call that came, and when that was last another than the one before.
    last_account: Option<u64>,
    accounts_changed: Option<Instant>,
}

impl Limiter {
    pub(crate) fn new(
        name: String,
        place: [String; 3],
        gauges: Option<QuotaGauges>,
        stated: Stated,
        now: Instant,
    ) -> Self {
        let state = State {
            allowance: Allowance::new(stated, now),
            last_used: now,
            short_of: REQUESTS,
            renewing: None,
            last_account: None,
            accounts_changed: None,
        };
        Self {
            name,
            place,
            gauges,
            queue: Arc::default(),
            state: Mutex::new(state),
        }
    }

    /// Calls go in their order, so small ones never starve a large one.
    pub(crate) fn poll_turn(
        self: &Arc<Self>,
        stated: Stated,
        cost: Cost,
        place: &mut Option<Place>,
        queue_request: QueueRequest<'_>,
        now: Instant,
    ) -> Turn<QuotaPermit> {
        let tokens = stated.tokens_for(cost);
        self.queue.poll_turn(place, queue_request, || {
            let mut state = lock(&self.state);
            // Threads may read the clock in one order and come here in another.
            let now = now.max(Instant::now());
            state.last_used = now;
            state.allowance.adopt(stated, now);
            self.show(&state, now);
            if let Err(shortage) = state.allowance.take(tokens, now) {
                state.short_of = shortage.limit;
                return Err(now.checked_add(shortage.wait));
            }
            Ok(QuotaPermit {
                limiter: self.clone(),
                tokens,
                is_sent: false,
            })
        })
    }

    /// Notes whose call has come for its tokens.
    pub(crate) fn note_account(&self, account: u64, now: Instant) {
        let mut state = lock(&self.state);
        if state
            .last_account
            .replace(account)
            .is_some_and(|last| last != account)
        {
            state.accounts_changed = Some(now);
        }
    }

    /// What the queue is waiting for: `rate`, `tokens` or `concurrency`.
    pub(crate) fn cause(&self) -> &'static str {
        CAUSES[lock(&self.state).short_of]
    }

    /// This process's part of each limit, if they are those of this end.
    pub(crate) fn in_force(&self, is_server: bool, now: Instant) -> Vec<Limit> {
        let ([side, node, operation], state) = (&self.place, lock(&self.state));
        let stated = state.allowance.stated();
        let source = if stated.is_shared { "shared" } else { "stated" };
        let own = |limit: usize| {
            let part =
                state.allowance.own(now)[limit].filter(|_| (side == "server") == is_server)?;
            Some(Limit::new(node, operation, CAUSES[limit], source, part))
        };
        [REQUESTS, TOKENS, SLOTS]
            .into_iter()
            .filter_map(own)
            .collect()
    }

    /// The side, the node and the operation.
    pub(crate) fn place(&self) -> &[String; 3] {
        &self.place
    }

    /// The attempts in flight, the calls waiting, and this process's rate, tokens and slots.
    pub(crate) fn read(&self) -> (u32, usize, [Option<f64>; 3]) {
        let waiting = self.queue.len();
        let state = lock(&self.state);
        (
            state.allowance.in_flight(),
            waiting,
            state.allowance.own(Instant::now()),
        )
    }

    /// About how long a new call would wait.
    pub(crate) fn expected_wait(&self, cost: Cost) -> Duration {
        let waiting = self.queue.len() as f64;
        let mut state = lock(&self.state);
        let stated = state.allowance.stated();
        let tokens = stated.tokens_for(cost);
        let shortage = state.allowance.shortage(tokens, Instant::now());
        let own = shortage.map_or(Duration::ZERO, |shortage| shortage.wait);
        // A share that is too small grows at the next renewal.
        let own = if stated.is_shared {
            own.min(RENEWAL)
        } else {
            own
        };
        let for_request = stated.rate.map_or(0.0, f64::recip);
        let for_tokens = stated.tokens.map_or(0.0, |it| tokens / it.per_second());
        let ahead = Duration::try_from_secs_f64(waiting * for_request.max(for_tokens));
        own.saturating_add(ahead.unwrap_or(Duration::MAX))
    }

    pub(crate) fn wake_front(&self) {
        self.queue.wake_front(false);
    }

    /// Whether it has been idle long enough to have refilled, so that it can be forgotten.
    pub(crate) fn is_as_good_as_new(&self) -> bool {
        let (mut state, now) = (lock(&self.state), Instant::now());
        let idle = now - state.last_used;
        idle > IDLE.max(state.allowance.stated().time_to_refill())
            && state.allowance.is_at_rest(now)
            && state.renewing.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Starts renewing the lease in the background, unless that is under way.
    pub(crate) fn keep_leased(self: &Arc<Self>, store: &Arc<dyn Shares>, events: &Events) {
        let mut state = lock(&self.state);
        if state.renewing.as_ref().is_none_or(JoinHandle::is_finished) {
            let task = renew_while_used(Arc::downgrade(self), store.clone(), events.clone());
            state.renewing = Some(tokio::spawn(task));
        }
    }

    /// Renews the lease once. Says when to do so again, or `None` if the lease is no longer needed.
    async fn renew(&self, store: &dyn Shares, holder: &str) -> Result<Option<Duration>, BoxError> {
        let waiting = self.queue.len();
        let (claim, asked) = self.change(|state, now| (state.allowance.claim(waiting, now), now));
        let answer = timeout(RENEWAL_TIMEOUT, store.renew(&self.name, holder, &claim)).await;
        let grant = answer.map_err(|_| "the store did not answer in time")??;
        Ok(self.change(|state, now| {
            state.allowance.accept(&grant, asked, now);
            let stated = state.allowance.stated();
            let is_idle = waiting == 0 && now - state.last_used > IDLE;
            if is_idle && state.allowance.is_at_rest(now) {
                // The share will have gone to others by the next call.
                state.allowance = Allowance::new(stated, now);
                state.renewing = None;
                return None;
            }
            stated.is_shared.then_some(grant.renew_in)
        }))
    }

    fn change<R>(&self, f: impl FnOnce(&mut State, Instant) -> R) -> R {
        let mut state = lock(&self.state);
        let now = Instant::now();
        let result = f(&mut state, now);
        self.show(&state, now);
        drop(state);
        self.wake_front();
        result
    }

    fn show(&self, state: &State, now: Instant) {
        if let Some(gauges) = &self.gauges {
            gauges.set(state.allowance.own(now).map(Option::unwrap_or_default));
        }
    }

    /// Corrects what a call has paid of one rate by `more`, which is negative for a refund.
    fn correct(&self, limit: usize, more: f64) {
        let is_awaited = self.queue.len() > 0;
        self.change(|state, now| state.allowance.correct(limit, more, is_awaited, now));
    }
}

async fn renew_while_used(limiter: Weak<Limiter>, store: Arc<dyn Shares>, events: Events) {
    let holder = format!("{:032x}", rand::random::<u128>());
    let mut interval = RENEWAL;
    while let Some(limiter) = limiter.upgrade() {
        match limiter.renew(&*store, &holder).await {
            Ok(None) => return,
            Ok(Some(next)) => interval = next,
            Err(error) => {
                if let Some(recorder) = events.recorder() {
                    recorder.note(Kind::ShareStale, "", Some(&error.to_string()));
                }
            }
        }
        drop(limiter);
        // Processes that start together must not renew in step.
        sleep(interval.mul_f64(rand::random_range(0.9..1.1))).await;
    }
}

/// One attempt's slot, request and tokens. An attempt that is never sent gives all of them back.
#[derive(Debug)]
pub(crate) struct QuotaPermit {
    limiter: Arc<Limiter>,
    tokens: f64,
    is_sent: bool,
}

impl QuotaPermit {
    pub(crate) fn note_sent(&mut self) {
        self.is_sent = true;
    }

    /// Whether other accounts have lately drawn on the same quota.
    pub(crate) fn has_other_accounts(&self) -> bool {
        let changed = lock(&self.limiter.state).accounts_changed;
        changed.is_some_and(|at| at.elapsed() < IDLE)
    }

    /// A function that replaces the estimate by the tokens that the attempt really used.
    pub(crate) fn corrector(&self) -> impl FnOnce(u64) + Send + use<> {
        let (limiter, paid) = (self.limiter.clone(), self.tokens);
        move |used| limiter.correct(TOKENS, used as f64 - paid)
    }
}

impl Drop for QuotaPermit {
    fn drop(&mut self) {
        if !self.is_sent {
            self.limiter.correct(REQUESTS, -1.0);
            self.limiter.correct(TOKENS, -self.tokens);
        }
        self.limiter
            .change(|state, _| state.allowance.release_slot());
    }
}
