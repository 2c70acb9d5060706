use std::{fmt, panic::AssertUnwindSafe, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};

use super::{Attempt, Exit, TEMPFAIL};
use crate::error::chain;

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// An error by which a closure asks for a tier 1 retry, as a command does by exiting with 75.
#[derive(Debug)]
pub struct Transient(BoxError);

impl Transient {
    /// Marks `error` as worth another attempt.
    pub fn new(error: impl Into<BoxError>) -> Self {
        Self(error.into())
    }
}

impl fmt::Display for Transient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Transient {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source()
    }
}

/// A step written as an async closure. It ends as a command would, with its error in the log.
#[derive(Clone)]
pub(crate) struct Function(
    Arc<dyn Fn(Attempt) -> BoxFuture<'static, Result<(), BoxError>> + Send + Sync>,
);

impl Function {
    pub(crate) fn new<F, Fut>(function: F) -> Self
    where
        F: Fn(Attempt) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        Self(Arc::new(move |attempt| function(attempt).boxed()))
    }

    pub(crate) async fn call(&self, attempt: &Attempt) -> Exit {
        let work = AssertUnwindSafe(async { (self.0)(attempt.clone()).await });
        let (code, message) = match work.catch_unwind().await {
            Ok(Ok(())) => return Exit::Code(0),
            Ok(Err(error)) => (
                if error.is::<Transient>() { TEMPFAIL } else { 1 },
                chain(&*error),
            ),
            Err(_) => (101, "the closure panicked".into()),
        };
        if let Err(error) = tokio::fs::write(attempt.stderr(), message).await {
            tracing::warn!(%error, step = attempt.step(), "cannot write the step's log");
        }
        Exit::Code(code)
    }
}
