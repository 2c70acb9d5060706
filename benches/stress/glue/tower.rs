use std::time::Duration;

use axum::{Router, error_handling::HandleErrorLayer};
use http::StatusCode;
use hyper::body::Incoming;
use tower::retry::backoff::{Backoff, ExponentialBackoff, ExponentialBackoffMaker, MakeBackoff};
use tower::retry::{Policy, Retry};
use tower::timeout::TimeoutLayer;
use tower::util::rng::HasherRng;

use super::{Hyper, Req, Retrying};

type Res = http::Response<Incoming>;

pub(super) fn server(app: Router) -> Router {
    let to_504 = HandleErrorLayer::new(async |_| StatusCode::GATEWAY_TIMEOUT);
    app.layer((to_504, TimeoutLayer::new(Duration::from_millis(50))))
}

pub(super) fn client(hyper: Hyper) -> impl Retrying<Incoming> {
    let (min, max) = (Duration::from_millis(10), Duration::from_secs(30));
    let mut maker = ExponentialBackoffMaker::new(min, max, 0.5, HasherRng::new()).unwrap();
    Retry::new(Retries(2, maker.make_backoff()), hyper)
}

#[derive(Clone)]
struct Retries(u32, ExponentialBackoff);

impl<E> Policy<Req, Res, E> for Retries {
    type Future = tokio::time::Sleep;

    fn retry(&mut self, _: &mut Req, reply: &mut Result<Res, E>) -> Option<Self::Future> {
        self.0 = self.0.checked_sub(1)?;
        let is_final = matches!(reply, Ok(response) if !response.status().is_server_error());
        (!is_final).then(|| self.1.next_backoff())
    }

    fn clone_request(&mut self, request: &Req) -> Option<Req> {
        request.method().is_idempotent().then(|| request.clone())
    }
}
