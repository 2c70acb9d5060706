use std::marker::PhantomData;
use std::task::{self, Poll};
use std::time::Duration;

use tower::Service;

use super::future::ResponseFuture;
use super::{TimeLimit, Timer};
use crate::bounds::{ErrorOf, ResponseOf};
use crate::context::{self, Link, within_deadline};
use crate::outcome::{BoxError, Error};
use crate::protocol::{Opaque, Protocol, Stamp};
use crate::support::{Internal, release_readiness};
use crate::telemetry::Events;

#[derive(Clone, Debug)]
pub(super) struct TimeoutSettings {
    pub(super) limit: Duration,
    pub(super) idle: Option<Duration>,
    pub(super) events: Events,
}

/// The service that [`TimeoutLayer`](super::TimeoutLayer) makes.
#[derive(Clone, Debug)]
pub struct Timeout<S, P = Opaque> {
    pub(super) inner: S,
    pub(super) protocol: P,
    pub(super) settings: TimeoutSettings,
}

impl<S, P> Timeout<S, P> {
    crate::support::inner_accessors!();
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
        context::poll_ready(&mut self.inner, cx)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn call(&mut self, mut request: Req) -> Self::Future {
        let (link, mut offer) = Link::join::<Self>();
        let (own, idle) = (Some(self.settings.limit), self.settings.idle);
        let limit = TimeLimit::start(own, self.protocol.time_left(&request), &mut offer);
        let (events, protocol) = (self.settings.events.clone(), self.protocol.clone());
        let upload = idle.and_then(|idle| protocol.watch_upload(&mut request, idle, Internal));
        let inner = if limit.is_over() {
            release_readiness(&mut self.inner);
            None
        } else {
            if let (Some(left), None) = (limit.time_left(own), idle) {
                self.protocol.stamp(&mut request, Stamp::TimeLeft(left));
            }
            let send = || offer.call(&mut self.inner, request);
            Some(within_deadline(limit.deadline, send))
        };
        ResponseFuture {
            inner,
            timer: Timer::default(),
            limit,
            idle,
            upload,
            link,
            events,
            protocol,
            request: PhantomData,
        }
    }
}
