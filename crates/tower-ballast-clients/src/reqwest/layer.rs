//! A `reqwest::Client` under tower layers.

use std::pin::Pin;
use std::task::{self, Poll};

use http::Extensions;
use reqwest::Client;
use tower::{Layer, Service};
use tower_ballast::http::{Body, HttpClient, Unseen};
use tower_ballast::{BoxError, Error};

use super::{Ballast, attempt};

type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

impl Layer<Client> for Ballast {
    type Service = ReqwestService<HttpClient<Transport>>;

    fn layer(&self, client: Client) -> Self::Service {
        let (layers, unseen) = (self.service.http_client(), self.unseen);
        ReqwestLayer { layers, unseen }.layer(client)
    }
}

/// Puts HTTP layers that are built by hand around a `reqwest::Client`. For a policy, use [`Ballast`].
///
/// ```
/// use tower::ServiceBuilder;
/// use tower_ballast::{RetryLayer, http::Http};
/// use tower_ballast_clients::reqwest::ReqwestLayer;
///
/// # fn build(client: reqwest::Client) {
/// let http = Http::new();
/// let layers = (RetryLayer::new(http.clone()), http.adapter());
/// let service = ServiceBuilder::new().layer(ReqwestLayer::new(layers)).service(client);
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct ReqwestLayer<L> {
    layers: L,
    unseen: Unseen,
}

impl<L> ReqwestLayer<L> {
    /// `layers` is a tuple or a `ServiceBuilder` that ends with `Http::adapter`.
    pub fn new(layers: L) -> Self {
        let unseen = Unseen::ALL;
        Self { layers, unseen }
    }
}

impl<L: Layer<Transport>> Layer<Client> for ReqwestLayer<L> {
    type Service = ReqwestService<L::Service>;

    fn layer(&self, client: Client) -> Self::Service {
        ReqwestService {
            inner: self.layers.layer(Transport(client)),
            unseen: self.unseen,
        }
    }
}

/// Takes a `reqwest::Request` through the layers, and gives a `reqwest::Response`.
#[derive(Clone, Debug)]
pub struct ReqwestService<S> {
    inner: S,
    unseen: Unseen,
}

impl<S> Service<reqwest::Request> for ReqwestService<S>
where
    S: Service<http::Request<Body>, Response = http::Response<Body>, Error = Error, Future: Send>,
    S: Clone + Send + 'static,
{
    type Response = reqwest::Response;
    type Error = Error;
    type Future = BoxFuture<Result<reqwest::Response, Error>>;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: reqwest::Request) -> Self::Future {
        let fresh = self.inner.clone();
        let readied = std::mem::replace(&mut self.inner, fresh);
        Box::pin(super::send(
            request,
            self.unseen,
            Extensions::new(),
            readied,
        ))
    }
}

/// A `reqwest::Client`, as the HTTP layers call it.
#[derive(Clone, Debug)]
pub struct Transport(pub(super) Client);

impl Service<http::Request<Body>> for Transport {
    type Response = http::Response<Body>;
    type Error = BoxError;
    type Future = BoxFuture<Result<http::Response<Body>, BoxError>>;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        Box::pin(attempt::send(self.0.clone(), request))
    }
}
