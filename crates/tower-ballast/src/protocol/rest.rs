//! When a fallback that is set up wrongly is left alone.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use crate::support::lock;

const REST: Duration = Duration::from_secs(30);
/// Past this many kinds of call, the whole group rests.
const MAX_KINDS: usize = 64;

/// For which accounts' calls a group rests, and until when. `None` is all calls.
///
/// The endpoints of a group share it. It is no part of what the group is, so any two are equal.
#[derive(Clone, Default)]
pub(crate) struct Rests(Arc<Mutex<Vec<Rest>>>);

type Rest = (Option<u64>, Instant);

fn covers(rests: &[Rest], account: Option<u64>, now: Instant) -> bool {
    let mut rests = rests.iter();
    rests.any(|(calls, until)| now < *until && (calls.is_none() || *calls == account))
}

impl Rests {
    /// Says for how long, unless these calls were resting already.
    pub(crate) fn begin(&self, account: Option<u64>, now: Instant) -> Option<Duration> {
        let mut rests = lock(&self.0);
        rests.retain(|(_, until)| now < *until);
        if covers(&rests, account, now) {
            return None;
        }
        let calls = account.filter(|_| rests.len() < MAX_KINDS);
        rests.push((calls, now + REST));
        Some(REST)
    }

    pub(crate) fn cover(&self, account: Option<u64>, now: Instant) -> bool {
        covers(&lock(&self.0), account, now)
    }
}

impl PartialEq for Rests {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Rests {}
