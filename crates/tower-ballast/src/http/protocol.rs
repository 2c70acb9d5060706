use std::any::Any;
use std::sync::{Arc, LazyLock, Once};
use std::time::Duration;

use http::{HeaderName, HeaderValue, Method, Request, Response};
use tokio::time::Instant;

use super::address::address;
use super::cypher::Statements;
use super::error_body::LateVerdict;
use super::headers::{IDEMPOTENCY_KEY, REQUEST_TIMEOUT, text};
use super::inference::is_inference;
use super::model::{self, ModelCall};
use super::resume::Asked;
use super::saved::SavedRequest;
use super::{
    Body, ReplayBody, Unseen, account, classify, credentials, deadline, grpc, labels, rate_limit,
    transport,
};
use crate::context::Priority;
use crate::idempotency::Trail;
use crate::outcome::{Error, Failure, Repeat, Report};
use crate::policy::{RepeatSetting, Settings};
use crate::protocol::{
    CountUsage, Declaration, DigestFuture, Names, PossibleCredential, Protocol, ReadAhead, Stamp,
    StreamEnd, StreamLimit, Traits, UNSEEN_HEADERS, UploadProgress,
};
use crate::quota::{Cost, Reading};
use crate::stack::ServicePolicy;
use crate::support::Internal;

/// The [`Protocol`] of HTTP, for layers that are built by hand.
///
/// GET, HEAD, OPTIONS, TRACE, PUT and DELETE are safe to repeat; a [`Repeat`] among a request's
/// extensions says otherwise for that request. The node is the URI's host and port.
///
/// ```
/// use std::time::Duration;
/// use hyper_util::{client::legacy::Client, rt::TokioExecutor};
/// use tower::ServiceBuilder;
/// use tower_ballast::http::{Body, Http};
/// use tower_ballast::{CircuitBreakerLayer, RetryLayer, TimeoutLayer};
///
/// let http = Http::new();
/// let client = ServiceBuilder::new()
///     .layer(RetryLayer::new(http.clone()))
///     .layer(CircuitBreakerLayer::new(http.clone()))
///     .layer(TimeoutLayer::new(Duration::from_secs(5)).propagate(http.clone()))
///     .layer(http.adapter())
///     .service(Client::builder(TokioExecutor::new()).build_http::<Body>());
/// ```
#[derive(Clone, Debug)]
pub struct Http(Source);

#[derive(Clone, Debug)]
enum Source {
    ByHand(Arc<Settings>),
    Policy(ServicePolicy),
}

impl Http {
    /// HTTP with the default limits.
    pub fn new() -> Self {
        // Only the retry layer is told. That it resent a keyed request is the best sign there is.
        static BUILT_IN: LazyLock<Http> = LazyLock::new(|| {
            Http(Source::ByHand(Arc::default())).with(|it| it.retry.upstream_honors_key = true)
        });
        BUILT_IN.clone()
    }

    pub(super) fn of(service: &ServicePolicy) -> Self {
        Self(Source::Policy(service.clone()))
    }

    /// How many bytes of a streamed request are kept for another attempt. A longer stream is sent
    /// once, whole. Default: 16 MiB.
    #[must_use]
    pub fn replay_limit(self, bytes: usize) -> Self {
        self.with(|it| it.http.replay_limit = bytes)
    }

    /// A response of up to this many bytes is read within the attempt, so that a cut one is retried.
    /// Default: 0.
    #[must_use]
    pub fn buffer_limit(self, bytes: usize) -> Self {
        self.with(|it| it.http.buffer_limit = bytes)
    }

    /// Writes a generated `Idempotency-Key` in quotes, as the IETF draft requires. Default: bare, as
    /// Stripe has it.
    #[must_use]
    pub fn quote_key(self, quote: bool) -> Self {
        self.with(|it| it.retry.quote_key = quote)
    }

    fn with(self, change: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = match self.0 {
            Source::ByHand(settings) => settings,
            Source::Policy(service) => Arc::new(service.current_policy().settings().clone()),
        };
        change(Arc::make_mut(&mut settings));
        Self(Source::ByHand(settings))
    }

    /// Reads from the settings that are in force for `operation`.
    #[inline]
    pub(super) fn setting<T>(&self, operation: &str, read: impl FnOnce(&Settings) -> T) -> T {
        match &self.0 {
            Source::ByHand(settings) => read(settings),
            Source::Policy(service) => read(service.current_policy().settings_of(operation)),
        }
    }

    pub(super) fn replay_limit_of<B>(&self, request: &Request<B>) -> usize {
        self.setting(labels::operation(request), |it| it.http.replay_limit)
    }

    /// Whether requests like this one may be repeated, where nothing is stated of it.
    #[inline]
    pub(super) fn repeat_by_nature<B>(&self, request: &Request<B>) -> Repeat {
        let is_safe_inference = || {
            self.setting(labels::operation(request), |it| {
                it.repeat == RepeatSetting::Inference
            }) && is_inference(request)
                && !request
                    .extensions()
                    .get::<ModelCall>()
                    .is_some_and(|call| call.keeps_state)
        };
        match request.method().is_idempotent() || is_safe_inference() {
            true => Repeat::Safe,
            false => Repeat::Never,
        }
    }

    fn write_deadline<B>(&self, request: &mut Request<B>, left: Duration) {
        let usual = std::slice::from_ref(&REQUEST_TIMEOUT);
        let others = self.setting(labels::operation(request), |it| {
            let names = &it.timeout.headers;
            let parsed =
                || Vec::<HeaderName>::from_iter(names.iter().flat_map(|name| name.parse()));
            (names[..] != [usual[0].as_str()]).then(parsed)
        });
        deadline::write(
            request.headers_mut(),
            others.as_deref().unwrap_or(usual),
            left,
        );
    }
}

fn warn_of_withheld_key() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        tracing::warn!(
            "a request gets no generated Idempotency-Key, and so is not repeated, because its client may add a key of its own; \
             {UNSEEN_HEADERS}"
        );
    });
}

impl Default for Http {
    fn default() -> Self {
        Self::new()
    }
}

impl<B: ReplayBody> Protocol<Request<B>, Response<Body>> for Http {
    type Saved = SavedRequest;

    fn save(&self, request: &mut Request<B>) -> SavedRequest {
        let limit = self.replay_limit_of(request);
        Statements::keep(request, |_| limit);
        SavedRequest::of(request, limit)
    }

    fn restore(&self, saved: &SavedRequest) -> Option<Request<B>> {
        saved.restore()
    }

    fn duplicate(&self, saved: &SavedRequest) -> Option<Request<B>> {
        saved.duplicate()
    }

    fn classify(&self, result: Result<&Response<Body>, &Error>) -> Option<Failure> {
        result.map_or_else(transport::classify, classify::response)
    }

    fn repeat(&self, request: &Request<B>) -> Repeat {
        self.repeat_by_nature(request)
    }

    fn marked(&self, request: &Request<B>) -> Option<Repeat> {
        request.extensions().get().copied()
    }

    fn names<'a>(&'a self, request: &'a Request<B>) -> Names<'a> {
        labels::names(request)
    }

    fn traits(&self, request: &Request<B>, traits: &mut Traits) {
        super::traits::add(request, traits);
    }

    fn key<'a>(&'a self, request: &'a Request<B>) -> Option<&'a str> {
        text(request.headers(), &IDEMPOTENCY_KEY).filter(|key| !key.is_empty())
    }

    fn trail(&self, request: &Request<B>) -> Option<Arc<dyn Trail>> {
        request.extensions().get().cloned()
    }

    fn declaration<'a>(&'a self, request: &'a Request<B>) -> Option<&'a Declaration> {
        request.extensions().get()
    }

    fn digest(&self, request: &mut Request<B>) -> Option<DigestFuture> {
        let limit = self.replay_limit_of(request);
        super::body::digest(request.body_mut(), limit)
    }

    fn time_left(&self, request: &Request<B>) -> Option<Duration> {
        deadline::read(request.headers())
    }

    fn priority(&self, request: &Request<B>) -> Option<Priority> {
        let asked = self.setting(labels::operation(request), |it| {
            request.headers().get(it.limit.priority_header.as_ref()?)
        })?;
        let asked = asked.as_bytes().trim_ascii();
        let known = [
            ("high", Priority::High),
            ("normal", Priority::Normal),
            ("low", Priority::Low),
        ];
        known.into_iter().find_map(|(word, priority)| {
            asked
                .eq_ignore_ascii_case(word.as_bytes())
                .then_some(priority)
        })
    }

    fn stamp(&self, request: &mut Request<B>, stamp: Stamp<'_>) {
        match stamp {
            Stamp::TimeLeft(left) => self.write_deadline(request, left),
            Stamp::Key(key) => {
                let own = request.headers().get(&IDEMPOTENCY_KEY);
                // A request's own key already hides any among its client's default headers.
                if own.is_none() && Unseen::of(request).headers {
                    return warn_of_withheld_key();
                }
                let quote = own.map_or_else(
                    || self.setting(labels::operation(request), |it| it.retry.quote_key),
                    |own| own.as_bytes().starts_with(b"\""),
                );
                let quoted = quote.then(|| format!("{key:?}"));
                // A request that cannot take the key has none, and so is not repeated.
                if let Ok(value) = HeaderValue::from_str(quoted.as_deref().unwrap_or(key))
                    && own.is_none_or(|own| own.to_str().is_ok())
                {
                    let _ = request.headers_mut().try_insert(&IDEMPOTENCY_KEY, value);
                }
            }
            Stamp::Endpoint(endpoint) => address(request, endpoint),
            Stamp::Attempt(number) => grpc::stamp_attempt(request.headers_mut(), number),
        }
    }

    fn strips_credentials(&self) -> bool {
        true
    }

    fn annotate(&self, response: &mut Response<Body>, report: Report) {
        // The caller must not think that its own key or model is wrong.
        if report.stop().is_some() && report.failure().blames_fallback() {
            *response.status_mut() = http::StatusCode::BAD_GATEWAY;
        }
        grpc::annotate(response.headers_mut(), &report);
        classify::mark_permanent(response, &report);
        response.extensions_mut().insert(report);
    }

    fn limit_stream(&self, response: &mut Response<Body>, limit: StreamLimit) {
        response.body_mut().limit(limit);
    }

    fn watch_upload(
        &self,
        request: &mut Request<B>,
        idle: Duration,
        _: Internal,
    ) -> Option<UploadProgress> {
        super::body::watch_upload(request.body_mut(), idle)
    }

    fn is_streaming(&self, response: &Response<Body>) -> bool {
        response.body().is_streaming()
    }

    fn cost(&self, request: &Request<B>) -> Option<Cost> {
        let extensions = request.extensions();
        let given = extensions.get().copied();
        given.or_else(|| extensions.get::<ModelCall>()?.cost)
    }

    fn read_ahead(
        &self,
        request: &mut Request<B>,
        needs_model: bool,
        until: &dyn Fn() -> Option<Instant>,
        _: Internal,
    ) -> Option<ReadAhead> {
        model::read_ahead(request, needs_model, |it| self.replay_limit_of(it), until)
    }

    fn put_back(&self, request: &mut Request<B>, read: Box<dyn Any + Send>, _: Internal) {
        model::put_back(request, read);
    }

    fn account(&self, request: &Request<B>, _: Internal) -> Option<u64> {
        Some(account::digest(request))
    }

    fn quota_left(&self, response: &Response<Body>, _: Internal) -> Vec<Reading> {
        rate_limit::readings(response.headers())
    }

    fn on_usage(
        &self,
        response: &mut Response<Body>,
        estimate: Cost,
        count: CountUsage,
        _: Internal,
    ) {
        model::usage::watch(response, estimate, count);
    }

    fn possible_credentials(&self, request: &Request<B>, _: Internal) -> Vec<PossibleCredential> {
        credentials::possible_credentials(request)
    }

    fn may_be_redirected(&self, request: &Request<B>, _: Internal) -> bool {
        Unseen::of(request).redirects
    }

    fn is_ambiguous(&self, request: &Request<B>, _: Internal) -> bool {
        request.extensions().get::<labels::Ambiguous>().is_some()
    }

    fn note_served(&self, response: &mut Response<Body>, served: crate::Served, _: Internal) {
        response.extensions_mut().insert(served);
    }

    fn is_download(&self, request: &Request<B>, _: Internal) -> bool {
        request.method() == Method::GET
    }

    fn keep_for_resume(
        &self,
        saved: SavedRequest,
        deadline: Option<Instant>,
        response: &mut Response<Body>,
        _: Internal,
    ) {
        // Only `HttpClient` has this source, and it takes the request out again.
        if matches!(self.0, Source::Policy(_)) && response.body().is_streaming() {
            Asked::note(saved, deadline, response);
        }
    }

    fn on_stream_end(&self, response: &mut Response<Body>, end: StreamEnd) {
        let end = match response.extensions().get::<LateVerdict>() {
            Some(verdict) => verdict.clone().tell(end),
            None => end,
        };
        response.body_mut().on_end(end, |last| match last {
            Ok(trailers) => grpc::failure(trailers),
            Err(error) => transport::classify(error).or_else(|| Some(error.failure().clone())),
        });
    }
}
