//! Finds a program's breakers by name.

use super::{Policies, ServicePolicy};
use crate::breaker::{Breaker, Status};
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
