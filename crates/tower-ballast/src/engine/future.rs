//! The futures that run a call: with a key or without, boxed or in place.

use std::mem::MaybeUninit;
use std::pin::Pin;

use futures_util::future::BoxFuture;
use tower::Service;

use super::RunningCall;
use super::keyed::NoClaim;
use crate::context::{Context, Scoped};
use crate::governance::RulesBelow;
use crate::idempotency::{Codec, KeyedCall, Refusal};
use crate::outcome::{BoxError, Error};
use crate::protocol::Protocol;

pub(crate) type ResponseFuture<Res> = Scoped<BoxFuture<'static, Result<Res, Error>>>;

impl<S, F, P, Req, Res, Saved> RunningCall<S, P, Req, Res, Saved>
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
        let key = key.map(|refusal| Box::new(Err::<NoClaim<_, Req, Res>, _>(refusal)));
        boxed(Box::new_uninit(), self.run(request, key))
    }

    /// The future of a call that claims the key which `codec` finds, if there is one.
    #[inline(always)]
    pub(crate) fn keyed<C: Codec<Req, Res>>(
        self,
        codec: Option<&C>,
        rules_below: Option<&RulesBelow>,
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
        let claim = |keyed: KeyedCall<P, C>| {
            std::hint::cold_path();
            let rules = rules_below.map(|rules| rules.of(&request));
            Self::in_task(keyed.guarded_by(rules.unwrap_or_default()))
        };
        let key = match codec {
            Some(codec) => self
                .key(codec, &request)
                .map(|key| Box::new(key.map(claim))),
            None => self
                .refusal_without_codec(&request)
                .map(|refusal| Box::new(Err(refusal))),
        };
        boxed(Box::new_uninit(), self.run(request, key)) as _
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
        let claim = |keyed| move |call: Self, request| call.in_place(keyed, request);
        let key = self
            .key(codec, &request)
            .map(|key| Box::new(key.map(claim)));
        self.run(request, key).await
    }

    /// The future of a call through `LimitLayer`.
    #[inline(always)]
    pub(crate) fn held_back(
        self,
        request: Req,
    ) -> Pin<Box<impl Future<Output = Result<Res, Error>>>> {
        boxed(Box::new_uninit(), self.hold_back(request))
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
        let (keys, is_routed) = (self.state.plan.keys.as_ref()?, self.state.plan.is_routed());
        KeyedCall::of(keys, &self.protocol, codec, request, is_routed)
    }

    /// A call with no codec can claim nothing, and is refused if it needs to.
    #[inline]
    fn refusal_without_codec(&self, request: &Req) -> Option<Refusal> {
        let keys = self.state.plan.keys.as_ref()?;
        keys.refusal_without_codec(&self.protocol, request)
    }
}

/// The box is made first, so that the compiler can build the future in it.
#[inline(always)]
fn boxed<F>(place: Box<MaybeUninit<F>>, future: F) -> Pin<Box<F>> {
    Box::into_pin(Box::write(place, future))
}

/// Has a call's future polled, and dropped, in the context in which the call was made.
#[inline(always)]
pub(crate) fn in_callers_context<F: Future + ?Sized>(future: Pin<Box<F>>) -> Scoped<Pin<Box<F>>> {
    Context::current().scope(future)
}
