use std::sync::Arc;

use super::Plan;
use super::shared::SharedService;
use crate::context::{Link, Offer};
use crate::endpoint::Slot;

/// What a service hands to a call.
pub(crate) struct Start<S, P> {
    pub(super) plan: Arc<Plan>,
    pub(super) shared: Arc<SharedService<S>>,
    pub(super) protocol: P,
    pub(super) link: Link,
    pub(super) offer: Offer,
    pub(super) is_traced: bool,
    /// A server takes it before governance and the key, so that a shed request costs neither.
    pub(super) slot: Option<Box<Slot>>,
}
