//! Finds a program's breakers by name.

use tokio::time::Instant;

use super::version::Operation;
use super::{Policies, ServicePolicy};
use crate::breaker::{Breaker, Status};
use crate::event::Side;
use crate::outcome::{CallId, Error};
use crate::policy::{PolicyError, Problem};
use crate::protocol::Names;
use crate::telemetry::Subscription;

/// Every breaker of every service in use. Made by [`Policies::breakers`].
///
/// To force or reset one, take it from [`ServicePolicy::breaker`].
#[derive(Clone, Debug)]
pub struct BreakerRegistry(Policies);

impl Policies {
    /// The registry of all the breakers.
    pub fn breakers(&self) -> BreakerRegistry {
        BreakerRegistry(self.clone())
    }
}

impl BreakerRegistry {
    /// The services that the program has asked for, by name.
    pub fn services(&self) -> Vec<ServicePolicy> {
        self.0.in_use()
    }

    /// The state of each breaker that has been used, by service, name and key.
    pub fn summary(&self) -> Vec<Status> {
        let plans = self
            .services()
            .into_iter()
            .flat_map(|s| s.current().breakers());
        let breakers = plans.map(Breaker::of);
        breakers.flat_map(|breaker| breaker.summary()).collect()
    }

    /// Starts listening to breakers that open, turn half-open or close, and to nothing else. A
    /// subscriber never slows a call: one that falls 4,096 changes behind misses the oldest.
    pub fn subscribe(&self) -> Subscription {
        self.0.events().subscribe_to_breakers()
    }
}

impl ServicePolicy {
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
}
