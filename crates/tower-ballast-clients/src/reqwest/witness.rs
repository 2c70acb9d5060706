//! Finds out whether reqwest followed a redirect, which it does not report.
//!
//! A POST that is applied and answered with 303 can still end in a refused connection or a 429, from
//! the page that it was sent on to. Taken at face value, those would have the POST sent again. What
//! reqwest did with the body tells them apart. If reqwest ever changes that, the witness errs towards
//! "redirected", and so towards not retrying.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{self, Poll};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use tower_ballast::Error;
use tower_ballast::http::Body;

pub(super) enum Witness {
    /// reqwest keeps bytes to follow a 307 with, and lets go of them when it turns to GET.
    Kept(Arc<Bytes>),
    /// Any other body is first looked at when there is a connection to send it on.
    Touched(Arc<AtomicBool>),
    /// None is needed if redirects are off. None can be had in a chain of middleware, which drops
    /// reqwest's future, and all that it held, before it gives a result.
    Absent { may_redirect: bool },
}

impl Witness {
    pub(super) fn of_bytes(bytes: Bytes) -> (Self, reqwest::Body) {
        // reqwest does not keep an empty body.
        if bytes.is_empty() {
            return Self::of_stream(Body::empty());
        }
        let bytes = Arc::new(bytes);
        let body = Bytes::from_owner(Lent(bytes.clone()));
        (Self::Kept(bytes), body.into())
    }

    pub(super) fn of_stream(body: Body) -> (Self, reqwest::Body) {
        let touched = Arc::<AtomicBool>::default();
        let witness = Self::Touched(touched.clone());
        (witness, reqwest::Body::wrap(Watched { body, touched }))
    }

    pub(super) fn may_have_become_a_get(&self) -> bool {
        match self {
            Self::Kept(bytes) => Arc::strong_count(bytes) == 1,
            // Once it has been sent, such a body shows nothing more.
            Self::Touched(touched) => touched.load(Ordering::Acquire),
            Self::Absent { may_redirect } => *may_redirect,
        }
    }

    /// Words for an error that came, or may have come, after a redirect.
    pub(super) fn explain(&self, error: &(dyn std::error::Error + 'static)) -> String {
        let causes = std::iter::successors(Some(error), |error| error.source());
        let root = causes.last().unwrap_or(error);
        match self {
            Self::Kept(_) => {
                format!("the request was redirected to a server that did not answer: {root}")
            }
            _ => format!("the request failed, perhaps after a redirect: {root}"),
        }
    }
}

struct Lent(Arc<Bytes>);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

struct Watched {
    body: Body,
    touched: Arc<AtomicBool>,
}

impl http_body::Body for Watched {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        self.touched.store(true, Ordering::Release);
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.touched.store(true, Ordering::Release);
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
