//! A slow server that sheds what it has no room for, with its metrics on a second port.

use std::time::Duration;

use axum::{Router, routing::get};
use tokio::net::TcpListener;
use tower_ballast::{BoxError, Policies, http::Admin};

async fn stock() -> &'static str {
    tokio::time::sleep(Duration::from_millis(500)).await;
    "12 ropes\n"
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let telemetry = tower_ballast_otel::init("stock")?;
    let policies = Policies::load("config")?;

    let app = Router::new()
        .route("/stock", get(stock))
        .layer(policies.service("stock-server")?.http_server());
    let admin = Admin::new(&policies).metrics(telemetry.metrics_renderer());

    tokio::try_join!(
        axum::serve(TcpListener::bind("127.0.0.1:8080").await?, app),
        axum::serve(TcpListener::bind("127.0.0.1:9090").await?, admin.router()),
    )?;
    Ok(())
}
