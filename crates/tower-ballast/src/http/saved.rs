//! A request, kept for another attempt.

use std::fmt;
use std::thread::LocalKey;

use http::{Extensions, Method, Request, Uri, Version};

use super::body::{ReplayBody, SavedBody};
use super::labels::Matched;
use super::packed::PackedHeaders;
use super::recycled::{Recycle, Recycled, Spares};

/// A request that [`Http`](super::Http) has kept for another attempt.
pub struct SavedRequest(Recycled<Kept>);

#[derive(Default)]
struct Kept {
    headers: PackedHeaders,
    rest: Option<Rest>,
}

struct Rest {
    method: Method,
    uri: Uri,
    version: Version,
    extensions: SavedExtensions,
    body: SavedBody,
}

enum SavedExtensions {
    /// All that most requests have, if they have any. It is kept without allocating.
    Match(Matched),
    All(Extensions),
}

impl Recycle for Kept {
    #[inline]
    fn spares() -> &'static LocalKey<Spares<Self>> {
        thread_local!(static SPARES: Spares<Kept> = const { Spares::new(Vec::new()) });
        &SPARES
    }

    fn clear(&mut self) {
        self.headers.clear();
        self.rest = None;
    }
}

impl SavedRequest {
    /// A streamed body starts recording up to `limit` bytes.
    pub(super) fn of<B: ReplayBody>(request: &mut Request<B>, limit: usize) -> Self {
        let body = request.body_mut().save(limit);
        if let Some(upload) = body.upload() {
            request.extensions_mut().insert(upload);
        }
        let mut saved = Recycled::<Kept>::default();
        let kept = saved.fill();
        kept.headers.pack(request.headers());
        kept.rest = Some(Rest {
            method: request.method().clone(),
            uri: request.uri().clone(),
            version: request.version(),
            extensions: match Matched::alone_in(request.extensions()) {
                Some(matched) => SavedExtensions::Match(matched.clone()),
                None => SavedExtensions::All(request.extensions().clone()),
            },
            body,
        });
        Self(saved)
    }

    pub(super) fn restore<B: ReplayBody>(&self) -> Option<Request<B>> {
        let (headers, rest) = (self.0.get()?.headers.unpack()?, self.rest()?);
        let mut request = Request::new(B::restore(&rest.body)?);
        *request.method_mut() = rest.method.clone();
        *request.uri_mut() = rest.uri.clone();
        *request.version_mut() = rest.version;
        *request.headers_mut() = headers;
        match &rest.extensions {
            SavedExtensions::Match(matched) => matched.clone().put_in(request.extensions_mut()),
            SavedExtensions::All(all) => *request.extensions_mut() = all.clone(),
        }
        Some(request)
    }

    pub(super) fn has_recorded_stream(&self) -> bool {
        self.rest().is_some_and(|rest| rest.body.upload().is_some())
    }

    pub(super) fn is_get_without_body(&self) -> bool {
        self.rest()
            .is_some_and(|rest| rest.method == Method::GET && rest.body.is_empty())
    }

    fn rest(&self) -> Option<&Rest> {
        self.0.get()?.rest.as_ref()
    }
}

impl fmt::Debug for SavedRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("SavedRequest");
        if let Some(rest) = self.rest() {
            fields.field("method", &rest.method);
        }
        fields.finish_non_exhaustive()
    }
}
