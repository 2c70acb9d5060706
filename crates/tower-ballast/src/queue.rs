//! A bounded queue of waiting calls, for breakers and limits alike.
//!
//! Only the call at the front asks whether it may go, and only it sets a timer for that. Whoever
//! frees something wakes the front.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use tokio::time::Instant;

use crate::context::Priority;
use crate::support::lock;

/// A priority, and a preference among its calls. The highest goes first.
type Rank = (Priority, bool);
/// With a number in the order of arrival.
type Key = (Reverse<Rank>, u64);

#[derive(Debug, Default)]
pub(crate) struct Queue(Mutex<Waiting>);

#[derive(Debug, Default)]
struct Waiting {
    calls: BTreeMap<Key, Waker>,
    arrivals: u64,
    newest_first: bool,
}

/// A call's request for its turn.
#[derive(Clone, Copy)]
pub(crate) struct QueueRequest<'a> {
    pub(crate) rank: Rank,
    pub(crate) max_waiting: usize,
    pub(crate) waker: &'a Waker,
}

pub(crate) enum Turn<T> {
    Go(T),
    /// Until a wake-up, or else until this time.
    Wait(Option<Instant>),
    /// There was no room, or another call has taken the place.
    Full,
}

/// A call's place, which it leaves on drop.
pub(crate) struct Place {
    queue: Arc<Queue>,
    key: Key,
}

impl Queue {
    pub(crate) fn newest_first() -> Self {
        Self(Mutex::new(Waiting {
            newest_first: true,
            ..Waiting::default()
        }))
    }

    /// Asks `try_go` if the call is first. It answers with what the call may take, or with the time
    /// at which to ask again.
    pub(crate) fn poll_turn<T>(
        self: &Arc<Self>,
        place: &mut Option<Place>,
        queue_request: QueueRequest<'_>,
        try_go: impl FnOnce() -> Result<T, Option<Instant>>,
    ) -> Turn<T> {
        place.take_if(|place| !Arc::ptr_eq(&place.queue, self));
        let mut waiting = lock(&self.0);
        let key = match place {
            Some(place) if waiting.calls.contains_key(&place.key) => {
                waiting.change_rank(&mut place.key, queue_request.rank);
                place.key
            }
            Some(_) => return Turn::Full,
            None => (Reverse(queue_request.rank), waiting.arrivals),
        };
        let is_first = waiting
            .front()
            .is_none_or(|(front, _)| match waiting.newest_first {
                true => (key.0, front.1) <= (front.0, key.1),
                false => key <= *front,
            });
        let until = match is_first.then(try_go) {
            Some(Ok(taken)) => {
                drop(waiting);
                *place = None;
                return Turn::Go(taken);
            }
            Some(Err(until)) => until,
            None => None,
        };
        if place.is_none() {
            if waiting.calls.len() >= queue_request.max_waiting && !waiting.make_room_for(key) {
                return Turn::Full;
            }
            waiting.arrivals += 1;
            *place = Some(Place {
                queue: self.clone(),
                key,
            });
        }
        waiting.calls.insert(key, queue_request.waker.clone());
        Turn::Wait(until)
    }

    /// Lets the first call ask again, and says whether there is one.
    pub(crate) fn wake_front(&self, newest_first: bool) -> bool {
        let mut waiting = lock(&self.0);
        waiting.newest_first = newest_first;
        waiting.wake_front()
    }

    /// Lets every call look again at how it stands.
    pub(crate) fn wake_all(&self) {
        lock(&self.0).calls.values().for_each(Waker::wake_by_ref);
    }

    pub(crate) fn len(&self) -> usize {
        lock(&self.0).calls.len()
    }
}

impl Waiting {
    fn front(&self) -> Option<(&Key, &Waker)> {
        let oldest = self.calls.first_key_value()?;
        match self.newest_first {
            true => self.calls.range(..=(oldest.0.0, u64::MAX)).next_back(),
            false => Some(oldest),
        }
    }

    fn wake_front(&self) -> bool {
        self.front()
            .inspect(|(_, waker)| waker.wake_by_ref())
            .is_some()
    }

    fn change_rank(&mut self, key: &mut Key, rank: Rank) {
        if key.0 != Reverse(rank)
            && let Some(waker) = self.calls.remove(key)
        {
            key.0 = Reverse(rank);
            self.calls.insert(*key, waker);
            self.wake_front();
        }
    }

    /// Turns out the call that would go last, if it has a lower priority than `key`, or is an older
    /// equal where the newest goes first.
    fn make_room_for(&mut self, key: Key) -> bool {
        let Some((&(mut last), _)) = self.calls.last_key_value() else {
            return false;
        };
        if self.newest_first {
            last = self
                .calls
                .range((last.0, 0)..)
                .next()
                .map_or(last, |(oldest, _)| *oldest);
        }
        let priority = |(Reverse((priority, _)), _): Key| priority;
        let gives_way = priority(last) < priority(key) || (self.newest_first && last.0 == key.0);
        gives_way && self.calls.remove(&last).map(Waker::wake).is_some()
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut waiting = lock(&self.queue.0);
        // Even one that was not first may have been woken as such.
        if waiting.calls.remove(&self.key).is_some() {
            waiting.wake_front();
        }
    }
}
