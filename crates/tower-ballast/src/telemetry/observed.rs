//! The outermost service of a stack, so that calls which never reach the retry layer are seen too.

use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{self, Poll, ready};

use pin_project::pin_project;
use tower::Service;

use super::call::CallWatch;
use crate::event::Events;
use crate::outcome::Error;
use crate::protocol::Protocol;

/// Gives each call of a [`Stack`](crate::stack::Stack) its span and its metrics.
#[derive(Clone, Debug)]
pub struct Observed<S, P> {
    inner: S,
    protocol: P,
    events: Events,
}

impl<S, P> Observed<S, P> {
    pub(crate) fn new(inner: S, protocol: P, events: Events) -> Self {
        Self {
            inner,
            protocol,
            events,
        }
    }
}

impl<S, P, Req> Service<Req> for Observed<S, P>
where
    S: Service<Req, Error = Error>,
    P: Protocol<Req, S::Response>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ObservedFuture<S::Future, P, Req>;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        let mut watch = None;
        if super::is_on() {
            let call = CallWatch::begin(&self.events, self.protocol.names(&request));
            watch = call.map(|call| Box::new((call, self.protocol.clone())));
        }
        let _entered = watch.as_ref().map(|watch| watch.0.span.clone().entered());
        ObservedFuture {
            inner: self.inner.call(request),
            watch,
            request: PhantomData,
        }
    }
}

/// The future of [`Observed`].
#[pin_project]
#[must_use = "futures do nothing unless polled"]
pub struct ObservedFuture<F, P, Req> {
    #[pin]
    inner: F,
    watch: Option<Box<(CallWatch, P)>>,
    request: PhantomData<fn(Req)>,
}

impl<F, P, Req, Res> Future for ObservedFuture<F, P, Req>
where
    F: Future<Output = Result<Res, Error>>,
    P: Protocol<Req, Res>,
{
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let entered = this.watch.as_ref().map(|watch| watch.0.span.enter());
        let result = ready!(this.inner.poll(cx));
        drop(entered);
        if let Some(watch) = this.watch.take() {
            let (call, protocol) = *watch;
            match &result {
                Ok(response) => call.end(protocol.classify(Ok(response)).as_ref()),
                Err(error) => call.end(Some(error.failure())),
            }
        }
        Poll::Ready(result)
    }
}

impl<F, P, Req> fmt::Debug for ObservedFuture<F, P, Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ObservedFuture").finish_non_exhaustive()
    }
}
