//! A response on its way to the caller.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::{HeaderMap, HeaderValue};
use hyper::body::{Body as _, Bytes, Frame, SizeHint};
use tokio::sync::OwnedSemaphorePermit;
use tower_ballast::http::Body;
use tower_ballast::{Effect, Error, ErrorKind};

use super::access_log::{Ending, Entry};
use super::caller::InFlight;
use super::headers::{EFFECT, GRPC_MESSAGE, GRPC_STATUS};
use super::watchdog;

/// A caller that is only a little behind at the deadline gets the body's own error.
const GRACE: Duration = Duration::from_secs(1);

/// What a request holds until its response or tunnel has ended.
pub(crate) struct Exchange {
    pub(crate) in_flight: InFlight,
    /// `None` past a limit.
    pub(crate) slot: Option<Arc<OwnedSemaphorePermit>>,
    pub(crate) entry: Option<Box<Entry>>,
    pub(crate) stall_timeout: Duration,
}

#[derive(Default)]
pub(crate) struct Delivery {
    body: Body,
    exchange: Option<Exchange>,
    /// The caller reads the call's result from the trailers, so an error can be told there.
    has_grpc_status: bool,
}

impl Delivery {
    pub(crate) fn new(body: Body, exchange: Exchange, has_grpc_status: bool) -> Self {
        let mut delivery = Delivery {
            body,
            exchange: Some(exchange),
            has_grpc_status,
        };
        delivery.wait_for_caller();
        delivery
    }

    fn entry(&mut self) -> Option<&mut Entry> {
        self.exchange.as_mut()?.entry.as_deref_mut()
    }

    fn wait_for_caller(&mut self) {
        if self.body.is_end_stream() {
            self.end(Ending::Complete);
        }
        let Some(exchange) = &self.exchange else {
            return;
        };
        let overdue = self.body.deadline().map(|deadline| deadline + GRACE);
        watchdog::set_alarm(exchange.stall_timeout, overdue);
    }

    fn end(&mut self, ending: Ending) {
        if let Some(entry) = self.entry() {
            entry.ended(ending);
        }
    }
}

impl hyper::body::Body for Delivery {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let Poll::Ready(mut frame) = Pin::new(&mut self.body).poll_frame(cx) else {
            // The body's own limits watch the upstream.
            watchdog::clear_alarm();
            return Poll::Pending;
        };
        if let Some(Err(error)) = &frame {
            tracing::debug!("a response was cut: {error:#}");
            self.end(Ending::Cut);
            if let Some(status) = self.has_grpc_status.then(|| grpc_status(error)).flatten() {
                frame = Some(Ok(Frame::trailers(status)));
            }
        }
        match (&frame, self.entry()) {
            (Some(Ok(frame)), Some(entry)) => entry.passed(frame),
            (None, Some(entry)) => entry.ended(Ending::Complete),
            _ => {}
        }
        self.wait_for_caller();
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        watchdog::clear_alarm();
    }
}

/// The trailers that say what cut a stream. The upstream's own reset is passed on as it is.
fn grpc_status(error: &Error) -> Option<HeaderMap> {
    let (status, message) = match error.downcast_ref::<h2::Error>() {
        Some(reset) if reset.is_reset() && reset.is_remote() => return None,
        _ if error.kind() == ErrorKind::Timeout => ("4", "The deadline passed"),
        _ => ("14", "The upstream broke off"),
    };
    let fields = [
        (GRPC_STATUS, status),
        (GRPC_MESSAGE, message),
        (EFFECT, Effect::Unknown.as_str()),
    ];
    Some(HeaderMap::from_iter(fields.map(|(name, value)| {
        (name, HeaderValue::from_static(value))
    })))
}
