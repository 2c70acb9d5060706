use std::{pin::pin, sync::Arc, time::Duration};

use tokio::{task::JoinSet, time::sleep};
use tower_ballast::{
    BoxError, Category, Context, Effect, ErrorKind, Failure, Repeat, Report, ServicePolicy,
};

use super::{Message, queue::Lease, receivers::Receivers};
use crate::{Database, error::Result};

const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// Delivers one topic's messages. Any number of relays, in any processes, may share a topic.
///
/// A delivery is one call through a policy's stack, retries included. After a failed one the message
/// waits, and its partition with it. It is dead once the receiver has plainly rejected it or
/// governance has denied it, or after [`max_failures`](Self::max_failures).
#[derive(Clone, Debug)]
pub struct Relay {
    database: Database,
    topic: Arc<str>,
    concurrency: usize,
    lease: Duration,
    poll: Duration,
    pause: Duration,
    max_failures: u32,
    pub(super) shared_keys: bool,
}

/// Why a delivery failed.
pub(super) struct Setback {
    verdict: Verdict,
    effect: Effect,
    hint: Option<Duration>,
    why: String,
}

/// What a failed delivery means for its message.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    /// Nothing was sent, and the message is not to blame.
    HeldBack,
    Failed,
    /// Another try would meet the same answer.
    Rejected,
}

impl Setback {
    pub(super) fn new(failure: &Failure, why: impl Into<String>) -> Self {
        let verdict = match (failure.category(), failure.hint()) {
            (Category::Refused, Some(_)) => Verdict::HeldBack,
            // A refusal such as 401 is about the relay, not about this message.
            (Category::Client, None)
                if failure.effect() == Effect::Unknown && !failure.is_transient() =>
            {
                Verdict::Rejected
            }
            _ => Verdict::Failed,
        };
        Self {
            verdict,
            effect: Effect::Unknown,
            hint: failure.hint(),
            why: why.into(),
        }
    }

    /// For a failed call, whose report covers all of its attempts.
    pub(super) fn of(report: &Report, why: impl Into<String>) -> Self {
        Self {
            effect: report.effect(),
            ..Self::new(report.failure(), why)
        }
    }

    /// For an answer that looks like a rejection, but may pass.
    #[cfg(feature = "http")]
    pub(super) fn passing(self) -> Self {
        Self {
            verdict: Verdict::Failed,
            ..self
        }
    }
}

impl From<tower_ballast::Error> for Setback {
    fn from(error: tower_ballast::Error) -> Self {
        // The causes are the user's, and may quote a URL or a payload, so they are not stored.
        tracing::debug!("a delivery failed: {error:#}");
        // A closure may deliver through a stack of its own, whose error then says what happened.
        let nested = error
            .downcast_ref()
            .filter(|_| error.kind() == ErrorKind::Service);
        let error: &tower_ballast::Error = nested.unwrap_or(&error);
        let setback = Self::of(error.report(), error.to_string());
        let verdict = match (error.kind(), setback.hint) {
            (ErrorKind::Denied, None) => Verdict::Rejected,
            // Each try adds to the ledger, so a gate that stays broken must not be asked for ever.
            (ErrorKind::Denied, Some(_)) => Verdict::Failed,
            _ => setback.verdict,
        };
        Self { verdict, ..setback }
    }
}

impl Relay {
    /// A relay for the messages of `topic`.
    pub fn new(database: &Database, topic: &str) -> Self {
        Self {
            database: database.clone(),
            topic: topic.into(),
            concurrency: 16,
            lease: Duration::from_secs(30),
            poll: Duration::from_millis(250),
            pause: Duration::from_secs(1),
            max_failures: 20,
            shared_keys: false,
        }
    }

    /// How many partitions are served at once, each with one payload in memory. Default: 16.
    #[must_use]
    pub fn concurrency(self, partitions: usize) -> Self {
        Self {
            concurrency: partitions.clamp(1, 10_000),
            ..self
        }
    }

    /// How long a message stays with a relay that has died. Default: 30 s.
    #[must_use]
    pub fn lease(self, lease: Duration) -> Self {
        Self {
            lease: lease.max(Duration::from_millis(10)),
            ..self
        }
    }

    /// How often an idle relay looks for messages. Default: 250 ms.
    #[must_use]
    pub fn poll_interval(self, interval: Duration) -> Self {
        Self {
            poll: interval.max(Duration::from_millis(1)),
            ..self
        }
    }

    /// The wait after a first failed delivery. It doubles each time, up to 5 min. Default: 1 s.
    #[must_use]
    pub fn pause(self, pause: Duration) -> Self {
        Self { pause, ..self }
    }

    /// How many failed deliveries make a message dead. One that an open breaker held back does not
    /// count. Default: 20, which takes about an hour.
    #[must_use]
    pub fn max_failures(self, max_failures: u32) -> Self {
        Self {
            max_failures,
            ..self
        }
    }

    /// Says that all of the policy's endpoints and fallbacks share one record of keys, as replicas of
    /// one service do. A message's copies may then go to any of them. Default:
    /// a message that may have reached one is sent to no other.
    #[must_use]
    pub fn shared_keys(mut self, are_shared: bool) -> Self {
        self.shared_keys = are_shared;
        self
    }

    /// Calls `deliver` through `policy`'s stack for each message, as a call that is safe to repeat,
    /// with the run id and subject that wrote the message. If `deliver` writes through a stack that has
    /// endpoints or fallbacks, a write that may have reached one of them is sent to no other.
    ///
    /// It outlasts an outage of the database. Once `stop` is ready it finishes the deliveries in hand
    /// and returns. `stop` is polled only between reads of the outbox, so it must not use the database.
    pub async fn run<F, E>(
        &self,
        policy: &ServicePolicy,
        deliver: impl Fn(Arc<Message>) -> F + Send + Sync + 'static,
        stop: impl Future<Output = ()>,
    ) where
        F: Future<Output = Result<(), E>> + Send + 'static,
        E: Into<BoxError> + 'static,
    {
        let deliver = Arc::new(deliver);
        let call = |lease: Arc<Lease>| {
            let message = lease.message.clone();
            let (call, deliver) = (
                policy.call().operation(self.topic.to_string()),
                deliver.clone(),
            );
            let receivers = (!self.shared_keys).then(|| Receivers::of(lease));
            async move {
                let attempt = || {
                    let (deliver, message) = (deliver.clone(), message.clone());
                    let context =
                        receivers
                            .iter()
                            .cloned()
                            .fold(Context::current(), |context, all| {
                                context.with_trails(move |service| all.clone().trail(service))
                            });
                    context.scope(async move { deliver(message).await })
                };
                let delivered = call.repeat(Repeat::Safe).run(attempt).await;
                let mut setback = delivered.map_err(Setback::from);
                if let Err(setback) = &mut setback
                    && receivers.is_some_and(|all| all.has_had_several_calls())
                {
                    setback.effect = Effect::Unknown;
                }
                setback
            }
        };
        self.serve(call, stop).await;
    }

    pub(super) async fn serve<F>(
        &self,
        deliver: impl Fn(Arc<Lease>) -> F,
        stop: impl Future<Output = ()>,
    ) where
        F: Future<Output = Result<(), Setback>> + Send + 'static,
    {
        let (mut stop, mut running) = (pin!(stop), JoinSet::new());
        loop {
            while running.try_join_next().is_some() {}
            let room = self.concurrency - running.len();
            let taken = if room > 0 {
                Lease::take(&self.database, &self.topic, room, self.lease).await
            } else {
                Ok(Vec::new())
            };
            let wait = match taken {
                Ok(leases) => {
                    for lease in leases.into_iter().map(Arc::new) {
                        let delivery = context_of(&lease.message).scope(deliver(lease.clone()));
                        running.spawn(self.clone().see_through(lease, delivery));
                    }
                    self.poll
                }
                Err(error) => {
                    tracing::error!(topic = &*self.topic, %error, "the outbox cannot be read");
                    self.poll.max(Duration::from_secs(1))
                }
            };
            tokio::select! {
                biased;
                () = &mut stop => break,
                Some(_) = running.join_next() => {}
                () = sleep(wait) => {}
            }
        }
        while running.join_next().await.is_some() {}
    }

    async fn see_through(
        self,
        lease: Arc<Lease>,
        delivery: impl Future<Output = Result<(), Setback>> + Send + 'static,
    ) {
        // In a task of its own, so that a panic counts as a failure. Dropping the set stops it.
        let mut task = JoinSet::from_iter([unless_withdrawn(lease.clone(), delivery)]);
        let held = async {
            loop {
                sleep(self.lease / 3).await;
                if matches!(lease.renew(self.lease).await, Ok(false)) {
                    break;
                }
            }
        };
        // A withdrawal of consent deletes the message, and must stop its retries too.
        let purged = async {
            loop {
                sleep(self.poll).await;
                if matches!(lease.is_gone().await, Ok(true)) {
                    break;
                }
            }
        };
        let ended = tokio::select! {
            Some(ended) = task.join_next() => ended,
            () = held => return,
            () = purged, if lease.message.subject().is_some() => return,
        };
        let panicked = |_| {
            Err(Setback::new(
                &Failure::permanent("Panic"),
                "the delivery panicked",
            ))
        };
        let noted = match ended.unwrap_or_else(panicked) {
            Ok(()) => lease.delete().await,
            Err(setback) => self.put_back(&lease, setback).await,
        };
        if let Err(error) = noted {
            tracing::error!(topic = &*self.topic, %error, "a delivery could not be recorded, and will be repeated");
        }
    }

    async fn put_back(&self, lease: &Lease, setback: Setback) -> Result<()> {
        let Setback {
            verdict,
            effect,
            hint,
            why,
        } = setback;
        let failures = lease.failures + i64::from(verdict != Verdict::HeldBack);
        let worn_out = verdict == Verdict::Failed && failures >= self.max_failures.into();
        if verdict == Verdict::Rejected || worn_out {
            tracing::error!(
                topic = &*self.topic,
                key = lease.message.key(),
                why,
                "a message is dead; see `ballast outbox`"
            );
            return lease.failed(&why, effect, failures, None).await;
        }
        let pause = self
            .pause
            .saturating_mul(1 << lease.failures.clamp(0, 30))
            .min(LONGEST_PAUSE);
        let hint = hint.unwrap_or_default().min(Duration::from_secs(24 * 3600));
        // The jitter keeps partitions that failed together from coming back together.
        lease
            .failed(
                &why,
                effect,
                failures,
                Some(hint + pause.mul_f64(rand::random_range(0.5..=1.0))),
            )
            .await
    }
}

async fn unless_withdrawn(
    lease: Arc<Lease>,
    delivery: impl Future<Output = Result<(), Setback>>,
) -> Result<(), Setback> {
    let unread = |error: crate::Error| {
        Setback::new(&Failure::permanent("StoreUnavailable"), error.to_string())
    };
    if !lease.is_withdrawn().await.map_err(unread)? {
        return delivery.await;
    }
    let (topic, key) = (lease.message.topic(), lease.message.key());
    tracing::warn!(topic, key, "a message is dropped: consent is withdrawn");
    Ok(())
}

fn context_of(message: &Message) -> Context {
    let context = message
        .run_id()
        .into_iter()
        .fold(Context::default(), Context::with_run_id);
    message
        .subject()
        .into_iter()
        .fold(context, Context::with_subject)
}
