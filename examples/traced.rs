//! A service that calls another, with traces and metrics.
//!
//! ```sh
//! OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:4318 \
//!   cargo run -p ballast-examples --example traced -- 127.0.0.1:8080 http://127.0.0.1:9000/stock
//! curl 127.0.0.1:8080/items/rope
//! curl 127.0.0.1:8080/metrics
//! ```

use axum::body::Body;
use axum::http::{Request, StatusCode, Uri};
use axum::{Router, routing::get};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{Layer, ServiceExt};
use tower_ballast::{BoxError, Policies};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let telemetry = tower_ballast_otel::init("shop")?;
    let render = telemetry.metrics_renderer();

    let args: Vec<String> = std::env::args().skip(1).collect();
    let [listen, upstream] = &args[..] else {
        return Err("usage: traced LISTEN_ADDR UPSTREAM_URL".into());
    };
    let upstream: Uri = upstream.parse()?;

    let stock = Policies::parse("stock", "")?
        .service("stock")?
        .http_client();
    let stock = stock.layer(Client::builder(TokioExecutor::new()).build_http());
    let item = async move || {
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = upstream;
        let response = stock.oneshot(request).await;
        response.map_or(StatusCode::BAD_GATEWAY, |response| response.status())
    };
    let shop = Policies::parse("shop", "")?.service("shop")?;
    let app = Router::new()
        .route("/items/{name}", get(item))
        .layer(shop.http_server())
        .route("/metrics", get(async move || render()));

    let listener = tokio::net::TcpListener::bind(listen).await?;
    tokio::select! {
        served = axum::serve(listener, app) => served?,
        stopped = tokio::signal::ctrl_c() => stopped?,
    }
    Ok(())
}
