//! The one cell between layers that are built by hand.
//!
//! Facts travel on the result where they can, but a `u16` response or a dropped future carries
//! none. So a layer makes an [`Offer`] while it calls its inner service, and lends an [`Account`]
//! while it polls or drops the future. Both end with that scope, and the account only adds caution:
//! that nothing was applied is believed from the result alone.

use std::any::TypeId;
use std::cell::Cell;
use std::hint::cold_path;
use std::pin::Pin;
use std::task::{self, Poll, ready};
use std::time::Duration;

use tokio::time::Instant;
use tower::Service;

use crate::outcome::{Account, BoxError, CallId, Error};

struct Cells {
    offer: Cell<Offer>,
    /// The call whose layer is polling or dropping its inner future.
    lender: Cell<CallId>,
    /// What the layers inside have reported to it meanwhile. Mostly that is nothing.
    heard: Cell<Option<Account>>,
    taker: Cell<Taker>,
}

/// Who may take the offer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Taker {
    /// There is none.
    Nobody,
    /// This type of service. Behind any other there is foreign code.
    Only(TypeId),
    /// Any layer of ours, because the user has vouched for that code.
    Any,
}

impl Taker {
    #[inline(always)]
    fn is<S>(self) -> bool {
        self == Self::Any || self == Self::Only(typeid::of::<S>())
    }
}

thread_local! {
    static LINK: Cells = const {
        Cells {
            offer: Cell::new(Offer::first(CallId::NONE)),
            lender: Cell::new(CallId::NONE),
            heard: Cell::new(None),
            taker: Cell::new(Taker::Nobody),
        }
    };
}

/// See [`crate::local`] for why this is not `with`.
#[inline(always)]
fn cells<R>(f: impl FnOnce(&Cells) -> R) -> Option<R> {
    LINK.try_with(f).ok()
}

/// What a layer tells the next one, during the synchronous `inner.call`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offer {
    pub(crate) call: CallId,
    /// From 1.
    pub(crate) attempt: u32,
    /// A refused connection means "starting" for this attempt, so no breaker counts it.
    pub(crate) may_be_starting: bool,
    /// A waiting breaker has chosen this attempt as its probe.
    pub(crate) is_probe: bool,
    /// It is a retry of a call that can no longer be prompt.
    pub(crate) is_late: bool,
    /// The deadline is a caller's, shorter than the limit of the timeout above.
    pub(crate) has_callers_deadline: bool,
    /// The own limit of the timeout that will end this attempt.
    pub(crate) limit: Option<Duration>,
    /// Keyed work outlives its caller's deadline, but must not begin after it. This is that
    /// deadline, for as long as nothing has been applied.
    pub(crate) begin_by: Option<Instant>,
    now: Option<Instant>,
}

impl Offer {
    #[inline]
    const fn first(call: CallId) -> Self {
        Self {
            call,
            attempt: 1,
            may_be_starting: false,
            is_probe: false,
            is_late: false,
            has_callers_deadline: false,
            limit: None,
            begin_by: None,
            now: None,
        }
    }

    /// A call of its own, whatever is on offer.
    #[inline]
    pub(crate) fn new() -> Self {
        Self::first(CallId::next())
    }

    /// The time, read once for all the layers that one `inner.call` passes through.
    #[inline]
    pub(crate) fn now(&mut self) -> Instant {
        *self.now.get_or_insert_with(Instant::now)
    }

    /// The same call at a later moment. A layer that has waited makes this offer.
    #[inline]
    pub(crate) fn resumed(self) -> Self {
        Self { now: None, ..self }
    }

    /// Calls `inner`, which joins this call if it is one of our layers.
    #[inline(always)]
    pub(crate) fn call<S: Service<Req>, Req>(self, inner: &mut S, request: Req) -> S::Future {
        struct Withdraw;
        impl Drop for Withdraw {
            #[inline(always)]
            fn drop(&mut self) {
                withdraw_offer();
            }
        }
        cells(|cells| {
            cells.offer.set(self);
            cells.taker.set(Taker::Only(typeid::of::<S>()));
        });
        let _withdraw = Withdraw;
        inner.call(request)
    }
}

/// Lets an offer that was made to the service `S` reach `next`, or with `None` any of our layers.
#[inline]
pub(crate) fn pass_offer_on<S>(next: Option<TypeId>) {
    cells(|cells| {
        if cells.taker.get().is::<S>() {
            cells.taker.set(next.map_or(Taker::Any, Taker::Only));
        }
    });
}

/// Makes any layer that is reached from here start a call of its own.
#[inline(always)]
pub(crate) fn withdraw_offer() {
    cells(|cells| cells.taker.set(Taker::Nobody));
}

/// Whether the layer that is now lending its account belongs to `call`.
#[cfg(feature = "http-core")]
pub(crate) fn is_lending(call: CallId) -> bool {
    call != CallId::NONE && cells(|cells| cells.lender.get()) == Some(call)
}

/// The `poll_ready` of each of our services. Middleware forwards it before a call, so a service that
/// is readied during an offer is somebody's client.
#[inline]
pub(crate) fn poll_ready<S: Service<Req, Error: Into<BoxError> + 'static>, Req>(
    inner: &mut S,
    cx: &mut task::Context<'_>,
) -> Poll<Result<(), Error>> {
    withdraw_offer();
    inner.poll_ready(cx).map_err(Error::from_readiness)
}

/// One layer's place in a call: whom it reports to, and what the layers inside have reported.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Link {
    pub(crate) call: CallId,
    /// The same call, unless foreign code lies between this layer and the one above.
    reports_to: CallId,
    pub(crate) below: Account,
}

impl Link {
    #[inline]
    pub(crate) fn new(call: CallId) -> Self {
        Self {
            call,
            reports_to: call,
            below: Account::EMPTY,
        }
    }

    /// Joins the call that is on offer to the service `S`, or else starts a new one.
    #[inline(always)]
    pub(crate) fn join<S>() -> (Self, Offer) {
        let taker = cells(|cells| cells.taker.replace(Taker::Nobody)).unwrap_or(Taker::Nobody);
        let offered = cells(|cells| cells.offer.get()).filter(|_| taker != Taker::Nobody);
        let Some(offer) = offered else {
            let call = CallId::next();
            return (Self::new(call), Offer::first(call));
        };
        let mut link = Self::new(offer.call);
        if taker.is::<S>() {
            return (link, offer);
        }
        cold_path();
        link.call = CallId::next();
        // These say nothing about what was applied, so they hold behind any middleware.
        let nested = Offer {
            attempt: offer.attempt,
            may_be_starting: offer.may_be_starting,
            has_callers_deadline: offer.has_callers_deadline,
            limit: offer.limit,
            ..Offer::first(link.call)
        };
        (link, nested)
    }

    /// Lets the layers inside add to [`below`](Self::below) while `f` polls or drops their future.
    #[inline(always)]
    pub(crate) fn lend<R>(&mut self, f: impl FnOnce() -> R) -> R {
        struct TakeBack<'a> {
            below: &'a mut Account,
            outer: CallId,
            /// What the outer call had heard already.
            earlier: Option<Account>,
        }
        impl Drop for TakeBack<'_> {
            #[inline(always)]
            fn drop(&mut self) {
                cells(|cells| {
                    cells.lender.set(self.outer);
                    if self.earlier.is_some() || cells.heard.get().is_some() {
                        cold_path();
                        let heard = cells.heard.replace(self.earlier);
                        *self.below = self.below.merged(heard.unwrap_or_default());
                    }
                });
            }
        }
        let mut take_back = TakeBack {
            below: &mut self.below,
            outer: CallId::NONE,
            earlier: None,
        };
        cells(|cells| {
            take_back.outer = cells.lender.replace(self.call);
            if cells.heard.get().is_some() {
                cold_path();
                take_back.earlier = cells.heard.take();
            }
        });
        f()
    }

    /// Polls the inner future, and takes over its error.
    #[inline(always)]
    pub(crate) fn poll<Res, E: Into<BoxError> + 'static>(
        &mut self,
        inner: Pin<&mut impl Future<Output = Result<Res, E>>>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<Res, Error>> {
        Poll::Ready(match ready!(self.lend(|| inner.poll(cx))) {
            Ok(response) => {
                self.below.may_be_applied |= self.below.ended_in_error;
                Ok(response)
            }
            Err(error) => Err(self.adopt(error)),
        })
    }

    #[cold]
    fn adopt<E: Into<BoxError> + 'static>(&mut self, error: E) -> Error {
        let mut error = match Error::of_call(error, self.call) {
            Ok(own) => {
                // The future may have run in another task, where no account was lent.
                self.below.may_be_applied |= own.effect() != own.failure().effect();
                if own.stop().is_some() {
                    self.below.attempts = self.below.attempts.max(own.attempts());
                }
                own
            }
            Err(wrapped) => {
                // Whatever changed an inner layer's ending may have done work of its own.
                self.below.may_be_applied |= self.below.ended_in_error;
                wrapped
            }
        };
        self.add_caution(&mut error);
        error
    }

    fn add_caution(&self, error: &mut Error) {
        error.report_mut().effect = error.effect().and(self.below.effect());
    }

    /// Ends a layer that counts no attempts: it passes on what it has heard.
    #[inline(always)]
    pub(crate) fn finish<Res>(&self, mut result: Result<Res, Error>) -> Result<Res, Error> {
        if let Err(error) = &mut result {
            self.add_caution(error);
        }
        if result.is_err() || !self.below.is_empty() || self.is_nested() {
            self.report(Account {
                ended_in_error: result.is_err(),
                ..self.below
            });
        }
        result
    }

    #[inline]
    fn is_nested(&self) -> bool {
        self.reports_to != self.call
    }

    /// Adds to the account that the layer above has lent, and says whether it has lent one.
    #[cold]
    pub(crate) fn report(&self, mut account: Account) -> bool {
        if self.is_nested() {
            // These attempts are not those of the call around this one, and the code between the
            // two may have done anything.
            account.attempts = 0;
            account.repeat = None;
            account.is_paced = false;
            account.may_be_applied = true;
        }
        let is_lent = cells(|cells| {
            let is_lent = cells.lender.get() == self.reports_to;
            if is_lent {
                let heard = cells.heard.get().unwrap_or_default();
                cells.heard.set(Some(heard.merged(account)));
            }
            is_lent
        });
        is_lent == Some(true)
    }
}
