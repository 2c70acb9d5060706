use axum::Router;
use tower::Layer;
use tower_ballast::{Policies, http::Body};

use super::{Hyper, Retrying};

pub(super) fn server(app: Router) -> Router {
    let policies = Policies::parse("app", "timeout.attempt = '50ms'").unwrap();
    app.layer(policies.service("app").unwrap().http_server())
}

pub(super) fn client(hyper: Hyper) -> impl Retrying<Body> {
    let toml = "retry = { max_attempts = 3, base_delay = '10ms' }";
    let policies = Policies::parse("api", toml).unwrap();
    policies.service("api").unwrap().http_client().layer(hyper)
}
