//! What a client does on its own, where the layers cannot see it.

use std::io;

use http::{Request, Response};

use super::problem::mark_effect_unknown;
use super::{Body, classify, transport};
use crate::outcome::{CallId, Effect, Error};

const HEADER_LAYERS: [&str; 3] = [
    "::AddAuthorization<",
    "::SetRequestHeader<",
    "::SetMultipleRequestHeader<",
];

/// A request extension for a client that may do more than send the request it is given.
///
/// The reqwest adapters of `tower-ballast-clients` set it, and so does the stack when one of tower-http's
/// layers for headers or redirects lies below it. A client such as hyper-util's needs none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unseen {
    /// It may add headers. The request then goes to no fallback that must not have the caller's
    /// credentials, and is given no generated idempotency key, which would replace the client's.
    pub headers: bool,
    /// It may follow redirects. A restricted dataset is then denied.
    pub redirects: bool,
}

impl Unseen {
    /// A client of which nothing is known.
    pub const ALL: Self = Self {
        headers: true,
        redirects: true,
    };

    /// What the layers that a client of type `S` is made of are known to do.
    // By name, because that holds for every version of tower-http and for any depth of wrapping.
    pub(super) fn of_client<S>() -> Self {
        let has = |layer| std::any::type_name::<S>().contains(layer);
        Self {
            headers: HEADER_LAYERS.into_iter().any(has),
            redirects: has("::FollowRedirect<"),
        }
    }

    pub(super) fn of<B>(request: &Request<B>) -> Self {
        request.extensions().get().copied().unwrap_or_default()
    }
}

/// A write may have been applied and then redirected, so a failure after it proves nothing.
#[cold]
pub(super) fn doubt_failure(result: &mut Result<Response<Body>, Error>, call: CallId) {
    match result {
        Ok(response) if classify::as_sent(response).is_some() => mark_effect_unknown(response),
        Ok(_) => {}
        Err(error) => {
            if transport::classify(error).is_some_and(|it| it.effect() == Effect::NotApplied) {
                // With the refusal as its cause, it would read as "nothing was sent".
                let message = format!("the request failed, perhaps after a redirect: {error:#}");
                let cause = io::Error::new(io::ErrorKind::NotConnected, message);
                *error = Error::wrap(cause.into(), call);
            }
        }
    }
}
