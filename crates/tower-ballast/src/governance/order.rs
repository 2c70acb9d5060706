//! Makes a [`GovernanceLayer`](super::GovernanceLayer) hold wherever it stands among layers built by hand.
//!
//! Above a retry or a wait, it leaves its check in the context, and the layer that has waited repeats
//! it. Below the idempotency layer, it is found through `poll_ready`, which all middleware passes on,
//! and that layer checks before it serves a stored result.

use std::any::TypeId;
use std::cell::RefCell;
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::check::{Check, Position};
use super::{GovernancePlan, Governed};
use crate::context::{Context, Offer};
use crate::outcome::{CallId, Error};
use crate::protocol::Protocol;

/// The type of request whose rules are being looked for, and those found so far.
type Search = (TypeId, Vec<Arc<GovernancePlan>>);

thread_local! {
    static SEARCH: RefCell<Option<Search>> = const { RefCell::new(None) };
}

/// The rules for `Req` of each governance layer that `poll_ready` reaches.
pub(crate) fn find_below<Req, R>(poll_ready: impl FnOnce() -> R) -> (R, Vec<Arc<GovernancePlan>>) {
    let outer = SEARCH.replace(Some((typeid::of::<Req>(), Vec::new())));
    let readiness = poll_ready();
    let found = SEARCH
        .replace(outer)
        .map_or_else(Vec::new, |(_, found)| found);
    found.iter().for_each(announce::<Req>);
    (readiness, found)
}

/// Whether a `poll_ready` that is not usually passed on should be.
pub(crate) fn is_searched_for() -> bool {
    SEARCH.try_with(|search| search.borrow().is_some()) == Ok(true)
}

pub(super) fn announce<Req>(plan: &Arc<GovernancePlan>) {
    let _ = SEARCH.try_with(|search| {
        if let Some((wanted, found)) = &mut *search.borrow_mut()
            && *wanted == typeid::of::<Req>()
            && !found.iter().any(|known| known.has_rules_of(plan))
        {
            found.push(plan.clone());
        }
    });
}

/// Admits a repeat under those of `plans` that no layer further out has applied.
pub(crate) fn check_replay<P: Protocol<Req, Res>, Req, Res>(
    plans: &[Arc<GovernancePlan>],
    call: CallId,
    protocol: &P,
    request: &Req,
) -> impl Future<Output = Result<(), Error>> + use<P, Req, Res> {
    let open = |plan: &Arc<GovernancePlan>| {
        let (mut offer, mut context) = (Offer::new(), Context::current());
        offer.call = call;
        let declared = protocol.declaration(request).cloned().unwrap_or_default();
        let (names, position) = (protocol.names(request), Position::Admission);
        Check::open(plan.clone(), position, offer, names, declared, &mut context)
    };
    let unapplied = plans.iter().filter(|plan| !Check::has_admitted(plan, call));
    let checks = Vec::from_iter(unapplied.map(open));
    async move {
        for check in checks {
            Arc::new(check).run(None).await?;
        }
        Ok(())
    }
}

/// The checks that the work in hand has passed in layers further out, innermost last.
pub(crate) struct OuterChecks(Vec<Arc<Check>>);

impl OuterChecks {
    /// Adds the check that `governed` has passed to those of `context`.
    pub(super) fn add(governed: &Governed, context: &mut Context) {
        if governed.check.is_of_an_attempt() {
            let outer = context.enter(Self::current);
            let mut checks = outer.map_or_else(Vec::new, |outer| outer.0.clone());
            checks.push(governed.check.clone());
            context.set_checks(Some(Arc::new(Self(checks))));
        }
    }

    #[inline]
    pub(crate) fn current() -> Option<Arc<Self>> {
        Context::checks()
    }

    /// Makes the checks again for the attempt on `offer`, within `context`. `is_counted` says that
    /// the asking layer makes the retries, and so records them.
    pub(crate) fn repeat<P: Protocol<Req, Res>, Req, Res>(
        &self,
        (offer, is_counted): (Offer, bool),
        protocol: &P,
        request: &mut Req,
        mut context: Context,
    ) -> BoxFuture<'static, Result<(), Error>> {
        let is_erasure = protocol.declaration(request).is_some_and(|it| it.erasure);
        let mut checks = Vec::new();
        for outer in &self.0 {
            let mut check = outer.again(offer, context.deadline());
            let is_same_call = outer.is_of(offer.call);
            if is_same_call {
                check.send_to(protocol.names(request).node);
            } else if is_erasure {
                continue;
            }
            let digest = (is_same_call && check.needs_digest()).then(|| protocol.digest(request));
            let is_retry = is_same_call && is_counted && offer.attempt > 1;
            checks.push(Arc::new(check).run_again(digest.flatten(), is_retry));
        }
        // A gate may make calls of its own, which must not ask it again.
        context.set_checks(None);
        Box::pin(context.scope(async move {
            for check in checks {
                check.await?;
            }
            Ok(())
        }))
    }
}
