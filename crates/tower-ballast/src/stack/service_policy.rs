use std::fmt;
use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};

use super::assembly::Tunings;
use super::plans::{Compiled, Side, State};
use super::{Call, StackLayer};
use crate::policy::Policy;

/// One service's policy and shared state. It makes that service's stacks, and is cheap to clone.
#[derive(Clone)]
pub struct ServicePolicy(Arc<Shared>);

struct Shared {
    state: State,
    compiled: Arc<ArcSwap<Compiled>>,
    /// One for each [`Side`].
    tunings: [Tunings; 2],
}

impl ServicePolicy {
    pub(super) fn new(policy: &Policy, state: State) -> Self {
        let compiled = Arc::new(ArcSwap::from_pointee(Compiled::new(policy, &state)));
        state.breakers.health.watch(&compiled.load().breakers());
        let tunings =
            [Side::Client, Side::Server].map(|side| Tunings::new(&compiled, side, &state));
        Self(Arc::new(Shared {
            state,
            compiled,
            tunings,
        }))
    }

    pub(super) fn replace(&self, policy: &Policy) {
        self.0
            .compiled
            .store(Arc::new(Compiled::new(policy, &self.0.state)));
        self.0
            .state
            .breakers
            .health
            .watch(&self.current().breakers());
    }

    /// The settings now in force. Not to be held across an `await`.
    #[inline]
    pub(crate) fn current(&self) -> Guard<Arc<Compiled>> {
        self.0.compiled.load()
    }

    pub(super) fn governance(&self) -> &Arc<crate::governance::Source> {
        &self.0.state.governance
    }

    pub(super) fn tunings(&self, side: Side) -> &Tunings {
        &self.0.tunings[side as usize]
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
