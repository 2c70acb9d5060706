use std::time::Duration;

use tower::Layer;

use super::service::{Timeout, TimeoutSettings};
use crate::bounds::IsClone;
use crate::protocol::Opaque;
use crate::telemetry::Events;

/// Bounds a call in time. See the [module](crate::timeout).
#[derive(Clone, Debug)]
pub struct TimeoutLayer<P = Opaque> {
    protocol: P,
    settings: TimeoutSettings,
}

impl TimeoutLayer {
    /// Fails a call that has no response after `limit`.
    pub fn new(limit: Duration) -> Self {
        let settings = TimeoutSettings {
            limit,
            idle: None,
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
    /// exceeds `idle`. The limit also stands still while the request's body is moving, up to the
    /// deadline of any layer above. No deadline is written into the request. Needs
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
        let Self {
            protocol,
            mut settings,
        } = self.clone();
        settings.events = settings.events.or_named();
        Timeout {
            inner,
            protocol,
            settings,
        }
    }
}
