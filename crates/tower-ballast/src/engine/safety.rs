//! Whether a request may be repeated, by this call and by its caller.

use super::Plan;
use crate::outcome::Repeat;
use crate::protocol::{Protocol, Stamp};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Safety {
    pub(crate) within_call: Repeat,
    /// A key that was made for this call does not cover another, so the two can differ.
    pub(crate) for_caller: Repeat,
    /// A key protects the work only where it was first sent.
    pub(crate) anywhere: Repeat,
}

impl Safety {
    /// Decides, after giving the request a key if the backend honours one.
    #[inline]
    pub(crate) fn settle<P: Protocol<Req, Res>, Req, Res>(
        protocol: &P,
        request: &mut Req,
        plan: &Plan,
    ) -> Self {
        let settings = &plan.settings;
        let stated = Repeat::stated(protocol.marked(request), settings.repeat.stated());
        let by_nature = protocol.repeat(request);
        let unkeyed = stated.unwrap_or(by_nature);
        let wants_key = settings.retry.upstream_honors_key
            && by_nature == Repeat::Never
            && stated != Some(Repeat::Never);
        if wants_key {
            return Self::with_key(protocol, request, unkeyed, plan.is_routed());
        }
        Self {
            within_call: unkeyed,
            for_caller: unkeyed,
            anywhere: unkeyed,
        }
    }

    #[cold]
    fn with_key<P: Protocol<Req, Res>, Req, Res>(
        protocol: &P,
        request: &mut Req,
        unkeyed: Repeat,
        is_routed: bool,
    ) -> Self {
        let with_any_key = |request: &Req| protocol.key(request).map_or(unkeyed, |_| Repeat::Safe);
        // Another call may go to another endpoint.
        let for_caller = if is_routed {
            unkeyed
        } else {
            with_any_key(request)
        };
        if protocol.key(request).is_none() {
            let key = format!("{:032x}", rand::random::<u128>());
            protocol.stamp(request, Stamp::Key(&key));
        }
        Self {
            within_call: with_any_key(request),
            for_caller,
            anywhere: unkeyed,
        }
    }
}
