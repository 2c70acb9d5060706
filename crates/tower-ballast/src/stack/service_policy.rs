use std::fmt;
use std::sync::Arc;

use arc_swap::{ArcSwap, ArcSwapOption, Guard};

use super::governance::Rules;
use super::state::State;
use super::version::{PolicyVersion, SIDES};
use crate::breaker::Chain;
use crate::engine::CurrentPlans;
use crate::event::Side;
use crate::outcome::{Error, Failure};
use crate::policy::Policy;

type Classifier = dyn Fn(&Error) -> Option<Failure> + Send + Sync;

/// One service's policy and shared state. It makes that service's stacks, and is cheap to clone.
#[derive(Clone)]
pub struct ServicePolicy(Arc<Shared>);

struct Shared {
    state: State,
    version: ArcSwap<PolicyVersion>,
    /// For each of [`SIDES`].
    plans: [CurrentPlans; 2],
    classifier: ArcSwapOption<Box<Classifier>>,
}

impl ServicePolicy {
    pub(super) fn new(policy: &Policy, state: State, governance: Rules) -> Self {
        let version = PolicyVersion::new(policy, &state, governance);
        Chain::install_brakes(&state.breakers.open_nodes, &version.breakers());
        Self(Arc::new(Shared {
            state,
            plans: SIDES.map(|side| CurrentPlans::new(version.plans(side))),
            version: ArcSwap::from_pointee(version),
            classifier: ArcSwapOption::empty(),
        }))
    }

    pub(super) fn replace(&self, policy: &Policy, governance: Rules) {
        let shared = &*self.0;
        let version = Arc::new(PolicyVersion::new(policy, &shared.state, governance));
        for side in SIDES {
            self.plans(side).set(version.plans(side));
        }
        shared.version.store(version.clone());
        shared.state.nodes.wake_gates();
        Chain::install_brakes(&shared.state.breakers.open_nodes, &version.breakers());
    }

    /// The settings now in force. Not to be held across an `await`.
    #[inline]
    pub(crate) fn current(&self) -> Guard<Arc<PolicyVersion>> {
        self.0.version.load()
    }

    pub(super) fn state(&self) -> &State {
        &self.0.state
    }

    pub(super) fn plans(&self, side: Side) -> &CurrentPlans {
        &self.0.plans[side as usize]
    }

    /// Classifies the errors of every [closure](Self::call) of this service from now on, through any
    /// clone. A call's own [`classifier`](super::Call::classifier) is asked first.
    pub fn set_classifier(
        &self,
        classify: impl Fn(&Error) -> Option<Failure> + Send + Sync + 'static,
    ) {
        self.0.classifier.store(Some(Arc::new(Box::new(classify))));
    }

    pub(super) fn classify(&self, error: &Error) -> Option<Failure> {
        self.0.classifier.load_full()?(error)
    }

    /// The policy that is in force now. A reload leaves the returned one as it is.
    pub fn policy(&self) -> Arc<Policy> {
        self.current().policy.clone()
    }

    /// The service's name.
    pub fn name(&self) -> &str {
        self.0.state.events.service()
    }
}

impl fmt::Debug for ServicePolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ServicePolicy").field(&self.name()).finish()
    }
}
