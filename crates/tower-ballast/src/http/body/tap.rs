//! Shows a body's bytes to an observer as its reader gets them.

use std::pin::Pin;
use std::task::{self, ready};

use bytes::Bytes;
use http_body::SizeHint;

use super::{Body, BoxedBody, Polled, Rest};
use crate::outcome::Error;

impl Body {
    /// Calls `see` with each piece of data, and with `None` if the body then ends well. It is
    /// dropped when the body has ended or is dropped.
    pub(in crate::http) fn tap(
        &mut self,
        mut see: impl FnMut(Option<&[u8]>) + Send + Unpin + 'static,
    ) {
        if let Some(bytes) = self.in_memory() {
            see(Some(&bytes));
            return see(None);
        }
        // The time limits stay outside, where the layers look for them.
        let inner = Body::of(std::mem::take(&mut self.rest));
        let see = Some(see);
        self.rest = Rest::Boxed(BoxedBody::new(Tapped { inner, see }));
    }
}

struct Tapped<F> {
    inner: Body,
    see: Option<F>,
}

impl<F: FnMut(Option<&[u8]>) + Unpin> http_body::Body for Tapped<F> {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Polled {
        let frame = ready!(Pin::new(&mut self.inner).poll_frame(cx));
        if let (Some(Ok(frame)), Some(see)) = (&frame, &mut self.see)
            && let Some(data) = frame.data_ref()
        {
            see(Some(data));
        }
        // A reader that knows the length does not ask again after the last byte.
        let has_ended = frame.is_none() || self.inner.is_end_stream();
        if let Some(mut see) = self.see.take_if(|_| has_ended) {
            see(None);
        }
        frame.into()
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}
