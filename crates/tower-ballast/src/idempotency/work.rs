//! One keyed call. Claim, work and storing run in a task that no caller can cancel.

use std::any::Any;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tower::Service;
use tracing::Instrument;
use tracing::instrument::WithSubscriber;

use super::refusal::Refusal;
use super::{Claim, Codec, Ending, Fingerprint, Plan};
use crate::context::{Call, Context, Progress};
use crate::outcome::{BoxError, Category, Effect, Error, ErrorKind, Failure};
use crate::protocol::{Protocol, judge};

/// Layers further in obey the deadline and report it better, so they get this long to do so.
const GRACE: Duration = Duration::from_millis(100);

tokio::task_local! {
    static CLAIM: Arc<Claim>;
}

impl Claim {
    /// The claim whose work is running: `Some` in a handler or closure that was called with a key.
    ///
    /// Its [`key`](Claim::key) can [`derive`](super::Key::derive) keys for outgoing calls. It does
    /// not follow `tokio::spawn` or a `Buffer`: read it first, and move it.
    pub fn current() -> Option<Arc<Claim>> {
        CLAIM.try_with(Arc::clone).ok()
    }
}

pub(super) struct Work<S, P, Req> {
    /// Ready for one call.
    pub(super) inner: S,
    pub(super) protocol: P,
    pub(super) request: Req,
}

/// What the task sends to its caller.
enum Answer<Res> {
    /// With the account of a retry layer further in, which cannot cross tasks by itself.
    Result(Result<Res, Error>, Option<Progress>),
    Panic(Box<dyn Any + Send>),
}

impl<Res> From<Error> for Answer<Res> {
    fn from(error: Error) -> Self {
        Self::Result(Err(error), None)
    }
}

impl<S, P, Req> Work<S, P, Req>
where
    S: Service<Req> + Send + 'static,
    S::Response: Send + 'static,
    S::Error: Into<BoxError> + 'static,
    S::Future: Send,
    P: Protocol<Req, S::Response> + Send + 'static,
    Req: Send + 'static,
{
    /// The caller's side. Until the request has been read, dropping it leaves no trace.
    pub(super) fn start(
        self,
        codec: impl Codec<Req, S::Response>,
        plan: Arc<Plan>,
        mut claim: Claim,
        call: Call,
        context: Context,
    ) -> BoxFuture<'static, Result<S::Response, Error>> {
        Box::pin(async move {
            let refuse = |refusal| plan.refuse(refusal, call.id);
            let (request, fingerprint) = codec
                .fingerprint(self.request)
                .await
                .map_err(|cause| refuse(Refusal::Unreadable(cause)))?;
            // Consent is checked for the caller's subject, so another's result must not be served.
            let subject = claim.subject.as_deref().unwrap_or_default();
            claim.fingerprint = Fingerprint::of([fingerprint.as_bytes(), subject.as_bytes()]);

            let admitted = plan
                .keeper
                .admit()
                .map_err(|(code, why)| refuse(Refusal::NotNow(code, why)))?;
            let (reply, answer) = oneshot::channel();
            let task =
                Work { request, ..self }.own(codec, plan.clone(), Arc::new(claim), call, reply);
            let task = context
                .without_deadline()
                .scope(task)
                .map(|()| drop(admitted));
            tokio::spawn(task.in_current_span().with_current_subscriber());

            match answer.await {
                Ok(Answer::Result(result, progress)) => {
                    if let Some(progress) = progress {
                        progress.leave(call.id);
                    }
                    result
                }
                Ok(Answer::Panic(panic)) => resume_unwind(panic),
                Err(_) => Err(refuse(Refusal::Lost)),
            }
        })
    }

    /// The task.
    async fn own(
        self,
        codec: impl Codec<Req, S::Response>,
        plan: Arc<Plan>,
        claim: Arc<Claim>,
        call: Call,
        reply: oneshot::Sender<Answer<S::Response>>,
    ) {
        // The caller may have gone. Its retry will find the result.
        let send = move |answer| drop(reply.send(answer));
        let found = plan.acquire(&claim).await;
        if let Some(found) = found.transpose() {
            drop(self);
            let store_failed = matches!(found, Err(Refusal::StoreDown(_)));
            let replay =
                found.and_then(|stored| codec.decode(stored).map_err(Refusal::Undecodable));
            let replay = replay.inspect(|_| plan.report("replayed"));
            send(Answer::Result(
                replay.map_err(|refusal| plan.refuse(refusal, call.id)),
                None,
            ));
            if store_failed {
                plan.withdraw(&claim).await;
            }
            return;
        }

        let total = plan.settings.total;
        let context = total
            .into_iter()
            .fold(Context::current(), Context::with_timeout);
        let work = CLAIM.scope(
            claim.clone(),
            context.scope(self.run(codec, claim.max_result, call)),
        );
        let limit = total.unwrap_or(Duration::MAX).saturating_add(GRACE);
        let (answer, ending) = tokio::select! {
            biased;
            ended = timeout(limit, AssertUnwindSafe(work).catch_unwind()) => match ended {
                Ok(Ok(ended)) => ended,
                Ok(Err(panic)) => (Answer::Panic(panic), Ending::Unknown),
                Err(_) => {
                    let (failure, why) = (Failure::from_code(Failure::TIMEOUT), "the keyed work ran out of time");
                    (Error::new(ErrorKind::Timeout, call.id, failure, why).into(), Ending::Unknown)
                }
            },
            () = plan.hold(&claim) => return send(plan.refuse(Refusal::Lost, call.id).into()),
        };
        plan.settle(&claim, claim.fit(ending), || send(answer))
            .await;
    }

    async fn run(
        self,
        codec: impl Codec<Req, S::Response>,
        limit: usize,
        call: Call,
    ) -> (Answer<S::Response>, Ending) {
        let Self {
            mut inner,
            protocol,
            request,
        } = self;
        let mut result = {
            let mut future = pin!(call.resumed().hand_down(|| inner.call(request)));
            poll_fn(move |cx| {
                // A retry layer above, whose caller hung up, may have left its account on this thread.
                Progress::clear();
                future
                    .as_mut()
                    .poll(cx)
                    .map_err(|error| Error::from_inner(error, call.id))
            })
            .await
        };
        let progress = Progress::of(call.id);
        Progress::clear();

        // A retry layer has already judged its error, and knows of the attempts before it.
        let failure = if result.is_ok() || progress.is_none() {
            judge(&protocol, &mut result)
        } else {
            None
        };
        let (result, ending) = match result {
            Ok(response) => match codec.judge(&response, keeps(failure.as_ref(), progress)) {
                Ok(()) => {
                    let (response, ending) = codec.encode(response, limit).await;
                    (Ok(response), ending)
                }
                Err(effect) => (Ok(response), ending_after(effect)),
            },
            Err(error) => {
                let ending = ending_after(error.effect());
                (Err(error), ending)
            }
        };
        (Answer::Result(result, progress), ending)
    }
}

/// Whether a response is the work's result. A plain rejection, such as a declined card, is one.
fn keeps(failure: Option<&Failure>, progress: Option<Progress>) -> Result<(), Effect> {
    let Some(failure) = failure else {
        return Ok(());
    };
    let effect = progress.map_or(failure.effect(), |progress| progress.effect);
    let rejected = failure.category() == Category::Client && !failure.is_transient();
    if effect == Effect::Unknown && rejected {
        Ok(())
    } else {
        Err(effect)
    }
}

fn ending_after(effect: Effect) -> Ending {
    match effect {
        Effect::NotApplied => Ending::Released,
        Effect::Unknown => Ending::Unknown,
    }
}
