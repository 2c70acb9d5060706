//! The closure form: the whole stack around one async closure.

mod addressed;
mod lent;
mod once;

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, Mutex};

use tower::{Layer, Service, ServiceExt, service_fn};

pub use lent::Lent;

use super::ServicePolicy;
use super::failover::FailoverCall;
use crate::context;
use crate::outcome::{BoxError, CallId, Effect, Error, Failure, Repeat};
use crate::protocol::{Declaration, Digest, DigestFuture, Names, Protocol};
use crate::support::lock;

type Classifier<T> = dyn Fn(Result<&T, &Error>) -> Option<Failure> + Send + Sync;

/// One call of an async closure that gives a `T`. Made by [`ServicePolicy::call`].
///
/// The layers cannot see how far a closure got before it failed, so its errors are
/// [`Effect::Unknown`] and it is run once, unless [`repeat`](Self::repeat) or a
/// [`classifier`](Self::classifier) says more.
#[must_use = "a call does nothing until it is run"]
pub struct Call<T> {
    service: ServicePolicy,
    node: Cow<'static, str>,
    transport: Cow<'static, str>,
    stage: Cow<'static, str>,
    operation: Cow<'static, str>,
    key: Option<String>,
    once: once::Once,
    repeat: Option<Repeat>,
    declaration: Option<Box<Declaration>>,
    payload: Option<Box<dyn Fn() -> Digest + Send + Sync>>,
    classifier: Option<Box<Classifier<T>>>,
}

impl ServicePolicy {
    /// Starts describing one call of an async closure through the whole stack.
    pub fn call<T>(&self) -> Call<T> {
        Call::new(self.clone())
    }
}

impl<T> Call<T> {
    fn new(service: ServicePolicy) -> Self {
        let [node, transport, stage, operation] = Default::default();
        Self {
            service,
            node,
            transport,
            stage,
            operation,
            key: None,
            once: Default::default(),
            repeat: None,
            declaration: None,
            payload: None,
            classifier: None,
        }
    }

    /// Names the machine or endpoint, which has its own breaker and retry budget.
    pub fn node(self, node: impl Into<Cow<'static, str>>) -> Self {
        Self {
            node: node.into(),
            ..self
        }
    }

    /// Names the way to the node.
    pub fn transport(self, transport: impl Into<Cow<'static, str>>) -> Self {
        Self {
            transport: transport.into(),
            ..self
        }
    }

    /// Names the pipeline stage.
    pub fn stage(self, stage: impl Into<Cow<'static, str>>) -> Self {
        Self {
            stage: stage.into(),
            ..self
        }
    }

    /// Names the kind of work. The policy's `[operations.NAME]` then applies.
    pub fn operation(self, operation: impl Into<Cow<'static, str>>) -> Self {
        Self {
            operation: operation.into(),
            ..self
        }
    }

    /// Says whether the closure may be run again after it may have had an effect. Only a policy's
    /// `repeat = "never"` overrides it.
    pub fn repeat(self, repeat: Repeat) -> Self {
        Self {
            repeat: Some(repeat),
            ..self
        }
    }

    /// Says that the closure sends this idempotency key, which makes it safe to repeat under a policy
    /// with `upstream_honors_key`.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self {
            key: Some(key.into()),
            ..self
        }
    }

    /// Says what data the closure sends, for a policy with `[governance]`.
    pub fn declaration(self, declaration: Declaration) -> Self {
        Self {
            declaration: Some(Box::new(declaration)),
            ..self
        }
    }

    /// Gives the digest of what the closure is about to send. Where the policy requires a masked or
    /// validated payload, it is asked before each attempt and must match the declaration.
    pub fn digest(self, digest: impl Fn() -> Digest + Send + Sync + 'static) -> Self {
        Self {
            payload: Some(Box::new(digest)),
            ..self
        }
    }

    /// Classifies the closure's results, as [`Protocol::classify`] does. `None` leaves an `Ok` a
    /// success, and an error as it is: transient if a connection broke, and otherwise permanent and
    /// counted by the breaker.
    ///
    /// | The result is | Return | Retried | Counted by the breaker |
    /// | --- | --- | --- | --- |
    /// | The request's own fault | [`Failure::rejected`] | no | no |
    /// | A fault of the backend that may pass | [`Failure::transient`] | if safe | yes |
    /// | One that will not | [`Failure::permanent`] | no | yes |
    /// | A request for less load | `transient`, with [`Category::Throttled`](crate::Category) | if safe | no |
    ///
    /// A retry is safe if the call has [`Repeat::Safe`], or if the failure has
    /// [`with_effect(Effect::NotApplied)`](Failure::with_effect): say that only when the closure
    /// certainly changed nothing.
    ///
    /// ```
    /// use std::io;
    /// use tower_ballast::{Effect, Failure, ServicePolicy};
    ///
    /// # async fn reserve() -> io::Result<u32> { Ok(1) }
    /// # async fn run(stock: ServicePolicy) -> Result<u32, tower_ballast::Error> {
    /// let call = stock.call().classifier(|result| {
    ///     match result.err()?.downcast_ref::<io::Error>()?.kind() {
    ///         io::ErrorKind::NotFound => Some(Failure::rejected("NotFound")),
    ///         io::ErrorKind::ResourceBusy => {
    ///             Some(Failure::transient("Busy").with_effect(Effect::NotApplied))
    ///         }
    ///         _ => None,
    ///     }
    /// });
    /// call.run(reserve).await
    /// # }
    /// ```
    pub fn classifier(
        self,
        classify: impl Fn(Result<&T, &Error>) -> Option<Failure> + Send + Sync + 'static,
    ) -> Self {
        Self {
            classifier: Some(Box::new(classify)),
            ..self
        }
    }

    /// Runs `attempt` through the stack, once for each attempt. It may borrow; for a `&mut` client
    /// use [`run_with`](Self::run_with).
    pub async fn run<F, E>(self, attempt: impl FnMut() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, E>>,
        E: Into<BoxError> + 'static,
    {
        let attempt = Mutex::new(attempt);
        let closure = service_fn(|()| {
            context::withdraw_offer();
            lock(&attempt)()
        });
        let layers = self.service.clone().stack(ClosureProtocol(Arc::new(self)));
        // Not `oneshot`: with a boxed error, rustc cannot prove that future `Send`.
        let mut stack = layers.layer(closure);
        stack.ready().await?.call(()).await
    }

    /// Like [`run`](Self::run), over each of `transports` in turn as
    /// [`ServicePolicy::failover`] describes. `attempt` is given the transport's name. An `Ok` that
    /// holds a failing reply, such as a 503, moves on only if the [`classifier`](Self::classifier)
    /// calls it a failure.
    pub async fn failover<'t, F, E>(
        self,
        transports: &[&'t str],
        attempt: impl FnMut(&'t str) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, E>>,
        E: Into<BoxError> + 'static,
    {
        let (service, attempt) = (self.service.clone(), &Mutex::new(attempt));
        let protocol = ClosureProtocol(Arc::new(self));
        let mut stacks = Vec::new();
        for &name in transports {
            let closure = service_fn(move |()| {
                context::withdraw_offer();
                lock(attempt)(name)
            });
            stacks.push(
                service
                    .stack(protocol.clone())
                    .on_transport(name)
                    .layer(closure),
            );
        }
        let call = FailoverCall::admit(
            &service,
            protocol,
            &mut (),
            context::Link::new(CallId::next()),
        )?;
        call.run((), stacks).await
    }
}

/// The protocol of one [`Call`], whose requests are `()`.
struct ClosureProtocol<T>(Arc<Call<T>>);

impl<T> Clone for ClosureProtocol<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Protocol<(), T> for ClosureProtocol<T> {
    type Saved = ();

    fn save(&self, (): &mut ()) {}

    fn restore(&self, (): &()) -> Option<()> {
        Some(())
    }

    fn classify(&self, result: Result<&T, &Error>) -> Option<Failure> {
        let said = self
            .0
            .classifier
            .as_ref()
            .and_then(|classify| classify(result));
        said.or_else(|| Some(result.err()?.failure().clone().with_effect(Effect::Unknown)))
    }

    fn marked(&self, (): &()) -> Option<Repeat> {
        self.0.repeat
    }

    fn names<'a>(&'a self, (): &'a ()) -> Names<'a> {
        let Call {
            node,
            transport,
            stage,
            operation,
            ..
        } = &*self.0;
        Names {
            node,
            transport,
            stage,
            operation,
        }
    }

    fn declaration<'a>(&'a self, (): &'a ()) -> Option<&'a Declaration> {
        self.0.declaration.as_deref()
    }

    fn digest(&self, (): &mut ()) -> Option<DigestFuture> {
        Some(self.0.payload.as_ref()?().into_future())
    }

    fn key<'a>(&'a self, (): &'a ()) -> Option<&'a str> {
        self.0.key.as_deref()
    }
}

impl<T> fmt::Debug for Call<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Call")
            .field("service", &self.service)
            .field("node", &self.node)
            .field("operation", &self.operation)
            .field("repeat", &self.repeat)
            .finish_non_exhaustive()
    }
}
