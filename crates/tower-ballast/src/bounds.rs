//! Bounds that mean the same as plain ones, and give better compile errors. None is exported.
//! `tests/api/mistakes.rs`, in the repository, holds the errors.

use std::convert::Infallible;

use tower::Service;

use crate::outcome::Error;

/// `Clone`. Layers ask for it, so that the error comes where the stack is built.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not `Clone`, which the service inside these layers must be",
    label = "not `Clone`",
    note = "derive `Clone` for it, or put a `tower::buffer::Buffer` around it"
)]
pub trait IsClone: Clone {}

#[diagnostic::do_not_recommend]
impl<S: Clone> IsClone for S {}

/// Gives a service's associated types, but only once the request's type is known.
///
/// With bounds on those directly, rustc says of a wrong stack's `oneshot` or `ready` only that the
/// stack is not a `Service`. With these it names the bound at fault.
pub trait SentTo<S> {
    /// `S::Response`.
    type Response;
    /// `S::Error`.
    type Error;
    /// `S::Future`.
    type Future;
    /// `T` itself.
    type Then<T>;
}

impl<S: Service<Req>, Req> SentTo<S> for Req {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;
    type Then<T> = T;
}

pub(crate) type ResponseOf<S, Req> = <Req as SentTo<S>>::Response;
pub(crate) type FutureOf<S, Req> = <Req as SentTo<S>>::Future;
/// `P`, for a bound that names its `Saved`.
pub(crate) type ProtocolFor<P, S, Req> = <Req as SentTo<S>>::Then<P>;
pub(crate) type ErrorOf<S, Req> = <Req as SentTo<S>>::Error;

/// Implemented by nothing.
#[diagnostic::on_unimplemented(
    message = "this layer's service can fail, and a server's must answer with a response",
    label = "fails with `tower_ballast::Error`",
    note = "for a server, use `http_server()` in place of `http_client()` or a single layer"
)]
pub trait NeverFails {
    /// The proof.
    fn never(self) -> Infallible;
}

/// Never applies. axum asks for this conversion, and so gets the message of [`NeverFails`].
#[doc(hidden)]
impl From<Error> for Infallible
where
    for<'a> &'a Error: NeverFails,
{
    fn from(error: Error) -> Self {
        error.never()
    }
}
