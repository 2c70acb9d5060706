use std::hint::cold_path;
use std::sync::Arc;
use std::task::{self, Poll};

use tower::Service;

use super::course::{Course, Kit};
use super::future::ResponseFuture;
use super::run::Start;
use super::spare::Spare;
use super::{Plan, Safety};
use crate::bounds::{ErrorOf, ResponseOf};
use crate::context::{Call, Context};
use crate::outcome::{BoxError, Error};
use crate::protocol::{Protocol, Stamp};
use crate::telemetry::AttemptsWatch;
use crate::tuning::Tuning;

/// The service that [`RetryLayer`](super::RetryLayer) makes.
#[derive(Clone, Debug)]
pub struct Retry<S, P> {
    inner: S,
    spare: Spare<S>,
    protocol: P,
    tuning: Tuning<Arc<Plan>>,
    wait_for_ready: bool,
}

impl<S, P> Retry<S, P> {
    // No `get_mut`: retries use a copy of the inner service, which a change would not reach.
    crate::support::inner_accessors!();

    pub(crate) fn new(
        inner: S,
        protocol: P,
        tuning: Tuning<Arc<Plan>>,
        wait_for_ready: bool,
    ) -> Self {
        Self {
            inner,
            spare: Spare::default(),
            protocol,
            tuning,
            wait_for_ready,
        }
    }
}

impl<S, P, Req> Service<Req> for Retry<S, P>
where
    S: Service<Req> + Clone,
    ErrorOf<S, Req>: Into<BoxError> + 'static,
    P: Protocol<Req, ResponseOf<S, Req>>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ResponseFuture<S, S::Future, P, Req, P::Saved>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        if self.wait_for_ready {
            return Poll::Ready(Ok(()));
        }
        self.inner.poll_ready(cx).map_err(Error::from_readiness)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn call(&mut self, mut request: Req) -> Self::Future {
        let mut call = Call::join();
        let protocol = self.protocol.clone();
        let names = protocol.names(&request);
        let plan = self.tuning.get(|| names.operation);
        let settings = &plan.settings;
        let node = plan.nodes.id(names.node);
        let safety = Safety::settle(&protocol, &mut request, settings);
        let saved = settings.may_resend().then(|| protocol.save(&mut request));
        call.set_attempt(1, settings.refusal_means_starting());

        let may_be_held = plan.nodes.note_call(node, &settings.budget);
        let is_plain =
            !(may_be_held || self.wait_for_ready || AttemptsWatch::is_wanted(&plan.events));
        self.spare.fill(&self.inner);
        let context = Context::current();
        let kit = |call, protocol| Kit {
            start: Start {
                plan: plan.clone(),
                call,
                node,
                safety,
            },
            protocol,
            spare: self.spare.clone(),
            saved,
        };
        if is_plain {
            protocol.stamp(&mut request, Stamp::Attempt(1));
            let first = call.hand_down(|| self.inner.call(request));
            ResponseFuture::sent(first, kit(call.resumed(), protocol), context)
        } else {
            cold_path();
            let (kit, readied) = (kit(call, protocol), !self.wait_for_ready);
            let course = Course::begin(kit, request, &mut self.inner, readied);
            ResponseFuture::on(course, context)
        }
    }
}
