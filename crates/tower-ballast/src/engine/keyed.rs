//! A call with an idempotency key: its attempts run under the claim, and its caller waits for them.

use std::future::{Pending, poll_fn};
use std::pin::pin;

use futures_util::future::BoxFuture;
use tower::Service;

use super::state::Progress;
use super::{Role, RunningCall};
use crate::admission::Permits;
use crate::context::Context;
use crate::idempotency::{Codec, KeyedCall, Refusal};
use crate::outcome::{BoxError, Error};
use crate::protocol::{Protocol, judge};
use crate::support::take_readied;
use crate::timeout::Timer;

/// Claims a key, and runs the call in a task that outlives its caller.
pub(super) type InTask<C, Req, Res> =
    Box<dyn FnOnce(C, Req) -> BoxFuture<'static, Result<Res, Error>> + Send>;

/// Stands in for the claim of a call that makes none.
pub(super) type NoClaim<C, Req, Res> = fn(C, Req) -> Pending<Result<Res, Error>>;

impl<S, F, P, Req, Res, Saved> RunningCall<S, P, Req, Res, Saved>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError> + 'static> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    P: Protocol<Req, Res, Saved = Saved>,
{
    /// Hands the attempts to `key`, and waits for their result until the caller's deadline.
    pub(super) async fn run_under_claim<K, W>(
        &mut self,
        key: Result<K, Refusal>,
        request: Req,
    ) -> Result<Res, Error>
    where
        K: FnOnce(Self, Req) -> W,
        W: Future<Output = Result<Res, Error>>,
    {
        let claim = match key {
            Ok(claim) => claim,
            Err(refusal) => {
                let (keys, call) = (self.state.plan.keys.as_ref(), self.state.link.call);
                let refusal = match keys {
                    Some(keys) => keys.refuse(refusal, call),
                    None => refusal.into_error(call),
                };
                return Err(self.state.turn_away(refusal));
            }
        };
        let total = self
            .state
            .total
            .take()
            .expect("only a stack has keys, and it sets a limit");
        let mut context = self.state.context();
        let mut work = pin!(Some(context.enter(|| claim(self.hand_over(), request))));
        let mut timer = Timer::default();
        let state = &mut *self.state;
        state.progress = Progress::HandedOver;
        let mut result = poll_fn(|cx| {
            let _span = state.telemetry.enter();
            let timer = |at, cx: &mut std::task::Context<'_>| timer.poll_until(at, cx);
            total.poll(
                work.as_mut(),
                &mut state.link,
                timer,
                &state.plan.events,
                cx,
            )
        })
        .await;
        state.progress = Progress::Ended;
        if work.is_none() {
            // The time ran out, and the work goes on. It has no ending to record yet.
            state.admission = None;
        }
        match &mut result {
            Err(error) if work.is_none() => {
                error.report_mut().origin = state.origin_of_unfinished()
            }
            Err(error) => state.record_refusal(error),
            Ok(_) => {}
        }

        let failure = state.link.lend(|| judge(&self.protocol, &mut result));
        match (failure, &mut result) {
            (None, Ok(response)) => {
                Permits::default().succeed(&mut state.telemetry, &self.protocol, response);
            }
            (failure, _) => state.telemetry.end(failure.as_ref()),
        }
        state.link.finish(result)
    }

    /// The part of this call that makes the attempts.
    fn hand_over(&mut self) -> Self {
        let mut state = self.state.branch(Role::Claimed);
        // The work has a deadline of its own, but must not begin after its caller's.
        state.offer.has_callers_deadline = false;
        state.offer.begin_by = self.state.latest_start();
        state.attempt.permits.slot = self.state.attempt.permits.slot.take();
        state.failover = self.state.failover.take();
        let service = take_readied(&mut self.service);
        let mut call = Self::new(service, self.is_ready, self.protocol.clone(), state);
        call.later_services = std::mem::take(&mut self.later_services);
        call
    }

    /// Runs a call that was handed over, once its key has been claimed.
    async fn run_claimed(self, request: Req) -> Result<Res, Error> {
        self.run(request, None::<Box<Result<NoClaim<Self, Req, Res>, _>>>)
            .await
    }

    /// The claim of work that borrows, and so runs in its caller's task.
    pub(super) fn in_place<C: Codec<Req, Res>>(
        self,
        keyed: KeyedCall<P, C>,
        request: Req,
    ) -> impl Future<Output = Result<Res, Error>>
    where
        P: Send + 'static,
    {
        let id = self.state.link.call;
        keyed.run_in_place(request, id, Context::current(), |request| {
            self.run_claimed(request)
        })
    }

    /// The claim of work that owns what it uses.
    pub(super) fn in_task<C: Codec<Req, Res>>(keyed: KeyedCall<P, C>) -> InTask<Self, Req, Res>
    where
        S: Send + 'static,
        F: Send + 'static,
        P: Send + 'static,
        Req: Send + 'static,
        Res: Send + 'static,
        Saved: Send + 'static,
    {
        Box::new(|call, request| {
            let id = call.state.link.call;
            keyed.run(request, id, Context::current(), |request| {
                call.run_claimed(request)
            })
        })
    }
}
