//! What the errors of the `tokio-postgres` crate say about a call.

use tower_ballast::{Effect, Error, Failure};

/// Classifies a [`tokio_postgres::Error`], for
/// [`ServicePolicy::set_classifier`](tower_ballast::ServicePolicy::set_classifier).
///
/// The server's errors are named `SQL_` and their SQLSTATE, such as `SQL_57P03`. The effect is always
/// unknown, since earlier statements of the closure may have been committed. So only a call that is
/// [safe](tower_ballast::Repeat::Safe) is retried.
pub fn classify(error: &Error) -> Option<Failure> {
    let driver = error.downcast_ref::<tokio_postgres::Error>()?;
    let failure = match driver.code() {
        Some(state) => Failure::from_code(format!("SQL_{}", state.code())),
        None if driver.is_closed() => Failure::from_code("ConnectionResetError"),
        // The stack knows I/O errors, and the crate tells its other kinds apart only in words.
        None => return None,
    };
    Some(failure.with_effect(Effect::Unknown))
}
