use std::time::Duration;

/// The limits and choices of one service or operation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) required: bool,
    pub(crate) ttl: Duration,
    pub(crate) lease: Duration,
    pub(crate) max_result: usize,
    pub(crate) rerun_unknown: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            required: false,
            ttl: Duration::from_secs(24 * 3600),
            lease: Duration::from_secs(30),
            max_result: 1 << 20,
            rerun_unknown: false,
        }
    }
}
