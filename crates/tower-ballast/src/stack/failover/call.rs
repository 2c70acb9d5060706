//! The course of one failover, and the account of its transports.

use std::future::poll_fn;
use std::pin::pin;

use tokio::time::{Instant, timeout_at};
use tower::Service;

use crate::breaker::BreakerPermit;
use crate::context::{self, Context, Link, Offer, earliest, has_expired, within_deadline};
use crate::engine::Safety;
use crate::event::{EventKind, Side};
use crate::outcome::{Account, Category, Error, ErrorKind, Failure, Repeat, Report, Stop};
use crate::policy::Spans;
use crate::protocol::{Names, Protocol, judge};
use crate::stack::ServicePolicy;
use crate::telemetry::{CallTelemetry, Events};

pub(in crate::stack) struct FailoverCall<P> {
    protocol: P,
    deadline: Option<Instant>,
    tried: Tried,
}

/// What the transports so far have shown.
struct Tried {
    link: Link,
    permit: Option<BreakerPermit>,
    within_call: Repeat,
    account: Account,
    /// Every transport so far had an open breaker, or failed in a way that counts.
    all_down: bool,
    /// How the transport before this one ended.
    earlier: Option<Error>,
}

impl<P> FailoverCall<P> {
    /// Passes the breakers that stand over the whole cascade.
    pub(in crate::stack) fn admit<Req, Res>(
        service: &ServicePolicy,
        protocol: P,
        request: &mut Req,
        link: Link,
    ) -> Result<Self, Error>
    where
        P: Protocol<Req, Res>,
    {
        let current = service.current();
        let names = protocol.names(request);
        let (plan, chains) = current.operation(names.operation).on(Side::Client);
        let (mut offer, callers) = (Offer::new(), context::deadline());
        let permit = BreakerPermit::acquire(chains.cascade.as_ref(), names, &mut offer, callers);
        let permit = permit
            .map_err(|refusal| end_refused(&plan.events, names, refusal.in_call(link.call)))?;
        // Done here, so that a key which makes the request safe is the same on every transport.
        let safety = Safety::settle(&protocol, request, plan);
        let limit = earliest(plan.total(), protocol.time_left(request));
        let own = limit.and_then(|limit| offer.now().checked_add(limit));
        let tried = Tried {
            link,
            // A hang is counted against its transport, and says nothing of the others.
            permit: permit.map(BreakerPermit::ignoring_drop),
            // Each transport chooses an endpoint afresh.
            within_call: match plan.is_routed() {
                true => safety.anywhere,
                false => safety.within_call,
            },
            account: Account {
                repeat: Some(safety.for_caller),
                ..Account::EMPTY
            },
            all_down: true,
            earlier: None,
        };
        Ok(Self {
            protocol,
            deadline: earliest(own, callers),
            tried,
        })
    }

    pub(in crate::stack) async fn run<S, Req, Res>(
        self,
        mut request: Req,
        stacks: Vec<S>,
    ) -> Result<Res, Error>
    where
        S: Service<Req, Response = Res, Error = Error>,
        P: Protocol<Req, Res>,
    {
        let Self {
            protocol,
            deadline,
            mut tried,
        } = self;
        let transports = stacks.len();
        let saved = (transports > 1).then(|| protocol.save(&mut request));
        let declared = protocol.declaration(&request).cloned();
        for (index, stack) in stacks.into_iter().enumerate() {
            // A transport that gives up is not the call giving up, unless the call ends with it.
            let context = Context::current().watching_apart();
            let (mut link, mut result) =
                context.clone().scope(send(stack, request, deadline)).await;
            let end_here = || {
                if context.nested_call_gave_up() {
                    Context::current().note_gave_up();
                }
            };
            let Some(failure) = link.lend(|| judge(&protocol, &mut result)) else {
                end_here();
                tried.settle(None, None);
                return result;
            };
            tried.add(&failure, link.below, result.as_ref().err());

            let is_last = index + 1 == transports;
            let next = tried.may_move_on(&failure, result.as_ref().err(), deadline);
            let next = next.and_then(|()| {
                let saved = saved.as_ref().filter(|_| !is_last).ok_or(Stop::Exhausted)?;
                // Each transport admits the call afresh, so it must still be the one that was declared.
                let same = |next: &Req| protocol.declaration(next) == declared.as_ref();
                protocol
                    .restore(saved)
                    .filter(same)
                    .ok_or(Stop::NotReplayable)
            });
            match next {
                Ok(next) => request = next,
                Err(stop) => {
                    end_here();
                    tried.settle_failure(&failure, result.as_ref().err(), is_last);
                    let report = tried.report(failure, stop, result.as_ref().err());
                    return match result {
                        Ok(mut response) => {
                            protocol.annotate(&mut response, report.by(tried.link.call));
                            Ok(response)
                        }
                        Err(error) => Err(tried.explain(error, report)),
                    };
                }
            }
            tracing::debug!(code = failure.code(), "failing over to the next transport");
            tried.earlier = result.err().map(|error| tried.with_earlier_cause(error));
        }
        let message = "a failover needs at least one transport";
        Err(Error::refusal(
            ErrorKind::Service,
            tried.link.call,
            "NoTransport",
            message,
        ))
    }
}

/// Ends a call that reached no transport, as a stack ends one that its breaker refuses.
#[cold]
fn end_refused(events: &Events, names: Names<'_>, mut refusal: Error) -> Error {
    let report = refusal.report_mut();
    report.stop = Some(Stop::Refused);
    report.failure = report.failure.clone().exhausted();
    Context::current().note_gave_up();
    let mut telemetry =
        CallTelemetry::begin(events, names, Spans::Always.are_wanted(), &mut Offer::new());
    let _span = telemetry.enter();
    events.emit(EventKind::Failed {
        report: report.clone(),
    });
    telemetry.end(Some(report.failure()));
    refusal
}

/// Each transport is a call of its own, so that none takes another's exhaustion for its own.
async fn send<S: Service<Req, Error = Error>, Req>(
    mut stack: S,
    request: Req,
    deadline: Option<Instant>,
) -> (Link, Result<S::Response, Error>) {
    let offer = Offer::new();
    let (mut link, ready) = (Link::new(offer.call), poll_fn(|cx| stack.poll_ready(cx)));
    let expired = |_| Err(Error::expired(offer.call));
    let ready = match deadline {
        Some(deadline) => timeout_at(deadline, ready).await.unwrap_or_else(expired),
        None => ready.await,
    };
    if let Err(error) = ready {
        return (link, Err(error));
    }
    let mut future = pin!(within_deadline(deadline, || offer.call(&mut stack, request)));
    let result = poll_fn(|cx| link.poll(future.as_mut(), cx)).await;
    (link, result)
}

fn is_open(error: Option<&Error>) -> bool {
    error.is_some_and(|error| error.kind() == ErrorKind::BreakerOpen)
}

impl Tried {
    fn add(&mut self, failure: &Failure, below: Account, error: Option<&Error>) {
        self.account.add(failure, below);
        self.all_down &= is_open(error) || failure.counts_against_backend();
    }

    /// Failover is not a retry, so a failure that is marked exhausted does not stop it.
    fn may_move_on(
        &self,
        failure: &Failure,
        error: Option<&Error>,
        deadline: Option<Instant>,
    ) -> Result<(), Stop> {
        let unavailable = error.is_some_and(|error| {
            use ErrorKind::{BreakerOpen, Paused, Service};
            matches!(error.kind(), BreakerOpen | Paused | Service)
        });
        match failure.category() {
            _ if has_expired(deadline) => return Err(Stop::Deadline),
            Category::Refused if unavailable => {}
            Category::Refused => return Err(Stop::Refused),
            _ if failure.is_backends_own() => {}
            _ => return Err(Stop::Permanent),
        }
        if self.within_call == Repeat::Never && self.account.may_be_applied {
            return Err(Stop::UnsafeToRepeat);
        }
        Ok(())
    }

    fn settle(&mut self, failure: Option<&Failure>, error: Option<&Error>) {
        if let Some(mut permit) = self.permit.take() {
            permit.settle(failure, error);
        }
    }

    /// The cascade has failed only if every one of its transports has.
    fn settle_failure(&mut self, failure: &Failure, error: Option<&Error>, tried_all: bool) {
        let all_down = tried_all && self.all_down;
        if all_down && is_open(error) {
            if let Some(permit) = self.permit.take() {
                permit.settle_unreachable(self.account.attempts > 0);
            }
        } else if all_down || !failure.counts_against_backend() {
            self.settle(Some(failure), error);
        }
    }

    /// Ends the call, and tells any retry layer further out not to repeat it.
    fn report(&mut self, failure: Failure, stop: Stop, error: Option<&Error>) -> Report {
        (self.account.gave_up, self.account.ended_in_error) =
            (stop != Stop::Permanent, error.is_some());
        if self.account.gave_up {
            Context::current().note_gave_up();
        }
        self.link.report(self.account);
        let own_stop = error
            .and_then(Error::stop)
            .filter(|_| stop == Stop::Exhausted);
        self.account.report(failure, own_stop.or(Some(stop)))
    }

    fn explain(&mut self, error: Error, report: Report) -> Error {
        let mut error = error.in_call(self.link.call);
        *error.report_mut() = report;
        self.with_earlier_cause(error)
    }

    /// Gives a refusal the real fault as its cause, and the soonest time at which a transport reopens.
    fn with_earlier_cause(&mut self, mut error: Error) -> Error {
        let Some(earlier) = self.earlier.take().filter(|_| is_open(Some(&error))) else {
            return error;
        };
        if let Some(wait) = earliest(earlier.retry_after(), error.retry_after()) {
            error = error.with_retry_after(wait);
        }
        match earlier.into_source() {
            Some(cause) => error.with_source(cause),
            None => error,
        }
    }
}
