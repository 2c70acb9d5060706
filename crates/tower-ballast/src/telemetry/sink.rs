//! Takes each [`Event`] to the log, the metrics, the tallies and the subscribers.

use std::sync::{Arc, OnceLock};

use tokio::sync::broadcast::{self, error::RecvError, error::TryRecvError};

use super::meters::{MeterCache, Meters, recorder_id};
use super::spans;
use super::tally::{Tallies, Tally};
use crate::context::Context;
use crate::event::{Event, EventKind, Side};
use crate::outcome::BoxError;
use crate::status::{Kind, Recorder};

/// How many events a subscriber may fall behind before it misses the oldest.
const BACKLOG: usize = 4096;

/// Where layers send their events. Give clones of one to several layers to hear them all.
///
/// Events always go to `tracing` and `metrics`, whether or not a layer was given an `Events`.
#[derive(Clone, Debug, Default)]
pub struct Events(Option<Arc<Sink>>);

#[derive(Clone, Debug)]
struct Sink {
    service: Arc<str>,
    side: Side,
    meters: Arc<MeterCache>,
    /// The client's and the server's.
    recorders: [Arc<Recorder>; 2],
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

impl Events {
    /// A destination whose events carry the name `service`.
    pub fn new(service: &str) -> Self {
        Self::default().for_service(service).on_side(Side::ByHand)
    }

    pub(super) fn is_unset(&self) -> bool {
        self.0.is_none()
    }

    /// The same subscribers, under another service's name.
    pub(crate) fn for_service(&self, service: &str) -> Self {
        let listeners = self.0.as_ref().map(|sink| sink.listeners.clone());
        Self(Some(Arc::new(Sink {
            service: service.into(),
            side: Side::Client,
            meters: Arc::default(),
            recorders: [false, true]
                .map(|is_server| Arc::new(Recorder::new(service.into(), is_server))),
            listeners: listeners.unwrap_or_default(),
        })))
    }

    pub(crate) fn on_side(&self, side: Side) -> Self {
        Self(self.0.as_deref().map(|sink| {
            Arc::new(Sink {
                side,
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

    pub(crate) fn shared_name(&self) -> Option<Arc<str>> {
        Some(self.0.as_ref()?.service.clone())
    }

    /// Keeps this end's status. Layers that were built by hand with no name have none.
    #[inline]
    pub(crate) fn recorder(&self) -> Option<&Arc<Recorder>> {
        let sink = self.0.as_ref()?;
        Some(&sink.recorders[usize::from(sink.side == Side::Server)])
    }

    /// Whether to log a line that every call might cause. Each `topic` gets one a minute.
    pub(crate) fn may_log(&self, topic: &'static str) -> bool {
        self.recorder()
            .is_none_or(|recorder| recorder.may_log(topic))
    }

    /// Tells of an `error` from the idempotency store, and its `effect`.
    pub(crate) fn note_store_error(&self, error: &BoxError, effect: &'static str) {
        if let Some(recorder) = self.recorder() {
            recorder.note(Kind::StoreDown, "", Some(&error.to_string()));
        }
        match self.may_log(effect) {
            true => tracing::error!(service = self.service(), error, "{effect}"),
            false => tracing::debug!(service = self.service(), error, "{effect}"),
        }
    }

    #[inline]
    pub(crate) fn side(&self) -> Side {
        self.0.as_ref().map_or(Side::ByHand, |sink| sink.side)
    }

    /// Runs `f` on this service's metrics, if a recorder is installed.
    #[inline(always)]
    pub(crate) fn with_meters<R>(&self, f: impl FnOnce(&Arc<Meters>) -> R) -> Option<R> {
        static UNNAMED: MeterCache = MeterCache::new();
        let recorder = recorder_id()?;
        let cache = self.0.as_ref().map_or(&UNNAMED, |sink| &sink.meters);
        Some(cache.with(recorder, self.service(), f))
    }

    pub(crate) fn emit(&self, kind: EventKind) {
        log(self, &kind);
        if let Some(recorder) = self.recorder() {
            recorder.hear(&kind);
        }
        // A reload belongs to no service, and would register the series of a nameless one.
        if !matches!(
            kind,
            EventKind::PolicyReloaded | EventKind::PolicyRejected { .. }
        ) {
            self.with_meters(|meters| meters.count_event(&kind, self.side()));
        }
        if let EventKind::Failed { report } = &kind {
            spans::note_give_up(report);
        }
        let Some(sink) = &self.0 else { return };
        let context = Context::current();
        let Listeners {
            channel,
            breakers,
            tallies,
        } = &*sink.listeners;
        tallies.add(&sink.service, sink.side, context.run_id(), &kind);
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

fn log(events: &Events, kind: &EventKind) {
    let service = events.service();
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
        EventKind::Resuming { delivered, failure } => {
            tracing::debug!(service, delivered, code = failure.code(), "resuming");
        }
        EventKind::WarmingUp {} => tracing::debug!(service, "waiting for the node to start"),
        EventKind::Waited { cause, time } => tracing::debug!(service, cause, ?time, "waited"),
        EventKind::Hedged {} => tracing::debug!(service, "hedging"),
        EventKind::FellBack { group } => tracing::debug!(service, group, "falling back"),
        EventKind::Injected {} if events.may_log("injected") => {
            tracing::warn!(service, "injected a failure")
        }
        EventKind::Injected {} => tracing::debug!(service, "injected a failure"),
        EventKind::PolicyReloaded => tracing::info!("policies reloaded"),
        EventKind::PolicyRejected { reason } => {
            tracing::error!("keeping the old policies: {reason}")
        }
        EventKind::Key {
            outcome: outcome @ ("unknown" | "lost"),
        } if events.may_log(outcome) => {
            tracing::warn!(
                service,
                outcome,
                "keyed work has no stored result; see `ballast keys list`"
            );
        }
        EventKind::Key { outcome } => tracing::debug!(service, outcome, "keyed call"),
        EventKind::Denied { code } if events.may_log(code) => {
            tracing::info!(service, code, "denied")
        }
        EventKind::Denied { code } => tracing::debug!(service, code, "denied"),
        EventKind::Recorded { ledger } => tracing::trace!(service, ledger, "recorded"),
        EventKind::TimedOut { after } => tracing::debug!(service, ?after, "timed out"),
        EventKind::Breaker { key, state } => {
            tracing::debug!(service, breaker = key.breaker(), %key, state = state.as_str(), "breaker changed");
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
