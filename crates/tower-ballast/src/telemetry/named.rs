//! One name for all the layers of a stack that is built by hand.

use std::cell::RefCell;

use tower::Layer;

use super::Events;

thread_local! {
    /// Set while a [`Named`] applies its layers. tower gives a layer no other way to reach those inside it.
    static BEING_APPLIED: RefCell<Option<Events>> = const { RefCell::new(None) };
}

/// Gives every layer of ours in `layers` the name of a service, for its metrics, spans and logs.
///
/// Pass [`Events`] in place of the name to subscribe to them too. A layer that has `events` of its
/// own keeps those.
///
/// ```
/// use std::time::Duration;
/// use tower::{Layer, ServiceBuilder, service_fn};
/// use tower_ballast::{FnProtocol, RetryLayer, TimeoutLayer, named};
///
/// let layers = ServiceBuilder::new()
///     .layer(RetryLayer::new(FnProtocol::<u32, u32>::new()))
///     .layer(TimeoutLayer::new(Duration::from_secs(5)));
/// let stock = named("stock", layers).layer(service_fn(|n: u32| async move { std::io::Result::Ok(n) }));
/// ```
pub fn named<L>(service: impl Into<Events>, layers: L) -> Named<L> {
    Named {
        events: service.into(),
        layers,
    }
}

/// Layers that share a service's name. Made by [`named`].
#[derive(Clone, Debug)]
pub struct Named<L> {
    events: Events,
    layers: L,
}

impl<L: Layer<S>, S> Layer<S> for Named<L> {
    type Service = L::Service;

    fn layer(&self, inner: S) -> L::Service {
        struct Restore(Option<Events>);
        impl Drop for Restore {
            fn drop(&mut self) {
                BEING_APPLIED.set(self.0.take());
            }
        }
        let _restore = Restore(BEING_APPLIED.replace(Some(self.events.clone())));
        self.layers.layer(inner)
    }
}

impl From<&str> for Events {
    fn from(service: &str) -> Self {
        Self::new(service)
    }
}

impl Events {
    /// A layer's own events, or else those of the [`Named`] that is applying it.
    pub(crate) fn or_named(&self) -> Self {
        let shared = self
            .is_unset()
            .then(|| BEING_APPLIED.with_borrow(Clone::clone));
        shared.flatten().unwrap_or_else(|| self.clone())
    }
}
