use std::fmt;
use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};

use super::dials::Dials;
use super::plans::{Compiled, Side, State};
use super::{Call, StackLayer};
use crate::governance;
use crate::policy::Policy;
use crate::tuning::Dial;

/// One service's policy and shared state. It makes that service's stacks, and is cheap to clone.
#[derive(Clone)]
pub struct ServicePolicy(Arc<Shared>);

struct Shared {
    state: State,
    compiled: ArcSwap<Compiled>,
    /// One for each [`Side`].
    dials: [Dials; 2],
    governance: Dial<Option<Arc<governance::Plan>>>,
}

impl ServicePolicy {
    pub(super) fn new(policy: &Policy, state: State, governance: governance::Plans) -> Self {
        let compiled = Compiled::new(policy, &state);
        state.breakers.health.watch(&compiled.breakers());
        Self(Arc::new(Shared {
            state,
            dials: [Side::Client, Side::Server].map(|side| Dials::new(&compiled, side)),
            governance: Dial::new(governance),
            compiled: ArcSwap::from_pointee(compiled),
        }))
    }

    pub(super) fn replace(&self, policy: &Policy, governance: governance::Plans) {
        let shared = &*self.0;
        let compiled = Arc::new(Compiled::new(policy, &shared.state));
        shared.governance.set(governance);
        for side in [Side::Client, Side::Server] {
            self.dials(side).set(&compiled, side);
        }
        shared.compiled.store(compiled.clone());
        shared.state.breakers.health.watch(&compiled.breakers());
    }

    /// The settings now in force. Not to be held across an `await`.
    #[inline]
    pub(crate) fn current(&self) -> Guard<Arc<Compiled>> {
        self.0.compiled.load()
    }

    pub(super) fn governance(&self) -> &Dial<Option<Arc<governance::Plan>>> {
        &self.0.governance
    }

    pub(super) fn dials(&self, side: Side) -> &Dials {
        &self.0.dials[side as usize]
    }

    /// The service's name.
    pub fn name(&self) -> &str {
        self.0.state.events.service()
    }

    /// The whole stack, for any `Service` whose requests `protocol` describes.
    pub fn stack<P>(&self, protocol: P) -> StackLayer<P> {
        StackLayer::new(self.clone(), Side::Client, protocol)
    }

    /// Starts describing one call of an async closure through the whole stack.
    pub fn call<T>(&self) -> Call<T> {
        Call::new(self.clone())
    }
}

impl fmt::Debug for ServicePolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ServicePolicy").field(&self.name()).finish()
    }
}
