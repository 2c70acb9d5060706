//! One keyed call. Claim, work and storing run in a task that no caller can cancel.

use std::any::Any;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, Either, select};
use futures_util::{FutureExt, TryFutureExt};
use tokio::sync::oneshot;
use tracing::Instrument;
use tracing::instrument::WithSubscriber;

use super::refusal::Refusal;
use super::{Acquired, ClaimRequest, Codec, Ending, Fingerprint, KeyPlan, Owner};
use crate::context::{Context, Link};
use crate::governance::{GovernancePlan, Reliance, check_replay, confirm};
use crate::outcome::{Account, BoxError, CallId, Category, Effect, Error, ErrorKind, Failure};
use crate::protocol::{Protocol, Stamp, judge};
use crate::timeout::Timer;

/// Layers further in obey the deadline and report it better, so they get this long to do so.
const GRACE: Duration = Duration::from_millis(100);

pub(crate) struct KeyedCall<P, C> {
    claim_request: ClaimRequest,
    protocol: P,
    codec: C,
    /// The rules further in, which a stored result would bypass.
    rules_below: Vec<Arc<GovernancePlan>>,
}

/// What the task sends to its caller.
enum TaskResult<Res> {
    /// With what the layers further in have said of their attempts.
    Result(Result<Res, Error>, Account),
    Panic(Box<dyn Any + Send>),
}

impl<Res> From<Result<Res, Error>> for TaskResult<Res> {
    fn from(result: Result<Res, Error>) -> Self {
        Self::Result(result, Account::EMPTY)
    }
}

impl<P: Send + 'static, C> KeyedCall<P, C> {
    /// `None` for a request that goes without a key. A call that `is_routed` has endpoints or fallbacks.
    pub(crate) fn of<Req, Res>(
        plan: &Arc<KeyPlan>,
        protocol: &P,
        codec: &C,
        request: &Req,
        is_routed: bool,
    ) -> Option<Result<Self, Refusal>>
    where
        P: Protocol<Req, Res>,
        C: Codec<Req, Res>,
    {
        let claim_request = plan.claim_request(protocol, codec, request, is_routed)?;
        Some(claim_request.map(|claim_request| Self {
            claim_request,
            protocol: protocol.clone(),
            codec: codec.clone(),
            rules_below: Vec::new(),
        }))
    }

    pub(crate) fn guarded_by(self, rules_below: Vec<Arc<GovernancePlan>>) -> Self {
        Self {
            rules_below,
            ..self
        }
    }

    /// The caller's side. Until the request has been read, dropping it leaves no trace.
    pub(crate) fn run<Req: Send + 'static, Res: Send + 'static, E, F>(
        self,
        request: Req,
        call: CallId,
        context: Context,
        work: impl FnOnce(Req) -> F + Send + 'static,
    ) -> BoxFuture<'static, Result<Res, Error>>
    where
        P: Protocol<Req, Res>,
        C: Codec<Req, Res>,
        F: Future<Output = Result<Res, E>> + Send + 'static,
        E: Into<BoxError> + 'static,
    {
        Box::pin(async move {
            let (task, result) = self.prepare(request, call, context, work).await?;
            tokio::spawn(task.in_current_span().with_current_subscriber());
            result.await
        })
    }

    /// Like [`run`](Self::run), for work that borrows. It ends if this future is dropped.
    pub(crate) async fn run_in_place<Req, Res, F: Future<Output = Result<Res, Error>>>(
        self,
        request: Req,
        call: CallId,
        context: Context,
        work: impl FnOnce(Req) -> F,
    ) -> Result<Res, Error>
    where
        P: Protocol<Req, Res>,
        C: Codec<Req, Res>,
    {
        let (task, result) = self.prepare(request, call, context, work).await?;
        match select(pin!(task), pin!(result)).await {
            Either::Left(((), result)) => result.await,
            Either::Right((result, _)) => result,
        }
    }

    /// Reads the request, and gives the task and the caller's wait for it.
    async fn prepare<Req, Res, E: Into<BoxError> + 'static, F: Future<Output = Result<Res, E>>>(
        mut self,
        request: Req,
        call: CallId,
        context: Context,
        work: impl FnOnce(Req) -> F,
    ) -> Result<
        (
            impl Future<Output = ()>,
            impl Future<Output = Result<Res, Error>>,
        ),
        Error,
    >
    where
        P: Protocol<Req, Res>,
        C: Codec<Req, Res>,
    {
        let plan = self.claim_request.plan.clone();
        let refuse = |refusal| plan.refuse(refusal, call);
        let read = self.codec.fingerprint(request).await;
        let (request, fingerprint) = read.map_err(|cause| refuse(Refusal::Unreadable(cause)))?;
        // Consent is checked for the caller's subject, so another's result must not be served.
        let claim = &mut self.claim_request.claim;
        let subject = claim.subject.as_deref().unwrap_or_default();
        claim.fingerprint = Fingerprint::of([fingerprint.as_bytes(), subject.as_bytes()]);

        let admitted = plan.tasks.admit();
        let admitted = admitted.map_err(|(code, why)| refuse(Refusal::NotNow(code, why)))?;
        let (reply, answer) = oneshot::channel();
        // Boxed, here and in `own`, because each wrapper would copy the whole future.
        let task = Box::pin(self.own(request, work, call, reply));
        let task = context
            .without_deadline()
            .scope(task)
            .map(|()| drop(admitted));
        let result = answer.map(move |answer| match answer {
            Ok(TaskResult::Result(result, account)) => {
                Link::new(call).report(account);
                result
            }
            Ok(TaskResult::Panic(panic)) => resume_unwind(panic),
            Err(_) => Err(plan.refuse(Refusal::Lost, call)),
        });
        Ok((task, result))
    }

    /// The task.
    async fn own<Req, Res, E: Into<BoxError> + 'static, F: Future<Output = Result<Res, E>>>(
        mut self,
        mut request: Req,
        work: impl FnOnce(Req) -> F,
        call: CallId,
        reply: oneshot::Sender<TaskResult<Res>>,
    ) where
        P: Protocol<Req, Res>,
        C: Codec<Req, Res>,
    {
        let plan = self.claim_request.plan.clone();
        // The caller may have gone. Its retry will find the result.
        let send = move |answer| drop(reply.send(answer));
        let refused = |refusal| TaskResult::from(Err(plan.refuse(refusal, call)));
        let owner = match self.claim_request.acquire().await {
            Ok(Acquired::Key(owner)) => Arc::new(owner),
            Ok(Acquired::Result(stored, grants)) => {
                let below = check_replay(&self.rules_below, call, &self.protocol, &request);
                // Before the work is dropped, which may hold the last layer that has these backends.
                let relied_on = confirm(&grants, call, &plan.events);
                drop(work);
                if let Err(denial) = below.and_then(|()| relied_on).await {
                    return send(Err(denial).into());
                }
                return send(match self.codec.replay(stored, &request) {
                    Ok(response) => {
                        plan.report("replayed");
                        Ok(response).into()
                    }
                    Err(cause) => refused(Refusal::Undecodable(cause)),
                });
            }
            Err(refusal) => {
                drop((work, request));
                let store_failed = matches!(refusal, Refusal::StoreDown(_));
                send(refused(refusal));
                if store_failed {
                    self.claim_request.withdraw().await;
                }
                return;
            }
        };
        // The store may have taken a whole lease to answer.
        if !owner.lease.holds() {
            drop((work, request));
            let answer = refused(Refusal::Lapsed);
            return owner.settle(Ending::Released, || send(answer)).await;
        }
        if let Some(key) = owner.upstream_key() {
            self.protocol.stamp(&mut request, Stamp::Key(&key));
        }

        let total = plan.total();
        let mut context = total
            .into_iter()
            .fold(Context::current(), Context::with_timeout);
        context.set_reliance(Arc::new(Reliance {
            owner: Arc::downgrade(&owner),
            kept: plan.tasks.kept_backends.clone(),
            outer: context.reliance(),
            call,
            rules_below: self.rules_below,
            subject: owner.claim.subject.clone(),
            declared: (self.protocol.declaration(&request).cloned()).unwrap_or_default(),
        }));
        let (work, max_result) = (move || work(request), owner.claim.max_result);
        let work = Box::pin(perform(work, self.protocol, self.codec, max_result, call));
        let work = owner.clone().scope(context.scope(work));
        let limit = total.unwrap_or(Duration::MAX).saturating_add(GRACE);
        let (answer, ending) = tokio::select! {
            biased;
            ended = Timer::after(limit, AssertUnwindSafe(work).catch_unwind()) => match ended {
                Some(Ok(ended)) => ended,
                Some(Err(panic)) => {
                    owner.note_cause("Panic");
                    (TaskResult::Panic(panic), Ending::Unknown)
                }
                None => {
                    owner.note_cause(Failure::TIMEOUT);
                    let (failure, why) = (Failure::from_code(Failure::TIMEOUT), "the keyed work ran out of time");
                    (Err(Error::new(ErrorKind::Timeout, call, failure, why)).into(), Ending::Unknown)
                }
            },
            () = owner.hold() => return send(refused(Refusal::Lost)),
        };
        owner.settle(ending, || send(answer)).await;
    }
}

/// Does the work, and says what becomes of its key.
async fn perform<Req, Res, E: Into<BoxError> + 'static, F: Future<Output = Result<Res, E>>>(
    work: impl FnOnce() -> F,
    protocol: impl Protocol<Req, Res>,
    codec: impl Codec<Req, Res>,
    limit: usize,
    call: CallId,
) -> (TaskResult<Res>, Ending) {
    let mut link = Link::new(call);
    let mut result = {
        let mut work = pin!(work());
        poll_fn(|cx| link.poll(work.as_mut(), cx)).await
    };
    let failure = link.lend(|| judge(&protocol, &mut result));
    if let Some((failure, owner)) = failure.as_ref().zip(Owner::current()) {
        owner.note_cause(failure.code());
    }
    let account = link.below;
    let (result, ending) = match result {
        Ok(response) => match codec.judge(&response, keeps(failure.as_ref(), account)) {
            Ok(()) => {
                let (response, ending) = codec.encode(response, limit).await;
                (Ok(response), ending)
            }
            Err(effect) => (Ok(response), ending_after(effect)),
        },
        Err(error) => {
            let ending = ending_after(error.effect().and(account.effect()));
            (Err(error), ending)
        }
    };
    (TaskResult::Result(result, account), ending)
}

/// Whether a response is the work's result. A plain rejection, such as a declined card, is one.
fn keeps(failure: Option<&Failure>, account: Account) -> Result<(), Effect> {
    let Some(failure) = failure else {
        return Ok(());
    };
    let rejected = failure.category() == Category::Client && !failure.is_transient();
    // A refusal that applied nothing does not say how an earlier attempt ended.
    if failure.effect() == Effect::Unknown && rejected {
        Ok(())
    } else {
        Err(failure.effect().and(account.effect()))
    }
}

fn ending_after(effect: Effect) -> Ending {
    match effect {
        Effect::NotApplied => Ending::Released,
        Effect::Unknown => Ending::Unknown,
    }
}
