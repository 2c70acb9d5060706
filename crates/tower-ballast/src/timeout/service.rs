use std::hint::cold_path;
use std::task::{self, Poll};

use tower::Service;

use super::future::{Limit, ResponseFuture};
use super::layer::Settings;
use crate::bounds::{ErrorOf, ResponseOf};
use crate::context::{self, Call, earliest, within_deadline};
use crate::outcome::{BoxError, Error};
use crate::protocol::{Opaque, Protocol, Stamp};
use crate::support::release_readiness;
use crate::tuning::Tuning;

/// The service that [`TimeoutLayer`](super::TimeoutLayer) makes.
#[derive(Clone, Debug)]
pub struct Timeout<S, P = Opaque> {
    inner: S,
    protocol: P,
    tuning: Tuning<Settings>,
}

impl<S, P> Timeout<S, P> {
    crate::support::inner_accessors!(with get_mut);

    pub(crate) fn new(inner: S, protocol: P, tuning: Tuning<Settings>) -> Self {
        Self {
            inner,
            protocol,
            tuning,
        }
    }
}

impl<S, P, Req> Service<Req> for Timeout<S, P>
where
    S: Service<Req> + Clone,
    ErrorOf<S, Req>: Into<BoxError> + 'static,
    P: Protocol<Req, ResponseOf<S, Req>>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ResponseFuture<S::Future, P, Req>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::from_readiness)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn call(&mut self, mut request: Req) -> Self::Future {
        let mut call = Call::join();
        let protocol = self.protocol.clone();
        let settings = self.tuning.get(|| protocol.names(&request).operation);
        let now = call.now();

        let asked = settings
            .reads_request
            .then(|| protocol.time_left(&request))
            .flatten();
        let callers = earliest(
            context::deadline(),
            asked.and_then(|left| now.checked_add(left)),
        );
        let own = settings.limit.and_then(|limit| now.checked_add(limit));
        let is_own = callers.is_none_or(|callers| own.is_some_and(|own| own <= callers));
        let deadline = if is_own { own } else { callers };
        call.set_callers_deadline(!is_own);

        let future = if deadline.is_some_and(|deadline| deadline <= now) {
            cold_path();
            release_readiness(&mut self.inner);
            None
        } else {
            if let Some(deadline) = deadline
                && settings.stamps_request
                && settings.idle.is_none()
            {
                // Subtracting instants is slow, and mostly not needed.
                let limit = settings.limit.filter(|_| is_own);
                let left = limit.unwrap_or_else(|| deadline - now);
                protocol.stamp(&mut request, Stamp::TimeLeft(left));
            }
            let send = || call.hand_down(|| self.inner.call(request));
            Some(within_deadline(deadline, send))
        };
        let limit = Limit {
            call: call.id,
            started: now,
            deadline,
            is_own,
            shares_timer: settings.shares_timer,
            limits_stream: settings.limits_stream,
            idle: settings.idle,
            events: settings.events.clone(),
        };
        ResponseFuture::new(future, limit, protocol)
    }
}
