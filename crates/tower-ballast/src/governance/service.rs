use std::sync::Arc;
use std::task::{self, Poll};

use tower::Service;

use super::future::ResponseFuture;
use super::{GovernancePlan, Governed, Position};
use crate::bounds::{ErrorOf, ResponseOf};
use crate::context::{self, Context, Link};
use crate::outcome::{BoxError, Error};
use crate::protocol::Protocol;
use crate::support::take_readied;

/// The service that [`GovernanceLayer`](super::GovernanceLayer) makes.
#[derive(Clone, Debug)]
pub struct Governance<S, P> {
    pub(super) inner: S,
    pub(super) protocol: P,
    pub(super) plan: Arc<GovernancePlan>,
    pub(super) position: Position,
}

impl<S, P> Governance<S, P> {
    crate::support::inner_accessors!();
}

impl<S, P, Req> Service<Req> for Governance<S, P>
where
    S: Service<Req> + Clone,
    ErrorOf<S, Req>: Into<BoxError> + 'static,
    P: Protocol<Req, ResponseOf<S, Req>>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ResponseFuture<S, S::Future, P, Req, S::Response>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        super::announce::<Req>(|| {
            let plan = self.plan.clone();
            Arc::new(move |_| Some(plan.clone()))
        });
        context::poll_ready(&mut self.inner, cx)
    }

    fn call(&mut self, mut request: Req) -> Self::Future {
        let (link, offer) = Link::join::<Self>();
        let (protocol, mut context) = (self.protocol.clone(), Context::current());
        let (plan, position) = (&self.plan, self.position);
        ResponseFuture {
            governed: Governed::open(plan, position, offer, &protocol, &mut request, &mut context),
            unsent: Some((take_readied(&mut self.inner), request, offer)),
            inner: None,
            result: None,
            context,
            link,
            protocol,
        }
    }
}
