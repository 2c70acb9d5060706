use std::sync::{Arc, Mutex, OnceLock};

use super::plan::{CurrentPlans, Plan, Plans};
use crate::breaker::Chain;
use crate::protocol::Names;
use crate::support::lock;

/// One version of the plans with the service that runs under them, so that a call holds both by one count.
pub(super) struct BoundPlans<S> {
    pub(super) plans: Arc<Plans>,
    pub(super) shared: Arc<SharedService<S>>,
}

impl<S> BoundPlans<S> {
    #[cold]
    pub(super) fn now_in_force(shared: Arc<SharedService<S>>) -> Arc<Self> {
        Arc::new(Self {
            plans: shared.plans.get(),
            shared,
        })
    }
}

/// What a call needs of the service that made it, which its future cannot borrow.
pub(crate) struct SharedService<S> {
    /// A copy of the inner service, so that only a call which fails pays for cloning it. The lock
    /// lets one that is `Send` but not `Sync` be shared.
    spare: OnceLock<Mutex<S>>,
    pub(super) plans: CurrentPlans,
    /// Set within a failover.
    pub(super) transport: Option<Arc<str>>,
    pub(super) waits_for_ready: bool,
}

impl<S> SharedService<S> {
    pub(super) fn new(
        plans: CurrentPlans,
        transport: Option<Arc<str>>,
        waits_for_ready: bool,
    ) -> Self {
        Self {
            spare: OnceLock::new(),
            plans,
            transport,
            waits_for_ready,
        }
    }

    pub(super) fn plan_in_force(&self, names: Names<'_>) -> Arc<Plan> {
        self.plans.get().of(names.operation).clone()
    }

    #[inline(always)]
    pub(super) fn names<'a>(&'a self, names: Names<'a>) -> Names<'a> {
        self.transport
            .as_deref()
            .map_or(names, |name| names.with_transport(name))
    }

    #[inline(always)]
    pub(super) fn breakers<'a>(&self, plan: &'a Plan) -> Option<&'a Arc<Chain>> {
        let chain = plan.breakers.as_ref();
        match self.transport {
            Some(_) => chain?.on_transport.as_ref(),
            None => chain,
        }
    }

    /// A failover has another transport to try, and so waits for none.
    pub(super) fn waiting_breaker<'a>(&self, plan: &'a Plan) -> Option<&'a Chain> {
        plan.breakers
            .as_deref()
            .filter(|chain| chain.settings.waits() && self.transport.is_none())
    }
}

impl<S: Clone> SharedService<S> {
    /// The first call supplies the copy.
    #[inline]
    pub(super) fn fill(&self, service: &S) {
        self.spare.get_or_init(|| Mutex::new(service.clone()));
    }

    /// A service of the caller's own, not yet ready.
    pub(super) fn service(&self) -> S {
        lock(self.spare.get().expect("filled before any call")).clone()
    }
}

crate::support::opaque_debug!(SharedService<S>);
crate::support::opaque_debug!(BoundPlans<S>);
