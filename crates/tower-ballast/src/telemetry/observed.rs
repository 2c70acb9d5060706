//! The outermost service of a stack, so that calls which never reach the retry layer are seen too.

use std::fmt;
use std::hint::cold_path;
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

    #[inline]
    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn call(&mut self, request: Req) -> Self::Future {
        let (inner, watched) = if super::is_on() {
            cold_path();
            (None, Some(self.watch(request)))
        } else {
            (Some(self.inner.call(request)), None)
        };
        ObservedFuture {
            inner,
            watched,
            request: PhantomData,
        }
    }
}

impl<S, P> Observed<S, P> {
    #[inline(never)]
    fn watch<Req>(&mut self, request: Req) -> Pin<Box<Watched<S::Future, P>>>
    where
        S: Service<Req>,
        P: Protocol<Req, S::Response>,
    {
        let watch = CallWatch::begin(&self.events, self.protocol.names(&request));
        let _entered = watch.as_ref().map(|watch| watch.span.clone().entered());
        Box::pin(Watched {
            inner: self.inner.call(request),
            watch,
            protocol: self.protocol.clone(),
        })
    }
}

/// The future of [`Observed`].
#[pin_project]
#[must_use = "futures do nothing unless polled"]
pub struct ObservedFuture<F, P, Req> {
    /// Set when nobody listens.
    #[pin]
    inner: Option<F>,
    watched: Option<Pin<Box<Watched<F, P>>>>,
    request: PhantomData<fn(Req)>,
}

#[pin_project]
struct Watched<F, P> {
    #[pin]
    inner: F,
    watch: Option<CallWatch>,
    protocol: P,
}

impl<F, P, Req, Res> Future for ObservedFuture<F, P, Req>
where
    F: Future<Output = Result<Res, Error>>,
    P: Protocol<Req, Res>,
{
    type Output = F::Output;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        match (this.inner.as_pin_mut(), this.watched) {
            (Some(inner), _) => inner.poll(cx),
            (None, Some(watched)) => watched.as_mut().poll(cx),
            (None, None) => unreachable!("`call` sets one of the two"),
        }
    }
}

impl<F: Future<Output = Result<Res, Error>>, P, Res> Watched<F, P> {
    #[inline(never)]
    fn poll<Req>(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<F::Output>
    where
        P: Protocol<Req, Res>,
    {
        let this = self.project();
        let entered = this.watch.as_ref().map(|watch| watch.span.enter());
        let result = ready!(this.inner.poll(cx));
        drop(entered);
        if let Some(watch) = this.watch.take() {
            match &result {
                Ok(response) => watch.end(this.protocol.classify(Ok(response)).as_ref()),
                Err(error) => watch.end(Some(error.failure())),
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
