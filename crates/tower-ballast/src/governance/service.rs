use std::hint::cold_path;
use std::sync::Arc;
use std::task::{self, Poll};

use tower::Service;

use super::case::Case;
use super::future::Governed;
use super::{Place, Plan, ResponseFuture};
use crate::bounds::{ErrorOf, ResponseOf};
use crate::context::{Call, Context};
use crate::outcome::{BoxError, Error};
use crate::protocol::Protocol;
use crate::tuning::Tuning;

/// The service that [`GovernanceLayer`](super::GovernanceLayer) makes.
#[derive(Clone, Debug)]
pub struct Governance<S, P> {
    inner: S,
    protocol: P,
    tuning: Tuning<Option<Arc<Plan>>>,
    place: Place,
}

impl<S, P> Governance<S, P> {
    crate::support::inner_accessors!(with get_mut);

    pub(crate) fn new(
        inner: S,
        protocol: P,
        tuning: Tuning<Option<Arc<Plan>>>,
        place: Place,
    ) -> Self {
        Self {
            inner,
            protocol,
            tuning,
            place,
        }
    }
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
        self.inner.poll_ready(cx).map_err(Error::from_readiness)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn call(&mut self, request: Req) -> Self::Future {
        match self.tuning.get(|| self.protocol.names(&request).operation) {
            None => {
                let (future, call) = Call::pass_on(|| self.inner.call(request));
                ResponseFuture::ungoverned(future, call)
            }
            Some(plan) => {
                cold_path();
                let (plan, call) = (plan.clone(), Call::join());
                ResponseFuture::governed(self.govern(plan, request, call), call.id)
            }
        }
    }
}

impl<S: Clone, P> Governance<S, P> {
    #[inline(never)]
    fn govern<Req, Res>(
        &mut self,
        plan: Arc<Plan>,
        mut request: Req,
        call: Call,
    ) -> Box<Governed<S, P, Req, Res>>
    where
        P: Protocol<Req, Res>,
    {
        let protocol = self.protocol.clone();
        let mut context = Context::current();
        let declared = protocol.declaration(&request).cloned().unwrap_or_default();
        let case = Case::open(
            plan,
            self.place,
            call,
            protocol.names(&request),
            declared,
            &mut context,
        );
        let digest = case
            .needs_digest()
            .then(|| protocol.digest(&mut request))
            .flatten();
        let spare = self.inner.clone();
        let readied = std::mem::replace(&mut self.inner, spare);
        Governed::checking(case, digest, context, protocol, readied, request, call)
    }
}
