//! The request body types that the layers can send again.

use std::fmt;
use std::mem::take;

use bytes::Bytes;
use http_body_util::combinators::{BoxBody, UnsyncBoxBody};
use http_body_util::{BodyExt, Empty, Full};
use hyper::body::Incoming;

use super::replay::{ReplayBuffer, Upload};
use super::{Body, Reopen, Rest};
use crate::outcome::BoxError;

/// A request body that the HTTP stacks accept: any [`ReplayBody`], and hyper's `Incoming`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be the body of a request to the HTTP layers",
    note = "axum's needs the feature `axum-08` of tower-ballast, and tonic's `tonic-014`",
    note = "wrap any other: `request.map(tower_ballast::http::Body::new)`"
)]
pub trait RequestBody {
    /// The type that the inner service receives: the same, except that `Incoming` becomes [`Body`].
    type Sent: ReplayBody;

    /// Makes the body that the inner service receives.
    fn into_sent(self) -> Self::Sent;
}

impl<B: ReplayBody> RequestBody for B {
    type Sent = B;

    fn into_sent(self) -> B {
        self
    }
}

impl RequestBody for Incoming {
    type Sent = Body;

    fn into_sent(self) -> Body {
        self.into()
    }
}

/// A request body that can be sent again.
///
/// To implement it for a type of your own, convert to a [`Body`], call its methods, and convert back.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be the body of a request to the HTTP layers",
    note = "axum's needs the feature `axum-08` of tower-ballast, and tonic's `tonic-014`",
    note = "wrap any other: `request.map(tower_ballast::http::Body::new)`"
)]
pub trait ReplayBody: Sized {
    /// Keeps what it takes to send the body again. A stream starts recording up to `limit` bytes.
    fn save(&mut self, limit: usize) -> SavedBody;

    /// The body from its start, or `None` if too much of a stream has been read.
    fn restore(saved: &SavedBody) -> Option<Self>;
}

/// What a [`ReplayBody`] keeps.
pub struct SavedBody(pub(super) Saved);

pub(super) enum Saved {
    Bytes(Bytes),
    Reopen(Reopen),
    ReplayBuffer(ReplayBuffer),
}

impl SavedBody {
    /// Whether too much of a stream has been read for it to be restored.
    pub(in crate::http) fn is_lost(&self) -> bool {
        matches!(&self.0, Saved::ReplayBuffer(buffer) if buffer.is_lost())
    }

    /// Why it cannot be restored: `too_long`, unless this stream was not to blame.
    pub(in crate::http) fn why_lost(&self, too_long: impl Into<BoxError>) -> BoxError {
        match &self.0 {
            Saved::ReplayBuffer(buffer) => buffer.why_lost(too_long),
            Saved::Bytes(_) | Saved::Reopen(_) => too_long.into(),
        }
    }

    /// A copy that can be restored while an earlier attempt still has the body.
    pub(in crate::http) fn duplicate(&self) -> Option<Self> {
        Some(Self(match &self.0 {
            Saved::Bytes(bytes) => Saved::Bytes(bytes.clone()),
            Saved::Reopen(reopen) => Saved::Reopen(reopen.clone()),
            Saved::ReplayBuffer(buffer) => Saved::ReplayBuffer(buffer.duplicate()?),
        }))
    }

    pub(in crate::http) fn upload(&self) -> Option<Upload> {
        match &self.0 {
            Saved::ReplayBuffer(buffer) => Some(buffer.upload()),
            Saved::Bytes(_) | Saved::Reopen(_) => None,
        }
    }

    pub(in crate::http) fn is_empty(&self) -> bool {
        self.bytes().is_some_and(Bytes::is_empty)
    }

    /// As much of the body as has been sent, unless it was not kept.
    pub(in crate::http) fn read_so_far(&self) -> Option<Bytes> {
        match &self.0 {
            Saved::Bytes(bytes) => Some(bytes.clone()),
            Saved::ReplayBuffer(buffer) => buffer.recorded(),
            Saved::Reopen(_) => None,
        }
    }

    fn bytes(&self) -> Option<&Bytes> {
        match &self.0 {
            Saved::Bytes(bytes) => Some(bytes),
            Saved::Reopen(_) | Saved::ReplayBuffer(_) => None,
        }
    }
}

impl fmt::Debug for SavedBody {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SavedBody").finish_non_exhaustive()
    }
}

impl ReplayBody for Body {
    fn save(&mut self, limit: usize) -> SavedBody {
        SavedBody(match &self.rest {
            Rest::End => Saved::Bytes(Bytes::new()),
            Rest::Bytes(bytes) => Saved::Bytes(bytes.clone()),
            Rest::Unopened(reopen) => Saved::Reopen(reopen.clone()),
            _ => {
                let (buffer, reader) = ReplayBuffer::record(take(self), limit);
                *self = reader;
                Saved::ReplayBuffer(buffer)
            }
        })
    }

    fn restore(saved: &SavedBody) -> Option<Self> {
        match &saved.0 {
            Saved::Bytes(bytes) => Some(bytes.clone().into()),
            Saved::Reopen(reopen) => Some(Body::of(Rest::Unopened(reopen.clone()))),
            Saved::ReplayBuffer(buffer) => buffer.replay(),
        }
    }
}

impl ReplayBody for Empty<Bytes> {
    fn save(&mut self, _: usize) -> SavedBody {
        SavedBody(Saved::Bytes(Bytes::new()))
    }

    fn restore(_: &SavedBody) -> Option<Self> {
        Some(Empty::new())
    }
}

impl ReplayBody for Full<Bytes> {
    fn save(&mut self, _: usize) -> SavedBody {
        SavedBody(Saved::Bytes(self.clone().into_inner().unwrap_or_default()))
    }

    fn restore(saved: &SavedBody) -> Option<Self> {
        saved.bytes().cloned().map(Full::new)
    }
}

impl ReplayBody for String {
    fn save(&mut self, _: usize) -> SavedBody {
        SavedBody(Saved::Bytes(self.clone().into()))
    }

    fn restore(saved: &SavedBody) -> Option<Self> {
        String::from_utf8(saved.bytes()?.to_vec()).ok()
    }
}

/// For a type that boxes any body: ours goes inside it.
macro_rules! replay_boxed {
    ($kind:ty, $wrap:expr) => {
        impl ReplayBody for $kind {
            fn save(&mut self, limit: usize) -> SavedBody {
                let mut body = Body::new(take(self));
                let saved = body.save(limit);
                if !http_body::Body::is_end_stream(&body) {
                    *self = $wrap(body);
                }
                saved
            }

            fn restore(saved: &SavedBody) -> Option<Self> {
                Body::restore(saved).map($wrap)
            }
        }
    };
}

replay_boxed!(BoxBody<Bytes, BoxError>, |body: Body| body.map_err(BoxError::from).boxed());
replay_boxed!(UnsyncBoxBody<Bytes, BoxError>, |body: Body| {
    body.map_err(BoxError::from).boxed_unsync()
});
#[cfg(feature = "axum-08")]
replay_boxed!(axum::body::Body, axum::body::Body::new);
#[cfg(feature = "tonic-014")]
replay_boxed!(tonic::body::Body, tonic::body::Body::new);
