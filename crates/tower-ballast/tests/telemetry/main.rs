//! Spans, metrics, the status and the run summary, on a paused clock.

mod metrics;
mod spans;
mod status;
mod summary;

use std::sync::atomic::{AtomicUsize, Ordering};

use tower_ballast::{Effect, Error, Failure, Policies, Repeat, ServicePolicy};

/// The step of a script that never answers.
const HANG: &str = "hang";

fn service(policy: &str) -> (Policies, ServicePolicy) {
    let policies = Policies::parse("api", policy).unwrap();
    let service = policies.service("api").unwrap();
    (policies, service)
}

/// One safe call to `node`, whose attempts fail with these codes in turn, and then succeed.
async fn call(service: &ServicePolicy, node: &str, codes: &[&str]) -> Result<(), Error> {
    let sent = AtomicUsize::new(0);
    let call = service
        .call()
        .node(node.to_owned())
        .operation("load")
        .repeat(Repeat::Safe);
    let call = call.classifier(|result| {
        let code = std::error::Error::source(result.err()?)?.to_string();
        Some(Failure::from_code(code).with_effect(Effect::Unknown))
    });
    call.run(|| async {
        match codes.get(sent.fetch_add(1, Ordering::Relaxed)) {
            Some(&HANG) => std::future::pending().await,
            Some(code) => Err((*code).to_owned()),
            None => Ok(()),
        }
    })
    .await
}
