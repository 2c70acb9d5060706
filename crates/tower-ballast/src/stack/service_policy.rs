use std::fmt;
use std::future::poll_fn;
use std::hash::Hash;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Poll;

use arc_swap::{ArcSwap, ArcSwapOption, Guard};
use indexmap::IndexMap;
use tokio::time::Instant;
use tower::discover::{Change, Discover};

use super::governance::Rules;
use super::state::State;
use super::version::{Operation, PolicyVersion, SIDES};
use crate::breaker::{Breaker, Chain};
use crate::engine::CurrentPlans;
use crate::event::Side;
use crate::limit::LimitStatus;
use crate::outcome::{CallId, Error, Failure};
use crate::policy::{Policy, PolicyError, Problem};
use crate::protocol::{Endpoint, Names};
use crate::seldom_replaced::{Current, SeldomReplaced};

type Classifier = dyn Fn(&Error) -> Option<Failure> + Send + Sync;

/// One service's policy and shared state. It makes that service's stacks, and is cheap to clone.
#[derive(Clone)]
pub struct ServicePolicy(Arc<Shared>);

struct Shared {
    state: State,
    version: ArcSwap<PolicyVersion>,
    /// That version's. Only this may outlast a reload, since the rest holds breakers that must go.
    policy: SeldomReplaced<Policy>,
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
            policy: SeldomReplaced::new(policy.clone()),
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
        shared.policy.store(version.policy.clone());
        shared.version.store(version.clone());
        shared.state.nodes.wake_gates();
        Chain::install_brakes(&shared.state.breakers.open_nodes, &version.breakers());
    }

    /// The settings now in force. Not to be held across an `await`.
    #[inline]
    pub(crate) fn current(&self) -> Guard<Arc<PolicyVersion>> {
        self.0.version.load()
    }

    /// The same without the plans, which is quicker to get.
    #[inline]
    pub(crate) fn current_policy(&self) -> Current<'_, Policy> {
        self.0.policy.load()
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
        self.current_policy().clone()
    }

    /// Spreads this service's calls over `endpoints` from now on, in place of the policy's
    /// `[endpoints]`. One that leaves the set finishes its calls. At most 10,000 are used.
    pub fn set_endpoints(&self, endpoints: impl IntoIterator<Item = Endpoint>) {
        self.state().sets.given.replace(endpoints);
    }

    /// Spreads calls over the addresses of an `https` name in `endpoints.dns`, too. Otherwise they
    /// go to the name itself.
    ///
    /// Every client of the service must then check certificates against
    /// [`Endpoint::dns_name`], from the request's extensions, as the proxy does.
    pub fn balance_over_tls(&self) {
        self.state()
            .sets
            .balances_over_tls
            .store(true, Ordering::Relaxed);
    }

    /// Keeps the service's endpoints as a tower `Discover` says, for as long as this future runs.
    ///
    /// Calls wait briefly for the first one. When `discover` ends or fails, the last set stays.
    pub fn discover<D>(&self, discover: D) -> impl Future<Output = Result<(), D::Error>> + use<D>
    where
        D: Discover<Service = Endpoint, Key: Hash>,
    {
        let service = self.clone();
        service.set_endpoints([]);
        async move {
            let (mut discover, mut known) = (pin!(discover), IndexMap::new());
            // The changes that come together make one new set, since each set costs its length.
            poll_fn(|cx| {
                let mut has_changed = false;
                let end = loop {
                    match discover.as_mut().poll_discover(cx) {
                        Poll::Ready(Some(Ok(Change::Insert(key, new)))) => known.insert(key, new),
                        Poll::Ready(Some(Ok(Change::Remove(key)))) => known.swap_remove(&key),
                        other => break other.map(|end| end.transpose().map(drop)),
                    };
                    has_changed = true;
                };
                if has_changed {
                    service.set_endpoints(known.values().cloned());
                }
                end
            })
            .await
        }
    }

    /// The state of each node that has a limit, or is being watched for one.
    pub fn limits(&self) -> Vec<LimitStatus> {
        LimitStatus::all(self.name(), &self.state().nodes)
    }

    /// The breaker of `[breakers.NAME]`, or that of `[breaker]` for `"default"`.
    ///
    /// It follows the policy as that is replaced, and admits everything if its section goes.
    pub fn breaker(&self, name: &str) -> Result<Breaker, PolicyError> {
        let known = self.current().breakers();
        if !known.iter().any(|plan| plan.table.name() == name) {
            let known: Vec<_> = known.iter().map(|plan| plan.table.name()).collect();
            let message = format!("the service `{}` has no breaker `{name}`", self.name());
            return Err(Problem::error(message).allowing(known.join(", ")).into());
        }
        let (service, name) = (self.clone(), name.to_owned());
        Ok(Breaker::new(move |operation| {
            let current = service.current();
            let operations = [current.operation(operation)]
                .into_iter()
                .chain(current.all());
            let mut plans = operations.flat_map(Operation::breakers);
            plans.find(|plan| plan.table.name() == name).cloned()
        }))
    }

    /// Whether every breaker in the way of an outgoing call with these names would admit it now. If
    /// not, the refusal with the longest wait. It changes nothing, and reserves nothing.
    pub fn would_admit(&self, names: Names<'_>) -> Result<(), Error> {
        let current = self.current();
        let (_, chains) = current.operation(names.operation).on(Side::Client);
        let on_transport = chains
            .attempt
            .as_ref()
            .and_then(|plan| plan.on_transport.as_ref());
        let plans = [
            chains.attempt.as_ref(),
            chains.cascade.as_ref(),
            on_transport,
        ];
        let now = Instant::now();
        let refusals = plans.into_iter().flatten();
        let refusals = refusals.filter_map(|plan| plan.check(names, CallId::NONE, now).err());
        refusals.max_by_key(Error::retry_after).map_or(Ok(()), Err)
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
