//! Delivery by HTTP.

use std::sync::Arc;

use http::{Request, Response, StatusCode, Uri, header::CONTENT_TYPE};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tower::{Layer, Service, ServiceExt};
use tower_ballast::{
    BoxError, Failure, Repeat, Report, ServicePolicy, http::Body, idempotency::Trail,
};

use super::{Message, Relay, queue::Lease, relay::Setback};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

impl Relay {
    /// Like [`run`](Self::run), but POSTs each payload to `url`, with `policy`'s HTTP stack around
    /// `client`. Any 2xx is a delivery. A message that may have reached one endpoint or fallback is
    /// sent to no other.
    ///
    /// `Idempotency-Key` holds the message's key. `baggage` holds its metadata, with
    /// `ballast.partition` and `ballast.run_id`. `Content-Type` is the metadata's `content-type`, or
    /// else `application/json`.
    pub async fn post<S, R>(
        &self,
        policy: &ServicePolicy,
        client: S,
        url: Uri,
        stop: impl Future<Output = ()>,
    ) where
        S: Service<Request<Body>, Response = Response<R>, Future: Send> + Clone + Send + 'static,
        S::Error: Into<BoxError> + 'static,
        R: http_body::Body<Error: Into<BoxError>> + Send + 'static,
    {
        let client = policy.http_client().layer(client);
        let post = move |lease: Arc<Lease>| {
            let client = client.clone();
            let mut request = request(&lease.message, url.clone());
            if let (Ok(request), false) = (&mut request, self.shared_keys) {
                request.extensions_mut().insert::<Arc<dyn Trail>>(lease);
            }
            async move {
                let invalid = |error: http::Error| {
                    Setback::new(&Failure::permanent("InvalidRequest"), error.to_string())
                };
                delivered(client.oneshot(request.map_err(invalid)?).await?)
            }
        };
        self.serve(post, stop).await;
    }
}

fn request(message: &Message, url: Uri) -> http::Result<Request<Body>> {
    let ours = [
        ("ballast.partition", Some(message.partition())),
        ("ballast.run_id", message.run_id()),
    ];
    let ours = ours
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)));
    let theirs = message
        .metadata()
        .iter()
        .map(|(name, value)| (name.as_str(), value.as_str()));
    let escape = |text| utf8_percent_encode(text, ESCAPED);
    let baggage: Vec<_> = ours
        .chain(theirs)
        .map(|(name, value)| format!("{}={}", escape(name), escape(value)))
        .collect();
    Request::post(url)
        .header("idempotency-key", message.key())
        .header("baggage", baggage.join(","))
        .header(
            CONTENT_TYPE,
            message
                .metadata()
                .get("content-type")
                .map_or("application/json", String::as_str),
        )
        .extension(Repeat::Safe)
        .body(message.payload().to_vec().into())
}

/// A receiver that is still working on an earlier copy answers 409, with a body of its own choice.
fn is_in_flight(response: &Response<Body>) -> bool {
    let is_final = response
        .headers()
        .get("x-should-retry")
        .is_some_and(|value| value == "false");
    response.status() == StatusCode::CONFLICT && !is_final
}

fn delivered(response: Response<Body>) -> Result<(), Setback> {
    let why = format!("the receiver answered {}", response.status());
    match response
        .extensions()
        .get::<Report>()
        .filter(|report| report.stop().is_some())
    {
        Some(report) if is_in_flight(&response) => Err(Setback::of(report, why).passing()),
        Some(report) => Err(Setback::of(report, why)),
        None if response.status().is_success() => Ok(()),
        None => Err(Setback::new(&Failure::permanent("NotAccepted"), why)),
    }
}
