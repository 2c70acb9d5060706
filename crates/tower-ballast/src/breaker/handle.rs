//! A breaker in the hand: for code that is not a `Service`, and for operators.

use std::fmt;
use std::sync::Arc;

use tokio::time::Instant;

use super::machine::Command;
use super::{Admission, Plan, Status};
use crate::context::{Call, CallId};
use crate::outcome::{Error, Failure};
use crate::protocol::Names;

/// One section of a policy, or one layer's breakers, with a state for each key. Clones share it.
///
/// Get one from [`ServicePolicy::breaker`](crate::ServicePolicy::breaker) or
/// [`CircuitBreakerLayer::breaker`](super::CircuitBreakerLayer::breaker).
///
/// ```
/// use tower_ballast::{CircuitBreakerLayer, Failure, Names, Opaque};
///
/// let breaker = CircuitBreakerLayer::new(Opaque).failure_threshold(1).breaker();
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
pub struct Breaker(Arc<PlanOfOperation>);

type PlanOfOperation = dyn Fn(&str) -> Option<Arc<Plan>> + Send + Sync;

impl Breaker {
    pub(crate) fn new(plan: impl Fn(&str) -> Option<Arc<Plan>> + Send + Sync + 'static) -> Self {
        Self(Arc::new(plan))
    }

    pub(crate) fn of(plan: Arc<Plan>) -> Self {
        Self::new(move |_| Some(plan.clone()))
    }

    /// `None` where a policy has turned the breaker off.
    pub(super) fn plan(&self, names: Names<'_>) -> Option<Arc<Plan>> {
        self.0(names.operation)
    }

    /// Admits one piece of work, or refuses it with [`ErrorKind::BreakerOpen`](crate::ErrorKind)
    /// and the time to wait.
    pub fn acquire(&self, names: Names<'_>) -> Result<Permit, Error> {
        Admission::acquire(self.plan(names).as_ref(), names, &mut Call::new()).map(Permit)
    }

    /// What [`acquire`](Self::acquire) would answer now. It changes nothing, and reserves nothing.
    pub fn would_admit(&self, names: Names<'_>) -> Result<(), Error> {
        let check = |plan: Arc<Plan>| plan.check(names, CallId::NONE, Instant::now());
        self.plan(names).map_or(Ok(()), check)
    }

    /// The state of each key that has been used, in the order of the keys.
    pub fn summary(&self) -> Vec<Status> {
        let plan = self.plan(Names::new());
        plan.map_or_else(Vec::new, |plan| Status::all(&plan, &plan.table.circuits()))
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
        let Some(plan) = self.plan(names) else {
            return Vec::new();
        };
        let now = Instant::now();
        let _made = (command != Command::Reset && plan.settings.is_whole_key(names))
            .then(|| plan.table.circuit(names, &plan, now));
        let circuits = plan.table.having(names);
        for circuit in &circuits {
            circuit.change(&plan, |machine| machine.obey(command, now));
        }
        plan.table.review_brakes();
        Status::all(&plan, &circuits)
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
pub struct Permit(Option<Admission>);

impl Permit {
    /// Records a success.
    pub fn succeed(self) {
        if let Some(mut admission) = self.0 {
            admission.settle(None, None);
        }
    }

    /// Records a failure. It counts if its [`Category`](crate::Category) says so.
    pub fn fail(self, failure: &Failure) {
        if let Some(mut admission) = self.0 {
            admission.settle(Some(failure), None);
        }
    }

    pub(super) fn ignoring_drop(self) -> Self {
        Self(self.0.map(Admission::ignoring_drop))
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").finish_non_exhaustive()
    }
}
