//! The innermost server layer, where the user's code begins.

use std::pin::Pin;
use std::task::{self, Poll, ready};

use http::{Request, Response, StatusCode};
use pin_project::pin_project;
use tower::Service;

use crate::context;
use crate::http::classify::is_failure;
use crate::http::problem::{mark_effect_unknown, problem};
use crate::http::{Body, grpc};
use crate::outcome::{BoxError, Error, Report, causes, into_cause};

/// A server's handlers, as the stack sees them: whatever they end with is a response.
#[derive(Clone, Debug)]
pub struct Handler<S>(pub(super) S);

impl<S, B, R> Service<Request<B>> for Handler<S>
where
    S: Service<Request<B>, Response = Response<R>>,
    S::Error: Into<BoxError> + 'static,
    R: http_body::Body + Send + 'static,
    R::Error: Into<BoxError>,
{
    type Response = Response<Body>;
    type Error = Error;
    type Future = HandlerFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        context::poll_ready(&mut self.0, cx)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        context::withdraw_offer();
        HandlerFuture(self.0.call(request))
    }
}

/// The future of [`Handler`].
#[pin_project]
#[derive(Debug)]
#[must_use = "futures do nothing unless polled"]
pub struct HandlerFuture<F>(#[pin] F);

impl<F, R, E> Future for HandlerFuture<F>
where
    F: Future<Output = Result<Response<R>, E>>,
    E: Into<BoxError> + 'static,
    R: http_body::Body + Send + 'static,
    R::Error: Into<BoxError>,
{
    type Output = Result<Response<Body>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let mut response = match ready!(self.project().0.poll(cx)) {
            Ok(response) => response.map(Body::new),
            Err(error) => error_response(&into_cause(error)),
        };
        // A relayed refusal was a nested call's. The handler may have done anything before it.
        let relayed =
            is_failure(response.status()) && response.extensions().get::<Report>().is_some();
        if relayed || grpc::is_relayed(response.headers()) {
            mark_effect_unknown(&mut response);
        }
        Poll::Ready(Ok(response))
    }
}

fn error_response(error: &BoxError) -> Response<Body> {
    match causes(&**error).find_map(|cause| cause.downcast_ref::<Error>()) {
        Some(nested) => nested.to_handler_response(),
        None => {
            tracing::error!(error, "the handler failed");
            problem(
                StatusCode::INTERNAL_SERVER_ERROR,
                "The handler failed",
                "HandlerError",
            )
        }
    }
}
