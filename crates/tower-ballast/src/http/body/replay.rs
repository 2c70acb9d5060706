//! Records a streamed request as it is sent, so that it can be sent again.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};
use std::task::{self, Poll, Waker, ready};

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use http_body::{Body as _, Frame, SizeHint};

use super::memory::{Share, ShortOfMemory};
use super::{Body, Rest, longer_by};
use crate::outcome::BoxError;
use crate::support::lock;

/// Smaller pieces are copied together, or each could keep a whole read buffer alive.
const SMALL_PIECE: usize = 8 * 1024;

pub(super) struct ReplayBuffer(Arc<Mutex<Shared>>);

/// A request extension that shows how a streamed body is getting on.
#[derive(Clone)]
pub(in crate::http) struct Upload(Weak<Mutex<Shared>>);

impl Upload {
    /// Whether the client is ready to send more, and the source has none to give.
    pub(in crate::http) fn is_starved(&self) -> bool {
        let shared = self.0.upgrade();
        shared.is_some_and(|shared| lock(&shared).waiting.is_some())
    }
}

struct Shared {
    source: Body,
    /// `None` once the stream has passed the limit or failed.
    recording: Option<Recording>,
    /// The recording ended because all buffers together were at their limit.
    ran_short: bool,
    has_ended: bool,
    /// The number of the only reader that may read.
    reader: u64,
    /// That reader, if it is waiting for the source.
    waiting: Option<Waker>,
}

#[derive(Clone, Default)]
struct Recording {
    pieces: Vec<Bytes>,
    small: BytesMut,
    trailers: Option<HeaderMap>,
    room: usize,
    share: Share,
    /// The length of a source that may turn out to be one piece, already in memory.
    whole: Option<u64>,
}

impl ReplayBuffer {
    /// Starts recording `source`, and gives the first reader.
    pub(super) fn record(source: Body, limit: usize) -> (Self, Body) {
        let size = source.size_hint();
        let recording = Recording {
            // A stream that is known to be too long can be sent again only while none has been read.
            room: if size.lower() > limit as u64 {
                0
            } else {
                limit
            },
            whole: size
                .exact()
                .filter(|_| !matches!(source.rest, Rest::Incoming(_))),
            ..Recording::default()
        };
        let shared = Shared {
            source,
            recording: Some(recording),
            ran_short: false,
            has_ended: false,
            reader: 0,
            waiting: None,
        };
        let buffer = Self(Arc::new(Mutex::new(shared)));
        let first = buffer.replay().expect("nothing has been read yet");
        (buffer, first)
    }

    pub(super) fn upload(&self) -> Upload {
        Upload(Arc::downgrade(&self.0))
    }

    /// A copy of what has been read, which disturbs no reader.
    pub(super) fn recorded(&self) -> Option<Bytes> {
        let mut shared = lock(&self.0);
        let recording = shared.recording.as_mut()?;
        recording.join_small();
        Some(recording.pieces.concat().into())
    }

    pub(super) fn is_lost(&self) -> bool {
        lock(&self.0).recording.is_none()
    }

    /// Why the recording is lost: `too_long`, unless this stream was not to blame.
    pub(super) fn why_lost(&self, too_long: impl Into<BoxError>) -> BoxError {
        if lock(&self.0).ran_short {
            ShortOfMemory.into()
        } else {
            too_long.into()
        }
    }

    /// A buffer of its own for a stream that has been recorded to its end, which disturbs no reader.
    pub(super) fn duplicate(&self) -> Option<Self> {
        let mut shared = lock(&self.0);
        let has_ended = shared.has_ended || shared.source.is_end_stream();
        let recording = shared.recording.as_mut().filter(|_| has_ended)?;
        recording.join_small();
        let copy = Self::record(Body::empty(), 0).0;
        lock(&copy.0).recording = Some(recording.clone());
        Some(copy)
    }

    /// A reader from the start, if all that was read has been kept. The previous reader then fails.
    pub(super) fn replay(&self) -> Option<Body> {
        let mut shared = lock(&self.0);
        let recording = shared.recording.as_mut()?;
        recording.join_small();
        let backlog = recording.pieces.iter().cloned().collect();
        let (trailers, share) = (recording.trailers.clone(), recording.share.clone());
        shared.reader += 1;
        let reader = Reader {
            shared: self.0.clone(),
            number: shared.reader,
            backlog,
            share,
            trailers,
        };
        let revoked = shared.waiting.take();
        drop(shared);
        if let Some(revoked) = revoked {
            revoked.wake();
        }
        Some(Body::new(reader))
    }
}

impl Drop for ReplayBuffer {
    /// No attempt can follow, and a stream may go on long after its response has begun.
    fn drop(&mut self) {
        lock(&self.0).recording = None;
    }
}

impl Recording {
    /// Keeps a frame, and says whether this stream had room for it.
    fn keep(&mut self, frame: &Frame<Bytes>) -> Result<bool, ShortOfMemory> {
        let Some(data) = frame.data_ref() else {
            self.trailers = frame.trailers_ref().cloned();
            return Ok(true);
        };
        if self.whole.take() != Some(data.len() as u64) {
            let Some(room) = self.room.checked_sub(data.len()) else {
                return Ok(false);
            };
            self.room = room;
        }
        self.share.grow(data.len())?;
        if data.len() < SMALL_PIECE {
            self.small.extend_from_slice(data);
        } else {
            self.join_small();
            self.pieces.push(data.clone());
        }
        Ok(true)
    }

    fn join_small(&mut self) {
        if !self.small.is_empty() {
            self.pieces.push(std::mem::take(&mut self.small).freeze());
        }
    }
}

/// One attempt's view of the stream: first what earlier attempts read, then the source.
struct Reader {
    shared: Arc<Mutex<Shared>>,
    number: u64,
    backlog: VecDeque<Bytes>,
    /// The backlog may outlast the recording, and is counted until it has been read.
    share: Share,
    trailers: Option<HeaderMap>,
}

impl http_body::Body for Reader {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.get_mut();
        let mut shared = lock(&this.shared);
        if shared.reader != this.number {
            return Poll::Ready(Some(Err("a later attempt has taken over this body".into())));
        }
        let recorded = this.backlog.pop_front().map(Frame::data);
        if this.backlog.is_empty() {
            this.share = Share::default();
        }
        if let Some(frame) = recorded.or_else(|| this.trailers.take().map(Frame::trailers)) {
            return Poll::Ready(Some(Ok(frame)));
        }

        let polled = Pin::new(&mut shared.source).poll_frame(cx);
        shared.waiting = polled.is_pending().then(|| cx.waker().clone());
        let frame = ready!(polled);
        shared.has_ended = frame.is_none();
        let kept = match (&mut shared.recording, &frame) {
            (Some(recording), Some(Ok(frame))) => recording.keep(frame),
            (_, Some(Err(_))) => Ok(false),
            _ => Ok(true),
        };
        if !matches!(kept, Ok(true)) {
            shared.recording = None;
            shared.ran_short |= kept.is_err();
        }
        Poll::Ready(frame.map(|frame| frame.map_err(Into::into)))
    }

    fn is_end_stream(&self) -> bool {
        let shared = lock(&self.shared);
        let caught_up = self.backlog.is_empty() && self.trailers.is_none();
        shared.reader == self.number && caught_up && shared.source.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let shared = lock(&self.shared);
        if shared.reader != self.number || self.trailers.is_some() {
            return SizeHint::new();
        }
        longer_by(
            self.backlog.iter().map(Bytes::len).sum(),
            &shared.source.size_hint(),
        )
    }
}
