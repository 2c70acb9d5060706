use std::time::Duration;

use axum::{Router, error_handling::HandleErrorLayer};
use http::{Response, StatusCode};
use hyper::body::Incoming;
use tower::Layer;
use tower_resilience_retry::{ExponentialRandomBackoff, RetryLayer};
use tower_resilience_timelimiter::TimeLimiterLayer;

use super::{Hyper, Req, Retrying};

pub(super) fn server(app: Router) -> Router {
    let to_504 = HandleErrorLayer::new(async |_| StatusCode::GATEWAY_TIMEOUT);
    let limit = TimeLimiterLayer::builder().timeout_duration(Duration::from_millis(50));
    app.layer((to_504, limit.build()))
}

pub(super) fn client(hyper: Hyper) -> impl Retrying<Incoming> {
    let backoff = ExponentialRandomBackoff::new(Duration::from_millis(10), 0.5).unwrap();
    RetryLayer::builder()
        .max_attempts_fn(|req: &Req| if req.method().is_idempotent() { 3 } else { 1 })
        .backoff(backoff)
        .retry_on_response(|response: &Response<Incoming>| response.status().is_server_error())
        .build()
        .layer(hyper)
}
