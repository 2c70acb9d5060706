//! The closure form: the whole stack around one async closure.

mod closure;
mod lent;
mod once;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use closure::Target;
pub use lent::Lent;
pub use once::Once;

use super::ServicePolicy;
use crate::engine::in_callers_context;
use crate::outcome::{BoxError, Error, Failure, Repeat};
use crate::protocol::{Declaration, Digest, Endpoint};
use crate::quota::Cost;

type Classifier<T> = dyn Fn(Result<&T, &Error>) -> Option<Failure> + Send + Sync;

/// One call of an async closure that gives a `T`. Made by [`ServicePolicy::call`].
///
/// The layers cannot see how far a closure got before it failed, so its errors are
/// [`Effect::Unknown`](crate::Effect) and it is run once, unless [`repeat`](Self::repeat) or a
/// [`classifier`](Self::classifier) says more.
///
/// [`endpoints`](Self::endpoints), [`transports`](Self::transports) and a key ([`once`](Self::once))
/// are options that combine freely. End with [`run_to`](Self::run_to), or with
/// [`run_with`](Self::run_with) to lend a client. The other `run` methods are shorthands.
#[must_use = "a call does nothing until it is run"]
pub struct Call<T> {
    service: ServicePolicy,
    node: Cow<'static, str>,
    transport: Cow<'static, str>,
    stage: Cow<'static, str>,
    operation: Cow<'static, str>,
    key: Option<String>,
    binding: once::Binding,
    takes_endpoints: bool,
    transports: Option<Arc<[Arc<str>]>>,
    strips_credentials: bool,
    /// Set where attempts take turns with one client. It is true while one has left that mid-use.
    is_client_busy: Option<Arc<AtomicBool>>,
    is_cancel_safe: bool,
    repeat: Option<Repeat>,
    cost: Option<Cost>,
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
            binding: Default::default(),
            takes_endpoints: false,
            transports: None,
            strips_credentials: false,
            is_client_busy: None,
            is_cancel_safe: false,
            repeat: None,
            cost: None,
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

    /// Says what each attempt spends of the policy's `limit.max_tokens`.
    pub fn cost(self, cost: Cost) -> Self {
        Self {
            cost: Some(cost),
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

    /// Classifies the closure's results, as [`Protocol::classify`](crate::Protocol::classify) does. `None` leaves an `Ok` a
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

    /// Says that the closure calls the [endpoint of its `Target`](Target::endpoint). Without this, a
    /// policy that has endpoints or fallbacks refuses the call.
    pub fn endpoints(self) -> Self {
        Self {
            takes_endpoints: true,
            ..self
        }
    }

    /// Says that the closure sends its own credentials only to an endpoint that
    /// [gets them](Endpoint::gets_credentials), or has none. The call can then go to any fallback.
    /// Default: it skips those without `forward_credentials`.
    pub fn strips_credentials(self) -> Self {
        Self {
            strips_credentials: true,
            ..self
        }
    }

    /// Tries each of `transports` in turn, as [`ServicePolicy::failover`] describes. The closure finds
    /// the one to use in its [`Target`]. An `Ok` that holds a failing reply, such as a 503, moves on
    /// only if the [`classifier`](Self::classifier) calls it a failure.
    pub fn transports(self, transports: &[&str]) -> Self {
        Self {
            transports: Some(transports.iter().copied().map(Arc::from).collect()),
            ..self
        }
    }

    /// Runs `attempt` through the stack, once for each attempt, and tells it where to go. It may
    /// borrow. With `[hedge]`, two attempts of a safe call may run at once.
    ///
    /// ```
    /// use tower_ballast::{Policies, Repeat};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower_ballast::BoxError> {
    /// let policy = "endpoints.urls = ['bolt://a:7687', 'bolt://b:7687']";
    /// let graph = Policies::parse("graph", policy)?.service("graph")?;
    ///
    /// let call = graph.call().repeat(Repeat::Safe).endpoints().transports(&["tls", "plain"]);
    /// let target = call.run_to(|target| async move { std::io::Result::Ok(target) }).await?;
    /// assert!(target.endpoint().is_some_and(|it| it.url().starts_with("bolt://")));
    /// assert_eq!(target.transport(), Some("tls"));
    /// # Ok(()) }
    /// ```
    pub async fn run_to<F, E>(self, attempt: impl FnMut(Target) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, E>>,
        E: Into<BoxError> + 'static,
    {
        let call = self.start(attempt)?.unkeyed(Target::default());
        in_callers_context(call).await
    }

    /// [`run_to`](Self::run_to), for a closure that knows where to go. For a `&mut` client use
    /// [`run_with`](Self::run_with).
    pub async fn run<F, E>(self, mut attempt: impl FnMut() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, E>>,
        E: Into<BoxError> + 'static,
    {
        self.run_to(move |_| attempt()).await
    }

    /// [`endpoints`](Self::endpoints) and [`run_to`](Self::run_to), for a closure that takes the endpoint.
    pub async fn run_on<F, E>(
        self,
        mut attempt: impl FnMut(Option<Endpoint>) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, E>>,
        E: Into<BoxError> + 'static,
    {
        let attempt = move |target: Target| attempt(target.endpoint().cloned());
        self.endpoints().run_to(attempt).await
    }

    /// [`transports`](Self::transports) and [`run_to`](Self::run_to), for a closure that takes the
    /// transport's name.
    pub async fn failover<'t, F, E>(
        self,
        transports: &[&'t str],
        mut attempt: impl FnMut(&'t str) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, E>>,
        E: Into<BoxError> + 'static,
    {
        let attempt = move |target: Target| attempt(transports[target.transport_index()]);
        self.transports(transports).run_to(attempt).await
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
