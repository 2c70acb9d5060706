//! The layers, for a service that cannot be sent between threads.

use std::task::{self, Poll};

use futures_util::future::LocalBoxFuture;
use tower::{Layer, Service};

use crate::bounds::{ErrorOf, IsClone, ResponseOf};
use crate::context::Scoped;
use crate::engine::{Engine, Role, in_callers_context};
use crate::outcome::{BoxError, Error};
use crate::protocol::Protocol;

/// A layer whose service, request and response need not be `Send`, and whose futures are not.
///
/// It is made by the `local` method of [`RetryLayer`](crate::RetryLayer::local),
/// [`LimitLayer`](crate::LimitLayer::local) or [a stack](crate::stack::StackLayer::local).
/// `TimeoutLayer`, `CircuitBreakerLayer` and `GovernanceLayer` take such a service as they are.
#[derive(Clone, Debug)]
pub struct LocalLayer<L>(pub(crate) L);

/// A layer whose calls the engine runs.
pub trait HasEngine {
    /// The layer's protocol.
    type Protocol;

    /// A service's share of the layer.
    fn engine(&self) -> Engine<Self::Protocol>;
}

impl<S: IsClone, L: HasEngine> Layer<S> for LocalLayer<L> {
    type Service = Local<S, L::Protocol>;

    fn layer(&self, inner: S) -> Self::Service {
        let engine = self.0.engine();
        Local { inner, engine }
    }
}

/// The service that [`LocalLayer`] makes.
#[derive(Clone, Debug)]
pub struct Local<S, P> {
    inner: S,
    engine: Engine<P>,
}

impl<S, P, Req> Service<Req> for Local<S, P>
where
    S: Service<Req> + Clone + 'static,
    ErrorOf<S, Req>: Into<BoxError> + 'static,
    P: Protocol<Req, ResponseOf<S, Req>> + 'static,
    Req: 'static,
{
    type Response = S::Response;
    type Error = Error;
    type Future = Scoped<LocalBoxFuture<'static, Result<S::Response, Error>>>;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.engine.poll_ready(&mut self.inner, cx)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let call = self
            .engine
            .start::<Self, _, _, _>(&mut self.inner, &request);
        match self.engine.role() {
            Role::Limit => in_callers_context(call.held_back(request)),
            _ => in_callers_context(call.unkeyed(request)),
        }
    }
}
