use std::sync::Arc;

use tokio::time::Instant;

use super::Plan;
use super::shared::SharedService;
use crate::context::{Link, Offer};
use crate::endpoint::Slot;
use crate::protocol::Protocol;

/// What a service hands to a call.
pub(crate) struct Start<S, P> {
    pub(super) plan: Arc<Plan>,
    pub(super) shared: Arc<SharedService<S>>,
    pub(super) protocol: P,
    pub(super) link: Link,
    pub(super) offer: Offer,
    pub(super) is_traced: bool,
    /// A server takes it before governance and the key, so that shedding costs neither.
    pub(super) slot: Option<Box<Slot>>,
    /// Keyed work outlives its caller's deadline, but must not queue past it to begin.
    pub(super) begin_by: Option<Instant>,
}

impl<S, P> Start<S, P> {
    /// For a call that has waited for its admission or its key: time has passed, and a reload may have too.
    pub(super) fn catch_up<Req, Res>(&mut self, request: &Req)
    where
        P: Protocol<Req, Res>,
    {
        self.plan = self.shared.plan_in_force(self.protocol.names(request));
        self.offer = self.offer.resumed();
    }
}
