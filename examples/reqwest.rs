//! A reqwest request through the stack: `cargo run --example reqwest -- URL`.

use tower_ballast::{BoxError, Policies, Report};
use tower_ballast_clients::reqwest::SendThrough;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::args().nth(1).ok_or("usage: reqwest URL")?;
    // Not needed with reqwest's default features.
    #[allow(deprecated, reason = "ring builds without CMake")]
    let _ = rustls::crypto::ring::default_provider().install_default();

    let policies = Policies::parse("api", "preset = 'http-api'\nretry.max_attempts = 3")?;
    let api = policies.service("api")?;
    let client = reqwest::Client::builder()
        .retry(reqwest::retry::never())
        .build()?;

    let request = client.get(url).header("accept", "application/json");
    let response = request.send_through(&api).await?;

    let report = response.extensions().get::<Report>();
    let attempts = report.map_or(1, Report::attempts);
    println!("{}, attempts: {attempts}", response.status());
    println!("{}", response.text().await?);
    Ok(())
}
