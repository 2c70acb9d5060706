//! The innermost client layer: it reads enough of a response for the layers above to classify it.

use std::fmt;
use std::pin::Pin;
use std::task::{self, Poll, ready};
use std::time::Duration;

use bytes::BytesMut;
use http::{Request, Response};
use http_body::Body as _;
use pin_project::pin_project;
use tokio::time::{Instant, Sleep, sleep};
use tower::{Layer, Service};

use super::body::Upload;
use super::classify::is_failure;
use super::error_body::Rules;
use super::headers::is_live_stream;
use super::{Body, Http, labels};
use crate::context::{self, Call, CallId};
use crate::outcome::{BoxError, Category, Error, ErrorKind, Failure};
use crate::telemetry;

/// How long an error body is waited for. After that the status alone decides.
const ERROR_BODY_WAIT: Duration = Duration::from_secs(1);

/// The layer that [`Http::adapter`] makes.
#[derive(Clone, Debug)]
pub struct AdapterLayer(Http);

impl AdapterLayer {
    pub(super) fn new(http: Http) -> Self {
        Self(http)
    }
}

impl<S> Layer<S> for AdapterLayer {
    type Service = Adapter<S>;

    fn layer(&self, inner: S) -> Adapter<S> {
        Adapter {
            inner,
            http: self.0.clone(),
        }
    }
}

/// The service that [`AdapterLayer`] makes.
#[derive(Clone, Debug)]
pub struct Adapter<S> {
    inner: S,
    http: Http,
}

impl<S> Adapter<S> {
    crate::support::inner_accessors!(with get_mut);
}

impl<S, B, R> Service<Request<B>> for Adapter<S>
where
    S: Service<Request<B>, Response = Response<R>>,
    S::Error: Into<BoxError> + 'static,
    R: http_body::Body + Send + 'static,
    R::Error: Into<BoxError>,
{
    type Response = Response<Body>;
    type Error = Error;
    type Future = AdapterFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::from_readiness)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let call = Call::join();
        let buffer_limit = self.http.limits(labels::operation(&request)).buffer;
        let rules = Rules::of(&request);
        let upload = request.extensions_mut().remove();
        labels::Matched::reclaim(request.extensions_mut());
        telemetry::http::note_request(&mut request, call.attempt());
        let head = call.hand_down(|| self.inner.call(request));
        AdapterFuture {
            head,
            reading: None,
            call: call.id,
            buffer_limit,
            rules,
            upload,
        }
    }
}

/// The future of [`Adapter`].
#[pin_project]
#[must_use = "futures do nothing unless polled"]
pub struct AdapterFuture<F> {
    #[pin]
    head: F,
    reading: Option<Box<Reading>>,
    call: CallId,
    buffer_limit: usize,
    rules: Rules,
    upload: Option<Upload>,
}

/// A response whose body is being read ahead.
struct Reading {
    response: Response<Body>,
    read: BytesMut,
    limit: usize,
    rules: Rules,
    /// The policy wants the whole body, whatever is in it.
    buffering: bool,
    /// Set for an error body, which is only advice and is not waited for long.
    patience: Option<Pin<Box<Sleep>>>,
}

impl<F, R, E> Future for AdapterFuture<F>
where
    F: Future<Output = Result<Response<R>, E>>,
    E: Into<BoxError> + 'static,
    R: http_body::Body + Send + 'static,
    R::Error: Into<BoxError>,
{
    type Output = Result<Response<Body>, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let finish = |reading: Reading| reading.finish().map_err(|error| error.in_call(*this.call));
        if let Some(reading) = this.reading {
            ready!(reading.poll(cx));
            return Poll::Ready(finish(*this.reading.take().expect("matched above")));
        }
        let Poll::Ready(head) = this.head.poll(cx) else {
            return match this.upload {
                Some(upload) if is_too_slow(upload) => Poll::Ready(Err(too_slow(*this.call))),
                _ => Poll::Pending,
            };
        };
        let mut response = head
            .map_err(|e| Error::from_inner(e, *this.call))?
            .map(Body::new);
        telemetry::http::note_status(response.status());
        let buffer = buffer_ahead(&response, *this.buffer_limit);
        let limit = buffer.max(this.rules.limit(&response));
        let Some(limit) = limit.filter(|_| !response.body().is_end_stream()) else {
            if let Some(verdict) = this.rules.verdict_of_head(&response) {
                response.extensions_mut().insert(verdict);
            }
            return Poll::Ready(Ok(response));
        };
        let failed = is_failure(response.status());
        let mut reading = Reading {
            response,
            read: BytesMut::new(),
            limit,
            rules: *this.rules,
            buffering: buffer.is_some(),
            patience: failed.then(|| Box::pin(sleep(ERROR_BODY_WAIT))),
        };
        // A short body mostly comes with its head.
        if reading.poll(cx).is_ready() {
            return Poll::Ready(finish(reading));
        }
        *this.reading = Some(Box::new(reading));
        Poll::Pending
    }
}

/// The timeout above polls this layer once more before it expires, so no timer is needed here.
fn is_too_slow(upload: &Upload) -> bool {
    context::deadline().is_some_and(|deadline| deadline <= Instant::now()) && upload.is_starved()
}

/// A timeout that is the sender's fault, so that one slow upload cannot open everyone's breaker.
#[cold]
fn too_slow(call: CallId) -> Error {
    // Unlike the backend's rejection of a request, it leaves the outcome unknown.
    let failure = Failure::from_code(Failure::TIMEOUT)
        .with_category(Category::Client)
        .nested();
    let message = "the call timed out waiting for its own request body";
    Error::new(ErrorKind::Timeout, call, failure, message)
}

/// How much of a successful body the policy's `buffer_limit` reads within the attempt, if any.
#[inline]
fn buffer_ahead(response: &Response<Body>, buffer_limit: usize) -> Option<usize> {
    let may_fit = buffer_limit > 0
        && !is_failure(response.status())
        && response.body().size_hint().lower() <= buffer_limit as u64
        && !is_live_stream(response.headers());
    may_fit.then_some(buffer_limit)
}

impl Reading {
    fn poll(&mut self, cx: &mut task::Context<'_>) -> Poll<()> {
        let read = self
            .response
            .body_mut()
            .poll_read_ahead(cx, &mut self.read, self.limit);
        match &mut self.patience {
            Some(patience) if read.is_pending() => patience.as_mut().poll(cx),
            None if !self.buffering && self.rules.is_mistaken(&self.response, &self.read) => {
                Poll::Ready(())
            }
            _ => read,
        }
    }

    fn finish(self) -> Result<Response<Body>, Error> {
        let Self {
            mut response,
            read,
            rules,
            patience,
            ..
        } = self;
        if patience.is_none()
            && let Some(cut) = response.body_mut().take_error()
        {
            return Err(cut);
        }
        if let Some(verdict) = rules.verdict(&response, &read) {
            response.extensions_mut().insert(verdict);
        }
        response.body_mut().unread(read.freeze());
        Ok(response)
    }
}

impl<F> fmt::Debug for AdapterFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdapterFuture").finish_non_exhaustive()
    }
}
