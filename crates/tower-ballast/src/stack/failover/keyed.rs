//! A failover under one claim of its key, whichever transport does the work.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task;

use tower::Service;

use super::FailoverCall;
use crate::context::{Context, Link, Offer};
use crate::engine::Plan;
use crate::governance::{Governed, Position};
use crate::idempotency::{Codec, KeyedCall};
use crate::outcome::Error;
use crate::protocol::{Protocol, Stamp, judge};
use crate::stack::ServicePolicy;
use crate::timeout::{TimeLimit, Timer};

/// The caller's side of a keyed failover.
pub(super) struct KeyedFailover<P, C> {
    pub(super) service: ServicePolicy,
    pub(super) plan: Arc<Plan>,
    pub(super) protocol: P,
    pub(super) claim: KeyedCall<P, C>,
    pub(super) link: Link,
    pub(super) offer: Offer,
    pub(super) limit: TimeLimit,
}

impl<P: Send + 'static, C> KeyedFailover<P, C> {
    /// Admits the call, claims its key, and waits for the task that tries the transports.
    pub(super) async fn run<S, Req, Res>(
        self,
        mut request: Req,
        stacks: Vec<S>,
    ) -> Result<Res, Error>
    where
        S: Service<Req, Response = Res, Error = Error, Future: Send> + Send + 'static,
        P: Protocol<Req, Res, Saved: Send>,
        C: Codec<Req, Res>,
        Req: Send + 'static,
        Res: Send + 'static,
    {
        let Self {
            service,
            plan,
            protocol,
            claim,
            mut link,
            offer,
            limit,
        } = self;
        if limit.is_over() {
            return link.finish(Err(Error::expired(link.call)));
        }
        // Each transport admits the call too, but a stored result reaches none of them.
        let mut context = Context::current().until(limit.deadline);
        let mut governed = plan.governance.as_ref().map(|rules| {
            let (position, request) = (Position::Admission, &mut request);
            Governed::open(rules, position, offer, &protocol, request, &mut context)
        });
        if let Some(governed) = &mut governed
            && let Err(denial) = poll_fn(|cx| context.enter(|| governed.poll_check(cx))).await
        {
            return link.finish(Err(denial));
        }

        let (call, total, sender) = (link.call, plan.total(), protocol.clone());
        let work = move |mut request| async move {
            // The work outlives an impatient caller, and so does not keep that caller's deadline.
            if let (Some(total), Some(_)) = (total, sender.time_left(&request)) {
                sender.stamp(&mut request, Stamp::TimeLeft(total));
            }
            let failover = FailoverCall::admit(&service, sender, &mut request, Link::new(call))?;
            failover.run(request, stacks).await
        };
        let mut work = pin!(Some(claim.run(request, call, Context::current(), work)));
        let mut timer = pin!(Timer::default());
        let mut result = poll_fn(|cx| {
            let timer = |at, cx: &mut task::Context<'_>| timer.as_mut().poll_until(at, cx);
            limit.poll(work.as_mut(), &mut link, timer, &plan.events, cx)
        })
        .await;

        // If the time ran out, the work goes on without its caller, and has no ending to record yet.
        if let Some(mut governed) = governed.filter(|_| work.is_some()) {
            let failure = link.lend(|| judge(&protocol, &mut result));
            context.enter(|| governed.close(failure.as_ref(), result.as_ref().err()));
            poll_fn(|cx| context.enter(|| governed.poll_wait(cx))).await?;
        }
        link.finish(result)
    }
}
