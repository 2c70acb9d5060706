//! The stack in reqwest-middleware, under a cache that also coalesces requests:
//! `cargo run --example cached -- URL`.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use moka::future::Cache;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use tower_ballast::{BoxError, Policies};
use tower_ballast_clients::reqwest::Ballast;

async fn fetch(client: &ClientWithMiddleware, url: &str) -> reqwest_middleware::Result<Arc<str>> {
    let response = client.get(url).send().await?.error_for_status()?;
    Ok(response.text().await?.into())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::args().nth(1).ok_or("usage: cached URL")?;
    // Not needed with reqwest's default features.
    #[allow(deprecated, reason = "ring builds without CMake")]
    let _ = rustls::crypto::ring::default_provider().install_default();

    let api = Policies::parse("api", "preset = 'http-api'")?.service("api")?;
    let client = reqwest::Client::builder().retry(reqwest::retry::never());
    let client = ClientBuilder::new(client.build()?)
        .with(Ballast::new(&api))
        .build();

    let cache: Cache<String, Arc<str>> = Cache::builder()
        .max_capacity(10_000)
        .time_to_live(Duration::from_secs(60))
        .build();
    let get = || cache.try_get_with_by_ref(&url, fetch(&client, &url));

    let texts = try_join_all((0..20).map(|_| get())).await?;
    println!("{} callers got: {}", texts.len(), texts[0]);
    Ok(())
}
