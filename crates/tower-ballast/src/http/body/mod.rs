//! The body type of the HTTP layers.

mod ahead;
mod boxed;
mod digest;
mod file;
mod kinds;
mod mask;
mod memory;
mod replay;
mod tap;
mod timer;
mod upload;
mod watch;

use std::any::Any;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};

use bytes::{Bytes, BytesMut};
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::Instant;

use boxed::BoxedBody;
pub(super) use digest::digest;
pub use kinds::{ReplayBody, RequestBody, SavedBody};
pub(super) use mask::Mask;
pub use memory::{ShortOfMemory, limit_replay_memory, replay_memory_in_use};
pub(super) use replay::Upload;
pub(super) use upload::watch_upload;
use watch::{Classify, StreamWatch};

use crate::context::earliest;
use crate::outcome::{BoxError, CallId, Error};
use crate::protocol::{StreamEnd, StreamLimit};

type Polled = Poll<Option<Result<Frame<Bytes>, Error>>>;

/// A request or response body. Every response from the HTTP layers has one.
///
/// It fails, and never just ends, when its stream is cut or runs out of time. As a request body, one
/// made from bytes or a [`file`](Self::file) can be sent again whatever its size.
#[derive(Default)]
pub struct Body {
    rest: Rest,
    /// Boxed, because a response is moved many times.
    watch: Option<Box<StreamWatch>>,
    /// Of bytes that are all in hand, and so need no watch.
    deadline: Option<Instant>,
}

#[derive(Default)]
enum Rest {
    #[default]
    End,
    /// Never empty.
    Bytes(Bytes),
    /// Bytes that were read ahead, and the stream that follows them.
    Unread(Box<(Bytes, Rest)>),
    Incoming(Incoming),
    Boxed(BoxedBody),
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
        Self::of(Rest::Boxed(BoxedBody::new(body)))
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

    #[inline]
    fn of(rest: Rest) -> Self {
        Self {
            rest,
            ..Self::default()
        }
    }

    pub(super) fn limit(&mut self, limit: StreamLimit) {
        match (&self.rest, limit) {
            // The proxy gives a caller no longer than this to read even bytes that are in hand.
            (Rest::Bytes(_), StreamLimit::Deadline(at)) => {
                self.deadline = earliest(self.deadline, Some(at));
            }
            (Rest::End | Rest::Bytes(_), _) => {}
            _ => self.watch.get_or_insert_default().timer.add(limit),
        }
    }

    /// When a response must have ended. The body enforces that only while it is polled.
    pub fn deadline(&self) -> Option<Instant> {
        let watched = self.watch.as_ref().and_then(|watch| watch.timer.deadline);
        earliest(self.deadline, watched)
    }

    /// Whether the backend has more to send.
    #[inline]
    pub(super) fn is_streaming(&self) -> bool {
        !matches!(self.rest, Rest::End | Rest::Bytes(_))
    }

    pub(super) fn on_end(&mut self, end: StreamEnd, classify: Classify) {
        self.watch.get_or_insert_default().on_end(end, classify);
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
        self.rest = match std::mem::take(&mut self.rest) {
            rest if read.is_empty() => rest,
            Rest::End => Rest::Bytes(read),
            rest => Rest::Unread(Box::new((read, rest))),
        };
    }

    /// Whether reading ahead stopped short of the end, or of the trailers or error that come there.
    pub(super) fn has_more_data(&self) -> bool {
        !self.rest.is_at_end() && !matches!(self.rest, Rest::Last(_))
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

    fn poll_stream(&mut self, cx: &mut task::Context<'_>) -> Polled {
        let was_in_hand = matches!(self.rest, Rest::Unread(_));
        let polled = self.poll_rest(cx);
        let frame = ready!(match self.watch.as_mut().filter(|_| !was_in_hand) {
            Some(watch) => watch.observe(polled, self.rest.is_at_end(), cx),
            None => polled,
        });
        match &frame {
            // Dropping the stream is what cancels the exchange.
            Some(Err(_)) => self.rest = Rest::Failed,
            None if !matches!(self.rest, Rest::Failed) => self.rest = Rest::End,
            _ => return Poll::Ready(frame),
        }
        self.watch = None;
        Poll::Ready(frame)
    }

    fn poll_rest(&mut self, cx: &mut task::Context<'_>) -> Polled {
        let failed = |error: BoxError| match error.downcast::<Error>() {
            Ok(ours) => *ours,
            Err(other) => Error::wrap(other, CallId::NONE),
        };
        match &mut self.rest {
            Rest::End | Rest::Failed => Poll::Ready(None),
            Rest::Incoming(body) => Pin::new(body).poll_frame(cx).map_err(|e| failed(e.into())),
            Rest::Boxed(body) => body.poll_frame(cx).map_err(failed),
            Rest::Unopened(reopen) => {
                self.rest = Rest::Boxed(BoxedBody::new((reopen.open)()));
                self.poll_rest(cx)
            }
            Rest::Last(_) | Rest::Bytes(_) | Rest::Unread(_) => {
                match std::mem::take(&mut self.rest) {
                    Rest::Last(last) => Poll::Ready(Some(*last)),
                    Rest::Unread(both) => {
                        self.rest = both.1;
                        Poll::Ready(Some(Ok(Frame::data(both.0))))
                    }
                    _ => unreachable!("`poll_frame` gives out bytes that are in hand"),
                }
            }
        }
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Error;

    #[inline]
    fn poll_frame(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Polled {
        let this = self.get_mut();
        match &mut this.rest {
            Rest::Bytes(bytes) => {
                let bytes = std::mem::take(bytes);
                this.rest = Rest::End;
                Poll::Ready(Some(Ok(Frame::data(bytes))))
            }
            Rest::End if this.watch.is_none() => Poll::Ready(None),
            _ => this.poll_stream(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_at_end()
    }

    fn size_hint(&self) -> SizeHint {
        self.rest.size_hint()
    }
}

impl Rest {
    fn is_at_end(&self) -> bool {
        match self {
            Rest::End => true,
            Rest::Incoming(body) => body.is_end_stream(),
            Rest::Boxed(body) => body.is_end_stream(),
            Rest::Bytes(_) | Rest::Unread(_) | Rest::Unopened(_) | Rest::Last(_) | Rest::Failed => {
                false
            }
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Rest::End => SizeHint::with_exact(0),
            Rest::Bytes(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Rest::Unread(both) => longer_by(both.0.len(), &both.1.size_hint()),
            Rest::Incoming(body) => body.size_hint(),
            Rest::Boxed(body) => body.size_hint(),
            Rest::Unopened(reopen) => reopen.length.map(SizeHint::with_exact).unwrap_or_default(),
            // With an exact length, a server would stop reading before the trailers or the error.
            Rest::Last(_) | Rest::Failed => SizeHint::new(),
        }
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
            #[inline]
            fn from(bytes: $source) -> Self {
                let bytes: Bytes = bytes.into();
                Self::of(if bytes.is_empty() { Rest::End } else { Rest::Bytes(bytes) })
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
