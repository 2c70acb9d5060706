use std::sync::Arc;
use std::time::Duration;

use axum::{Router, response::IntoResponse};
use http::StatusCode;
use hyper::body::Incoming;
use seatbelt::{RecoveryInfo, ResilienceContext, retry::Retry, timeout::Timeout};
use tick::Clock;
use tower::{Layer, layer::layer_fn};

use super::{Hyper, Reply, Req, Retrying};

pub(super) fn server(app: Router) -> Router {
    let timeout = Timeout::layer("app", &ResilienceContext::new(Clock::new_tokio()))
        .timeout(Duration::from_millis(50))
        .timeout_output(|_| Ok(StatusCode::GATEWAY_TIMEOUT.into_response()));
    let timeout = Arc::new(timeout);
    app.layer(layer_fn(move |route| timeout.layer(route)))
}

pub(super) fn client(hyper: Hyper) -> impl Retrying<Incoming> {
    Retry::layer("api", &ResilienceContext::new(Clock::new_tokio()))
        .clone_input()
        .enable_if(|request: &Req| request.method().is_idempotent())
        .recovery_with(|reply: &Reply, _| match reply {
            Ok(response) if !response.status().is_server_error() => RecoveryInfo::never(),
            _ => RecoveryInfo::retry(),
        })
        .max_retry_attempts(2)
        .layer(hyper)
}
