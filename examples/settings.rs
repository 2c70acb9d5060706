//! Policies with no policy file: from setters, and from a program's own configuration.

use std::time::Duration;

use serde::Deserialize;
use tower_ballast::policy::{Config, PolicySet};
use tower_ballast::{BoxError, Policies};

#[derive(Deserialize)]
struct AppConfig {
    port: u16,
    policies: PolicySet,
}

const APP_CONFIG: &str = r#"
port = 8080

[policies.defaults]
retry.max_attempts = 3

[policies.orders]
timeout.attempt = "2s"

[policies.stock]
preset = "http-api"
"#;

fn main() -> Result<(), BoxError> {
    let orders = Config::new()
        .retry(|retry| retry.max_attempts(3))
        .timeout(|timeout| timeout.attempt(Duration::from_secs(2)));
    let stock = Config::new().preset("http-api");
    let policies = Policies::new([("orders", orders), ("stock", stock)])?;
    show(&policies)?;

    let app: AppConfig = toml::from_str(APP_CONFIG)?;
    let policies = Policies::from(app.policies);
    println!("port {}", app.port);
    show(&policies)
}

fn show(policies: &Policies) -> Result<(), BoxError> {
    let policy = policies.service("orders")?.policy();
    let attempts: u32 = policy.settings().retry.max_attempts;
    let limit: Duration = policy.settings().timeout.attempt;
    println!("orders: {attempts} attempts of at most {limit:?}");
    Ok(())
}
