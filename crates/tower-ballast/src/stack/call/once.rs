//! The closure form with a key.

use std::borrow::Cow;
use std::future::ready;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tower::{Layer, Service, ServiceExt, service_fn};

use super::{Call, ClosureProtocol};
use crate::context;
use crate::idempotency::{Codec, Ending, Fingerprint, Refusal};
use crate::outcome::{BoxError, CallId, Error};
use crate::support::lock;

/// What only a call with a key needs.
#[derive(Clone, Default)]
pub(super) struct Once {
    scope: Option<String>,
    input: Option<Fingerprint>,
}

impl<T> Call<T> {
    /// Says whose key [`run_once`](Self::run_once) claims. Needed unless the policy's scope is `none`.
    pub fn scope(mut self, scope: impl Into<String>) -> Self {
        self.once.scope = Some(scope.into());
        self
    }

    /// Binds the key of [`run_once`](Self::run_once) to the work's input, so that the same key with
    /// other input is refused. A key is always bound to the operation.
    pub fn input(mut self, input: impl AsRef<[u8]>) -> Self {
        self.once.input = Some(Fingerprint::of([input]));
        self
    }

    /// Like [`run`](Self::run), but claims `key` first: if its work has been done, by this process
    /// or any other, the stored value is given and `attempt` is not run.
    ///
    /// The work runs in a task of its own, which dropping this future does not stop. Its value is
    /// stored as JSON. The policy needs an `[idempotency]` section.
    pub async fn run_once<F, E>(
        mut self,
        key: impl Into<String>,
        attempt: impl FnMut() -> F + Send + 'static,
    ) -> Result<T, Error>
    where
        T: Serialize + DeserializeOwned + Send + 'static,
        F: Future<Output = Result<T, E>> + Send + 'static,
        E: Into<BoxError> + 'static,
    {
        let codec = self.codec(key.into())?;
        let attempt = Arc::new(std::sync::Mutex::new(attempt));
        let closure = service_fn(move |()| {
            context::withdraw_offer();
            lock(&attempt)()
        });
        let layers = self
            .service
            .clone()
            .stack(ClosureProtocol(Arc::new(self)))
            .codec(codec);
        layers.layer(closure).oneshot(()).await
    }

    /// Like [`failover`](Self::failover), but claims `key` first, as [`run_once`](Self::run_once)
    /// does. One claim covers all the transports.
    pub async fn failover_once<F, E>(
        mut self,
        key: impl Into<String>,
        transports: &[&'static str],
        attempt: impl FnMut(&'static str) -> F + Send + 'static,
    ) -> Result<T, Error>
    where
        T: Serialize + DeserializeOwned + Send + 'static,
        F: Future<Output = Result<T, E>> + Send + 'static,
        E: Into<BoxError> + 'static,
    {
        let call = {
            let codec = self.codec(key.into())?;
            let attempt = Arc::new(std::sync::Mutex::new(attempt));
            let transports = transports.iter().map(|&name| {
                let attempt = attempt.clone();
                let closure = service_fn(move |()| {
                    context::withdraw_offer();
                    lock(&attempt)(name)
                });
                (name, closure)
            });
            let (service, protocol) = (self.service.clone(), ClosureProtocol(Arc::new(self)));
            // A failover is always ready.
            service.failover(protocol, transports).codec(codec).call(())
        };
        call.await
    }

    fn codec(&mut self, key: String) -> Result<OnceCodec, Error> {
        if self
            .service
            .current()
            .operation(&self.operation)
            .settings
            .idempotency
            .is_none()
        {
            return Err(Refusal::Setup(
                "`run_once` and `failover_once` need an [idempotency] section in the policy",
            )
            .into_error(CallId::NONE));
        }
        let input = self
            .once
            .input
            .as_ref()
            .map_or(&[][..], |input| input.as_bytes());
        let fingerprint = Fingerprint::of([self.operation.as_bytes(), input]);
        Ok(OnceCodec {
            key,
            scope: self.once.scope.take(),
            fingerprint,
        })
    }
}

#[derive(Clone)]
struct OnceCodec {
    key: String,
    scope: Option<String>,
    fingerprint: Fingerprint,
}

impl<T: Serialize + DeserializeOwned + Send> Codec<(), T> for OnceCodec {
    fn key<'a>(&'a self, (): &'a ()) -> Result<Option<Cow<'a, str>>, &'static str> {
        Ok(Some(self.key.as_str().into()))
    }

    fn scope(&self, (): &(), _: Option<&str>) -> Option<String> {
        self.scope.clone()
    }

    async fn fingerprint(&self, (): ()) -> Result<((), Fingerprint), BoxError> {
        Ok(((), self.fingerprint))
    }

    fn encode(&self, value: T, _: usize) -> impl Future<Output = (T, Ending)> + Send {
        let ending = Ending::json(&value);
        ready((value, ending))
    }

    fn decode(&self, stored: Vec<u8>) -> Result<T, BoxError> {
        crate::idempotency::from_json(&stored)
    }
}
