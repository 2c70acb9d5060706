//! A call that has failed, is held back or is being watched: its sleeps and its attempts.

use std::pin::Pin;
use std::task::{self, Poll, ready};
use std::time::Duration;

use pin_project::{pin_project, pinned_drop};
use tokio::time::{Instant, Sleep, sleep, sleep_until};
use tower::Service;

use super::run::{Run, Start};
use super::spare::Spare;
use crate::context::{self, Call, Context, Progress, within_deadline};
use crate::outcome::{BoxError, Category, Error, Failure, Stop};
use crate::protocol::{Protocol, Stamp, judge};
use crate::support::release_readiness;
use crate::telemetry::AttemptsWatch;

/// The least that a call must keep in order to make another attempt.
pub(super) struct Kit<S, P, Saved> {
    pub(super) start: Start,
    pub(super) protocol: P,
    pub(super) spare: Spare<S>,
    pub(super) saved: Option<Saved>,
}

/// Made and polled within the call's context.
#[pin_project(PinnedDrop)]
pub(super) struct Course<S, F, P, Req, Saved> {
    #[pin]
    state: State<F>,
    attempts: Attempts<S, P, Req, Saved>,
}

#[pin_project(project = StateProjection)]
enum State<F> {
    Calling(#[pin] F),
    Sleeping(#[pin] Sleep),
    /// About to ask whether the node holds calls back.
    Due,
    Readying,
    Refused(Option<Error>),
    Done,
}

struct Attempts<S, P, Req, Saved> {
    run: Run,
    protocol: P,
    spare: Spare<S>,
    saved: Option<Saved>,
    setback: Option<Setback<S, Req>>,
    watch: AttemptsWatch,
}

/// What only a call that has failed or been held needs.
struct Setback<S, Req> {
    next: Option<Req>,
    /// The service that is being readied for `next`.
    service: Option<S>,
    /// Ends that wait at the deadline, for there may be no timeout above.
    timer: Option<Pin<Box<Sleep>>>,
    failure: Option<Failure>,
    /// Becomes the cause of a later refusal, so that the caller still sees the real fault.
    error: Option<Error>,
}

impl<S, Req> Setback<S, Req> {
    fn new(next: Req, failure: Option<Failure>, error: Option<Error>) -> Self {
        Self {
            next: Some(next),
            service: None,
            timer: None,
            failure,
            error,
        }
    }
}

impl<S, P, Req, Saved> Course<S, S::Future, P, Req, Saved>
where
    S: Service<Req> + Clone,
    S::Error: Into<BoxError> + 'static,
    P: Protocol<Req, S::Response, Saved = Saved>,
{
    /// Sends the first attempt through `inner`, if that has been readied and nothing holds it back.
    #[inline(never)]
    pub(super) fn begin(
        kit: Kit<S, P, Saved>,
        request: Req,
        inner: &mut S,
        readied: bool,
    ) -> Pin<Box<Self>> {
        let watch = AttemptsWatch::new(&kit.start.plan.events, kit.protocol.names(&request));
        let _call = watch.enter_call();
        let mut attempts = Attempts::new(kit, watch);
        let held = if readied {
            State::after(attempts.run.hold())
        } else {
            Some(State::Due)
        };
        let state = match held {
            None => State::Calling(attempts.send(attempts.run.call, request, inner)),
            Some(held) => {
                release_readiness(inner);
                attempts.setback = Some(Setback::new(request, None, None));
                held
            }
        };
        Box::pin(Self { state, attempts })
    }

    /// Takes over from a first attempt that failed. `Err` is the call's result, if that ends it.
    #[cold]
    pub(super) fn after_first(
        kit: Kit<S, P, Saved>,
        failure: Failure,
        result: Result<S::Response, Error>,
    ) -> Result<Pin<Box<Self>>, Result<S::Response, Error>> {
        let mut attempts = Attempts::new(kit, AttemptsWatch::none());
        match attempts.after_failure(failure, result) {
            Next::Sleep(delay) => Ok(Box::pin(Self {
                state: State::Sleeping(sleep(delay)),
                attempts,
            })),
            Next::Finish(result) => Err(result),
        }
    }

    #[inline(never)]
    pub(super) fn poll(
        self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<S::Response, Error>> {
        let this = self.project();
        this.attempts.poll(this.state, cx)
    }
}

impl<F> State<F> {
    /// Where a hold leads, or `None` if there is no hold.
    fn after(hold: Result<Option<Duration>, Error>) -> Option<Self> {
        match hold {
            Ok(wait) => wait.map(|wait| State::Sleeping(sleep(wait))),
            Err(refusal) => Some(State::Refused(Some(refusal))),
        }
    }
}

/// What follows an attempt.
enum Next<Res> {
    Sleep(Duration),
    Finish(Result<Res, Error>),
}

impl<S, P, Req, Saved> Attempts<S, P, Req, Saved>
where
    S: Service<Req> + Clone,
    S::Error: Into<BoxError> + 'static,
    P: Protocol<Req, S::Response, Saved = Saved>,
{
    fn new(kit: Kit<S, P, Saved>, watch: AttemptsWatch) -> Self {
        Self {
            run: Run::new(kit.start, context::deadline()),
            protocol: kit.protocol,
            spare: kit.spare,
            saved: kit.saved,
            setback: None,
            watch,
        }
    }

    fn poll(
        &mut self,
        mut state: Pin<&mut State<S::Future>>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<S::Response, Error>> {
        let id = self.run.call.id;
        let _call = self.watch.enter_call();
        loop {
            let result = match state.as_mut().project() {
                StateProjection::Calling(attempt) => {
                    let _attempt = self.watch.enter_attempt();
                    ready!(attempt.poll(cx)).map_err(|error| Error::from_inner(error, id))
                }
                StateProjection::Sleeping(sleep) => {
                    ready!(sleep.poll(cx));
                    state.set(State::Due);
                    continue;
                }
                StateProjection::Due => {
                    self.run.call = self.run.call.resumed();
                    state.set(State::after(self.run.hold()).unwrap_or(State::Readying));
                    continue;
                }
                StateProjection::Readying => match ready!(self.poll_send(cx)) {
                    Ok(attempt) => {
                        state.set(State::Calling(attempt));
                        continue;
                    }
                    Err(error) => Err(error.in_call(id)),
                },
                StateProjection::Refused(error) => {
                    Err(error.take().expect("a refusal is read once"))
                }
                StateProjection::Done => panic!("polled after completion"),
            };
            state.set(State::Done);
            match self.after_attempt(result) {
                Next::Sleep(delay) => state.set(State::Sleeping(sleep(delay))),
                Next::Finish(result) => {
                    self.watch.end_call();
                    return Poll::Ready(result);
                }
            }
        }
    }

    fn poll_send(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<S::Future, Error>> {
        let Setback {
            next,
            service,
            timer,
            ..
        } = self
            .setback
            .as_mut()
            .expect("only a call with a setback waits");
        // A timeout above polls this future before its own timer, and so would be too late.
        if self.run.deadline.is_some_and(|at| at <= Instant::now()) {
            return Poll::Ready(Err(Error::expired(self.run.call.id)));
        }
        let inner = service.get_or_insert_with(|| self.spare.service());
        let Poll::Ready(readiness) = inner.poll_ready(cx) else {
            let Some(deadline) = self.run.deadline else {
                return Poll::Pending;
            };
            let timer = timer.get_or_insert_with(|| Box::pin(sleep_until(deadline)));
            return timer
                .as_mut()
                .poll(cx)
                .map(|()| Err(Error::expired(self.run.call.id)));
        };
        readiness.map_err(Error::from_readiness)?;
        let request = next.take().expect("a call waits with a request in hand");
        let mut inner = service.take().expect("readied above");
        let attempt = self.send(self.run.call.resumed(), request, &mut inner);
        // Some services cancel their calls when they are dropped.
        if let Some(setback) = &mut self.setback {
            setback.service = Some(inner);
        }
        Poll::Ready(Ok(attempt))
    }

    fn send(&mut self, call: Call, mut request: Req, inner: &mut S) -> S::Future {
        let names = || self.protocol.names(&request);
        let _attempt = self.watch.begin_attempt(call.attempt(), names);
        self.protocol
            .stamp(&mut request, Stamp::Attempt(call.attempt()));
        within_deadline(self.run.deadline, || call.hand_down(|| inner.call(request)))
    }

    fn after_attempt(&mut self, mut result: Result<S::Response, Error>) -> Next<S::Response> {
        let failure = judge(&self.protocol, &mut result);
        let is_transient = |failure: &Failure| self.run.plan.settings.is_transient(failure);
        self.watch.end_attempt(failure.as_ref(), is_transient);
        if let Some(failure) = failure {
            return self.after_failure(failure, result);
        }
        if self.run.succeed()
            && let Some(failure) = self.setback.take().and_then(|setback| setback.failure)
            && let Ok(response) = &mut result
        {
            self.protocol
                .annotate(response, self.run.recovered(failure));
        }
        Next::Finish(result)
    }

    fn after_failure(
        &mut self,
        failure: Failure,
        result: Result<S::Response, Error>,
    ) -> Next<S::Response> {
        let below = Progress::of(self.run.call.id);
        Progress::clear();
        // Restoring comes last, because it takes a streamed body away from the previous attempt.
        let retry = self
            .run
            .fail(&failure, below, Instant::now())
            .and_then(|delay| {
                let request = self
                    .saved
                    .as_ref()
                    .and_then(|saved| self.protocol.restore(saved));
                Ok((delay, request.ok_or(Stop::NotReplayable)?))
            });
        match retry {
            Ok((delay, request)) => {
                self.run.announce_retry(&failure, delay);
                self.setback = Some(Setback::new(request, Some(failure), result.err()));
                Next::Sleep(delay)
            }
            Err(stop) => Next::Finish(self.give_up(failure, stop, result)),
        }
    }

    fn give_up(
        &mut self,
        failure: Failure,
        stop: Stop,
        result: Result<S::Response, Error>,
    ) -> Result<S::Response, Error> {
        let refused = failure.category() == Category::Refused;
        let report = self.run.give_up(failure, stop);
        if report.failure().is_exhausted() {
            Context::current().note_gave_up();
        }
        match result {
            // A client in the same process would take a server's report for a nested call's.
            Ok(response) if self.run.plan.settings.in_server => Ok(response),
            Ok(mut response) => {
                self.protocol.annotate(&mut response, report);
                Ok(response)
            }
            Err(mut error) => {
                *error.report_mut() = report;
                let earlier = self.setback.take().and_then(|setback| setback.error);
                match earlier.filter(|_| refused).and_then(Error::into_source) {
                    Some(cause) => Err(error.with_source(cause)),
                    None => Err(error),
                }
            }
        }
    }
}

#[pinned_drop]
impl<S, F, P, Req, Saved> PinnedDrop for Course<S, F, P, Req, Saved> {
    fn drop(self: Pin<&mut Self>) {
        let mut this = self.project();
        if !matches!(*this.state, State::Done) {
            let in_flight = matches!(*this.state, State::Calling(_));
            // First, so that this layer's account replaces that of any retry layer inside.
            this.state.set(State::Done);
            this.attempts.run.abandon(in_flight);
        }
    }
}
