//! The rules that the waiting breaker and the learned limits share. None of them reads a clock.

mod catch_up;
mod suspects;
mod tokens;

use std::time::Duration;

pub(crate) use catch_up::CatchUp;
pub(crate) use suspects::Suspects;
pub(crate) use tokens::Tokens;

/// A call that has lost more time than this is *late*. It gives way to calls that can still be prompt.
pub(crate) const PROMPT: Duration = Duration::from_secs(2);

/// A learned limit that has not helped is not tried again for this long.
pub(crate) const REST: Duration = Duration::from_secs(30);

/// Whether a success came well before its timeout. One that did not may have been in a queue.
pub(crate) fn had_time_to_spare(took: Duration, timeout: Duration) -> bool {
    took < timeout * 3 / 4
}
