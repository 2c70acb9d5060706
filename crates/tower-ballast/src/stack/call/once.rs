//! The closure form with a key.

use std::borrow::Cow;
use std::future::ready;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::lent::Lender;
use super::{Call, Lent, Target};
use crate::engine::in_callers_context;
use crate::idempotency::{Codec, Ending, Fingerprint, Refusal};
use crate::outcome::{BoxError, CallId, Error};

/// What a key is bound to.
#[derive(Clone, Default)]
pub(super) struct Binding {
    scope: Option<String>,
    input: Option<Fingerprint>,
}

/// A [`Call`] that claims an idempotency key before it runs. Made by [`Call::once`].
#[derive(Debug)]
#[must_use = "a call does nothing until it is run"]
pub struct Once<T> {
    call: Call<T>,
    key: String,
}

impl<T: Serialize + DeserializeOwned + Send + 'static> Once<T> {
    /// Like [`Call::run_to`]. The work runs in a task of its own, which dropping this future does not stop.
    pub async fn run_to<F, E>(
        mut self,
        attempt: impl FnMut(Target) -> F + Send + 'static,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, E>> + Send + 'static,
        E: Into<BoxError> + 'static,
    {
        let codec = self.call.codec(self.key)?;
        let work = self
            .call
            .start(attempt)?
            .keyed(Some(&codec), None, Target::default());
        in_callers_context(work).await
    }

    /// Like [`Call::run_with`]. The work borrows, so it cannot outlive this future. If that is dropped
    /// or runs out of time in the middle of the work, the key's outcome is unknown once its lease has ended.
    pub async fn run_with<'a, C: ?Sized, F, E>(
        mut self,
        client: &'a mut C,
        attempt: impl FnMut(Lent<'a, C>) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, E>>,
        E: Into<BoxError> + 'static,
    {
        let codec = self.call.codec(self.key)?;
        let lender = Lender::new(&mut self.call, client, attempt);
        let call = self.call.start(|target| lender.attempt(target))?;
        Box::pin(call.keyed_in_place(&codec, Target::default())).await
    }
}

impl<T> Call<T> {
    /// Says whose key [`run_once`](Self::run_once) claims. Needed unless the policy's scope is `none`.
    pub fn scope(mut self, scope: impl Into<String>) -> Self {
        self.binding.scope = Some(scope.into());
        self
    }

    /// Binds the key of [`run_once`](Self::run_once) to the work's input, so that the same key with
    /// other input is refused. A key is always bound to the operation.
    pub fn input(mut self, input: impl AsRef<[u8]>) -> Self {
        self.binding.input = Some(Fingerprint::of([input]));
        self
    }

    /// Claims `key` before the closure runs. If its work has been done, by this process or any other,
    /// the stored value is given instead. One claim covers all attempts, endpoints and transports.
    ///
    /// The value is stored as JSON. The policy needs an `[idempotency]` section.
    pub fn once(self, key: impl Into<String>) -> Once<T> {
        Once {
            call: self,
            key: key.into(),
        }
    }

    /// [`once`](Self::once) and [`run`](Self::run). The work runs in a task of its own, which dropping
    /// this future does not stop.
    pub async fn run_once<F, E>(
        self,
        key: impl Into<String>,
        mut attempt: impl FnMut() -> F + Send + 'static,
    ) -> Result<T, Error>
    where
        T: Serialize + DeserializeOwned + Send + 'static,
        F: Future<Output = Result<T, E>> + Send + 'static,
        E: Into<BoxError> + 'static,
    {
        self.once(key).run_to(move |_| attempt()).await
    }

    /// [`once`](Self::once) and [`failover`](Self::failover).
    pub async fn failover_once<F, E>(
        self,
        key: impl Into<String>,
        transports: &[&'static str],
        mut attempt: impl FnMut(&'static str) -> F + Send + 'static,
    ) -> Result<T, Error>
    where
        T: Serialize + DeserializeOwned + Send + 'static,
        F: Future<Output = Result<T, E>> + Send + 'static,
        E: Into<BoxError> + 'static,
    {
        let names = transports.to_vec();
        let attempt = move |target: Target| attempt(names[target.transport_index()]);
        self.transports(transports).once(key).run_to(attempt).await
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
                "a call with a key needs an [idempotency] section in the policy",
            )
            .into_error(CallId::NONE));
        }
        let input = self
            .binding
            .input
            .as_ref()
            .map_or(&[][..], |input| input.as_bytes());
        let fingerprint = Fingerprint::of([self.operation.as_bytes(), input]);
        Ok(OnceCodec {
            key,
            scope: self.binding.scope.take(),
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

impl<T: Serialize + DeserializeOwned + Send> Codec<Target, T> for OnceCodec {
    fn key<'a>(&'a self, _: &'a Target) -> Result<Option<Cow<'a, str>>, &'static str> {
        Ok(Some(self.key.as_str().into()))
    }

    fn scope(&self, _: &Target, _: Option<&str>) -> Option<String> {
        self.scope.clone()
    }

    async fn fingerprint(&self, target: Target) -> Result<(Target, Fingerprint), BoxError> {
        Ok((target, self.fingerprint))
    }

    fn encode(&self, value: T, _: usize) -> impl Future<Output = (T, Ending)> + Send {
        let ending = Ending::json(&value);
        ready((value, ending))
    }

    fn decode(&self, stored: Vec<u8>) -> Result<T, BoxError> {
        crate::idempotency::from_json(&stored)
    }
}
