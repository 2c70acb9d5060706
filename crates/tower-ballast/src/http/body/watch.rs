//! What a body that is still streaming has to see to: its time limits, and those who wait for its end.

use std::task::{self, Poll, ready};

use super::Polled;
use super::timer::StreamTimer;
use crate::outcome::{Error, Failure};
use crate::protocol::StreamEnd;

/// Says whether a stream's trailers, or its error, are a failure.
pub(in crate::http) type Classify = fn(Result<&http::HeaderMap, &Error>) -> Option<Failure>;

#[derive(Default)]
pub(super) struct StreamWatch {
    pub(super) timer: StreamTimer,
    /// Who waits to hear how the stream ends: one attempt, or each of several layers.
    end: Option<(StreamEnd, Classify)>,
}

impl StreamWatch {
    pub(super) fn on_end(&mut self, end: StreamEnd, classify: Classify) {
        self.timer.start_weighing();
        let earlier = self.end.take().map(|(earlier, _)| earlier);
        self.end = Some((earlier.into_iter().fold(end, StreamEnd::and), classify));
    }

    /// Passes on what the stream gave, unless its time has run out. `is_at_end` says that it has no more.
    pub(super) fn observe(
        &mut self,
        polled: Polled,
        is_at_end: bool,
        cx: &mut task::Context<'_>,
    ) -> Polled {
        let frame = match polled {
            Poll::Pending => Some(Err(ready!(self.timer.poll_waiting(cx)))),
            Poll::Ready(Some(Ok(frame))) if frame.is_data() && !is_at_end => {
                Some(self.timer.note_data().map(|()| frame))
            }
            Poll::Ready(last) => last,
        };
        let last = match &frame {
            Some(Ok(frame)) => frame.trailers_ref().map(Ok),
            Some(Err(error)) => Some(Err(error)),
            None => None,
        };
        // A reader that knows the length does not ask again after the last byte.
        if (last.is_some() || frame.is_none() || is_at_end)
            && let Some((end, classify)) = self.end.take()
            && let Some(failure) = last
                .filter(|_| !self.timer.reader_was_slow)
                .and_then(classify)
        {
            end.fail(&failure);
        }
        Poll::Ready(frame)
    }
}
