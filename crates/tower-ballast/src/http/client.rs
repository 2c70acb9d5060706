use std::fmt;
use std::pin::Pin;
use std::task::{self, Poll, ready};

use http::{Extensions, HeaderMap, Request, Response};
use pin_project::pin_project;
use tower::{Layer, Service};

use super::headers::is_grpc;
use super::{Adapter, Body, Http, HttpCodec, RequestBody, grpc, labels};
use crate::bounds::IsClone;
use crate::idempotency::Keyed;
use crate::outcome::{BoxError, Error};
use crate::stack::{ServicePolicy, Stack};
use crate::telemetry;

impl ServicePolicy {
    /// The whole stack, for an HTTP client. See the [`http`](crate::http) module.
    pub fn http_client(&self) -> HttpClientLayer {
        HttpClientLayer(self.clone(), Http::of(self).client_codec())
    }
}

/// The layer that [`ServicePolicy::http_client`] makes.
#[derive(Clone, Debug)]
pub struct HttpClientLayer(ServicePolicy, HttpCodec);

impl HttpClientLayer {
    /// Finds whose idempotency key it is, for `scope = "code"`. See [`HttpCodec::scope`].
    #[must_use]
    pub fn scope(
        self,
        find: impl Fn(&HeaderMap, &Extensions) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self(self.0, self.1.scope(find))
    }
}

impl<S: IsClone> Layer<S> for HttpClientLayer {
    type Service = HttpClient<S>;

    fn layer(&self, inner: S) -> HttpClient<S> {
        let http = Http::of(&self.0);
        let adapted = http.adapter().layer(inner);
        HttpClient {
            stack: self.0.stack(http).codec(self.1.clone()).layer(adapted),
            service: self.0.clone(),
        }
    }
}

/// An HTTP client inside the whole stack.
#[derive(Clone, Debug)]
pub struct HttpClient<S> {
    stack: Stack<Adapter<S>, Http, Keyed<HttpCodec>>,
    service: ServicePolicy,
}

impl<S, B, R> Service<Request<B>> for HttpClient<S>
where
    B: RequestBody<Sent: Send + 'static>,
    S: Service<Request<B::Sent>, Response = Response<R>, Future: Send> + Clone + Send + 'static,
    S::Error: Into<BoxError> + 'static,
    R: http_body::Body + Send + 'static,
    R::Error: Into<BoxError>,
{
    type Response = Response<Body>;
    type Error = Error;
    type Future = ClientFuture<
        <Stack<Adapter<S>, Http, Keyed<HttpCodec>> as Service<Request<B::Sent>>>::Future,
    >;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.stack.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let _remote_parent = telemetry::http::resume_relayed(request.headers());
        labels::match_operation(&self.service, &mut request);
        ClientFuture {
            is_grpc: is_grpc(request.headers()),
            inner: self.stack.call(request.map(B::into_sent)),
        }
    }
}

/// The future of [`HttpClient`].
#[pin_project]
#[must_use = "futures do nothing unless polled"]
pub struct ClientFuture<F> {
    is_grpc: bool,
    #[pin]
    inner: F,
}

impl<F: Future<Output = Result<Response<Body>, Error>>> Future for ClientFuture<F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let result = ready!(this.inner.poll(cx));
        Poll::Ready(if *this.is_grpc {
            grpc::finish_call(result)
        } else {
            result
        })
    }
}

impl<F> fmt::Debug for ClientFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientFuture").finish_non_exhaustive()
    }
}
