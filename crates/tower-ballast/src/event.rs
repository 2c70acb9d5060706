//! What the layers report. Logs, metrics, the run summary and subscribers all derive from [`Event`].

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::broadcast::{self, error::RecvError, error::TryRecvError};

use crate::context::Context;
use crate::outcome::{Failure, Report};
use crate::protocol::Names;
use crate::telemetry::{self, MeterCache, Tallies, Tally};

/// How many events a subscriber may fall behind before it misses the oldest.
const BACKLOG: usize = 4096;

/// Something that a layer did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    service: Arc<str>,
    run_id: Option<Arc<str>>,
    kind: EventKind,
}

impl Event {
    /// The name of the policy, or the one given to [`Events::new`].
    pub fn service(&self) -> &str {
        &self.service
    }

    /// The run that the call belongs to. See [`Context::with_run_id`].
    pub fn run_id(&self) -> Option<&str> {
        self.run_id.as_deref()
    }

    /// What happened.
    pub fn kind(&self) -> &EventKind {
        &self.kind
    }
}

/// What an [`Event`] reports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// An attempt failed, and another will follow.
    #[non_exhaustive]
    Retrying {
        /// The number of the attempt that failed, from 1.
        attempt: u32,
        /// The sleep before the next one.
        delay: Duration,
        /// How it failed.
        failure: Failure,
        /// The most attempts that the policy allows.
        max_attempts: u32,
        /// The policy's longest first sleep.
        base_delay: Duration,
        /// The policy's longest sleep.
        max_delay: Duration,
    },
    /// A call began to wait for a node that is starting. That is not a retry.
    #[non_exhaustive]
    WarmingUp {},
    /// A call ended in failure.
    #[non_exhaustive]
    Failed {
        /// The attempts, the effect and why retrying stopped.
        report: Report,
    },
    /// Governance denied a call or an attempt.
    #[non_exhaustive]
    Denied {
        /// The kind of rule, such as `NoConsent`.
        code: &'static str,
    },
    /// An entry was added to a ledger.
    #[non_exhaustive]
    Recorded {
        /// The ledger's [location](crate::governance::Ledger::location).
        ledger: String,
    },
    /// A time limit ran out while waiting for a response.
    #[non_exhaustive]
    TimedOut {
        /// How long the wait was.
        after: Duration,
    },
    /// Edited policy files were put in force. The event names no service.
    #[non_exhaustive]
    PolicyReloaded,
    /// Edited policy files were refused, and the old settings stay. The event names no service.
    #[non_exhaustive]
    PolicyRejected {
        /// Every problem, with its file and line.
        reason: String,
    },
    /// A call with an idempotency key ended.
    #[non_exhaustive]
    Key {
        /// Work that ran: `done`, `too-large`, `no-result`, `released`, `unknown` or `lost`. A repeat:
        /// `replayed`, `in-flight`, `reused`, `blocked` or `gone`. Otherwise `invalid` or `unavailable`.
        outcome: &'static str,
    },
    /// A breaker changed state.
    #[non_exhaustive]
    Breaker {
        /// Which breaker.
        key: BreakerKey,
        /// Its new state.
        state: BreakerState,
    },
}

/// The state of one circuit breaker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BreakerState {
    /// Calls pass.
    Closed,
    /// Calls are refused.
    Open,
    /// A few calls pass, to find out whether the backend has recovered.
    HalfOpen,
}

impl BreakerState {
    /// `closed`, `open` or `half-open`.
    pub fn as_str(self) -> &'static str {
        match self {
            BreakerState::Closed => "closed",
            BreakerState::Open => "open",
            BreakerState::HalfOpen => "half-open",
        }
    }
}

/// The name of a policy's `[breaker]`, and of a layer that is built by hand.
pub(crate) const DEFAULT_BREAKER: &str = "default";

/// The names that tell one breaker from the others of its service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BreakerKey(Arc<[Box<str>; 4]>, Arc<str>);

impl BreakerKey {
    pub(crate) fn new(breaker: &Arc<str>, names: Names<'_>) -> Self {
        Self(Arc::new(names.parts().map(Box::from)), breaker.clone())
    }

    /// The NAME of `[breakers.NAME]`, or else `default`. A server's own has `server.` before it.
    pub fn breaker(&self) -> &str {
        &self.1
    }

    /// The names. Those that the breaker is not keyed by are empty.
    #[inline]
    pub fn names(&self) -> Names<'_> {
        let [node, transport, stage, operation] = &*self.0;
        Names {
            node,
            transport,
            stage,
            operation,
        }
    }
}

impl std::hash::Hash for BreakerKey {
    // Hashes as its names do, so that a table can be searched without building a key.
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.names().hash(state);
    }
}

/// For logs and errors, so a node that is a URL loses its credentials.
impl fmt::Display for BreakerKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.names();
        let names = names.with_node(telemetry::public_node(names.node)).parts();
        let mut names = names.into_iter().filter(|name| !name.is_empty());
        f.write_str(names.next().unwrap_or("all calls"))?;
        names.try_for_each(|name| write!(f, " {name}"))
    }
}

/// Where layers send their events. Give clones of one to several layers to hear them all.
///
/// Events always go to `tracing` and `metrics`, whether or not a layer was given an `Events`.
#[derive(Clone, Debug, Default)]
pub struct Events(Option<Arc<Sink>>);

#[derive(Clone, Debug)]
struct Sink {
    service: Arc<str>,
    role: Role,
    meters: Arc<MeterCache>,
    listeners: Arc<Listeners>,
}

#[derive(Debug, Default)]
struct Listeners {
    /// Made by the first subscriber, so that nobody else pays for the backlog.
    channel: OnceLock<broadcast::Sender<Event>>,
    /// Apart, so that the failures of an outage cannot crowd out the changes of state.
    breakers: OnceLock<broadcast::Sender<Event>>,
    tallies: Tallies,
}

/// Whose events these are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Layers that were built by hand, with no stack around them.
    ByHand,
    Client,
    Server,
}

impl Events {
    /// A destination whose events carry the name `service`.
    pub fn new(service: &str) -> Self {
        Self::default().for_service(service).in_role(Role::ByHand)
    }

    /// The same subscribers, under another service's name.
    pub(crate) fn for_service(&self, service: &str) -> Self {
        let listeners = self.0.as_ref().map(|sink| sink.listeners.clone());
        Self(Some(Arc::new(Sink {
            service: service.into(),
            role: Role::Client,
            meters: Arc::default(),
            listeners: listeners.unwrap_or_default(),
        })))
    }

    pub(crate) fn in_role(&self, role: Role) -> Self {
        Self(self.0.as_deref().map(|sink| {
            Arc::new(Sink {
                role,
                ..sink.clone()
            })
        }))
    }

    /// Starts counting, for a run summary. Unlike a subscriber, a tally misses nothing.
    pub fn tally(&self) -> Tally {
        match &self.0 {
            Some(sink) => sink.listeners.tallies.start(),
            None => Tallies::default().start(),
        }
    }

    /// Starts listening. A subscriber never slows a call: one that falls 4,096 events behind misses
    /// the oldest.
    pub fn subscribe(&self) -> Subscription {
        self.listen(|listeners| &listeners.channel)
    }

    pub(crate) fn subscribe_to_breakers(&self) -> Subscription {
        self.listen(|listeners| &listeners.breakers)
    }

    fn listen(&self, pick: fn(&Listeners) -> &OnceLock<broadcast::Sender<Event>>) -> Subscription {
        let receiver = match &self.0 {
            Some(sink) => pick(&sink.listeners)
                .get_or_init(|| broadcast::Sender::new(BACKLOG))
                .subscribe(),
            None => broadcast::channel(1).1,
        };
        Subscription {
            receiver,
            missed: 0,
        }
    }

    pub(crate) fn service(&self) -> &str {
        self.0.as_ref().map_or("", |sink| &sink.service)
    }

    pub(crate) fn role(&self) -> Role {
        self.0.as_ref().map_or(Role::ByHand, |sink| sink.role)
    }

    pub(crate) fn meter_cache(&self) -> &MeterCache {
        static UNNAMED: MeterCache = MeterCache::new();
        self.0.as_ref().map_or(&UNNAMED, |sink| &sink.meters)
    }

    pub(crate) fn emit(&self, kind: EventKind) {
        log(self.service(), &kind);
        telemetry::observe(self, &kind);
        let Some(sink) = &self.0 else { return };
        let context = Context::current();
        let Listeners {
            channel,
            breakers,
            tallies,
        } = &*sink.listeners;
        tallies.add(&sink.service, sink.role, context.run_id(), &kind);
        let breakers = breakers
            .get()
            .filter(|_| matches!(kind, EventKind::Breaker { .. }));
        for channel in channel.get().into_iter().chain(breakers) {
            // Sending fails only when nobody is listening any more.
            let _ = channel.send(Event {
                service: sink.service.clone(),
                run_id: context.run_id().map(Arc::from),
                kind: kind.clone(),
            });
        }
    }
}

fn log(service: &str, kind: &EventKind) {
    match kind {
        EventKind::Retrying {
            attempt,
            delay,
            failure,
            ..
        } => {
            tracing::debug!(service, attempt, ?delay, code = failure.code(), "retrying");
        }
        EventKind::Failed { report } => tracing::debug!(
            service,
            attempts = report.attempts(),
            code = report.failure().code(),
            effect = report.effect().as_str(),
            stop = report.stop().map(|stop| stop.as_str()),
            "call failed"
        ),
        EventKind::WarmingUp {} => tracing::debug!(service, "waiting for the node to start"),
        EventKind::PolicyReloaded => tracing::info!("policies reloaded"),
        EventKind::PolicyRejected { reason } => {
            tracing::error!("keeping the old policies: {reason}")
        }
        EventKind::Key {
            outcome: outcome @ ("unknown" | "lost"),
        } => {
            tracing::warn!(
                service,
                outcome,
                "keyed work has no stored result; see `ballast keys list`"
            );
        }
        EventKind::Key { outcome } => tracing::debug!(service, outcome, "keyed call"),
        EventKind::Denied { code } => tracing::info!(service, code, "denied"),
        EventKind::Recorded { ledger } => tracing::trace!(service, ledger, "recorded"),
        EventKind::TimedOut { after } => tracing::debug!(service, ?after, "timed out"),
        EventKind::Breaker {
            key,
            state: BreakerState::Open,
        } => {
            tracing::warn!(service, breaker = key.breaker(), %key, "breaker open");
        }
        EventKind::Breaker { key, state } => {
            tracing::info!(service, breaker = key.breaker(), %key, "breaker {}", state.as_str());
        }
    }
}

/// A stream of [`Event`]s, from the moment of subscribing.
#[derive(Debug)]
pub struct Subscription {
    receiver: broadcast::Receiver<Event>,
    missed: u64,
}

impl Subscription {
    /// Waits for the next event. `None` once every layer that could send one is gone.
    pub async fn recv(&mut self) -> Option<Event> {
        loop {
            match self.receiver.recv().await {
                Err(RecvError::Lagged(count)) => self.missed += count,
                other => return other.ok(),
            }
        }
    }

    /// The next event, if one is waiting.
    pub fn try_recv(&mut self) -> Option<Event> {
        loop {
            match self.receiver.try_recv() {
                Err(TryRecvError::Lagged(count)) => self.missed += count,
                other => return other.ok(),
            }
        }
    }

    /// How many events this subscriber has missed by falling behind.
    pub fn missed(&self) -> u64 {
        self.missed
    }
}
