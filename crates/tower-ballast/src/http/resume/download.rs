//! What is kept of a GET, so that it can be sent again.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::{Request, Response};
use tokio::time::Instant;

use crate::context::{Context, earliest};
use crate::engine::Plan;
use crate::http::headers::IDEMPOTENCY_KEY;
use crate::http::protocol::SavedRequest;
use crate::http::{Body, Http, ReplayBody, deadline};
use crate::outcome::{Error, Repeat};
use crate::protocol::Protocol;

pub(in crate::http) type Reply = BoxFuture<'static, Result<Response<Body>, Error>>;

/// What it takes to ask for the rest of a GET's response. One allocation, whatever the client.
pub(in crate::http) struct Download<F: ?Sized = dyn Fn(Request<Body>) -> Option<Reply> + Send> {
    pub(super) request: SavedRequest,
    pub(super) plan: Arc<Plan>,
    /// The caller's, with the call's total deadline.
    pub(super) context: Context,
    pub(super) send: F,
}

impl Download {
    /// Keeps a GET, unless it must be sent only once. `send` calls the stack again.
    pub(in crate::http) fn keep<B: ReplayBody>(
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

    /// Under `timeout.idle` a body has no deadline, so the total limit runs from the last progress.
    pub(super) fn renew_deadline(&mut self, now: Instant) {
        if self.plan.idle.is_some() {
            let deadline = self.plan.total.and_then(|total| now.checked_add(total));
            self.context = std::mem::take(&mut self.context).until(deadline);
        }
    }
}
