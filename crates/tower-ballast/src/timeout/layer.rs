use std::time::Duration;

use tower::Layer;

use super::Timeout;
use crate::bounds::IsClone;
use crate::event::Events;
use crate::protocol::Opaque;
use crate::tuning::Tuning;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    /// `None` leaves only the caller's deadline.
    pub(crate) limit: Option<Duration>,
    pub(crate) idle: Option<Duration>,
    /// Obey a deadline that the request carries.
    pub(crate) reads_request: bool,
    /// Write the time left into the request.
    pub(crate) stamps_request: bool,
    /// Carry the limit on through the response's stream.
    pub(crate) limits_stream: bool,
    /// Arm no timer while a timeout further in has one. Sound only with none but our layers between.
    pub(crate) shares_timer: bool,
    pub(crate) events: Events,
}

/// Bounds a call in time. See the [module](crate::timeout).
#[derive(Clone, Debug)]
pub struct TimeoutLayer<P = Opaque> {
    protocol: P,
    settings: Settings,
}

impl TimeoutLayer {
    /// Fails a call that has no response after `limit`.
    pub fn new(limit: Duration) -> Self {
        let settings = Settings {
            limit: Some(limit),
            idle: None,
            reads_request: true,
            stamps_request: true,
            limits_stream: true,
            shares_timer: false,
            events: Events::default(),
        };
        Self {
            protocol: Opaque,
            settings,
        }
    }
}

impl<P> TimeoutLayer<P> {
    /// Lets the layer read a deadline from the request, write the time left into it, and keep the
    /// limit running through a streamed response.
    #[must_use]
    pub fn propagate<Q>(self, protocol: Q) -> TimeoutLayer<Q> {
        TimeoutLayer {
            protocol,
            settings: self.settings,
        }
    }

    /// Ends the limit at the head of the response, and lets the rest stream for as long as no gap
    /// exceeds `idle`. No deadline is then written into the request. Needs
    /// [`propagate`](Self::propagate).
    #[must_use]
    pub fn idle(mut self, idle: Duration) -> Self {
        self.settings.idle = Some(idle);
        self
    }

    /// Sends this layer's events to `events`.
    #[must_use]
    pub fn events(mut self, events: Events) -> Self {
        self.settings.events = events;
        self
    }
}

impl<S: IsClone, P: Clone> Layer<S> for TimeoutLayer<P> {
    type Service = Timeout<S, P>;

    fn layer(&self, inner: S) -> Self::Service {
        Timeout::new(
            inner,
            self.protocol.clone(),
            Tuning::fixed(self.settings.clone()),
        )
    }
}
