//! The deadline that a process is given by whoever started it, as a job's step is by its runner.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

/// `BALLAST_DEADLINE`, in seconds since 1970. It is read once, and anything but a number is ignored.
pub(super) fn deadline() -> Option<Instant> {
    static DEADLINE: LazyLock<Option<Instant>> = LazyLock::new(|| {
        let given = std::env::var("BALLAST_DEADLINE").ok()?;
        let given = Duration::try_from_secs_f64(given.trim().parse().ok()?).ok()?;
        let now = SystemTime::UNIX_EPOCH.elapsed().ok()?;
        Instant::now().checked_add(given.saturating_sub(now))
    });
    *DEADLINE
}
