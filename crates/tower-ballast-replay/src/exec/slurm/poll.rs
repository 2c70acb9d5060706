//! One run of `squeue` answers every attempt that is waiting.

use std::{collections::HashMap, io, sync::Arc, time::Duration};

use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until},
};

use super::{SHORTEST_PAUSE, listing::Listing, queue, script::Scope};
use crate::Attempt;

/// The least time between two polls grows to this, however many short jobs there are.
const STEADY_GAP: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(super) struct Polls(Mutex<HashMap<Scope, Poll>>);

#[derive(Debug)]
struct Poll {
    first: Instant,
    started: Instant,
    answer: Result<Arc<Listing>, String>,
}

impl Polls {
    /// A listing that was asked for after `since`, and so has every job submitted by then.
    pub(super) async fn after(
        &self,
        since: Instant,
        scope: &Scope,
        attempt: &Attempt,
    ) -> io::Result<Arc<Listing>> {
        let mut polls = self.0.lock().await;
        let last = polls.get(scope);
        if last.is_none_or(|last| last.started <= since) {
            let first = last.map_or_else(Instant::now, |last| last.first);
            if let Some(last) = last {
                let gap = (first.elapsed() / 100).clamp(SHORTEST_PAUSE, STEADY_GAP);
                sleep_until(last.started + gap).await;
            }
            let started = Instant::now();
            let answer = queue::list(scope, attempt).await;
            let answer = answer.map(Arc::new).map_err(|error| error.to_string());
            polls.insert(
                scope.clone(),
                Poll {
                    first,
                    started,
                    answer,
                },
            );
        }
        polls[scope].answer.clone().map_err(io::Error::other)
    }
}
