//! Runs each test of `clients.py`.

use std::process::Command;

use ballast_tests::{Minio, ballast, installed, repo_root};

fn run(test: &str, args: &[&str]) {
    let dir = tempfile::tempdir().unwrap();
    let output = Command::new(installed("python-clients", "venv/bin/python"))
        .arg(repo_root().join("tests/integration/web/clients.py"))
        .arg(ballast().get_program())
        .arg(test)
        .args(args)
        // No client may find a proxy, an endpoint or credentials by itself.
        .env_clear()
        .env("HOME", dir.path())
        .env("AWS_EC2_METADATA_DISABLED", "true")
        .current_dir(&dir)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
#[ignore = "needs python-clients"]
fn openai_streams_and_adds_no_retries_of_its_own() {
    run("openai", &[]);
}

#[test]
#[ignore = "needs python-clients and minio"]
fn boto3_keeps_its_signatures_and_its_retries_do_not_multiply() {
    let minio = Minio::start();
    run(
        "boto3",
        &[
            &minio.http_url(),
            Minio::ACCESS_KEY,
            Minio::SECRET_KEY,
            Minio::BUCKET,
        ],
    );
}

#[test]
#[ignore = "needs python-clients"]
fn grpcio_streams_gets_the_right_statuses_and_adds_no_retries_of_its_own() {
    run("grpcio", &[]);
}

#[test]
#[ignore = "needs python-clients"]
fn websockets_pass_after_a_retried_handshake() {
    run("websockets", &[]);
}

#[test]
#[ignore = "needs python-clients and rclone"]
fn rclone_moves_and_copies_on_a_webdav_server() {
    let rclone = installed("rclone", "usr/bin/rclone");
    run("rclone", &[rclone.to_str().unwrap()]);
}
