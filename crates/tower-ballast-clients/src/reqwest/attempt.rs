//! One attempt, made by reqwest.

use std::io;
use std::pin::pin;

use http::{Extensions, HeaderValue, Request, Response};
use http_body_util::BodyExt;
use reqwest::{Client, ResponseBuilderExt, Url};
use tower_ballast::http::Body;
use tower_ballast::{BoxError, Effect};

use super::witness::Witness;

pub(super) async fn send(
    client: Client,
    request: Request<Body>,
    in_memory: bool,
) -> Result<Response<Body>, BoxError> {
    let may_write = !request.method().is_safe();
    let (head, body) = request.into_parts();
    let (witness, body) = if in_memory {
        Witness::of_bytes(body.collect().await?.to_bytes())
    } else {
        Witness::of_stream(body)
    };
    let request = reqwest::Request::try_from(Request::from_parts(head, body)).map_err(cause)?;
    let asked = request.url().clone();

    // Kept alive, because the witness tells by what this future still holds.
    let mut exchange = pin!(client.execute(request));
    let response = match exchange.as_mut().await {
        Ok(response) => response,
        Err(error) if may_write && failed_after_redirect(&error, &witness) => {
            // With a refused connection or stream as its cause, this would read as "nothing was sent".
            let message = "the request was redirected to a server that did not answer";
            return Err(io::Error::new(io::ErrorKind::NotConnected, message).into());
        }
        Err(error) => return Err(cause(error)),
    };

    let url = response.url().clone();
    let failed = response.error_for_status_ref().is_err();
    let mut response = Response::from(response).map(|body| Body::new(body.map_err(cause)));
    if may_write && failed && (url != asked || witness.became_a_get()) {
        // The page that a write redirects to may refuse, when the write itself is done.
        let unknown = HeaderValue::from_static(Effect::Unknown.as_str());
        response.headers_mut().insert("ballast-effect", unknown);
    }
    response.extensions_mut().extend(url_extension(url));
    Ok(response)
}

fn failed_after_redirect(error: &reqwest::Error, witness: &Witness) -> bool {
    if error.is_connect() {
        witness.reached_a_server()
    } else {
        error.is_request() && !error.is_timeout() && witness.became_a_get()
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
fn cause(error: reqwest::Error) -> BoxError {
    let error = error.without_url();
    if error.is_timeout() {
        io::Error::new(io::ErrorKind::TimedOut, error).into()
    } else {
        error.into()
    }
}
