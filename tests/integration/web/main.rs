//! reqwest against nginx, model calls against llama.cpp, and real clients through the proxy.

mod clients;
mod declared;
mod grpc;
mod http2;
mod llama;
mod middleware;
mod nginx;
mod services;

use tower_ballast::{Policies, Report, ServicePolicy};

fn policy(toml: &str) -> ServicePolicy {
    let policies = Policies::parse("web", toml).unwrap();
    policies.service("web").unwrap()
}

fn client() -> reqwest::Client {
    client_builder().build().unwrap()
}

fn client_builder() -> reqwest::ClientBuilder {
    #[allow(deprecated, reason = "ring builds without CMake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder = reqwest::Client::builder().no_proxy();
    builder.retry(reqwest::retry::never())
}

fn report(response: &reqwest::Response) -> &Report {
    response.extensions().get().expect("the call had a failure")
}

/// What an example prints. It must succeed.
fn run_example(name: &str, args: &[&str]) -> String {
    let output = ballast_tests::example(name).args(args).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}
