//! Any other body, behind a box.

use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::{self, Poll, ready};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;

use crate::outcome::BoxError;
use crate::support::lock;

type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

pub(super) struct BoxedBody {
    /// The lock only makes the body `Sync`, which some clients demand.
    body: Mutex<UnsyncBoxBody<Bytes, BoxError>>,
    /// As of the last frame. It is asked many times for each, and so does without the lock.
    is_end_stream: bool,
}

impl BoxedBody {
    pub(super) fn new(body: impl Body<Error: Into<BoxError>> + Send + 'static) -> Self {
        Self {
            is_end_stream: body.is_end_stream(),
            body: Mutex::new(UnsyncBoxBody::new(AsBytes(body))),
        }
    }

    pub(super) fn poll_frame(&mut self, cx: &mut task::Context<'_>) -> Polled {
        let body = self.body.get_mut().unwrap_or_else(PoisonError::into_inner);
        let frame = ready!(Pin::new(&mut *body).poll_frame(cx));
        self.is_end_stream = body.is_end_stream();
        Poll::Ready(frame)
    }

    pub(super) fn is_end_stream(&self) -> bool {
        self.is_end_stream
    }

    pub(super) fn size_hint(&self) -> SizeHint {
        lock(&self.body).size_hint()
    }
}

/// Any body, giving `Bytes`. Unlike `map_frame`, it keeps the size hint and so `Content-Length`.
#[pin_project::pin_project]
struct AsBytes<B>(#[pin] B);

impl<B: Body<Error: Into<BoxError>>> Body for AsBytes<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Polled {
        let to_bytes = |mut data: B::Data| data.copy_to_bytes(data.remaining());
        self.project()
            .0
            .poll_frame(cx)
            .map_ok(|frame| frame.map_data(to_bytes))
            .map_err(Into::into)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}
