//! A service's endpoints and limits, as the program sets and sees them.

use std::future::poll_fn;
use std::hash::Hash;
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::task::Poll;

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
}
