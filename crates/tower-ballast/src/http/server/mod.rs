//! The stack in front of a server's handlers.

mod handler;
mod hyper;

use std::convert::Infallible;
use std::fmt;
use std::pin::Pin;
use std::task::{self, Poll, ready};

use http::{Extensions, HeaderMap, HeaderValue, Request, Response, StatusCode};
use pin_project::pin_project;
use tower::{Layer, Service};

use self::handler::Handler;
pub use self::hyper::FromHyper;
use super::consent::StreamConsent;
use super::headers::SHOULD_RETRY;
use super::problem::{mark_effect_unknown, problem};
use super::{Body, Http, HttpCodec, RequestBody, grpc, labels};
use crate::bounds::IsClone;
use crate::context::Context;
use crate::event::Side;
use crate::outcome::{BoxError, Error, ErrorKind};
use crate::stack::{ServicePolicy, Stack, StackLayer};
use crate::telemetry::http::ServerSpan;

impl ServicePolicy {
    /// The stack for an HTTP server: an axum `Router`, or any service that hyper serves.
    ///
    /// It never fails, because its refusals are responses, and it never retries. It bounds each
    /// handler by `timeout.attempt` and by the caller's deadline, which the handler's own calls then
    /// inherit. It has a breaker, keyed by operation, only if the service's own file names one.
    pub fn http_server(&self) -> HttpServerLayer {
        HttpServerLayer(self.clone(), Http::of(self).server_codec())
    }
}

/// The layer that [`ServicePolicy::http_server`] makes.
#[derive(Clone, Debug)]
pub struct HttpServerLayer(ServicePolicy, HttpCodec);

impl HttpServerLayer {
    /// Finds whose idempotency key it is, for `scope = "code"`. See [`HttpCodec::scope`].
    #[must_use]
    pub fn scope(
        self,
        find: impl Fn(&HeaderMap, &Extensions) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self(self.0, self.1.scope(find))
    }
}

impl<S: IsClone> Layer<S> for HttpServerLayer {
    type Service = HttpServer<S>;

    fn layer(&self, inner: S) -> HttpServer<S> {
        let layers = StackLayer::new(self.0.clone(), Side::Server, Http::of(&self.0));
        HttpServer {
            stack: layers.codec(self.1.clone()).layer(Handler(inner)),
            service: self.0.clone(),
            broken: false,
        }
    }
}

/// An HTTP server's handlers inside the stack. It is both a tower and a hyper service.
#[derive(Clone, Debug)]
pub struct HttpServer<S> {
    stack: Stack<Handler<S>, Http, HttpCodec>,
    service: ServicePolicy,
    /// The last `poll_ready` failed, which the next response has to say.
    broken: bool,
}

impl<S, B, R> Service<Request<B>> for HttpServer<S>
where
    B: RequestBody<Sent: Send + 'static>,
    S: Service<Request<B::Sent>, Response = Response<R>, Future: Send> + Clone + Send + 'static,
    S::Error: Into<BoxError> + 'static,
    R: http_body::Body + Send + 'static,
    R::Error: Into<BoxError>,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future =
        ServerFuture<<Stack<Handler<S>, Http, HttpCodec> as Service<Request<B::Sent>>>::Future>;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Infallible>> {
        let naming = |_: &_| labels::naming(self.service.clone(), labels::match_served_operation);
        let readiness = ready!(
            self.stack
                .poll_ready_naming::<Request<B::Sent>, _>(cx, naming)
        );
        self.broken = readiness
            .inspect_err(|error| tracing::error!("{error:#}"))
            .is_err();
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let current = self.service.current();
        labels::match_served_operation(&current.policy, &mut request);
        let operation = current.operation(labels::operation(&request));
        let consent = StreamConsent::of(&self.service, &operation.settings, &request);
        let spans = operation.spans();
        drop(current);
        let span = ServerSpan::new(self.service.name(), spans, &request);
        let _entered = span.enter();
        let grpc_type = grpc::grpc_reply_type(request.headers());
        let mut context = Context::current().watching_nested_calls();
        let call = || self.stack.call(request.map(B::into_sent));
        ServerFuture {
            inner: (!self.broken).then(|| context.enter(call)),
            context,
            consent,
            grpc_type,
            span,
        }
    }
}

/// The future of [`HttpServer`].
#[pin_project]
#[must_use = "futures do nothing unless polled"]
pub struct ServerFuture<F> {
    #[pin]
    inner: Option<F>,
    context: Context,
    consent: Option<StreamConsent>,
    grpc_type: Option<HeaderValue>,
    span: ServerSpan,
}

impl<F: Future<Output = Result<Response<Body>, Error>>> Future for ServerFuture<F> {
    type Output = Result<Response<Body>, Infallible>;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let _entered = this.span.enter();
        let in_callers_protocol = |response| match &*this.grpc_type {
            Some(content_type) => grpc::translate(response, content_type),
            None => response,
        };
        let Some(inner) = this.inner.as_pin_mut() else {
            this.span.end(StatusCode::SERVICE_UNAVAILABLE);
            return Poll::Ready(Ok(in_callers_protocol(not_ready())));
        };
        let mut response = match ready!(this.context.enter(|| inner.poll(cx))) {
            Ok(response) => response,
            // A handler's errors are responses by now, so this one came from `poll_ready`.
            Err(error) if error.kind() == ErrorKind::Service => not_ready(),
            Err(error) => error.to_response(),
        };
        if this.context.nested_call_gave_up() && invites_retry(&response) {
            response
                .headers_mut()
                .insert(&SHOULD_RETRY, HeaderValue::from_static("false"));
            grpc::forbid_retry(response.headers_mut());
            mark_effect_unknown(&mut response);
        }
        if let Some(consent) = this.consent.take() {
            consent.guard(response.body_mut());
        }
        this.span.end(response.status());
        Poll::Ready(Ok(in_callers_protocol(response)))
    }
}

fn not_ready() -> Response<Body> {
    problem(
        StatusCode::SERVICE_UNAVAILABLE,
        "The service is not ready",
        "NotReady",
    )
}

fn invites_retry(response: &Response<Body>) -> bool {
    let status = response.status();
    status.is_server_error()
        || matches!(status.as_u16(), 408 | 409 | 429)
        || grpc::invites_retry(response.headers())
}

impl<F> fmt::Debug for ServerFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerFuture").finish_non_exhaustive()
    }
}
