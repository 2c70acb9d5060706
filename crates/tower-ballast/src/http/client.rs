use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{self, Poll, ready};

use http::{Extensions, HeaderMap, HeaderValue, Method, Request, Response};
use pin_project::pin_project;
use tower::util::Ready;
use tower::{Layer, Service, ServiceExt};

use super::consent::StreamConsent;
use super::cypher::Statements;
use super::resume::{self, Asked, Download, Reply, SendAgain};
use super::{Adapter, Body, Http, HttpCodec, ReplayBody, RequestBody, Unseen, grpc, labels};
use crate::bounds::IsClone;
use crate::context::{self, Context};
use crate::outcome::{BoxError, Error};
use crate::stack::{ServicePolicy, Stack};
use crate::support::lock;
use crate::telemetry;

impl ServicePolicy {
    /// The whole stack, for an HTTP client. See the [`http`](crate::http) module.
    pub fn http_client(&self) -> HttpClientLayer {
        HttpClientLayer {
            service: self.clone(),
            codec: Http::of(self).client_codec(),
            may_resume: true,
        }
    }
}

/// The layer that [`ServicePolicy::http_client`] makes.
#[derive(Clone, Debug)]
pub struct HttpClientLayer {
    service: ServicePolicy,
    codec: HttpCodec,
    may_resume: bool,
}

impl HttpClientLayer {
    /// Finds whose idempotency key it is, for `scope = "code"`. See [`HttpCodec::scope`].
    #[must_use]
    pub fn scope(
        self,
        find: impl Fn(&HeaderMap, &Extensions) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self {
            codec: self.codec.scope(find),
            ..self
        }
    }

    /// Not public API: for a client that cannot send once its response has been returned.
    #[doc(hidden)]
    #[must_use]
    pub fn without_resume(self) -> Self {
        Self {
            may_resume: false,
            ..self
        }
    }
}

impl<S: IsClone> Layer<S> for HttpClientLayer {
    type Service = HttpClient<S>;

    fn layer(&self, inner: S) -> HttpClient<S> {
        let http = Http::of(&self.service);
        let adapted = http.adapter().layer(inner);
        let stack = self.service.stack(http).codec(self.codec.clone());
        HttpClient {
            stack: stack.layer(adapted),
            shared: Arc::new(Shared {
                service: self.service.clone(),
                may_resume: self.may_resume,
                unseen: Some(Unseen::of_client::<S>()).filter(|it| *it != Unseen::default()),
                send_again: OnceLock::new(),
            }),
        }
    }
}

type HttpStack<S> = Stack<Adapter<S>, Http, HttpCodec>;

/// An HTTP client inside the whole stack.
#[derive(Clone, Debug)]
pub struct HttpClient<S> {
    stack: HttpStack<S>,
    shared: Arc<Shared>,
}

struct Shared {
    service: ServicePolicy,
    may_resume: bool,
    unseen: Option<Unseen>,
    /// It holds a copy of the stack, so that only a download which is cut pays for cloning it.
    send_again: OnceLock<SendAgain>,
}

crate::support::opaque_debug!(Shared);

// Generic code may know only that `HttpClient<S>` is a `Service`. `Unpin`, which clients have and
// such code does not ask for, hides this method from it and leaves it tower's.
impl<S: Clone + Send + Unpin> HttpClient<S> {
    /// Waits until the client can take a request, as [`ServiceExt::ready`] does. That one needs to be
    /// told the request's type, because this service takes several kinds of body.
    pub fn ready<B>(&mut self) -> Ready<'_, Self, Request<B>>
    where
        S: Service<Request<B>>,
        Self: Service<Request<B>>,
    {
        ServiceExt::ready(self)
    }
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
    type Future = ClientFuture<<HttpStack<S> as Service<Request<B::Sent>>>::Future>;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        let naming = |_: &_| labels::naming(self.shared.service.clone(), labels::match_operation);
        self.stack
            .poll_ready_naming::<Request<B::Sent>, _>(cx, naming)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let _remote_parent = telemetry::http::resume_relayed(request.headers());
        let (mut request, policy) = (
            request.map(B::into_sent),
            self.shared.service.current_policy(),
        );
        labels::match_operation(&policy, &mut request);
        if let Some(unseen) = self.shared.unseen {
            request.extensions_mut().get_or_insert(unseen);
        }
        let settings = policy.settings_of(labels::operation(&request));
        Statements::keep(&mut request, |_| settings.http.replay_limit);
        let may_resume =
            request.method() == Method::GET && self.shared.may_resume && settings.resumes();
        let consent = StreamConsent::of(&self.shared.service, settings, &request);
        drop(policy);
        if may_resume {
            self.shared.send_again.get_or_init(|| {
                let spare = Mutex::new(self.stack.clone());
                Arc::new(move |request| send_again::<_, B::Sent>(lock(&spare).clone(), request))
            });
        }
        context::pass_offer_on::<Self>(Some(typeid::of::<HttpStack<S>>()));
        ClientFuture {
            grpc_type: grpc::grpc_reply_type(request.headers()),
            resume: may_resume.then(|| (self.shared.clone(), Context::current())),
            consent,
            inner: self.stack.call(request),
        }
    }
}

/// Calls `stack` with the kind of body that its client takes.
fn send_again<T, B>(mut stack: T, request: Request<Body>) -> Option<Reply>
where
    T: Service<Request<B>, Response = Response<Body>, Error = Error, Future: Send> + Send + 'static,
    B: ReplayBody + Send + 'static,
{
    let (head, mut body) = request.into_parts();
    let request = Request::from_parts(head, B::restore(&body.save(0))?);
    Some(Box::pin(async move {
        poll_fn(|cx| stack.poll_ready(cx)).await?;
        let reply = {
            let _remote_parent = telemetry::http::resume_relayed(request.headers());
            stack.call(request)
        };
        reply.await
    }))
}

/// The future of [`HttpClient`].
#[pin_project]
#[must_use = "futures do nothing unless polled"]
pub struct ClientFuture<F> {
    grpc_type: Option<HeaderValue>,
    resume: Option<(Arc<Shared>, Context)>,
    consent: Option<StreamConsent>,
    #[pin]
    inner: F,
}

impl<F: Future<Output = Result<Response<Body>, Error>>> Future for ClientFuture<F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let mut result = ready!(this.inner.poll(cx)).or_else(Error::into_injected_response);
        if let Ok(response) = &mut result
            && !response.extensions().is_empty()
        {
            watch_download(this.resume.take(), response);
        }
        if let (Some(consent), Ok(response)) = (this.consent.take(), &mut result) {
            consent.guard(response.body_mut());
        }
        Poll::Ready(match this.grpc_type {
            Some(content_type) => grpc::finish_call(result, content_type),
            None => result,
        })
    }
}

fn watch_download(resume: Option<(Arc<Shared>, Context)>, response: &mut Response<Body>) {
    if let Some(asked) = response.extensions_mut().remove::<Asked>()
        && let Some((shared, context)) = resume
        && let Some(send) = shared.send_again.get()
    {
        resume::watch(response, || {
            Download::of(asked, &shared.service, context, send.clone())
        });
    }
}

impl<F> fmt::Debug for ClientFuture<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientFuture").finish_non_exhaustive()
    }
}
