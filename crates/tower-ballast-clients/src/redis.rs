//! What the errors of the `redis` crate say about a call.

use redis::{ErrorKind, RedisError};
use tower_ballast::{Error, Failure};

/// The codes that keep their own names. A script can make up any other, and codes are metric labels.
#[rustfmt::skip]
const CODES: [&str; 17] = [
    "LOADING", "BUSY", "TRYAGAIN", "READONLY", "MASTERDOWN", "CLUSTERDOWN", "NOREPLICAS", "MISCONF",
    "OOM", "WRONGTYPE", "NOSCRIPT", "NOAUTH", "NOPERM", "EXECABORT", "CROSSSLOT", "MOVED", "ASK",
];

/// Classifies a [`RedisError`], for [`ServicePolicy::set_classifier`](tower_ballast::ServicePolicy::set_classifier).
///
/// The server's errors are named `REDIS_` and their code, such as `REDIS_LOADING`. The effect is
/// always unknown, since earlier commands of a closure or a pipeline may have run. So only a call
/// that is [safe](tower_ballast::Repeat::Safe) is retried.
pub fn classify(error: &Error) -> Option<Failure> {
    let error = error.downcast_ref::<RedisError>()?;
    let is_full = || {
        error
            .detail()
            .is_some_and(|it| it.starts_with("max number of clients"))
    };
    Some(match (error.code(), error.kind()) {
        (_, ErrorKind::AuthenticationFailed) => Failure::from_code("REDIS_NOAUTH"),
        (Some(code), _) if CODES.contains(&code) => Failure::from_code(format!("REDIS_{code}")),
        (Some(_), _) if is_full() => Failure::from_code("REDIS_MAXCLIENTS"),
        (Some(_), _) => Failure::from_code("REDIS_ERR"),
        // The stack knows I/O errors. Some of the crate's have none under them.
        (None, ErrorKind::Io) if std::error::Error::source(error).is_some() => return None,
        (None, ErrorKind::Io | ErrorKind::ClusterConnectionNotFound) => {
            Failure::from_code("ConnectionResetError")
        }
        (None, ErrorKind::UnexpectedReturnType | ErrorKind::Client) => {
            Failure::rejected("InvalidValue")
        }
        (None, _) => Failure::permanent("DriverError"),
    })
}
