//! The course of one failover, and the account of its transports.

use std::future::poll_fn;

use tokio::time::{Instant, timeout_at};
use tower::Service;

use crate::breaker::Admission;
use crate::context::{self, Call, CallId, Context, Progress, earliest, within_deadline};
use crate::outcome::{Category, Effect, Error, ErrorKind, Failure, Repeat, Report, Stop};
use crate::protocol::{Names, Protocol, judge};
use crate::retry::Safety;
use crate::stack::ServicePolicy;
use crate::stack::plans::Side;
use crate::telemetry;

pub(in crate::stack) struct Cascade<P> {
    protocol: P,
    deadline: Option<Instant>,
    account: Account,
}

struct Account {
    call: CallId,
    admission: Option<Admission>,
    safety: Safety,
    attempts: u32,
    effect: Effect,
    /// Every transport so far had an open breaker, or failed in a way that counts.
    all_down: bool,
    /// How the transport before this one ended.
    earlier: Option<Error>,
}

impl<P> Cascade<P> {
    /// Passes the breakers that stand over the whole cascade.
    pub(in crate::stack) fn admit<Req, Res>(
        service: &ServicePolicy,
        protocol: P,
        request: &mut Req,
        mut call: Call,
    ) -> Result<Self, Error>
    where
        P: Protocol<Req, Res>,
    {
        let current = service.current();
        let names = protocol.names(request);
        let plans = current.operation(names.operation).plans(Side::Client);
        let admission = Admission::acquire(plans.breakers.cascade.as_ref(), names, &mut call);
        let admission = admission.map_err(|refusal| end_refused(service, names, refusal))?;
        // Done here, so that a key which makes the request safe is the same on every transport.
        let safety = Safety::settle(&protocol, request, &plans.retry.settings);
        let limit = earliest(plans.total.limit, protocol.time_left(request));
        let own = limit.and_then(|limit| call.now().checked_add(limit));
        let account = Account {
            call: call.id,
            // A hang is counted against its transport, and says nothing of the others.
            admission: admission.map(Admission::ignoring_drop),
            safety,
            attempts: 0,
            effect: Effect::NotApplied,
            all_down: true,
            earlier: None,
        };
        Ok(Self {
            protocol,
            deadline: earliest(own, context::deadline()),
            account,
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
            mut account,
        } = self;
        let transports = stacks.len();
        let saved = (transports > 1).then(|| protocol.save(&mut request));
        let declared = protocol.declaration(&request).cloned();
        for (index, stack) in stacks.into_iter().enumerate() {
            // A transport that gives up is not the call giving up, unless the call ends with it.
            let context = Context::current().watching_apart();
            let (call, mut result) = context.clone().scope(send(stack, request, deadline)).await;
            let end_here = || {
                if context.nested_call_gave_up() {
                    Context::current().note_gave_up();
                }
            };
            let Some(failure) = judge(&protocol, &mut result) else {
                end_here();
                account.settle(None, None);
                return result;
            };
            account.add(&failure, Progress::of(call), result.as_ref().err());

            let is_last = index + 1 == transports;
            let next = account.may_move_on(&failure, result.as_ref().err(), deadline);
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
                    account.settle_failure(&failure, result.as_ref().err(), is_last);
                    let report = account.report(failure, stop, result.as_ref().err());
                    return match result {
                        Ok(mut response) => {
                            protocol.annotate(&mut response, report);
                            Ok(response)
                        }
                        Err(error) => Err(account.explain(error, report)),
                    };
                }
            }
            tracing::debug!(code = failure.code(), "failing over to the next transport");
            account.earlier = result.err().map(|error| account.with_earlier_cause(error));
        }
        let message = "a failover needs at least one transport";
        Err(Error::refusal(
            ErrorKind::Service,
            account.call,
            "NoTransport",
            message,
        ))
    }
}

/// Ends a call that reached no transport, as a stack ends one that its breaker refuses.
#[cold]
fn end_refused(service: &ServicePolicy, names: Names<'_>, mut refusal: Error) -> Error {
    let report = refusal.report_mut();
    report.stop = Some(Stop::Refused);
    report.failure = report.failure.clone().exhausted();
    Context::current().note_gave_up();
    telemetry::observe_refusal(&service.dials(Side::Client).events, names, report);
    refusal
}

/// Each transport is a call of its own, so that none takes another's exhaustion for its own.
async fn send<S: Service<Req, Error = Error>, Req>(
    mut stack: S,
    request: Req,
    deadline: Option<Instant>,
) -> (CallId, Result<S::Response, Error>) {
    let call = Call::new();
    let ready = poll_fn(|cx| stack.poll_ready(cx));
    let ready = match deadline {
        Some(deadline) => timeout_at(deadline, ready).await.unwrap_or_else(|_| {
            let message = "the deadline passed before the transport was ready";
            Err(Error::refusal(
                ErrorKind::Timeout,
                call.id,
                "DeadlineExpired",
                message,
            ))
        }),
        None => ready.await,
    };
    if let Err(error) = ready {
        return (call.id, Err(error));
    }
    let future = within_deadline(deadline, || call.hand_down(|| stack.call(request)));
    (call.id, future.await)
}

fn is_open(error: Option<&Error>) -> bool {
    error.is_some_and(|error| error.kind() == ErrorKind::BreakerOpen)
}

impl Account {
    fn add(&mut self, failure: &Failure, progress: Option<Progress>, error: Option<&Error>) {
        let (attempts, effect) = match (error, progress) {
            (Some(error), _) => (error.attempts(), error.effect()),
            (None, Some(progress)) => (progress.attempts, progress.effect),
            // The last response alone cannot show what the attempts before it did.
            (None, None) => (1, Effect::Unknown),
        };
        self.attempts = self.attempts.saturating_add(attempts);
        self.effect = self.effect.and(effect);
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
            _ if deadline.is_some_and(|at| at <= Instant::now()) => return Err(Stop::Deadline),
            Category::Refused if unavailable => {}
            Category::Refused => return Err(Stop::Refused),
            _ if failure.is_transient() || failure.counts_against_backend() => {}
            _ => return Err(Stop::Permanent),
        }
        if self.safety.within_call == Repeat::Never && self.effect == Effect::Unknown {
            return Err(Stop::UnsafeToRepeat);
        }
        Ok(())
    }

    fn settle(&mut self, failure: Option<&Failure>, error: Option<&Error>) {
        if let Some(mut admission) = self.admission.take() {
            admission.settle(failure, error);
        }
    }

    /// The cascade has failed only if every one of its transports has.
    fn settle_failure(&mut self, failure: &Failure, error: Option<&Error>, tried_all: bool) {
        let all_down = tried_all && self.all_down;
        if all_down && is_open(error) {
            if let Some(admission) = self.admission.take() {
                admission.settle_unreachable(self.attempts > 0);
            }
        } else if all_down || !failure.counts_against_backend() {
            self.settle(Some(failure), error);
        }
    }

    /// Ends the call, and tells any retry layer further out not to repeat it.
    fn report(&self, mut failure: Failure, stop: Stop, error: Option<&Error>) -> Report {
        let (attempts, effect, repeat) = (self.attempts, self.effect, self.safety.for_caller);
        let gave_up = stop != Stop::Permanent;
        if gave_up {
            Context::current().note_gave_up();
            failure = failure.exhausted();
        }
        Progress {
            attempts,
            effect,
            repeat,
            gave_up,
        }
        .leave(self.call);
        let own_stop = error
            .and_then(Error::stop)
            .filter(|_| stop == Stop::Exhausted);
        let stop = Some(own_stop.unwrap_or(stop));
        Report {
            attempts,
            effect,
            repeat,
            stop,
            failure,
        }
    }

    fn explain(&mut self, error: Error, report: Report) -> Error {
        let mut error = error.in_call(self.call);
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
