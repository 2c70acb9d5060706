/// The broad cause of a [`Failure`](crate::Failure). It decides whether a breaker counts the failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Category {
    /// The connection could not be made, or broke. Counted.
    Connection,
    /// Time ran out. Counted.
    Timeout,
    /// The backend reported a fault of its own. Counted.
    Server,
    /// Nothing recognised the error. Counted.
    Other,
    /// The backend asked for less load.
    Throttled,
    /// The backend is still starting, or loading a model.
    Warmup,
    /// The work collided with other work: a deadlock, or a key that is in flight.
    Contention,
    /// The request was at fault.
    Client,
    /// A layer in this process refused the call, so it was not sent.
    Refused,
}

impl Category {
    /// The name in lower case, as logs and metrics give it.
    pub fn as_str(self) -> &'static str {
        match self {
            Category::Connection => "connection",
            Category::Timeout => "timeout",
            Category::Server => "server",
            Category::Other => "other",
            Category::Throttled => "throttled",
            Category::Warmup => "warmup",
            Category::Contention => "contention",
            Category::Client => "client",
            Category::Refused => "refused",
        }
    }
}
