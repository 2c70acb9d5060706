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

use super::address::Fallback;
use super::body::Upload;
use super::cypher::Transaction;
use super::error_body::{self, Rules};
use super::headers::{is_failure, is_live_stream};
use super::model::stream::Opening;
use super::resend::{Resend, is_numbered_retry};
use super::transport::ConnectionWatch;
use super::{Body, Http, Unseen, labels, unseen};
use crate::context::{self, Link};
use crate::outcome::{BoxError, Category, Effect, Error, ErrorKind, Failure, Repeat, RepeatFacts};
use crate::protocol::StreamLimit;
use crate::telemetry;

/// How long an error body is waited for. After that the status alone decides.
const ERROR_BODY_WAIT: Duration = Duration::from_secs(1);

/// The layer that [`Http::adapter`] makes.
#[derive(Clone, Debug)]
pub struct AdapterLayer(Http);

impl Http {
    /// The layer that goes last, next to the client. It gives the layers above a response [`Body`]
    /// that they can classify and bound in time.
    pub fn adapter(&self) -> AdapterLayer {
        AdapterLayer(self.clone())
    }
}

impl<S> Layer<S> for AdapterLayer {
    type Service = Adapter<S>;

    fn layer(&self, inner: S) -> Adapter<S> {
        Adapter {
            inner,
            http: self.0.clone(),
            follows_redirects: Unseen::of_client::<S>().redirects,
        }
    }
}

/// The service that [`AdapterLayer`] makes.
#[derive(Clone, Debug)]
pub struct Adapter<S> {
    inner: S,
    http: Http,
    follows_redirects: bool,
}

impl<S> Adapter<S> {
    crate::support::inner_accessors!();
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
        context::poll_ready(&mut self.inner, cx)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let (link, offer) = Link::join::<Self>();
        let (stated, honors_key, buffer_limit, idle) =
            self.http.setting(labels::operation(&request), |it| {
                (
                    it.repeat.stated(),
                    it.retry.upstream_honors_key,
                    it.http.buffer_limit,
                    it.timeout.idle,
                )
            });
        let facts = RepeatFacts {
            marked: request.extensions().get().copied(),
            by_nature: self.http.repeat_by_nature(&request),
            has_key: false,
        };
        let repeat = facts.scope(stated, false).for_new_call(false);
        let rules = Rules::of(&request, repeat);
        let resend = if offer.attempt > 1 {
            (rules.has_key && honors_key).then_some(Resend::WithKey)
        } else {
            is_numbered_retry(request.headers()).then_some(Resend::ByCaller)
        };
        let (upload, fallback) = match request.extensions_mut() {
            extensions if extensions.is_empty() => (None, None),
            extensions => (extensions.remove(), extensions.remove()),
        };
        let transaction = Transaction::begun_by(&mut request);
        telemetry::http::note_request(&mut request, offer.attempt);
        // Watching allocates, and a safe request is sent again whatever became of it.
        let connection = match repeat {
            Repeat::Never => ConnectionWatch::start::<S::Future, B>(&mut request),
            Repeat::Safe => None,
        };
        let may_hide_a_write = self.follows_redirects && !request.method().is_safe();
        let head = offer.call(&mut self.inner, request);
        AdapterFuture {
            head,
            reading: None,
            link,
            buffer_limit,
            idle,
            rules,
            upload,
            connection,
            resend,
            fallback,
            transaction,
            may_hide_a_write,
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
    link: Link,
    buffer_limit: usize,
    idle: Option<Duration>,
    rules: Rules,
    upload: Option<Upload>,
    connection: Option<ConnectionWatch>,
    resend: Option<Resend>,
    fallback: Option<Fallback>,
    transaction: Option<Transaction>,
    may_hide_a_write: bool,
}

/// A response whose body is being read ahead.
struct Reading {
    response: Response<Body>,
    read: BytesMut,
    limit: usize,
    rules: Rules,
    purpose: Purpose,
}

enum Purpose {
    /// A verdict may lie in a successful body. With `is_wanted_whole` the policy wants all of it anyway.
    Content { is_wanted_whole: bool },
    /// An error body is only advice, and is not waited for long.
    Advice(Pin<Box<Sleep>>),
    /// A model's stream is held until its first output. Under an idle limit it may outlive the
    /// attempt's deadline, and so is passed on then.
    FirstOutput { opening: Opening, may_outlive: bool },
}

impl<F, R, E> Future for AdapterFuture<F>
where
    F: Future<Output = Result<Response<R>, E>>,
    E: Into<BoxError> + 'static,
    R: http_body::Body + Send + 'static,
    R::Error: Into<BoxError>,
{
    type Output = Result<Response<Body>, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let mut result = match self.as_mut().poll_reply(cx) {
            Poll::Ready(result) => result,
            Poll::Pending => match self.as_mut().own_timeout() {
                Some(timeout) => Err(timeout),
                None => return Poll::Pending,
            },
        };
        if let (Some(fallback), Ok(response)) = (&self.fallback, &mut result) {
            if let Some(verdict) =
                error_body::fallback_verdict(response, fallback.names_only_a_model)
            {
                response.extensions_mut().insert(verdict);
            }
            fallback.hide_query(response);
            response.extensions_mut().insert(fallback.clone());
        }
        if let Ok(response) = &mut result {
            self.rules.watch_rest(response);
        }
        if let (Some(transaction), Ok(response)) = (&self.transaction, &mut result) {
            transaction.judge(response);
        }
        if self.may_hide_a_write {
            unseen::doubt_failure(&mut result, self.link.call);
        }
        match (self.resend, &mut result) {
            (Some(resend), Ok(response)) => drop(response.extensions_mut().insert(resend)),
            (Some(Resend::ByCaller), Err(error)) => {
                error.report_mut().failure = error.failure().clone().exhausted();
            }
            _ => {}
        }
        Poll::Ready(self.link.finish(result))
    }
}

impl<F> AdapterFuture<F> {
    /// The error at the deadline, if more is known here than the timeout above would say.
    fn own_timeout(self: Pin<&mut Self>) -> Option<Error> {
        let this = self.project();
        let by_caller = *this.resend == Some(Resend::ByCaller);
        if !((by_caller || this.upload.is_some() || this.connection.is_some()) && is_overdue()) {
            return None;
        }
        let timeout = Failure::from_code(Failure::TIMEOUT);
        let (failure, message) = if this
            .connection
            .as_mut()
            .is_some_and(ConnectionWatch::is_connecting)
        {
            (
                timeout.with_effect(Effect::NotApplied),
                "the call timed out while connecting",
            )
        } else if this.reading.is_none() && this.upload.as_ref().is_some_and(Upload::is_starved) {
            // The sender's fault, so that one slow upload cannot open everyone's breaker. Unlike
            // the backend's rejection of a request, it leaves the outcome unknown.
            (
                timeout.with_category(Category::Client).nested(),
                "the call timed out waiting for its own request body",
            )
        } else {
            by_caller.then_some((timeout, "the call timed out"))?
        };
        Some(Error::new(
            ErrorKind::Timeout,
            this.link.call,
            failure,
            message,
        ))
    }

    #[inline]
    fn poll_reply<R, E>(
        self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<Response<Body>, Error>>
    where
        F: Future<Output = Result<Response<R>, E>>,
        E: Into<BoxError> + 'static,
        R: http_body::Body<Error: Into<BoxError>> + Send + 'static,
    {
        let this = self.project();
        let call = this.link.call;
        if let Some(reading) = this.reading {
            ready!(reading.poll(cx)).map_err(|error| error.in_call(call))?;
            return Poll::Ready(Ok(this.reading.take().expect("matched above").finish()));
        }
        let mut response = ready!(this.link.poll(this.head, cx))?.map(Body::new);
        telemetry::http::note_status(response.status());
        let buffer = buffer_ahead(&response, *this.buffer_limit);
        let limit = buffer.max(this.rules.limit(&response));
        let Some(limit) = limit
            .filter(|_| !response.body().is_end_stream() || this.rules.awaits_output(&response))
        else {
            if let Some(verdict) = this.rules.verdict_of_head(&response) {
                response.extensions_mut().insert(verdict);
            }
            return Poll::Ready(Ok(response));
        };
        let purpose = if is_failure(response.status()) {
            Purpose::Advice(Box::pin(sleep(ERROR_BODY_WAIT)))
        } else if this.rules.awaits_output(&response) {
            if let Some(idle) = *this.idle {
                response.body_mut().limit(StreamLimit::Idle(idle));
            }
            Purpose::FirstOutput {
                opening: Opening::default(),
                may_outlive: this.idle.is_some(),
            }
        } else {
            let is_wanted_whole = buffer.is_some();
            Purpose::Content { is_wanted_whole }
        };
        let mut reading = Reading {
            response,
            read: BytesMut::new(),
            limit,
            rules: *this.rules,
            purpose,
        };
        // A short body mostly comes with its head.
        if reading
            .poll(cx)
            .map_err(|error| error.in_call(call))?
            .is_ready()
        {
            return Poll::Ready(Ok(reading.finish()));
        }
        *this.reading = Some(Box::new(reading));
        Poll::Pending
    }
}

/// The timeout above polls this layer once more before it expires, so no timer is needed here.
fn is_overdue() -> bool {
    context::deadline().is_some_and(|deadline| deadline <= Instant::now())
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
    fn poll(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        let (response, read) = (&mut self.response, &mut self.read);
        let is_read = (response.body_mut().poll_read_ahead(cx, read, self.limit)).is_ready();
        let verdict = match &mut self.purpose {
            Purpose::Advice(patience) => {
                if !is_read && !is_overdue() {
                    ready!(patience.as_mut().poll(cx));
                }
                self.rules.verdict(response, read)
            }
            Purpose::Content { is_wanted_whole } => {
                if !is_read && (*is_wanted_whole || !self.rules.has_seen_enough(response, read)) {
                    return Poll::Pending;
                }
                response.body_mut().take_error().map_or(Ok(()), Err)?;
                self.rules.verdict(response, read)
            }
            Purpose::FirstOutput {
                opening,
                may_outlive,
            } => {
                let is_whole = is_read && read.len() <= self.limit && !response.body().has_error();
                match error_body::stream_verdict(opening, response, read, is_whole) {
                    Some(verdict) => verdict,
                    None if is_read => response.body_mut().take_error().map_or(Ok(None), Err)?,
                    None if *may_outlive && is_overdue() => None,
                    None => return Poll::Pending,
                }
            }
        };
        if let Some(verdict) = verdict {
            response.extensions_mut().insert(verdict);
        }
        Poll::Ready(Ok(()))
    }

    fn finish(mut self) -> Response<Body> {
        self.response.body_mut().unread(self.read.freeze());
        self.response
    }
}

impl<F> fmt::Debug for AdapterFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdapterFuture").finish_non_exhaustive()
    }
}
