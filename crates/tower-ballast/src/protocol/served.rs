use std::time::Duration;

use super::Endpoint;

/// How a successful call was served. An HTTP response has one among its extensions if the policy
/// chose its endpoint, or if the call waited for a millisecond or more.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Served {
    pub(crate) endpoint: Option<Endpoint>,
    pub(crate) waited: Duration,
}

impl Served {
    /// The replica or fallback that answered. `None` is the request's own address.
    pub fn endpoint(&self) -> Option<&Endpoint> {
        self.endpoint.as_ref()
    }

    /// See [`Report::waited`](crate::Report::waited).
    pub fn waited(&self) -> Duration {
        self.waited
    }
}
