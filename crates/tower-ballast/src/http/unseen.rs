//! What a client does on its own, where the layers cannot see it.

use std::any::type_name;
use std::io;

use http::{Request, Response};

use super::problem::mark_effect_unknown;
use super::{Body, classify, transport};
use crate::outcome::{CallId, Effect, Error};

const HEADER_LAYERS: [&str; 5] = [
    "::AddAuthorization<",
    "::SetRequestHeader<",
    "::SetMultipleRequestHeader<",
    "::MapRequest<",
    "::InterceptedService<",
];

/// These hide the type of the service in them, which may then be any of those layers.
const ERASERS: [&str; 5] = [
    "::BoxService<",
    "::BoxCloneService<",
    "::BoxCloneSyncService<",
    "::UnsyncBoxService<",
    "::Buffer<",
];

/// Whatever is in these sends requests as they are. hyper-util's client may have a boxed connector.
const PLAIN_CLIENTS: [&str; 2] = ["::plain::Plain<", "::legacy::client::Client<"];

/// A request extension for a client that may do more than send the request it is given.
///
/// The reqwest adapters of `tower-ballast-clients` set it. So does the stack, when its client is boxed
/// or has a layer for headers or redirects, and is not declared [`plain`](super::plain()).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unseen {
    /// It may add headers. The request then goes to no fallback that must not have the caller's
    /// credentials, and is given no generated idempotency key, which would replace the client's. If it
    /// has no credential of its own, it is served no stored response.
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

    /// What the layers that a client of type `S` is made of may do.
    // By name, because that holds for every version of tower-http and for any depth of wrapping.
    pub(super) fn of_client<S>() -> Self {
        Self::of_type(type_name::<S>())
    }

    /// The same for the client of layers built by hand, if `S` ends in one.
    pub(crate) fn below_adapter<S>() -> Self {
        let parts = type_name::<S>().split_once("::http::adapter::Adapter<");
        Self::of_type(parts.map_or("", |(_, client)| client))
    }

    fn of_type(name: &str) -> Self {
        let plain = PLAIN_CLIENTS
            .into_iter()
            .filter_map(|it| name.find(it))
            .min();
        let has = |layer| name[..plain.unwrap_or(name.len())].contains(layer);
        let is_erased = ERASERS.into_iter().any(has);
        Self {
            headers: is_erased || HEADER_LAYERS.into_iter().any(has),
            redirects: is_erased || has("::FollowRedirect<"),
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
