//! A claim's lease, by its owner's own clock.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::{Owner, Refusal};
use crate::context::Offer;
use crate::outcome::Error;
use crate::support::lock;

/// The lease on the key whose work is running. Once it has lapsed, somebody may have resolved the
/// key and run the work elsewhere, so nothing more may be sent. The layers see to that for their own
/// attempts; other code can ask [`holds`](Self::holds) just before it acts.
#[derive(Clone, Debug)]
pub struct Lease(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    length: Duration,
    renewed: Mutex<Moment>,
    /// The lease of the keyed work that made this call.
    outer: Option<Lease>,
}

/// Both clocks, since the monotonic one stands still while a machine is suspended.
#[derive(Clone, Copy, Debug)]
pub(super) struct Moment(Instant, SystemTime);

impl Moment {
    pub(super) fn now() -> Self {
        Self(Instant::now(), SystemTime::now())
    }

    fn elapsed(self) -> Duration {
        self.0.elapsed().max(self.1.elapsed().unwrap_or_default())
    }
}

impl Lease {
    /// A lease is counted from when the store was `asked`, so it ends here before it ends there.
    pub(super) fn new(length: Duration, asked: Moment, outer: Option<Self>) -> Self {
        Self(Arc::new(Shared {
            length,
            renewed: Mutex::new(asked),
            outer,
        }))
    }

    /// `Some` wherever [`Claim::current`](super::Claim::current) is.
    pub fn current() -> Option<Self> {
        Owner::current().map(|owner| owner.lease.clone())
    }

    /// Whether the key has been this work's own all along, and certainly still is.
    pub fn holds(&self) -> bool {
        lock(&self.0.renewed).elapsed() < self.0.length
            && self.0.outer.as_ref().is_none_or(Self::holds)
    }

    /// A lease that has lapsed stays so, even if the store renews it. Somebody may have seen the key as
    /// unknown meanwhile, found that nothing was applied, and be about to say so.
    pub(super) fn renew(&self, asked: Moment) {
        let mut renewed = lock(&self.0.renewed);
        if renewed.elapsed() < self.0.length {
            *renewed = asked;
        }
    }
}

/// The check after any wait and before any attempt: it refuses one whose `deadline` has passed, and
/// keyed work whose caller has gone before it began, or whose lease has lapsed.
#[inline(always)]
pub(crate) fn check_may_begin(offer: &mut Offer, deadline: Option<Instant>) -> Result<(), Error> {
    let (begin_by, mut has_come) = (offer.begin_by, |at| at <= offer.now());
    if deadline.is_some_and(&mut has_come) || begin_by.is_some_and(has_come) {
        return Err(Error::expired(offer.call));
    }
    match Owner::current() {
        Some(owner) if !owner.lease.holds() => Err(owner.plan.refuse(Refusal::Lapsed, offer.call)),
        _ => Ok(()),
    }
}
