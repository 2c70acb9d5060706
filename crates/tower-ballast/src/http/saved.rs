//! A request, kept for another attempt.

use std::fmt;

use http::{Extensions, HeaderName, HeaderValue, Method, Request, Uri, Version};
use smallvec::SmallVec;

use super::body::{ReplayBody, SavedBody};

/// A request that [`Http`](super::Http) has kept for another attempt.
// Boxed, because every call's future holds one.
pub struct SavedRequest(Box<Parts>);

struct Parts {
    method: Method,
    uri: Uri,
    version: Version,
    /// A list, since a map takes two more allocations and most copies are never used.
    headers: SmallVec<[(HeaderName, HeaderValue); 6]>,
    extensions: Extensions,
    body: SavedBody,
}

impl SavedRequest {
    /// A streamed body starts recording up to `limit` bytes.
    pub(super) fn of<B: ReplayBody>(request: &mut Request<B>, limit: usize) -> Self {
        let body = request.body_mut().save(limit);
        if let Some(upload) = body.upload() {
            request.extensions_mut().insert(upload);
        }
        let mut parts = Box::write(
            Box::new_uninit(),
            Parts {
                method: request.method().clone(),
                uri: request.uri().clone(),
                version: request.version(),
                headers: SmallVec::new(),
                extensions: request.extensions().clone(),
                body,
            },
        );
        let headers = request.headers().iter();
        (parts.headers).extend(headers.map(|(name, value)| (name.clone(), value.clone())));
        Self(parts)
    }

    pub(super) fn restore<B: ReplayBody>(&self) -> Option<Request<B>> {
        Some(self.with_body(B::restore(&self.0.body)?))
    }

    /// A copy that leaves the attempt in flight its body. A stream has one once it has all been sent.
    pub(super) fn duplicate<B: ReplayBody>(&self) -> Option<Request<B>> {
        let body = self.0.body.duplicate()?;
        Some(self.with_body(B::restore(&body)?))
    }

    pub(super) fn is_get_without_body(&self) -> bool {
        self.0.method == Method::GET && self.0.body.is_empty()
    }

    fn with_body<B>(&self, body: B) -> Request<B> {
        let (parts, mut copy) = (&*self.0, Request::new(body));
        *copy.method_mut() = parts.method.clone();
        *copy.uri_mut() = parts.uri.clone();
        *copy.version_mut() = parts.version;
        *copy.extensions_mut() = parts.extensions.clone();
        // One at a time: reserving room for many values of one name could pass a map's limit.
        for (name, value) in &parts.headers {
            copy.headers_mut().append(name, value.clone());
        }
        copy
    }
}

impl fmt::Debug for SavedRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SavedRequest")
            .field("method", &self.0.method)
            .finish_non_exhaustive()
    }
}
