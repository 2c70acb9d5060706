use std::sync::Arc;
use std::task::{self, Poll};

use tower::Service;

use super::future::{Attempts, ResponseFuture};
use super::run::Run;
use super::spare::Spare;
use super::{Plan, Safety};
use crate::context::{Call, Context};
use crate::outcome::{BoxError, Error};
use crate::protocol::{Protocol, Stamp};
use crate::support::release_readiness;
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
    S::Error: Into<BoxError> + 'static,
    P: Protocol<Req, S::Response>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ResponseFuture<S, S::Future, P, Req, P::Saved>;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        if self.wait_for_ready {
            return Poll::Ready(Ok(()));
        }
        self.inner.poll_ready(cx).map_err(Error::from_readiness)
    }

    #[inline]
    fn call(&mut self, mut request: Req) -> Self::Future {
        let call = Call::join();
        let context = Context::current();
        let protocol = self.protocol.clone();
        let names = protocol.names(&request);
        let plan = self.tuning.get(|| names.operation).clone();
        let node = plan.nodes.id(names.node);
        let mut watch = AttemptsWatch::new(&plan.events, names);
        let _call = watch.enter_call();

        let safety = Safety::settle(&protocol, &mut request, &plan.settings);
        let saved = plan
            .settings
            .may_resend()
            .then(|| protocol.save(&mut request));
        let mut run = Run::new(plan, call, node, safety, context.deadline());

        let spare = self.spare.of(&self.inner);
        let hold = if self.wait_for_ready {
            Ok(None)
        } else {
            run.hold()
        };
        if !self.wait_for_ready && matches!(hold, Ok(None)) {
            let _attempt = watch.begin_attempt(1, || protocol.names(&request));
            protocol.stamp(&mut request, Stamp::Attempt(1));
            let future = run.call.hand_down(|| self.inner.call(request));
            return ResponseFuture::sent(
                future,
                context,
                Attempts::new(run, protocol, spare, saved, watch),
            );
        }
        release_readiness(&mut self.inner);
        let attempts = Attempts::new(run, protocol, spare, saved, watch);
        ResponseFuture::unsent(request, hold, context, attempts)
    }
}
