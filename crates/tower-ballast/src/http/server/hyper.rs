//! hyper has a `Service` trait of its own. These let the stack stand on either side of it.

use std::convert::Infallible;
use std::task::{self, Poll};

use http::{Request, Response};
use tower::util::Oneshot;
use tower::{Layer, Service};

use super::{HttpServer, HttpServerLayer};
use crate::bounds::IsClone;
use crate::http::Body;

impl HttpServerLayer {
    /// Puts the stack around a hyper service, such as one from `hyper::service::service_fn`. Its
    /// requests have a [`Body`] where hyper's have an `Incoming`.
    pub fn around_hyper<S: IsClone>(&self, service: S) -> HttpServer<FromHyper<S>> {
        self.layer(FromHyper(service))
    }
}

/// A hyper service, seen as a tower service.
#[derive(Clone, Debug)]
pub struct FromHyper<S>(S);

impl<S: hyper::service::Service<Req>, Req> Service<Req> for FromHyper<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Req) -> S::Future {
        self.0.call(request)
    }
}

impl<S, B> hyper::service::Service<Request<B>> for HttpServer<S>
where
    Self: Service<Request<B>, Response = Response<Body>, Error = Infallible> + Clone,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Oneshot<Self, Request<B>>;

    fn call(&self, request: Request<B>) -> Self::Future {
        Oneshot::new(self.clone(), request)
    }
}
