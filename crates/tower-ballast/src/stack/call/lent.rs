//! The closure form with a client that is borrowed mutably.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::{Mutex, OwnedMutexGuard};

use super::{Call, Target};
use crate::outcome::{BoxError, Error};
use crate::support::lock;

/// The client of [`Call::run_with`], for one attempt. It dereferences to the client itself.
// Owned rather than borrowed: rustc cannot prove `Send` for a future that awaits an `AsyncFnMut`.
pub struct Lent<'a, C: ?Sized>(OwnedMutexGuard<&'a mut C>, Target);

impl<C: ?Sized> Lent<'_, C> {
    /// Where this attempt should go. It is not a method, so that it hides none of the client's.
    pub fn target(this: &Self) -> &Target {
        &this.1
    }
}

/// Lends a client to one attempt after another.
pub(super) struct Lender<'a, C: ?Sized, A> {
    client: Arc<Mutex<&'a mut C>>,
    attempt: std::sync::Mutex<A>,
    is_busy: Arc<AtomicBool>,
}

impl<'a, C: ?Sized, A: FnMut(Lent<'a, C>) -> F, F: Future> Lender<'a, C, A> {
    pub(super) fn new<T>(call: &mut Call<T>, client: &'a mut C, attempt: A) -> Self {
        Self {
            client: Arc::new(Mutex::new(client)),
            attempt: attempt.into(),
            is_busy: call.is_client_busy.insert(Arc::default()).clone(),
        }
    }

    pub(super) async fn attempt<T>(&self, target: Target) -> T
    where
        F: Future<Output = T>,
    {
        let client = Lent(self.client.clone().lock_owned().await, target);
        self.is_busy.store(true, Ordering::Relaxed);
        let future = lock(&self.attempt)(client);
        let result = future.await;
        self.is_busy.store(false, Ordering::Relaxed);
        result
    }
}

impl<T> Call<T> {
    /// Says that the client of [`run_with`](Self::run_with) is fit for use after an attempt was dropped
    /// midway, or that the closure reconnects it. A timeout can then be retried.
    pub fn cancel_safe(self) -> Self {
        Self {
            is_cancel_safe: true,
            ..self
        }
    }

    /// Like [`run`](Self::run), but lends `client` to each attempt in turn. Use it for a connection
    /// or a transaction whose methods take `&mut self`.
    ///
    /// ```
    /// # struct Connection;
    /// # impl Connection { async fn count(&mut self, _: &str) -> std::io::Result<u32> { Ok(3) } }
    /// # async fn count(stock: tower_ballast::ServicePolicy, mut connection: Connection) {
    /// let count = stock.call().run_with(&mut connection, |mut connection| async move {
    ///     connection.count("rope").await
    /// });
    /// assert_eq!(count.await.unwrap(), 3);
    /// # }
    /// ```
    ///
    /// An attempt that runs out of time ends the call, because the next could read its reply. See
    /// [`cancel_safe`](Self::cancel_safe).
    pub async fn run_with<'a, C: ?Sized, F, E>(
        mut self,
        client: &'a mut C,
        attempt: impl FnMut(Lent<'a, C>) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, E>>,
        E: Into<BoxError> + 'static,
    {
        let lender = Lender::new(&mut self, client, attempt);
        self.run_to(|target| lender.attempt(target)).await
    }
}

impl<C: ?Sized> Deref for Lent<'_, C> {
    type Target = C;

    fn deref(&self) -> &C {
        &self.0
    }
}

impl<C: ?Sized> DerefMut for Lent<'_, C> {
    fn deref_mut(&mut self) -> &mut C {
        &mut self.0
    }
}

impl<C: ?Sized> std::fmt::Debug for Lent<'_, C> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Lent").finish_non_exhaustive()
    }
}
