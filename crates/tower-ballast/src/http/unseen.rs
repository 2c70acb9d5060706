//! What a client does on its own, where the layers cannot see it.

use http::Request;

/// A request extension for a client that may do more than send the request it is given.
///
/// The reqwest adapters of `tower-ballast-clients` set it. A client such as hyper-util's needs none.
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

    pub(super) fn of<B>(request: &Request<B>) -> Self {
        request.extensions().get().copied().unwrap_or_default()
    }
}
