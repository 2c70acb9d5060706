//! Follows the consent of what outlives its call with no time limit: a WebSocket, or a response stream.

use std::pin::Pin;
use std::sync::Mutex;
use std::task::{self, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::Request;
use http_body::{Frame, SizeHint};

use super::{Body, labels};
use crate::context::Context;
use crate::governance::Declaration;
use crate::outcome::{CallId, Category, Error, ErrorKind, Failure};
use crate::policy::{Requirement, Settings};
use crate::stack::ServicePolicy;
use crate::support::lock;

/// Another process may withdraw consent, so it has to be looked up again and again.
const LOOK_UP_EVERY: Duration = Duration::from_secs(1);

impl ServicePolicy {
    /// A future that ends once `request` would be denied for lack of consent. Close its upgraded
    /// connection then, as the proxy does.
    ///
    /// The subject is that of `context`. Consent is looked up once a second, under the
    /// policy then in force, and a look-up that fails counts as a withdrawal.
    pub fn consent_ended<B>(
        &self,
        request: &Request<B>,
        context: &Context,
    ) -> impl Future<Output = ()> + Send + use<B> {
        let subject = context.subject().map(str::to_owned);
        follow(self.clone(), labels::head_of(request), subject)
    }
}

async fn follow(service: ServicePolicy, mut head: Request<()>, subject: Option<String>) {
    let declared = head.extensions_mut().remove::<Declaration>();
    let declared = declared.unwrap_or_default();
    loop {
        tokio::time::sleep(LOOK_UP_EVERY).await;
        let rules = {
            let current = service.current();
            labels::match_served_operation(&current.policy, &mut head);
            current.operation(labels::operation(&head)).governance()
        };
        if let Some(rules) = rules
            && !rules.has_consent(subject.as_deref(), &declared).await
        {
            return;
        }
    }
}

/// The end of the consent that a response stream needs. The lock only keeps its holder `Sync`.
pub(super) struct StreamConsent(Mutex<BoxFuture<'static, ()>>);

impl StreamConsent {
    /// `None` if the request needs no consent, or if its response ends with `timeout.attempt` anyway.
    #[inline]
    pub(super) fn of<B>(
        service: &ServicePolicy,
        settings: &Settings,
        request: &Request<B>,
    ) -> Option<Self> {
        let rules = settings.timeout.idle.and(settings.governance.as_ref())?;
        (rules.enabled && rules.require.contains(&Requirement::Consent)).then(|| {
            let subject = Context::current().subject().map(str::to_owned);
            let ended = follow(service.clone(), labels::head_of(request), subject);
            Self(Mutex::new(Box::pin(ended)))
        })
    }

    /// Makes `body` fail once the consent has ended.
    pub(super) fn guard(self, body: &mut Body) {
        if body.is_streaming() {
            *body = Body::new(Consented {
                body: std::mem::take(body),
                consent: self,
            });
        }
    }
}

struct Consented {
    body: Body,
    consent: StreamConsent,
}

impl http_body::Body for Consented {
    type Data = Bytes;
    type Error = Error;

    // The `Body` around this one drops it after an error, which cancels the exchange.
    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        if lock(&self.consent.0).poll_unpin(cx).is_pending() {
            return Pin::new(&mut self.body).poll_frame(cx);
        }
        let failure = Failure::permanent("NoConsent").with_category(Category::Refused);
        let message = "denied: consent has ended, or could not be looked up";
        let error = Error::new(ErrorKind::Denied, CallId::NONE, failure, message);
        Poll::Ready(Some(Err(error)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
