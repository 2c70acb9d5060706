//! Resumes a download that is cut, unseen by its reader.
//!
//! Each resume is a call of the same stack, so breakers, governance and limits apply to it.

mod body;
mod content;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::{Request, Response};
use tokio::time::Instant;

use super::headers::IDEMPOTENCY_KEY;
use super::protocol::SavedRequest;
use super::{Body, Http, ReplayBody, deadline};
use crate::context::{Context, earliest};
use crate::engine::Plan;
use crate::outcome::{Error, Repeat, Report};
use crate::protocol::Protocol;
use body::Resuming;
use content::Content;

pub(super) type Reply = BoxFuture<'static, Result<Response<Body>, Error>>;

/// What it takes to ask for the rest of a GET's response. One allocation, whatever the client.
pub(super) struct Download<F: ?Sized = dyn Fn(Request<Body>) -> Option<Reply> + Send> {
    request: SavedRequest,
    plan: Arc<Plan>,
    /// The caller's, with the call's total deadline.
    context: Context,
    send: F,
}

impl Download {
    /// Keeps a GET, unless it must be sent only once. `send` calls the stack again.
    pub(super) fn keep<B: ReplayBody>(
        http: &Http,
        plan: &Arc<Plan>,
        request: &mut Request<B>,
        send: impl Fn(Request<Body>) -> Option<Reply> + Send + 'static,
    ) -> Option<Box<Self>> {
        let repeat = Repeat::stated(request.extensions().get().copied(), plan.retry.repeat);
        // Under the same key, a part of the content could be stored as the whole result.
        if repeat == Some(Repeat::Never)
            || request.headers().contains_key(&IDEMPOTENCY_KEY)
            || !request.body_mut().save(0).is_empty()
        {
            return None;
        }
        let limit = earliest(plan.total, deadline::read(request.headers()));
        Some(Box::new(Download {
            request: http.save(request),
            plan: plan.clone(),
            context: limit
                .into_iter()
                .fold(Context::current(), Context::with_timeout),
            send,
        }))
    }

    /// Gives `response` a body that resumes, if its head allows that.
    pub(super) fn watch(self: Box<Self>, response: &mut Response<Body>) {
        if response.body().is_streaming()
            && let Some(content) = Content::of(response)
        {
            let (attempts, body) = (attempts(response), std::mem::take(response.body_mut()));
            *response.body_mut() = Body::new(Resuming::new(self, content, body, attempts));
        }
    }

    /// Under `timeout.idle` a body has no deadline, so the total limit runs from the last progress.
    fn renew_deadline(&mut self, now: Instant) {
        if self.plan.idle.is_some() {
            let deadline = self.plan.total.and_then(|total| now.checked_add(total));
            self.context = std::mem::take(&mut self.context).until(deadline);
        }
    }
}

fn attempts(response: &Response<Body>) -> u32 {
    response.extensions().get().map_or(1, Report::attempts)
}
