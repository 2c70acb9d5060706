use std::task::{self, Poll};

use tower::Service;

use super::future::{Limit, ResponseFuture};
use super::layer::Settings;
use crate::context::{self, Call, earliest, within_deadline};
use crate::outcome::{BoxError, Error};
use crate::protocol::{Opaque, Protocol, Stamp, StreamLimit};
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
    S::Error: Into<BoxError> + 'static,
    P: Protocol<Req, S::Response>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ResponseFuture<S::Future, P, Req>;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::from_readiness)
    }

    #[inline]
    fn call(&mut self, mut request: Req) -> Self::Future {
        let mut call = Call::join();
        let settings = self.tuning.get(|| self.protocol.names(&request).operation);
        let now = call.now();

        let asked = settings
            .reads_request
            .then(|| self.protocol.time_left(&request))
            .flatten();
        let callers = earliest(
            context::deadline(),
            asked.and_then(|left| now.checked_add(left)),
        );
        let own = settings.limit.and_then(|limit| now.checked_add(limit));
        let deadline = earliest(own, callers);

        if let Some(deadline) = deadline {
            if deadline <= now {
                release_readiness(&mut self.inner);
                return ResponseFuture::refused(Error::expired(call.id));
            }
            if settings.stamps_request && settings.idle.is_none() {
                self.protocol
                    .stamp(&mut request, Stamp::TimeLeft(deadline - now));
            }
        }

        let stream = settings
            .idle
            .map(StreamLimit::Idle)
            .or(deadline.map(StreamLimit::Deadline));
        let stream = stream.filter(|_| settings.limits_stream);
        call.callers_deadline = deadline != own;
        let limit = Limit {
            call: call.id,
            started: now,
            deadline,
            is_own: deadline == own,
            shares_timer: settings.shares_timer,
            events: settings.events.clone(),
        };
        let future = within_deadline(deadline, || call.hand_down(|| self.inner.call(request)));
        ResponseFuture::new(
            future,
            limit,
            stream.map(|stream| (self.protocol.clone(), stream)),
        )
    }
}
