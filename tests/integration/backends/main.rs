//! Storage and database clients against real servers.

mod aws_sdk;
mod downloads;
mod drivers;
mod etl;
mod neo4j;
mod object_store;
mod publish;
mod signatures;
mod sql;

use std::process::Command;

use tower_ballast::{Policies, ServicePolicy};

/// A policy with short sleeps and long limits. `settings` are dotted keys that replace its own.
fn policy(settings: &[&str]) -> ServicePolicy {
    let usual = [
        "retry.base_delay = '5ms'",
        "retry.max_delay = '200ms'",
        "timeout.attempt = '2m'",
        "timeout.total = '5m'",
        "breaker.enabled = false",
    ];
    let key = |line: &str| line.split(' ').next().map(str::to_owned);
    let kept = usual
        .iter()
        .filter(|line| settings.iter().all(|own| key(own) != key(line)));
    let toml = kept.chain(settings).copied().collect::<Vec<_>>().join("\n");
    Policies::parse("test", &toml)
        .unwrap()
        .service("test")
        .unwrap()
}

/// A policy that outlasts a server's restart.
fn patient() -> ServicePolicy {
    policy(&[
        "retry.max_attempts = 1000",
        "retry.max_delay = '1s'",
        "retry.budget.burst = 1000",
    ])
}

/// Bytes in which a shifted or repeated piece would show.
fn content(length: usize) -> Vec<u8> {
    let mut bytes = (0..251).collect::<Vec<u8>>().repeat(length / 251 + 1);
    bytes.truncate(length);
    bytes
}

/// Reads an object with curl.
fn stored(minio: &ballast_tests::Minio, key: &str) -> Vec<u8> {
    let copy = tempfile::NamedTempFile::new().unwrap();
    minio
        .s3(&format!("/{key}"), &["-o", copy.path().to_str().unwrap()])
        .unwrap();
    std::fs::read(copy).unwrap()
}

/// Runs a program from the root of the checkout, and gives what it printed.
fn output_of(command: &mut Command) -> String {
    let output = command
        .current_dir(ballast_tests::repo_root())
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}
