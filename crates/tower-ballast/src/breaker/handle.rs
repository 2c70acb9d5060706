//! A breaker in the hand: for code that is not a `Service`, and for operators.

use std::fmt;
use std::sync::Arc;

use tokio::time::Instant;

use super::machine::Command;
use super::{BreakerPermit, Chain, Status};
use crate::context::{self, Offer};
use crate::outcome::{CallId, Error, Failure};
use crate::protocol::Names;

/// One section of a policy, or one layer's breakers, with a state for each key. Clones share it.
///
/// Get one from [`ServicePolicy::breaker`](crate::ServicePolicy::breaker) or
/// [`CircuitBreakerLayer::breaker`](super::CircuitBreakerLayer::breaker).
///
/// ```
/// use std::time::Duration;
/// use tower_ballast::{CircuitBreakerLayer, Failure, Names, Opaque};
///
/// let timed = CircuitBreakerLayer::new(Opaque).recovery_timeout(Duration::from_secs(30));
/// let breaker = timed.failure_threshold(1).breaker();
/// let disk = Names::new().with_node("disk-1");
///
/// let permit = breaker.acquire(disk)?;
/// match std::fs::read("/no/such/file") {
///     Ok(_) => permit.succeed(),
///     Err(_) => permit.fail(&Failure::transient("ReadFailed")),
/// }
/// assert!(breaker.would_admit(disk).is_err());
/// # Ok::<(), tower_ballast::Error>(())
/// ```
#[derive(Clone)]
pub struct Breaker(Arc<ChainOfOperation>);

type ChainOfOperation = dyn Fn(&str) -> Option<Arc<Chain>> + Send + Sync;

impl Breaker {
    pub(crate) fn new(chain: impl Fn(&str) -> Option<Arc<Chain>> + Send + Sync + 'static) -> Self {
        Self(Arc::new(chain))
    }

    pub(crate) fn of(chain: Arc<Chain>) -> Self {
        Self::new(move |_| Some(chain.clone()))
    }

    /// `None` where a policy has turned the breaker off.
    pub(super) fn chain(&self, names: Names<'_>) -> Option<Arc<Chain>> {
        self.0(names.operation)
    }

    /// Admits one piece of work, or refuses it with [`ErrorKind::BreakerOpen`](crate::ErrorKind)
    /// and the time to wait.
    pub fn acquire(&self, names: Names<'_>) -> Result<Permit, Error> {
        let (chain, deadline) = (self.chain(names), context::deadline());
        BreakerPermit::acquire(chain.as_ref(), names, &mut Offer::new(), deadline).map(Permit)
    }

    /// What [`acquire`](Self::acquire) would answer now. It changes nothing, and reserves nothing.
    pub fn would_admit(&self, names: Names<'_>) -> Result<(), Error> {
        let check = |chain: Arc<Chain>| chain.check(names, CallId::NONE, Instant::now());
        self.chain(names).map_or(Ok(()), check)
    }

    /// The state of each key that has been used, in the order of the keys.
    pub fn summary(&self) -> Vec<Status> {
        let chain = self.chain(Names::new());
        chain.map_or_else(Vec::new, |chain| {
            Status::all(&chain, &chain.table.circuits())
        })
    }

    /// Refuses calls until [`reset`](Self::reset), and returns what it changed.
    ///
    /// It applies to every key that has the given names, so with none to every key in use. A key that
    /// `names` spells out whole need not have been used yet.
    pub fn force_open(&self, names: Names<'_>) -> Vec<Status> {
        self.command(names, Command::ForceOpen)
    }

    /// Admits calls, whatever their results, until [`reset`](Self::reset). Keys are chosen as for
    /// [`force_open`](Self::force_open).
    pub fn force_closed(&self, names: Names<'_>) -> Vec<Status> {
        self.command(names, Command::ForceClosed)
    }

    /// Closes every key that has the given names, forgets its failures and ends any forcing.
    pub fn reset(&self, names: Names<'_>) -> Vec<Status> {
        self.command(names, Command::Reset)
    }

    fn command(&self, names: Names<'_>, command: Command) -> Vec<Status> {
        let Some(chain) = self.chain(names) else {
            return Vec::new();
        };
        let now = Instant::now();
        let _made = (command != Command::Reset && chain.settings.is_whole_key(names))
            .then(|| chain.table.circuit(names, &chain.settings, now));
        let circuits = chain.table.having(names);
        for circuit in &circuits {
            chain.change(circuit, |machine| machine.obey(command, now));
            chain.wake_waiting(circuit);
        }
        chain.table.open_nodes.review();
        Status::all(&chain, &circuits)
    }
}

impl fmt::Debug for Breaker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Breaker").finish_non_exhaustive()
    }
}

/// Leave to do one piece of work, from [`Breaker::acquire`].
///
/// Dropping it frees a probe's slot. That counts as a failure only if the permit was held for
/// [`slow_after`](super::CircuitBreakerLayer::slow_after), as with a call that hangs.
#[must_use = "say how the work ended, with `succeed` or `fail`"]
pub struct Permit(Option<BreakerPermit>);

impl Permit {
    /// Records a success.
    pub fn succeed(self) {
        if let Some(mut permit) = self.0 {
            permit.settle(None, None);
        }
    }

    /// Records a failure. It counts if its [`Category`](crate::Category) says so.
    pub fn fail(self, failure: &Failure) {
        if let Some(mut permit) = self.0 {
            permit.settle(Some(failure), None);
        }
    }

    pub(super) fn ignoring_drop(self) -> Self {
        Self(self.0.map(BreakerPermit::ignoring_drop))
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").finish_non_exhaustive()
    }
}
