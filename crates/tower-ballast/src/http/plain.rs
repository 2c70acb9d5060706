//! The user's word that a client sends requests as they are.

use std::task::{self, Poll};

use tower::Service;

use crate::context::pass_offer_on;

/// Says that `client` adds no credential and no idempotency key, and follows no redirect.
///
/// The stack cannot see into a boxed client or a `Buffer`, and so assumes that it does
/// [all of that](super::Unseen).
///
/// ```
/// use hyper_util::{client::legacy::Client, rt::TokioExecutor};
/// use tower::{Layer, util::BoxCloneService};
/// use tower_ballast::http::{Body, plain};
///
/// # fn build(api: tower_ballast::ServicePolicy) {
/// let boxed = BoxCloneService::new(Client::builder(TokioExecutor::new()).build_http::<Body>());
/// let client = api.http_client().layer(plain(boxed));
/// # }
/// ```
pub fn plain<S>(client: S) -> Plain<S> {
    Plain(client)
}

/// A client that sends requests as they are. Made by [`plain`].
#[derive(Clone, Debug)]
pub struct Plain<S>(S);

impl<S: Service<Req>, Req> Service<Req> for Plain<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: Req) -> S::Future {
        pass_offer_on::<Self>(Some(typeid::of::<S>()));
        self.0.call(request)
    }
}
