//! A service's endpoints and limits, as the program sets and sees them.

use std::future::poll_fn;
use std::hash::Hash;
use std::pin::pin;

use indexmap::IndexMap;
use tower::discover::{Change, Discover};

use super::ServicePolicy;
use crate::limit::LimitStatus;
use crate::protocol::Endpoint;

impl ServicePolicy {
    /// Spreads this service's calls over `endpoints` from now on, in place of the policy's
    /// `[endpoints]`. One that leaves the set finishes its calls. At most 10,000 are used.
    pub fn set_endpoints(&self, endpoints: impl IntoIterator<Item = Endpoint>) {
        self.state().sets.given.replace(endpoints);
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
            while let Some(change) = poll_fn(|cx| discover.as_mut().poll_discover(cx)).await {
                match change? {
                    Change::Insert(key, endpoint) => known.insert(key, endpoint),
                    Change::Remove(key) => known.swap_remove(&key),
                };
                service.set_endpoints(known.values().cloned());
            }
            Ok(())
        }
    }

    /// The state of each node that has a limit, or is being watched for one.
    pub fn limits(&self) -> Vec<LimitStatus> {
        LimitStatus::all(self.name(), &self.state().nodes)
    }
}
