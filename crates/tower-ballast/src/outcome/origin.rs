use std::sync::Arc;
use std::time::Duration;

use crate::telemetry::Events;

/// Whose call it was, where it went and how long it took. It is empty until the call has ended.
#[derive(Clone, Debug, Default)]
pub(crate) struct Origin(pub(super) Option<Arc<Facts>>);

#[derive(Debug)]
pub(super) struct Facts {
    pub(super) service: Option<Arc<str>>,
    pub(super) endpoint: Option<Arc<str>>,
    pub(super) elapsed: Duration,
    pub(super) waited: Duration,
}

impl Origin {
    pub(crate) fn new(
        events: &Events,
        endpoint: Option<Arc<str>>,
        elapsed: Duration,
        waited: Duration,
    ) -> Self {
        Self(Some(Arc::new(Facts {
            service: events.shared_name().filter(|name| !name.is_empty()),
            endpoint: endpoint.filter(|name| !name.is_empty()),
            elapsed,
            waited,
        })))
    }

    pub(crate) fn is_known(&self) -> bool {
        self.0.is_some()
    }
}

/// Reports of different calls may be equal.
impl PartialEq for Origin {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Origin {}
