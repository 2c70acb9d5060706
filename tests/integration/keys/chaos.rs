//! A short form of `benches/chaos.py`.

use std::process::Command;

use ballast_tests::{Postgres, ballast, repo_root};

#[test]
#[ignore = "needs PostgreSQL and Python"]
fn no_payment_is_made_twice_by_failing_proxies() {
    let server = Postgres::start();
    let output = Command::new("python3")
        .arg(repo_root().join("benches/chaos.py"))
        .arg(ballast().get_program())
        .args(["--store", &server.url()])
        .args(["--keys", "1200", "--faults", "12", "--seed", "1"])
        .output()
        .unwrap();
    let said = [output.stdout, output.stderr].concat();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&said)
    );
}
