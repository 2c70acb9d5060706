//! Makes governance hold below a layer that stores results, which a repeat would otherwise bypass.
//!
//! The rules are found through `poll_ready`, which middleware passes on, and the storing layer checks
//! them before it serves a result.

use std::any::{Any, TypeId};
use std::cell::RefCell;
use std::sync::{Arc, OnceLock};
use std::task::{self, Poll};

use tower::Service;

use super::GovernancePlan;
use super::check::Check;
use crate::outcome::{CallId, Error};
use crate::protocol::Protocol;

/// Gives one layer's rules for a request. A policy's depend on the operation, and follow reloads.
pub(crate) type RulesFor = Arc<dyn Fn(&dyn Any) -> Option<Arc<GovernancePlan>> + Send + Sync>;

/// The type of request whose rules are being looked for, and those found so far.
type Search = (TypeId, Vec<RulesFor>);

thread_local! {
    static SEARCH: RefCell<Option<Search>> = const { RefCell::new(None) };
}

/// The rules further in than one service, shared with its clones.
#[derive(Clone, Default)]
pub(crate) struct RulesBelow(Arc<OnceLock<Vec<RulesFor>>>);

impl RulesBelow {
    /// Runs the inner service's `poll_ready`, and the first time notes the rules for `Req` that it reaches.
    #[inline]
    pub(crate) fn poll_ready<Req>(
        &self,
        poll_ready: impl FnOnce() -> Poll<Result<(), Error>>,
    ) -> Poll<Result<(), Error>> {
        if self.0.get().is_some() {
            return poll_ready();
        }
        std::hint::cold_path();
        let outer = SEARCH.replace(Some((typeid::of::<Req>(), Vec::new())));
        let readiness = poll_ready();
        let found = SEARCH
            .replace(outer)
            .map_or_else(Vec::new, |(_, found)| found);
        for rules in &found {
            announce::<Req>(|| rules.clone());
        }
        if let Poll::Ready(Ok(())) = readiness {
            self.0.get_or_init(|| found);
        }
        readiness
    }

    /// Those that apply to `request`, each once.
    pub(crate) fn of(&self, request: &dyn Any) -> Vec<Arc<GovernancePlan>> {
        let mut plans: Vec<Arc<GovernancePlan>> = Vec::new();
        for plan in self
            .0
            .get()
            .into_iter()
            .flatten()
            .filter_map(|rules| rules(request))
        {
            if !plans.iter().any(|known| known.has_rules_of(&plan)) {
                plans.push(plan);
            }
        }
        plans
    }
}

crate::support::opaque_debug!(RulesBelow);

/// Lets a search reach `inner`, for a service that does not usually pass `poll_ready` on.
pub(crate) fn pass_search_on<S: Service<Req> + Clone, Req>(inner: &S, cx: &mut task::Context<'_>) {
    if SEARCH.try_with(|search| search.borrow().is_some()) == Ok(true) {
        let _ = inner.clone().poll_ready(cx);
    }
}

/// Tells a layer further out, if one is looking, of rules for `Req`.
#[inline]
pub(crate) fn announce<Req>(rules: impl FnOnce() -> RulesFor) {
    let _ = SEARCH.try_with(|search| {
        if let Some((wanted, found)) = &mut *search.borrow_mut()
            && *wanted == typeid::of::<Req>()
        {
            std::hint::cold_path();
            found.push(rules());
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
        Check::of_unsent_request(plan.clone(), call, protocol, request)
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
