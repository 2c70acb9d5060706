//! A call between `Service::call` and its first poll, and the futures that run it.

use std::marker::PhantomData;
use std::pin::Pin;

use futures_util::future::BoxFuture;
use tower::Service;

use super::failover::Failover;
use super::in_force::PlanInForce;
use super::keyed::NoClaim;
use super::state::CallState;
use super::timeline::NodeName;
use super::{Role, RunningCall};
use crate::context::{Context, Link, Offer, Scoped};
use crate::idempotency::{Codec, KeyedCall, Refusal};
use crate::node::NodeId;
use crate::outcome::{BoxError, Error};
use crate::protocol::Protocol;
use crate::telemetry::CallTelemetry;

pub(crate) type ResponseFuture<Res> = Scoped<BoxFuture<'static, Result<Res, Error>>>;

/// What has to be taken in `Service::call`. It is small, because it is copied on its way into the
/// future. The larger [`RunningCall`] is then built in place.
pub(crate) struct NewCall<S, P, Req, Res, Saved> {
    pub(super) service: S,
    pub(super) is_ready: bool,
    pub(super) protocol: P,
    pub(super) role: Role,
    pub(super) plan: PlanInForce,
    pub(super) link: Link,
    pub(super) offer: Offer,
    pub(super) node: NodeId,
    pub(super) node_name: NodeName,
    pub(super) is_traced: bool,
    pub(super) telemetry: CallTelemetry,
    /// With the services of the later transports, last first.
    pub(super) failover: Option<(Box<Failover>, Vec<S>)>,
    pub(super) types: PhantomData<fn(Req, Res, Saved)>,
}

impl<S, F, P, Req, Res, Saved> NewCall<S, P, Req, Res, Saved>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError> + 'static> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    P: Protocol<Req, Res, Saved = Saved>,
{
    /// The future of a call that claims no key.
    #[inline(always)]
    pub(crate) fn unkeyed(
        self,
        request: Req,
    ) -> Pin<Box<impl Future<Output = Result<Res, Error>>>> {
        let key = self.refusal_without_codec(&request);
        let key = key.map(Err::<NoClaim<_, Req, Res>, _>);
        boxed(|| async move { self.begin().run(request, key).await })
    }

    /// The future of a call that claims the key which `codec` finds, if there is one.
    #[inline(always)]
    pub(crate) fn keyed<C: Codec<Req, Res>>(
        self,
        codec: Option<&C>,
        request: Req,
    ) -> BoxFuture<'static, Result<Res, Error>>
    where
        S: Send + 'static,
        F: Send + 'static,
        P: Send + 'static,
        Req: Send + 'static,
        Res: Send + 'static,
        Saved: Send + 'static,
    {
        let key = match codec {
            Some(codec) => self
                .key(codec, &request)
                .map(|key| key.map(RunningCall::in_task)),
            None => self.refusal_without_codec(&request).map(Err),
        };
        boxed(|| async move { self.begin().run(request, key).await })
    }

    /// The same for work that borrows, and so runs in its caller's task.
    pub(crate) async fn keyed_in_place<C: Codec<Req, Res>>(
        self,
        codec: &C,
        request: Req,
    ) -> Result<Res, Error>
    where
        P: Send + 'static,
    {
        let claim =
            |keyed| move |call: RunningCall<_, _, _, _, _>, request| call.in_place(keyed, request);
        let key = self.key(codec, &request).map(|key| key.map(claim));
        self.begin().run(request, key).await
    }

    /// The future of a call through a layer that only holds calls back.
    #[inline(always)]
    pub(crate) fn held_back(
        self,
        request: Req,
    ) -> Pin<Box<impl Future<Output = Result<Res, Error>>>> {
        boxed(|| async move { self.begin().hold_back(request).await })
    }

    #[inline(always)]
    fn begin(self) -> RunningCall<S, P, Req, Res, Saved> {
        let (failover, later_services) = self.failover.unzip();
        let mut call = RunningCall {
            service: self.service,
            is_ready: self.is_ready,
            later_services: later_services.unwrap_or_default(),
            protocol: self.protocol,
            saved: None,
            earlier: None,
            standby: None,
            state: CallState::new(self.role, self.plan, self.link, self.offer, self.node),
            request: PhantomData,
        };
        call.state.timeline.node = self.node_name;
        call.state.is_traced = self.is_traced;
        call.state.telemetry = self.telemetry;
        call.state.failover = failover;
        call
    }

    /// The key that `codec` finds in the request, if the policy keeps keys.
    #[inline]
    fn key<C: Codec<Req, Res>>(
        &self,
        codec: &C,
        request: &Req,
    ) -> Option<Result<KeyedCall<P, C>, Refusal>>
    where
        P: Send + 'static,
    {
        let (keys, is_routed) = (self.plan.keys.as_ref()?, self.plan.is_routed());
        KeyedCall::of(keys, &self.protocol, codec, request, is_routed)
    }

    /// A call with no codec can claim nothing, and is refused if it needs to.
    #[inline]
    fn refusal_without_codec(&self, request: &Req) -> Option<Refusal> {
        let keys = self.plan.keys.as_ref()?;
        keys.refusal_without_codec(&self.protocol, request)
    }
}

/// Makes the box first, so that the compiler can build the future in it.
#[inline(always)]
fn boxed<F>(future: impl FnOnce() -> F) -> Pin<Box<F>> {
    let place = Box::new_uninit();
    Box::into_pin(Box::write(place, future()))
}

/// Has a call's future polled, and dropped, in the context in which the call was made.
#[inline(always)]
pub(crate) fn in_callers_context<F: Future + ?Sized>(future: Pin<Box<F>>) -> Scoped<Pin<Box<F>>> {
    Context::current().scope(future)
}
