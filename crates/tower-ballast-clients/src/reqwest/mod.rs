//! The stack around a [`reqwest::Client`]. Build a request as ever, and end it with
//! [`send_through`](SendThrough::send_through) in place of `send`.
//!
//! ```no_run
//! use tower_ballast::Policies;
//! use tower_ballast_clients::reqwest::SendThrough;
//!
//! # async fn run() -> Result<(), tower_ballast::BoxError> {
//! let weather = Policies::load("config")?.service("weather-api")?;
//! let client = reqwest::Client::builder().retry(reqwest::retry::never()).build()?;
//!
//! let request = client.get("https://api.example.com/forecast").bearer_auth("token");
//! let forecast = request.send_through(&weather).await?.text().await?;
//! # Ok(()) }
//! ```
//!
//! Without `retry::never()`, reqwest itself resends what an HTTP/2 server has turned away. That is
//! safe, but outside the retry budget.
//!
//! Fallbacks, generated keys and restricted datasets need to know more of the client than reqwest
//! shows. [`Ballast`] says it. It is also a tower `Layer` for a `reqwest::Client`, and with the
//! feature `reqwest-middleware` a middleware. [`ReqwestLayer`] takes layers that are built by hand.

mod attempt;
mod ballast;
mod layer;
#[cfg(feature = "reqwest-middleware")]
mod middleware;
mod witness;

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;

use http::Extensions;
use http_body_util::BodyExt;
use reqwest::{RequestBuilder, Response};
use tower::{Layer, Service};
use tower_ballast::http::{Body, Unseen};
use tower_ballast::{Effect, Error, Failure, ServicePolicy};

pub use ballast::Ballast;
pub use layer::{ReqwestLayer, ReqwestService, Transport};

/// Sends a reqwest request through a service's stack.
pub trait SendThrough: sealed::Sealed {
    /// Like `send`, with the retries, timeouts and breaker of `service`.
    ///
    /// A failing status is a response, with a [`Report`](tower_ballast::Report) among its
    /// extensions. The [`reqwest::Error`] under an error has no URL, because a query may hold a key.
    fn send_through(self, service: &ServicePolicy) -> Sending;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for reqwest::RequestBuilder {}
}

impl SendThrough for RequestBuilder {
    fn send_through(self, service: &ServicePolicy) -> Sending {
        Ballast::new(service).send(self)
    }
}

/// A request that is sent when it is awaited.
#[must_use = "a request is not sent until it is awaited"]
pub struct Sending {
    request: RequestBuilder,
    stack: Ballast,
    extensions: Extensions,
}

impl Sending {
    /// Tells the stack something about this request, such as [`Repeat::Safe`](tower_ballast::Repeat)
    /// or its [`Operation`](tower_ballast::http::Operation).
    pub fn extension<T: Clone + Send + Sync + 'static>(mut self, extension: T) -> Self {
        self.extensions.insert(extension);
        self
    }

    async fn send(self) -> Result<Response, Error> {
        let (client, request) = self.request.build_split();
        let (Ballast { service, unseen }, request) = (self.stack, request.map_err(invalid)?);
        let stack = service.http_client().layer(Transport(client));
        send(request, unseen, self.extensions, stack).await
    }
}

/// Classifies a [`reqwest::Error`] that a closure returns, such as that of `error_for_status`, for
/// [`ServicePolicy::set_classifier`].
///
/// A status is named as usual, such as `HTTP_503`. The effect is always unknown, since the closure
/// may have sent other requests. So only a call that is [safe](tower_ballast::Repeat::Safe) is retried.
pub fn classify(error: &Error) -> Option<Failure> {
    let error = error.downcast_ref::<reqwest::Error>()?;
    let failure = match error.status() {
        Some(status) => Failure::from_code(format!("HTTP_{}", status.as_u16())),
        None if error.is_timeout() => Failure::from_code("ReadTimeoutError"),
        None => return None,
    };
    Some(failure.with_effect(Effect::Unknown))
}

/// A request extension: the body was bytes, which reqwest can send again after a redirect.
#[derive(Clone, Copy)]
struct InMemory;

fn invalid(error: reqwest::Error) -> Error {
    Error::invalid_request(error.without_url())
}

async fn send<S>(
    request: reqwest::Request,
    unseen: Unseen,
    given: Extensions,
    mut stack: S,
) -> Result<Response, Error>
where
    S: Service<http::Request<Body>, Response = http::Response<Body>, Error = Error>,
{
    if !matches!(request.url().scheme(), "http" | "https") {
        return Err(Error::invalid_request("the URL is not http or https"));
    }
    // A stored result has no URL of its own, so the request's is the default.
    let mut extensions = attempt::url_extension(request.url().clone());
    let request = http::Request::try_from(request).map_err(invalid)?;
    let (mut head, body) = request.into_parts();
    head.extensions.extend(given);
    head.extensions.insert(unseen);

    let body = if body.as_bytes().is_some() {
        head.extensions.insert(InMemory);
        body.collect().await.map_err(invalid)?.to_bytes().into()
    } else {
        Body::new(body)
    };
    let request = http::Request::from_parts(head, body);
    poll_fn(|cx| stack.poll_ready(cx)).await?;
    let mut response = stack.call(request).await?;
    extensions.extend(std::mem::take(response.extensions_mut()));
    *response.extensions_mut() = extensions;
    Ok(response.map(reqwest::Body::wrap).into())
}

impl IntoFuture for Sending {
    type Output = Result<Response, Error>;
    // Boxed because the future of an `async fn` has no name.
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.send())
    }
}

impl fmt::Debug for Sending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sending")
            .field("service", &self.stack.service.name())
            .finish_non_exhaustive()
    }
}
