//! The admin port, which has limits of its own so that callers cannot crowd it out.

use axum::Router;
use http::{Request, Response};
use hyper::body::Incoming;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use crate::caller::InFlight;
use crate::listener::{Handler, Listener};
use crate::{Error, Limits};

/// Serves `router` at `address` until the runtime ends, and gives its URL.
pub async fn serve_admin(address: &str, router: Router) -> Result<String, Error> {
    let listener = Listener::bind(address, None, Limits::for_admin()).await;
    let listener = listener.map_err(Error)?;
    let url = listener.url().map_err(|error| Error(error.into()))?;
    tokio::spawn(listener.serve(router, CancellationToken::new()));
    Ok(url)
}

impl Handler for Router {
    type Body = axum::body::Body;

    async fn handle(&self, request: Request<Incoming>, _: InFlight) -> Response<Self::Body> {
        let Ok(response) = self.clone().oneshot(request).await;
        response
    }
}
