//! Asks the stock server once, and says how that went.

use axum::http::Request;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{ServiceBuilder, ServiceExt};
use tower_ballast::{BoxError, Policies, Report, http::Body};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let policies = Policies::load("config")?;
    let stock = ServiceBuilder::new()
        .layer(policies.service("stock")?.http_client())
        .service(Client::builder(TokioExecutor::new()).build_http());

    let request = Request::get("http://127.0.0.1:8080/stock").body(Body::empty())?;
    match stock.oneshot(request).await {
        Ok(response) => {
            let report = response.extensions().get::<Report>();
            let attempts = report.map_or(1, Report::attempts);
            println!("{} at attempt {attempts}", response.status());
        }
        Err(error) => println!("{error}\neffect: {:?}", error.effect()),
    }
    Ok(())
}
