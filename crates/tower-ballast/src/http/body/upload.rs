//! Shows a time limit that a request's body is still moving.

use std::pin::Pin;
use std::task::{self, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Frame, SizeHint};

use super::kinds::Saved;
use super::{Body, Polled, ReplayBody};
use crate::outcome::Error;
use crate::protocol::UploadProgress;

/// A client takes a frame whole, so a longer one would hide how fast it is sent.
const MAX_PIECE: usize = 64 * 1024;

/// `None` for a body that goes in one piece, and for a type that cannot hold a stream.
pub(in crate::http) fn watch_upload<B: ReplayBody>(
    body: &mut B,
    idle: Duration,
) -> Option<UploadProgress> {
    let saved = body.save(0);
    if matches!(&saved.0, Saved::Bytes(bytes) if bytes.len() <= MAX_PIECE) {
        return None;
    }
    let progress = UploadProgress::default();
    let mut watched = Body::new(Watched {
        body: Body::restore(&saved)?,
        progress: progress.clone(),
        idle,
    });
    *body = B::restore(&watched.save(0))?;
    Some(progress)
}

struct Watched {
    body: Body,
    progress: UploadProgress,
    idle: Duration,
}

impl http_body::Body for Watched {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Polled {
        let this = self.get_mut();
        let mut frame = ready!(Pin::new(&mut this.body).poll_frame(cx));
        let data = frame.iter_mut().flatten().find_map(Frame::data_mut);
        let is_data = data.is_some();
        if let Some(data) = data.filter(|data| data.len() > MAX_PIECE) {
            this.body.unread(data.split_off(MAX_PIECE));
        }
        let is_last = !is_data || this.body.is_end_stream();
        this.progress.note(this.idle, is_last);
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
