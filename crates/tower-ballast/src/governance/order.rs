//! Makes a [`GovernanceLayer`](super::GovernanceLayer) hold above a retry or a wait. It leaves its check
//! in the context, and the layer that has waited repeats it.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::Governed;
use super::check::Check;
use crate::context::{Context, Offer};
use crate::outcome::Error;
use crate::protocol::Protocol;

/// The checks that the work in hand has passed in layers further out, innermost last.
pub(crate) struct OuterChecks(Vec<Arc<Check>>);

impl OuterChecks {
    /// Adds the check that `governed` has passed to those of `context`.
    pub(super) fn add(governed: &Governed, context: &mut Context) {
        if governed.check.is_of_an_attempt() {
            let outer = context.enter(Self::current);
            let mut checks = outer.map_or_else(Vec::new, |outer| outer.0.clone());
            checks.push(governed.check.clone());
            context.set_checks(Some(Arc::new(Self(checks))));
        }
    }

    #[inline]
    pub(crate) fn current() -> Option<Arc<Self>> {
        Context::checks()
    }

    /// Makes the checks again for the attempt on `offer`, within `context`. `is_counted` says that
    /// the asking layer makes the retries, and so records them.
    pub(crate) fn repeat<P: Protocol<Req, Res>, Req, Res>(
        &self,
        (offer, is_counted): (Offer, bool),
        protocol: &P,
        request: &mut Req,
        mut context: Context,
    ) -> BoxFuture<'static, Result<(), Error>> {
        let is_erasure = protocol.declaration(request).is_some_and(|it| it.erasure);
        let mut checks = Vec::new();
        for outer in &self.0 {
            let mut check = outer.again(offer, context.deadline());
            let is_same_call = outer.is_of(offer.call);
            if is_same_call {
                check.send_to(protocol.names(request).node);
            } else if is_erasure {
                continue;
            }
            let digest = (is_same_call && check.needs_digest()).then(|| protocol.digest(request));
            let is_retry = is_same_call && is_counted && offer.attempt > 1;
            checks.push(Arc::new(check).run_again(digest.flatten(), is_retry));
        }
        // A gate may make calls of its own, which must not ask it again.
        context.set_checks(None);
        Box::pin(context.scope(async move {
            for check in checks {
                check.await?;
            }
            Ok(())
        }))
    }
}
