//! One admitted attempt, and what its end says about the backend.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::chain::{Chain, refusal};
use super::circuit::Circuit;
use super::machine::{Evidence, Ticket};
use crate::context::{Offer, has_expired};
use crate::outcome::{Category, Error, ErrorKind, Failure, Origin};
use crate::protocol::{Names, Traits};
use crate::status::Causes;

/// Settles when dropped, so that a cancelled or panicking probe frees its slot.
pub(crate) struct BreakerPermit {
    chain: Arc<Chain>,
    circuit: HeldCircuit,
    ticket: Ticket,
    traits: Option<Arc<Traits>>,
    may_be_starting: bool,
    started: Instant,
    deadline: Option<Instant>,
    /// The own limit of the timeout around the attempt.
    limit: Option<Duration>,
    on_drop: OnDrop,
    /// The same attempt's permit from the next breaker of the chain.
    next: Option<Box<BreakerPermit>>,
}

/// A table keeps two of its breakers for good, and those need no counted reference.
enum HeldCircuit {
    Unnamed,
    First,
    Other(Arc<Circuit>),
}

impl HeldCircuit {
    #[inline(always)]
    fn find(chain: &Chain, names: Names<'_>) -> Option<Self> {
        if names.is_empty() && chain.stage.is_none() {
            return chain.table.has_unnamed().then_some(Self::Unnamed);
        }
        Self::find_named(chain, names)
    }

    fn find_named(chain: &Chain, names: Names<'_>) -> Option<Self> {
        let key = chain.key_of(names);
        match chain.table.first() {
            Some(first) if first.key.has_names(key) => Some(Self::First),
            _ => chain.table.find(key).map(Self::Other),
        }
    }

    #[inline(always)]
    fn of<'a>(&'a self, chain: &'a Chain) -> &'a Circuit {
        match self {
            Self::Unnamed => chain.table.unnamed(),
            Self::First => chain.table.first().expect("it is never forgotten"),
            Self::Other(circuit) => circuit,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum OnDrop {
    /// Counts as a failure if the attempt ran for long enough.
    Weigh,
    GiveBack,
    Nothing,
}

impl BreakerPermit {
    #[inline]
    fn new(
        chain: &Arc<Chain>,
        (circuit, ticket): (HeldCircuit, Ticket),
        names: Names<'_>,
        offer: &mut Offer,
        deadline: Option<Instant>,
    ) -> Self {
        Self {
            started: offer.now(),
            chain: chain.clone(),
            circuit,
            ticket,
            traits: names.traits.cloned(),
            may_be_starting: offer.may_be_starting,
            deadline,
            limit: offer.limit,
            on_drop: OnDrop::Weigh,
            next: None,
        }
    }

    /// Admission that takes no lock. `None` unless `chain` is one breaker, and that is closed.
    #[inline]
    fn pass(chain: &Chain, names: Names<'_>) -> Option<(HeldCircuit, Ticket)> {
        chain.next().is_none().then_some(())?;
        let circuit = HeldCircuit::find(chain, names)?;
        let ticket = circuit.of(chain).admit_if_closed()?;
        Some((circuit, ticket))
    }

    /// For an attempt whose traits were not known when it was admitted.
    pub(crate) fn set_traits(&mut self, traits: &Arc<Traits>) {
        self.traits = Some(traits.clone());
    }

    /// Admits an attempt by every breaker of a chain, or by none. `Ok(None)` is an attempt that no
    /// breaker guards.
    #[inline(always)]
    pub(crate) fn acquire(
        chain: Option<&Arc<Chain>>,
        names: Names<'_>,
        offer: &mut Offer,
        deadline: Option<Instant>,
    ) -> Result<Option<Self>, Error> {
        let Some(chain) = chain else { return Ok(None) };
        if let Some(pass) = Self::pass(chain, names) {
            return Ok(Some(Self::new(chain, pass, names, offer, deadline)));
        }
        Ok(Self::acquire_each(Some(chain), names, *offer, deadline)?.map(|permit| *permit))
    }

    #[cold]
    fn acquire_each(
        chain: Option<&Arc<Chain>>,
        names: Names<'_>,
        mut offer: Offer,
        deadline: Option<Instant>,
    ) -> Result<Option<Box<Self>>, Error> {
        let Some(chain) = chain else { return Ok(None) };
        let (key, now) = (chain.key_of(names), offer.now());
        let Some(circuit) = chain.table.circuit(key, &chain.settings, now) else {
            return Self::acquire_each(chain.next(), names, offer, deadline);
        };
        circuit.introduce(&chain.events);
        let as_probe = || circuit.read(|machine| machine.admit_probe(&chain.settings));
        let ticket = match circuit
            .admit_if_closed()
            .or_else(|| (offer.is_probe || chain.spares(&circuit, names, now)).then(as_probe)?)
        {
            Some(ticket) => ticket,
            None => {
                // The whole chain is asked first, so that a refused call takes no probe's slot.
                chain.check(names, offer.call, now)?;
                let probe = chain.admit(&circuit, now);
                probe.map_err(|wait| refusal(&circuit.key, wait, offer.call))?
            }
        };
        let pass = (HeldCircuit::Other(circuit), ticket);
        let mut permit = Box::new(Self::new(chain, pass, names, &mut offer, deadline));
        // If a later breaker refuses, the ticket goes back unused.
        permit.on_drop = OnDrop::GiveBack;
        permit.next = Self::acquire_each(chain.next(), names, offer, deadline)?;
        permit.on_drop = OnDrop::Weigh;
        Ok(Some(permit))
    }

    #[inline]
    pub(crate) fn settle(&mut self, failure: Option<&Failure>, error: Option<&Error>) {
        match failure {
            None if self.next.is_none() => self.record(Evidence::Healthy),
            None => self.conclude(&|_| Evidence::Healthy),
            Some(f) => self.conclude(&|each| each.blame(f.code(), each.weigh(f, error))),
        }
    }

    /// Whether a waiting breaker is open, and so will pace the retry after `failure`. A timeout's
    /// work may still be queued at the node, so its retry adds load however it is paced.
    pub(crate) fn paces_retry(&self, failure: &Failure) -> bool {
        let circuit = self.circuit.of(&self.chain);
        self.chain.settings.waits()
            && failure.category() != Category::Timeout
            && circuit.admit_if_closed().is_none()
            && circuit.read(|machine| machine.blames(self.traits.as_deref()))
    }

    /// Keeps `code` as a cause of the breaker's opening, if the evidence counts toward that.
    fn blame(&self, code: &str, evidence: Evidence) -> Evidence {
        if evidence == Evidence::Unhealthy && self.on_drop != OnDrop::Nothing {
            self.circuit.of(&self.chain).add_cause(code);
        }
        evidence
    }

    /// The facts for the report of an attempt that has failed. It `waited` before it was sent, and
    /// a limit further in `held` it back.
    pub(super) fn origin(&self, waited: Duration, held: Duration) -> Origin {
        let node = self.circuit.of(&self.chain).key.names().public_node();
        let elapsed = waited + self.started.elapsed();
        Origin::new(
            &self.chain.events,
            Some(node.into()),
            elapsed,
            waited + held,
        )
    }

    /// Tells the service's status of a body that was cut after a good head. A permit is all that such
    /// a call still holds.
    pub(crate) fn note_cut(&self, failure: &Failure) {
        self.circuit.of(&self.chain).note_cut();
        if let Some(recorder) = self.chain.events.recorder() {
            recorder.cut(self.circuit.of(&self.chain).key.names().node, failure);
        }
    }

    /// For a good head whose body is still to come. A probe is settled now, so that a long stream
    /// cannot delay recovery.
    pub(crate) fn settle_probes(&mut self) {
        self.for_each(&mut |each| {
            if each.ticket.probe.is_some() {
                each.record(Evidence::Healthy);
            } else if !each.circuit.of(&each.chain).is_clean() {
                each.note_good_head();
            }
        });
    }

    /// Ends a waiting breaker's run of failed heads, which long streams would otherwise end too late.
    #[cold]
    fn note_good_head(&self) {
        let circuit = self.circuit.of(&self.chain);
        if self.chain.settings.waits() && !circuit.has_cuts() {
            circuit.forget_causes();
            let call = self.traits.as_deref();
            (self.chain).settle(circuit, self.ticket, Evidence::Healthy, call, self.started);
        }
    }

    /// Ends a failover in which every transport failed or had an open breaker.
    pub(crate) fn settle_unreachable(mut self, anything_sent: bool) {
        self.conclude(&|each| {
            // Open transports show that their node is down, though they cannot fail its probe.
            let shown =
                each.circuit.of(&each.chain).key.names().is_node() && each.ticket.probe.is_none();
            Evidence::unhealthy_if(anything_sent || shown)
        });
    }

    /// Leaves `time` out of how long the attempt has taken.
    pub(crate) fn excuse(&mut self, time: Duration) {
        self.for_each(&mut |each| each.started += time);
    }

    /// Makes a drop count for nothing, however late it comes.
    pub(crate) fn ignoring_drop(mut self) -> Self {
        self.for_each(&mut |each| each.on_drop = OnDrop::GiveBack);
        self
    }

    fn conclude(&mut self, weigh: &dyn Fn(&Self) -> Evidence) {
        self.for_each(&mut |each| each.record(weigh(each)));
    }

    fn for_each(&mut self, f: &mut dyn FnMut(&mut Self)) {
        f(self);
        if let Some(next) = &mut self.next {
            next.for_each(f);
        }
    }

    #[inline]
    fn record(&mut self, evidence: Evidence) {
        if std::mem::replace(&mut self.on_drop, OnDrop::Nothing) != OnDrop::Nothing
            && (evidence == Evidence::Unhealthy || !self.circuit.of(&self.chain).is_clean())
        {
            if evidence == Evidence::Healthy {
                self.circuit.of(&self.chain).forget_causes();
            }
            self.chain.settle(
                self.circuit.of(&self.chain),
                self.ticket,
                evidence,
                self.traits.as_deref(),
                self.started,
            );
        }
    }

    fn weigh(&self, failure: &Failure, error: Option<&Error>) -> Evidence {
        match failure.category() {
            Category::Client | Category::Contention => Evidence::Healthy,
            _ if self.may_be_starting && failure.code() == Failure::CONNECTION_REFUSED => {
                Evidence::None
            }
            Category::Timeout if self.was_cut_short(error) => self.weigh_cut_short(),
            _ => Evidence::unhealthy_if(failure.counts_against_backend()),
        }
    }

    fn was_cut_short(&self, error: Option<&Error>) -> bool {
        match error {
            Some(ours) if ours.kind() == ErrorKind::Timeout => !ours.is_full_timeout(),
            // The backend's own timeout may be only its obedience to a short deadline that we sent.
            _ => self
                .deadline
                .is_some_and(|at| at - self.started < self.chain.settings.slow_after),
        }
    }

    /// An attempt starts a little after its timeout does, so most of the limit stands for all of it.
    fn weigh_cut_short(&self) -> Evidence {
        let limit = self.limit.filter(|_| has_expired(self.deadline));
        let most_of_limit = limit.map_or(Duration::MAX, |limit| limit - limit / 10);
        let enough = most_of_limit.min(self.chain.settings.slow_after);
        Evidence::unhealthy_if(self.started.elapsed() >= enough)
    }

    #[cold]
    fn abandon(&mut self) {
        self.record(match self.on_drop {
            OnDrop::Weigh if !std::thread::panicking() => {
                let is_timeout = has_expired(self.deadline);
                let code = if is_timeout {
                    Failure::TIMEOUT
                } else {
                    Causes::CANCELLED
                };
                self.blame(code, self.weigh_cut_short())
            }
            _ => Evidence::None,
        });
    }
}

impl Drop for BreakerPermit {
    #[inline]
    fn drop(&mut self) {
        if self.on_drop != OnDrop::Nothing {
            self.abandon();
        }
    }
}
