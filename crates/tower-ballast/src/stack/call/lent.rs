//! The closure form with a client that is borrowed mutably.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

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
}

impl<'a, C: ?Sized, A: FnMut(Lent<'a, C>) -> F, F: Future> Lender<'a, C, A> {
    pub(super) fn new(client: &'a mut C, attempt: A) -> Self {
        Self {
            client: Arc::new(Mutex::new(client)),
            attempt: attempt.into(),
        }
    }

    pub(super) async fn attempt<T>(&self, target: Target) -> T
    where
        F: Future<Output = T>,
    {
        let client = Lent(self.client.clone().lock_owned().await, target);
        let future = lock(&self.attempt)(client);
        future.await
    }
}

impl<T> Call<T> {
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
    /// An attempt that runs out of time is dropped where it stands, and the next one gets the client
    /// as that left it. Reconnect in the closure if the client does not survive that.
    pub async fn run_with<'a, C: ?Sized, F, E>(
        mut self,
        client: &'a mut C,
        attempt: impl FnMut(Lent<'a, C>) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, E>>,
        E: Into<BoxError> + 'static,
    {
        self.lends_client = true;
        let lender = Lender::new(client, attempt);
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
