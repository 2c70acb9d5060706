//! The stack as a reqwest-middleware.

use std::io;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::{Extensions, Request, Response};
use http_body_util::BodyExt;
use reqwest_middleware::{Middleware, Next};
use tokio::sync::{mpsc, oneshot};
use tower::{Layer, service_fn};
use tower_ballast::http::Body;
use tower_ballast::{BoxError, Context, Error};
use tracing::{Instrument, Span};

use super::attempt::{self, Sent};
use super::witness::Witness;
use super::{Ballast, InMemory};

/// The stack's service must own what it uses, and the rest of the chain is only lent to `handle`.
/// So the service hands each attempt over, and `handle` sends it.
struct Attempt {
    request: reqwest::Request,
    context: Context,
    span: Span,
    reply: oneshot::Sender<reqwest_middleware::Result<reqwest::Response>>,
}

impl Attempt {
    /// Gives the extensions as the chain left them, unless the stack has given the attempt up.
    async fn send(mut self, next: Next<'_>, mut extensions: Extensions) -> Option<Extensions> {
        let sending = async { next.run(self.request, &mut extensions).await };
        let result = tokio::select! {
            biased;
            () = self.reply.closed() => return None,
            result = self.context.scope(sending).instrument(self.span) => result,
        };
        self.reply.send(result).ok().map(|()| extensions)
    }
}

#[async_trait::async_trait]
impl Middleware for Ballast {
    async fn handle(
        &self,
        request: reqwest::Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        let (queue, mut queued) = mpsc::channel(1);
        let (may_redirect, given) = (self.unseen.redirects, extensions.clone());
        let attempt = move |request| hand_over(queue.clone(), request, may_redirect);
        let layer = self.service.http_client().without_resume();
        let stack = layer.layer(service_fn(attempt));
        let call = super::send(request, self.unseen, given.clone(), stack);
        let (mut call, mut sending) = (std::pin::pin!(call), FuturesUnordered::new());
        loop {
            tokio::select! {
                biased;
                result = &mut call => return result.map_err(reqwest_middleware::Error::middleware),
                Some(attempt) = queued.recv() => {
                    sending.push(Attempt::send(attempt, next.clone(), given.clone()));
                }
                Some(left) = sending.next() => extensions.extend(left.unwrap_or_default()),
            }
        }
    }
}

async fn hand_over(
    queue: mpsc::Sender<Attempt>,
    request: Request<Body>,
    may_redirect: bool,
) -> Result<Response<Body>, BoxError> {
    let (head, body) = request.into_parts();
    // Bytes stay bytes, which later middleware may sign or copy.
    let body = match head.extensions.get::<InMemory>().is_some() {
        true => reqwest::Body::from(body.collect().await?.to_bytes()),
        false => reqwest::Body::wrap(body),
    };
    let is_empty = body.as_bytes().is_some_and(<[u8]>::is_empty);
    let request = reqwest::Request::try_from(Request::from_parts(head, body));
    let mut request = request.map_err(attempt::cause)?;
    if is_empty {
        *request.body_mut() = None;
    }
    let sent = Sent::of(&request, Witness::Absent { may_redirect });
    let (reply, replied) = oneshot::channel();
    let attempt = Attempt {
        request,
        context: Context::current(),
        span: Span::current(),
        reply,
    };
    // If nobody takes it, its reply is dropped.
    let _ = queue.send(attempt).await;
    // As a nested call's, such an error has an unknown effect and is not held against the backend.
    let not_the_backends = |cause: BoxError| Err(Error::invalid_request(cause).into());
    match replied.await {
        Ok(Ok(response)) => sent.conclude(Ok(response)),
        Ok(Err(reqwest_middleware::Error::Reqwest(error))) => sent.conclude(Err(error)),
        Ok(Err(reqwest_middleware::Error::Middleware(error))) => not_the_backends(
            anyhow::Error::reallocate_into_boxed_dyn_error_without_backtrace(error),
        ),
        Err(_) => not_the_backends(io::Error::other("the caller dropped the request").into()),
    }
}
