//! A closure that is told which endpoint to call.

use std::sync::{Arc, Mutex};

use tower::{Layer, Service, ServiceExt, service_fn};

use super::{Call, ClosureProtocol};
use crate::context;
use crate::outcome::{BoxError, Error, Failure, Repeat};
use crate::protocol::{Declaration, DigestFuture, Endpoint, Names, Protocol, Stamp};
use crate::support::lock;

impl<T> Call<T> {
    /// Like [`run`](Self::run), for a service with endpoints or fallbacks. `attempt` is given the
    /// endpoint that was chosen, or `None` where the policy leaves the address to the caller. With
    /// `[hedge]`, two attempts of a safe call may run at once.
    ///
    /// ```
    /// use tower_ballast::{Policies, Repeat};
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower_ballast::BoxError> {
    /// let policy = "endpoints.urls = ['bolt://a:7687', 'bolt://b:7687']";
    /// let graph = Policies::parse("graph", policy)?.service("graph")?;
    ///
    /// let call = graph.call().repeat(Repeat::Safe).run_on(|endpoint| async move {
    ///     std::io::Result::Ok(endpoint.map(|it| it.url().to_owned()))
    /// });
    /// assert!(call.await?.is_some_and(|url| url.starts_with("bolt://")));
    /// # Ok(()) }
    /// ```
    pub async fn run_on<F, E>(self, attempt: impl FnMut(Option<Endpoint>) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, E>>,
        E: Into<BoxError> + 'static,
    {
        let attempt = Mutex::new(attempt);
        let closure = service_fn(|request: Addressed| {
            context::withdraw_offer();
            lock(&attempt)(request.0)
        });
        let layers = self
            .service
            .clone()
            .stack(Addressing(ClosureProtocol(Arc::new(self))));
        layers
            .layer(closure)
            .ready()
            .await?
            .call(Addressed(None))
            .await
    }
}

struct Addressed(Option<Endpoint>);

struct Addressing<T>(ClosureProtocol<T>);

impl<T> Clone for Addressing<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Protocol<Addressed, T> for Addressing<T> {
    type Saved = ();

    fn save(&self, _: &mut Addressed) {}

    fn restore(&self, (): &()) -> Option<Addressed> {
        Some(Addressed(None))
    }

    fn duplicate(&self, (): &()) -> Option<Addressed> {
        Some(Addressed(None))
    }

    fn stamp(&self, request: &mut Addressed, stamp: Stamp<'_>) {
        if let Stamp::Endpoint(endpoint) = stamp {
            request.0 = Some(endpoint.clone());
        }
    }

    fn names<'a>(&'a self, request: &'a Addressed) -> Names<'a> {
        let names = self.0.names(&());
        request
            .0
            .as_ref()
            .map_or(names, |endpoint| names.with_node(endpoint.node()))
    }

    fn classify(&self, result: Result<&T, &Error>) -> Option<Failure> {
        self.0.classify(result)
    }

    fn marked(&self, _: &Addressed) -> Option<Repeat> {
        self.0.marked(&())
    }

    fn declaration<'a>(&'a self, _: &'a Addressed) -> Option<&'a Declaration> {
        self.0.declaration(&())
    }

    fn digest(&self, _: &mut Addressed) -> Option<DigestFuture> {
        self.0.digest(&mut ())
    }

    fn key<'a>(&'a self, _: &'a Addressed) -> Option<&'a str> {
        self.0.key(&())
    }
}
