//! One attempt, made by reqwest.

use std::io;
use std::pin::pin;

use http::{Extensions, HeaderValue, Request, Response};
use http_body_util::BodyExt;
use reqwest::{Client, ResponseBuilderExt, Url};
use tower_ballast::http::{Body, Unseen};
use tower_ballast::{BoxError, Effect};

use super::InMemory;
use super::witness::Witness;

pub(super) async fn send(
    client: Client,
    request: Request<Body>,
) -> Result<Response<Body>, BoxError> {
    let (head, body) = request.into_parts();
    let may_redirect = head.extensions.get().is_none_or(|it: &Unseen| it.redirects);
    let (witness, body) = if head.extensions.get::<InMemory>().is_some() {
        Witness::of_bytes(body.collect().await?.to_bytes())
    } else {
        Witness::of_stream(body)
    };
    let request = reqwest::Request::try_from(Request::from_parts(head, body)).map_err(cause)?;
    let witness = match may_redirect {
        true => witness,
        false => Witness::Absent { may_redirect },
    };
    let sent = Sent::of(&request, witness);
    // Kept alive, because the witness tells by what this future still holds.
    let mut exchange = pin!(client.execute(request));
    sent.conclude(exchange.as_mut().await)
}

/// What it takes to judge a request's result, once reqwest has the request.
pub(super) struct Sent {
    may_write: bool,
    url: Url,
    witness: Witness,
}

impl Sent {
    pub(super) fn of(request: &reqwest::Request, witness: Witness) -> Self {
        Self {
            may_write: !request.method().is_safe(),
            url: request.url().clone(),
            witness,
        }
    }

    pub(super) fn conclude(
        self,
        result: reqwest::Result<reqwest::Response>,
    ) -> Result<Response<Body>, BoxError> {
        let response = match result {
            Ok(response) => response,
            Err(error) if self.may_write && self.failed_after_redirect(&error) => {
                // With a refused connection or stream as its cause, this would read as "nothing was sent".
                let message = self.witness.explain(&error.without_url());
                return Err(io::Error::new(io::ErrorKind::NotConnected, message).into());
            }
            Err(error) => return Err(cause(error)),
        };
        let url = response.url().clone();
        let failed = response.error_for_status_ref().is_err();
        let mut response = Response::from(response).map(|body| Body::new(body.map_err(cause)));
        if self.may_write && failed && (url != self.url || self.witness.may_have_become_a_get()) {
            // The page that a write redirects to may refuse, when the write itself is done.
            let unknown = HeaderValue::from_static(Effect::Unknown.as_str());
            response.headers_mut().insert("ballast-effect", unknown);
        }
        response.extensions_mut().extend(url_extension(url));
        Ok(response)
    }

    fn failed_after_redirect(&self, error: &reqwest::Error) -> bool {
        let may_prove_nothing_was_sent =
            error.is_connect() || (error.is_request() && !error.is_timeout());
        may_prove_nothing_was_sent && self.witness.may_have_become_a_get()
    }
}

/// What makes `reqwest::Response::url` work. Only a response builder can make it.
pub(super) fn url_extension(url: Url) -> Extensions {
    let mut builder = Response::builder().url(url);
    builder
        .extensions_mut()
        .map(std::mem::take)
        .unwrap_or_default()
}

/// reqwest's error with no URL, and with its timeouts in a type that the stack knows.
pub(super) fn cause(error: reqwest::Error) -> BoxError {
    let error = error.without_url();
    if error.is_timeout() {
        io::Error::new(io::ErrorKind::TimedOut, error).into()
    } else {
        error.into()
    }
}
