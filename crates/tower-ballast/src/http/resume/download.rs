//! What is kept of a GET, so that it can be sent again.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::header::ETAG;
use http::{Request, Response};
use tokio::time::Instant;

use crate::context::Context;
use crate::engine::Plan;
use crate::http::headers::IDEMPOTENCY_KEY;
use crate::http::saved::SavedRequest;
use crate::http::{Body, labels};
use crate::outcome::{Error, Repeat, RepeatFacts};
use crate::stack::ServicePolicy;

pub(in crate::http) type Reply = BoxFuture<'static, Result<Response<Body>, Error>>;

/// Calls the client's stack again.
pub(in crate::http) type SendAgain = Arc<dyn Fn(Request<Body>) -> Option<Reply> + Send + Sync>;

/// A call's request and total deadline, on their way out of the stack among its response's extensions.
#[derive(Clone)]
pub(in crate::http) struct Asked(Arc<SavedRequest>, Option<Instant>);

impl Asked {
    /// Most responses cannot be resumed, and cost no more than this look.
    #[inline]
    pub(in crate::http) fn note(
        request: SavedRequest,
        deadline: Option<Instant>,
        response: &mut Response<Body>,
    ) {
        if request.is_get_without_body() && response.headers().contains_key(ETAG) {
            let asked = Self(Arc::new(request), deadline);
            response.extensions_mut().insert(asked);
        }
    }
}

/// What it takes to ask for the rest of a GET's response.
pub(in crate::http) struct Download {
    pub(super) request: Arc<SavedRequest>,
    pub(super) plan: Arc<Plan>,
    /// The caller's, with the call's total deadline.
    pub(super) context: Context,
    pub(super) send: SendAgain,
}

impl Download {
    /// `None` for a GET that must be sent only once.
    pub(in crate::http) fn of(
        Asked(saved, deadline): Asked,
        service: &ServicePolicy,
        context: Context,
        send: SendAgain,
    ) -> Option<Self> {
        let (request, current) = (saved.restore::<Body>()?, service.current());
        let plan = current.operation(labels::operation(&request)).resuming()?;
        let facts = RepeatFacts {
            marked: request.extensions().get().copied(),
            by_nature: Repeat::Safe,
            has_key: request.headers().contains_key(&IDEMPOTENCY_KEY),
        };
        // Under the same key, a part of the content could be stored as the whole result.
        let is_once = facts.has_key || !facts.is_safe(plan.settings.repeat.stated());
        (!is_once).then(|| Self {
            request: saved,
            plan: plan.clone(),
            context: context.until(deadline),
            send,
        })
    }

    /// Under `timeout.idle` a body has no deadline, so the total limit runs from the last progress.
    pub(super) fn renew_deadline(&mut self, now: Instant) {
        if self.plan.idle().is_some() {
            let deadline = self.plan.total().and_then(|total| now.checked_add(total));
            self.context = std::mem::take(&mut self.context).until(deadline);
        }
    }
}
