use std::sync::Arc;
use std::task::{self, Poll};

use tower::Service;

use super::refusal::Refusal;
use super::work::Work;
use super::{Claim, Codec, Fingerprint, Key, Plan, ResponseFuture, Scope};
use crate::bounds::{ErrorOf, ResponseOf};
use crate::context::{Call, Context};
use crate::outcome::{BoxError, Error, Repeat};
use crate::protocol::Protocol;
use crate::support::{is_credential, release_readiness};
use crate::tuning::Tuning;

/// Marks a stack that can claim keys, through the [`Codec`] `C`.
#[derive(Clone, Debug)]
pub struct Keyed<C>(pub(crate) C);

/// Marks a stack with no [`Codec`]. Its service need not be `Send`, and it cannot claim keys.
#[derive(Clone, Copy, Debug)]
pub struct Unkeyed;

/// The service that [`IdempotencyLayer`](super::IdempotencyLayer) makes.
#[derive(Clone, Debug)]
pub struct Idempotency<S, P, K> {
    inner: S,
    protocol: P,
    keys: K,
    /// `None` where a policy has no `[idempotency]`.
    tuning: Tuning<Option<Arc<Plan>>>,
}

impl<S, P, K> Idempotency<S, P, K> {
    crate::support::inner_accessors!(with get_mut);

    pub(crate) fn new(inner: S, protocol: P, keys: K, tuning: Tuning<Option<Arc<Plan>>>) -> Self {
        Self {
            inner,
            protocol,
            keys,
            tuning,
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn pass<Req>(&mut self, request: Req) -> ResponseFuture<S::Future, S::Response>
    where
        S: Service<Req>,
    {
        let (future, call) = Call::pass_on(|| self.inner.call(request));
        ResponseFuture::passed(future, call)
    }

    #[cold]
    fn refuse(&mut self, plan: &Plan, refusal: Refusal, call: Call) -> Error
    where
        S: Clone,
    {
        release_readiness(&mut self.inner);
        plan.refuse(refusal, call.id)
    }
}

/// A request that is safe to repeat never needs a key.
fn needs_key<P: Protocol<Req, Res>, Req, Res>(plan: &Plan, protocol: &P, request: &Req) -> bool {
    plan.settings.required
        && protocol
            .marked(request)
            .unwrap_or_else(|| protocol.repeat(request))
            == Repeat::Never
}

impl<S, P, Req> Service<Req> for Idempotency<S, P, Unkeyed>
where
    S: Service<Req> + Clone,
    ErrorOf<S, Req>: Into<BoxError> + 'static,
    P: Protocol<Req, ResponseOf<S, Req>>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ResponseFuture<S::Future, S::Response>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::from_readiness)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn call(&mut self, request: Req) -> Self::Future {
        match self.tuning.get(|| self.protocol.names(&request).operation) {
            Some(plan)
                if self.protocol.key(&request).is_some()
                    || needs_key(plan, &self.protocol, &request) =>
            {
                let why = "the policy has [idempotency], and this call cannot claim a key: \
                           give the stack a `codec`, or use `run_once`";
                let plan = plan.clone();
                ResponseFuture::refused(self.refuse(&plan, Refusal::Setup(why), Call::join()))
            }
            _ => self.pass(request),
        }
    }
}

impl<S, P, C, Req> Service<Req> for Idempotency<S, P, Keyed<C>>
where
    S: Service<Req> + Clone + Send + 'static,
    ResponseOf<S, Req>: Send + 'static,
    ErrorOf<S, Req>: Into<BoxError> + 'static,
    S::Future: Send,
    P: Protocol<Req, ResponseOf<S, Req>> + Send + 'static,
    C: Codec<Req, ResponseOf<S, Req>>,
    Req: Send + 'static,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ResponseFuture<S::Future, S::Response>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::from_readiness)
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        let plan = self.tuning.get(|| self.protocol.names(&request).operation);
        let claimed = plan.as_ref().and_then(|plan| {
            let key = match self.keys.0.key(&request) {
                Ok(Some(name)) => full_key(plan, &self.keys.0, &request, &name),
                Ok(None) if needs_key(plan, &self.protocol, &request) => Err(Refusal::Missing),
                Ok(None) => return None,
                Err(why) => Err(Refusal::Malformed(why)),
            };
            Some((plan.clone(), key))
        });
        let Some((plan, key)) = claimed else {
            return self.pass(request);
        };
        let call = Call::join();
        match key {
            Ok(key) => {
                let context = Context::current();
                let claim = claim(&plan, key, &self.protocol, &request, &context);
                let fresh = self.inner.clone();
                let inner = std::mem::replace(&mut self.inner, fresh);
                let (protocol, codec) = (self.protocol.clone(), self.keys.0.clone());
                ResponseFuture::keyed(
                    Work {
                        inner,
                        protocol,
                        request,
                    }
                    .start(codec, plan, claim, call, context),
                )
            }
            Err(refusal) => ResponseFuture::refused(self.refuse(&plan, refusal, call)),
        }
    }
}

fn full_key<Req, Res>(
    plan: &Plan,
    codec: &impl Codec<Req, Res>,
    request: &Req,
    name: &str,
) -> Result<Key, Refusal> {
    check(name).map_err(Refusal::Malformed)?;
    let header = match &plan.scope {
        Scope::Header(header) if is_credential(header) => {
            return Err(Refusal::Setup(
                "the idempotency scope is a credential: name a header that holds the account",
            ));
        }
        Scope::Header(header) => Some(header),
        Scope::None | Scope::Code => None,
    };
    let scope = match codec.scope(request, header.map(String::as_str)) {
        Some(scope) if check(&scope).is_ok() => scope,
        None if plan.scope == Scope::None => String::new(),
        _ => return Err(Refusal::NoScope(header.cloned())),
    };
    Ok(Key::new(plan.service.clone(), scope, name))
}

fn check(part: &str) -> Result<(), &'static str> {
    if part.is_empty() {
        Err("is empty")
    } else if part.chars().count() > Key::MAX_LEN {
        Err("is longer than 255 characters")
    } else if part.contains(char::is_control) {
        Err("has a control character")
    } else {
        Ok(())
    }
}

/// The claim, all but its fingerprint.
fn claim<P: Protocol<Req, Res>, Req, Res>(
    plan: &Plan,
    key: Key,
    protocol: &P,
    request: &Req,
    context: &Context,
) -> Claim {
    let settings = &plan.settings;
    let stated = Repeat::stated(protocol.marked(request), settings.repeat);
    let honored = settings.upstream_honors_key && protocol.key(request).is_some();
    let repeat = stated.unwrap_or_else(|| {
        if honored {
            Repeat::Safe
        } else {
            protocol.repeat(request)
        }
    });
    Claim {
        rerun: repeat == Repeat::Safe || settings.rerun_unknown,
        subject: context.subject().map(Arc::from),
        lease: settings.lease,
        ttl: settings.ttl,
        max_result: settings.max_result,
        ..Claim::new(key, Fingerprint::from([0; 32]))
    }
}
