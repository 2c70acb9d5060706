//! The user's word that some middleware does no work of its own.

use std::any::TypeId;
use std::task::{self, Poll};

use tower::{Layer, Service};

use super::pass_offer_on;

/// Says that a layer or a service does nothing that must not be repeated, as with tracing, boxing
/// or adding a header.
///
/// Other people's middleware between two of our layers may have charged a card before it passed the
/// request on. So whatever fails behind it counts as possibly applied, and a request that is not
/// safe to repeat is not retried. Middleware that you vouch for is seen through.
///
/// ```
/// use std::time::Duration;
/// use tower::{ServiceBuilder, limit::ConcurrencyLimitLayer};
/// use tower_ballast::{FnProtocol, RetryLayer, TimeoutLayer, vouch};
///
/// let service = ServiceBuilder::new()
///     .layer(RetryLayer::new(FnProtocol::<u32, u32>::new()))
///     .layer(vouch(ConcurrencyLimitLayer::new(8)))
///     .layer(TimeoutLayer::new(Duration::from_secs(5)))
///     .service_fn(|n: u32| async move { std::io::Result::Ok(n + 1) });
/// ```
///
/// Vouching for a layer covers that layer alone. Vouching for a service, such as a
/// `BoxCloneService`, covers everything in it down to the next of our layers.
pub fn vouch<T>(middleware: T) -> Vouched<T> {
    Vouched {
        inner: middleware,
        wraps: None,
    }
}

/// A layer or a service that the user has vouched for. Made by [`vouch`].
#[derive(Clone, Debug)]
pub struct Vouched<T> {
    inner: T,
    /// The type of the service that a layer was put around, where the vouching ends.
    wraps: Option<TypeId>,
}

impl<L: Layer<S>, S> Layer<S> for Vouched<L> {
    type Service = Vouched<L::Service>;

    fn layer(&self, inner: S) -> Self::Service {
        Vouched {
            inner: self.inner.layer(inner),
            wraps: Some(typeid::of::<S>()),
        }
    }
}

impl<S: Service<Req>, Req> Service<Req> for Vouched<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Req) -> S::Future {
        pass_offer_on::<Self>(self.wraps);
        self.inner.call(request)
    }
}
