//! A request, kept for another attempt.

use std::fmt;

use http::{Method, Request};

use super::body::{ReplayBody, SavedBody};

/// A request that [`Http`](super::Http) has kept for another attempt.
// Boxed, because every call's future holds one.
pub struct SavedRequest(Box<Request<SavedBody>>);

impl SavedRequest {
    /// A streamed body starts recording up to `limit` bytes.
    pub(super) fn of<B: ReplayBody>(request: &mut Request<B>, limit: usize) -> Self {
        let body = request.body_mut().save(limit);
        if let Some(upload) = body.upload() {
            request.extensions_mut().insert(upload);
        }
        Self(Box::new(with_body(request, body)))
    }

    pub(super) fn restore<B: ReplayBody>(&self) -> Option<Request<B>> {
        Some(with_body(&self.0, B::restore(self.0.body())?))
    }

    /// A copy that leaves the attempt in flight its body. A stream has one once it has all been sent.
    pub(super) fn duplicate<B: ReplayBody>(&self) -> Option<Request<B>> {
        let body = self.0.body().duplicate()?;
        Some(with_body(&self.0, B::restore(&body)?))
    }

    pub(super) fn is_get_without_body(&self) -> bool {
        self.0.method() == Method::GET && self.0.body().is_empty()
    }
}

/// A copy of `request`, but for its body.
fn with_body<A, B>(request: &Request<A>, body: B) -> Request<B> {
    let mut copy = Request::new(body);
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.version_mut() = request.version();
    *copy.headers_mut() = request.headers().clone();
    *copy.extensions_mut() = request.extensions().clone();
    copy
}

impl fmt::Debug for SavedRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SavedRequest")
            .field("method", self.0.method())
            .finish_non_exhaustive()
    }
}
