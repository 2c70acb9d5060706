//! The body type of the HTTP layers.

mod digest;
mod file;
mod kinds;
mod memory;
mod replay;
mod timer;

use std::any::Any;
use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{self, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Incoming;

pub(super) use digest::digest;
pub use kinds::{ReplayBody, RequestBody, SavedBody};
pub use memory::{ShortOfMemory, limit_replay_memory, replay_memory_in_use};
pub(super) use replay::Upload;
use timer::StreamTimer;

use crate::outcome::{BoxError, CallId, Error, Failure};
use crate::protocol::{StreamEnd, StreamLimit};
use crate::support::lock;

type Polled = Poll<Option<Result<Frame<Bytes>, Error>>>;

/// A request or response body. Every response from the HTTP layers has one.
///
/// It fails, and never just ends, when its stream is cut or runs out of time. As a request body, one
/// made from bytes or a [`file`](Self::file) can be sent again whatever its size.
#[derive(Default)]
pub struct Body {
    /// Bytes in hand, which come before the rest.
    ready: Bytes,
    rest: Rest,
    timer: StreamTimer,
    /// Who waits to hear how the stream ends: one attempt, or each of several layers.
    end: Option<(StreamEnd, Classify)>,
}

/// Says whether a stream's trailers, or its error, are a failure.
type Classify = fn(Result<&http::HeaderMap, &Error>) -> Option<Failure>;

#[derive(Default)]
enum Rest {
    #[default]
    End,
    Incoming(Incoming),
    // The lock only makes the body `Sync`, which some clients demand.
    Boxed(Mutex<UnsyncBoxBody<Bytes, BoxError>>),
    Unopened(Reopen),
    /// Trailers or an error that were met while reading ahead.
    Last(Box<Result<Frame<Bytes>, Error>>),
    /// The error has been given, and the body must still not look complete.
    Failed,
}

/// A stream that can be started afresh.
#[derive(Clone)]
struct Reopen {
    length: Option<u64>,
    open: Arc<dyn Fn() -> Body + Send + Sync>,
}

impl Body {
    /// A body with nothing in it.
    pub fn empty() -> Self {
        Self::default()
    }

    /// Wraps any other body.
    pub fn new<B>(body: B) -> Self
    where
        B: http_body::Body + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let mut slot = Some(body);
        let any: &mut dyn Any = &mut slot;
        if let Some(ours) = any.downcast_mut::<Option<Body>>().and_then(Option::take) {
            return ours;
        }
        if let Some(incoming) = any
            .downcast_mut::<Option<Incoming>>()
            .and_then(Option::take)
        {
            return incoming.into();
        }
        if let Some(text) = any.downcast_mut::<Option<String>>().and_then(Option::take) {
            return text.into();
        }
        let Some(body) = slot.filter(|body| !body.is_end_stream()) else {
            return Self::empty();
        };
        Self::of(Rest::Boxed(Mutex::new(UnsyncBoxBody::new(AsBytes(body)))))
    }

    /// A request body that `open` starts afresh for each attempt, so that none of it is kept in
    /// memory. Every stream that it opens must give the same bytes.
    pub fn reopenable(
        length: Option<u64>,
        open: impl Fn() -> Body + Send + Sync + 'static,
    ) -> Self {
        Self::of(Rest::Unopened(Reopen {
            length,
            open: Arc::new(open),
        }))
    }

    /// Reads the whole body, and fails if it is longer than `limit` bytes.
    pub async fn bytes(self, limit: usize) -> Result<Bytes, BoxError> {
        Ok(http_body_util::Limited::new(self, limit)
            .collect()
            .await?
            .to_bytes())
    }

    fn of(rest: Rest) -> Self {
        Self {
            rest,
            ..Self::default()
        }
    }

    pub(super) fn limit(&mut self, limit: StreamLimit) {
        self.timer.add(limit);
    }

    pub(super) fn deadline(&self) -> Option<tokio::time::Instant> {
        self.timer.deadline
    }

    /// Whether the backend has more to send.
    pub(super) fn is_streaming(&self) -> bool {
        !matches!(self.rest, Rest::End)
    }

    pub(super) fn on_end(&mut self, end: StreamEnd, classify: Classify) {
        self.timer.start_weighing();
        let earlier = self.end.take().map(|(earlier, _)| earlier);
        self.end = Some((earlier.into_iter().fold(end, StreamEnd::and), classify));
    }

    /// Moves data into `read` until the body ends or more than `limit` bytes are there.
    pub(super) fn poll_read_ahead(
        &mut self,
        cx: &mut task::Context<'_>,
        read: &mut BytesMut,
        limit: usize,
    ) -> Poll<()> {
        while read.len() <= limit {
            let last = match ready!(Pin::new(&mut *self).poll_frame(cx)) {
                None => break,
                Some(Ok(frame)) => match frame.into_data() {
                    Ok(data) => {
                        read.extend_from_slice(&data);
                        continue;
                    }
                    Err(trailers) => Ok(trailers),
                },
                Some(Err(error)) => Err(error),
            };
            self.rest = Rest::Last(Box::new(last));
            break;
        }
        Poll::Ready(())
    }

    /// Puts back what [`poll_read_ahead`](Self::poll_read_ahead) took.
    pub(super) fn unread(&mut self, read: Bytes) {
        self.ready = read;
    }

    /// Whether reading ahead met an error.
    pub(super) fn has_error(&self) -> bool {
        matches!(&self.rest, Rest::Last(last) if last.is_err())
    }

    /// The error that reading ahead met, if it met one.
    pub(super) fn take_error(&mut self) -> Option<Error> {
        match std::mem::replace(&mut self.rest, Rest::Failed) {
            Rest::Last(last) if last.is_err() => last.err(),
            other => {
                self.rest = other;
                None
            }
        }
    }

    fn poll_rest(&mut self, cx: &mut task::Context<'_>) -> Polled {
        let failed = |error: BoxError| match error.downcast::<Error>() {
            Ok(ours) => *ours,
            Err(other) => Error::wrap(other, CallId::NONE),
        };
        match &mut self.rest {
            Rest::End | Rest::Failed => Poll::Ready(None),
            Rest::Incoming(body) => Pin::new(body).poll_frame(cx).map_err(|e| failed(e.into())),
            Rest::Boxed(body) => {
                let body = body.get_mut().unwrap_or_else(PoisonError::into_inner);
                Pin::new(body).poll_frame(cx).map_err(failed)
            }
            Rest::Unopened(reopen) => {
                let opened = (reopen.open)().map_err(BoxError::from);
                self.rest = Rest::Boxed(Mutex::new(UnsyncBoxBody::new(opened)));
                self.poll_rest(cx)
            }
            Rest::Last(_) => match std::mem::take(&mut self.rest) {
                Rest::Last(last) => Poll::Ready(Some(*last)),
                _ => unreachable!("matched above"),
            },
        }
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Polled {
        let this = self.get_mut();
        if !this.ready.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut this.ready)))));
        }
        let frame = match this.poll_rest(cx) {
            Poll::Pending => Some(Err(ready!(this.timer.poll_waiting(cx)))),
            Poll::Ready(Some(Ok(frame))) if frame.is_data() && !this.is_end_stream() => {
                Some(this.timer.note_data().map(|()| frame))
            }
            Poll::Ready(last) => last,
        };
        let last = match &frame {
            Some(Ok(frame)) => frame.trailers_ref().map(Ok),
            Some(Err(error)) => Some(Err(error)),
            None => None,
        };
        // A reader that knows the length does not ask again after the last byte.
        if this.end.is_some()
            && (last.is_some() || frame.is_none() || this.is_end_stream())
            && let Some((end, classify)) = this.end.take()
            && let Some(failure) = last
                .filter(|_| !this.timer.reader_was_slow)
                .and_then(classify)
        {
            end.fail(&failure);
        }
        match &frame {
            // Dropping the stream is what cancels the exchange.
            Some(Err(_)) => this.rest = Rest::Failed,
            None if !matches!(this.rest, Rest::Failed) => this.rest = Rest::End,
            _ => return Poll::Ready(frame),
        }
        this.timer = StreamTimer::default();
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.ready.is_empty()
            && match &self.rest {
                Rest::End => true,
                Rest::Incoming(body) => body.is_end_stream(),
                Rest::Boxed(body) => lock(body).is_end_stream(),
                Rest::Unopened(_) | Rest::Last(_) | Rest::Failed => false,
            }
    }

    fn size_hint(&self) -> SizeHint {
        let rest = match &self.rest {
            Rest::End => SizeHint::with_exact(0),
            Rest::Incoming(body) => body.size_hint(),
            Rest::Boxed(body) => lock(body).size_hint(),
            Rest::Unopened(reopen) => reopen.length.map(SizeHint::with_exact).unwrap_or_default(),
            // With an exact length, a server would stop reading before the trailers or the error.
            Rest::Last(_) | Rest::Failed => SizeHint::new(),
        };
        longer_by(self.ready.len(), &rest)
    }
}

fn longer_by(bytes: usize, hint: &SizeHint) -> SizeHint {
    let mut sum = SizeHint::new();
    sum.set_lower(hint.lower().saturating_add(bytes as u64));
    if let Some(upper) = hint.upper() {
        sum.set_upper(upper.saturating_add(bytes as u64));
    }
    sum
}

/// Any body, giving `Bytes`. Unlike `map_frame`, it keeps the size hint and so `Content-Length`.
#[pin_project::pin_project]
struct AsBytes<B>(#[pin] B);

impl<B: http_body::Body<Error: Into<BoxError>>> http_body::Body for AsBytes<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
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

impl From<Incoming> for Body {
    fn from(incoming: Incoming) -> Self {
        Self::of(if incoming.is_end_stream() {
            Rest::End
        } else {
            Rest::Incoming(incoming)
        })
    }
}

macro_rules! from_bytes {
    ($($source:ty),*) => {$(
        impl From<$source> for Body {
            fn from(bytes: $source) -> Self {
                Self { ready: bytes.into(), ..Self::default() }
            }
        }
    )*};
}
from_bytes!(Bytes, Vec<u8>, String, &'static str, &'static [u8]);

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Body")
            .field("length", &self.size_hint().exact())
            .finish_non_exhaustive()
    }
}
