//! A call or an attempt under governance, as a future drives it.

use std::sync::{Arc, Mutex};
use std::task::{self, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::GovernancePlan;
use super::check::{Check, Position};
use crate::context::{Context, Offer};
use crate::outcome::{Error, Failure};
use crate::protocol::Protocol;
use crate::support::{Internal, lock};

/// It holds nothing of the caller's, so that services and requests need not be `Send`.
pub(crate) struct Governed {
    pub(super) check: Arc<Check>,
    /// The check, and later the call's last entry. Boxed because gates and ledgers are. The
    /// lock only keeps the future that holds it `Sync`.
    wait: Option<Mutex<BoxFuture<'static, Result<(), Error>>>>,
    is_sent: bool,
}

impl Governed {
    /// Starts the check. Poll it, and make the call, within `context`.
    pub(crate) fn open<Req, Res>(
        plan: &Arc<GovernancePlan>,
        position: Position,
        offer: Offer,
        protocol: &impl Protocol<Req, Res>,
        request: &mut Req,
        context: &mut Context,
    ) -> Self {
        let mut declared = protocol.declaration(request).cloned().unwrap_or_default();
        declared.may_be_redirected =
            plan.follows_redirects || protocol.may_be_redirected(request, Internal);
        let names = protocol.names(request);
        let check = Check::open(plan.clone(), position, offer, names, declared, context);
        let digest = check.needs_digest().then(|| protocol.digest(request));
        let check = Arc::new(check);
        Self {
            wait: Some(check.clone().run(digest.flatten()).boxed().into()),
            check,
            is_sent: false,
        }
    }

    /// Gives `Ok` when the request may be sent, which it then must be.
    pub(crate) fn poll_check(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        ready!(self.poll_wait(cx))?;
        self.check.note_sent();
        self.is_sent = true;
        Poll::Ready(Ok(()))
    }

    /// Takes the result into account. [`poll_wait`](Self::poll_wait) then waits for its entry.
    pub(crate) fn close(&mut self, failure: Option<&Failure>, error: Option<&Error>) {
        if std::mem::take(&mut self.is_sent)
            && let Some(write) = self.check.close(failure, error)
        {
            let check = self.check.clone();
            let written = async move { drop(check.in_time(write).await) };
            self.wait = Some(written.map(Ok).boxed().into());
        }
    }

    pub(crate) fn poll_wait(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        let Some(wait) = &mut self.wait else {
            return Poll::Ready(Ok(()));
        };
        let result = ready!(lock(wait).poll_unpin(cx));
        self.wait = None;
        Poll::Ready(result)
    }
}

impl Drop for Governed {
    fn drop(&mut self) {
        if self.is_sent {
            self.check.abandon();
        }
    }
}
