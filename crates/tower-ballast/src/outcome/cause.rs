//! Reading other people's errors.

use std::error::Error as StdError;
use std::io;
use std::sync::Arc;

use super::{BoxError, Failure};

/// A longer chain of causes is taken for a cycle.
const MAX_CAUSES: usize = 64;

/// `error` and everything under it, outermost first.
pub(crate) fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| {
        // The `source` of these wrappers skips the error that they wrap.
        let wrapped: Option<&(dyn StdError + 'static)> = None
            .or_else(|| Some(error.downcast_ref::<io::Error>()?.get_ref()? as _))
            .or_else(|| Some(&**error.downcast_ref::<Arc<dyn StdError + Send + Sync>>()? as _))
            .or_else(|| Some(&**error.downcast_ref::<Arc<io::Error>>()? as _))
            .or_else(|| Some(&**error.downcast_ref::<Box<io::Error>>()? as _))
            .or_else(|| Some(&**error.downcast_ref::<Arc<super::Error>>()? as _));
        wrapped.or_else(|| error.source())
    })
    .take(MAX_CAUSES)
}

/// Boxes an error so that its concrete type can still be found.
pub(crate) fn into_cause<E: Into<BoxError> + 'static>(error: E) -> BoxError {
    #[cfg(feature = "anyhow")]
    let error = {
        let mut slot = Some(error);
        let any: &mut dyn std::any::Any = &mut slot;
        if let Some(error) = any
            .downcast_mut::<Option<anyhow::Error>>()
            .and_then(Option::take)
        {
            return error.reallocate_into_boxed_dyn_error_without_backtrace();
        }
        slot.expect("the slot is emptied only on the path that returns")
    };
    error.into()
}

/// The classification of an error that no protocol recognises.
pub(super) fn io_failure(error: &(dyn StdError + 'static)) -> Failure {
    causes(error)
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .find_map(|error| io_code(error.kind()))
        .map_or_else(
            || Failure::permanent("UnclassifiedError"),
            Failure::from_code,
        )
}

fn io_code(kind: io::ErrorKind) -> Option<&'static str> {
    use io::ErrorKind::*;
    Some(match kind {
        ConnectionRefused => Failure::CONNECTION_REFUSED,
        ConnectionReset | ConnectionAborted | NotConnected | UnexpectedEof | HostUnreachable
        | NetworkUnreachable | NetworkDown | AddrNotAvailable => Failure::CONNECTION_RESET,
        BrokenPipe => "BrokenPipeError",
        TimedOut => Failure::TIMEOUT,
        _ => return None,
    })
}
