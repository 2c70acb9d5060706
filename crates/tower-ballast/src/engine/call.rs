//! One call, from its start to its result. Every form of the stack runs [`RunningCall::run`].

use std::marker::PhantomData;
use std::pin::pin;

use tower::Service;

use super::attempt::Verdict;
use super::fallback::Standby;
use super::state::CallState;
use crate::idempotency::Refusal;
use crate::outcome::{BoxError, Error};
use crate::protocol::Protocol;

/// The parts of a call that depend on its types. The rest is in [`CallState`].
// `Res` and `Saved` are parameters, like `F` below, because rustc often cannot prove `Send` for a
// future that holds an associated type.
pub(crate) struct RunningCall<S, P, Req, Res, Saved> {
    /// Kept through each attempt, because some services cancel their calls when they are dropped.
    pub(super) service: S,
    /// Whether `service` has reserved room for a request.
    pub(super) is_ready: bool,
    /// The services of a failover's later transports, last first.
    pub(super) later_services: Vec<S>,
    pub(super) protocol: P,
    /// The copy of the request from which further attempts are made.
    pub(super) saved: Option<Saved>,
    /// The last attempt's result, which the caller gets if the retry is never sent.
    pub(super) earlier: Option<Box<Result<Res, Error>>>,
    /// Once the call has turned to its fallbacks, the failure to return if no group does better.
    pub(super) standby: Option<Box<Standby<Res>>>,
    /// Apart from the future, because allocators are far quicker with two small blocks than with one large.
    pub(super) state: Box<CallState>,
    request: PhantomData<fn(Req)>,
}

impl<S, P, Req, Res, Saved> RunningCall<S, P, Req, Res, Saved> {
    #[inline(always)]
    pub(super) fn new(service: S, is_ready: bool, protocol: P, state: Box<CallState>) -> Self {
        Self {
            service,
            is_ready,
            later_services: Vec::new(),
            protocol,
            saved: None,
            earlier: None,
            standby: None,
            state,
            request: PhantomData,
        }
    }
}

impl<S, F, P, Req, Res, Saved> RunningCall<S, P, Req, Res, Saved>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError> + 'static> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    P: Protocol<Req, Res, Saved = Saved>,
{
    /// Runs the call. `key` is `None` unless the request has, or must have, an idempotency key. `Err`
    /// says why the request is refused. `Ok` is a function that claims the key, and then runs the
    /// call that it is handed.
    ///
    /// Steps that most calls skip are boxed, to keep this future small.
    #[expect(
        clippy::manual_async_fn,
        reason = "an `async fn` would keep its arguments twice"
    )]
    #[inline(always)]
    pub(crate) fn run<K, W>(
        mut self,
        mut request: Req,
        key: Option<Box<Result<K, Refusal>>>,
    ) -> impl Future<Output = Result<Res, Error>>
    where
        K: FnOnce(Self, Req) -> W,
        W: Future<Output = Result<Res, Error>>,
    {
        async move {
            // 1. Fix the deadline, which covers every wait, attempt and sleep.
            self.fix_deadline(&request, key.is_some())?;

            // 2. Admit the call. This comes before the key, so that it also guards stored results.
            if self.needs_admission(&request, key.is_some()) {
                Box::pin(self.admit_call(&mut request)).await?;
            }

            let mut result = if let Some(key) = key {
                // 3. Claim the key. A second `RunningCall` then enters this function with no `key`: it
                // fixes a deadline of its own, skips step 2, and makes the attempts.
                Box::pin(self.run_under_claim(*key, request)).await
            } else {
                // 4. Find what the request costs and where it may be repeated, and save a copy of it.
                if let Some(reading) = self.read_ahead(&mut request) {
                    Box::pin(self.finish_reading(&mut request, reading)).await;
                }
                self.prepare(&mut request);
                loop {
                    // 5. Pick an endpoint and wait for its breaker and limits, or be refused.
                    let verdict = match self.admit_attempt(&mut request).await {
                        Err(refusal) => self.judge(Err(refusal)),
                        Ok(()) => {
                            // 6. Send the attempt, and hedge it if it is slow.
                            let in_flight = pin!(self.send(request));
                            // 7. Both of these end in `judge`. A response such as a 503 is a failure too.
                            match self.state.hedge_due() {
                                None => self.receive(in_flight).await,
                                Some(due) => Box::pin(self.receive_or_hedge(in_flight, due)).await,
                            }
                        }
                    };

                    // 8. Decide: return the result, or sleep and try again.
                    let failed = match verdict {
                        Ok(response) => break Ok(self.succeed(response)),
                        Err(failed) => failed,
                    };
                    match self.decide(&failed) {
                        Err(stop) => break self.give_up(*failed, stop),
                        Ok((next_request, delay)) => {
                            request = next_request;
                            // The caller gets this failure if the next attempt is never sent.
                            self.keep_for_caller(*failed);
                            if !delay.is_zero() {
                                Box::pin(self.state.sleep_before_retry(delay)).await;
                            }
                        }
                    }
                }
            };

            // 9. Under governance, record how the call ended.
            if self.state.admission.is_some() {
                Box::pin(self.record_ending(&mut result)).await?;
            }
            result
        }
    }

    /// The call of `LimitLayer`, which only holds calls back: one attempt, whose result is passed on.
    pub(super) async fn hold_back(mut self, mut request: Req) -> Result<Res, Error> {
        self.fix_deadline(&request, false)?;
        if let Some(reading) = self.read_ahead(&mut request) {
            Box::pin(self.finish_reading(&mut request, reading)).await;
        }
        self.prepare(&mut request);
        let verdict = self.attempt(request).await;
        self.pass_on(verdict)
    }

    /// Steps 5 to 7 alone: one attempt, with no decision after it. A hedge is one.
    pub(super) async fn attempt(&mut self, mut request: Req) -> Verdict<Res> {
        match self.admit_attempt(&mut request).await {
            Err(refusal) => self.judge(Err(refusal)),
            Ok(()) => {
                let in_flight = pin!(self.send(request));
                self.receive(in_flight).await
            }
        }
    }
}
