//! Builds and finds the workspace's programs. Cargo does that only for a package's own.

use std::collections::HashMap;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, PoisonError};

use serde_json::Value;

/// The root of the checkout.
pub fn repo_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .expect("this package is tests/integration")
}

/// The `ballast` command: the one that `BALLAST_BIN` names, or else freshly built.
pub fn ballast() -> Command {
    let given = env::var_os("BALLAST_BIN").map(PathBuf::from);
    Command::new(given.unwrap_or_else(|| built("crates/tower-ballast-cli", "bin", "ballast")))
}

/// A program of the `examples/` member, freshly built.
pub fn example(name: &str) -> Command {
    Command::new(built("examples", "example", name))
}

fn built(package: &str, kind: &str, name: &str) -> PathBuf {
    static BUILT: LazyLock<Mutex<HashMap<String, PathBuf>>> = LazyLock::new(Mutex::default);
    let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
    let program = built.entry(format!("{kind} {name}"));
    program
        .or_insert_with(|| build(package, kind, name))
        .clone()
}

fn build(package: &str, kind: &str, name: &str) -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(repo_root().join(package));
    cargo.args(["build", "--message-format=json-render-diagnostics"]);
    if env::var_os("BALLAST_TEST_WORKSPACE").is_some() {
        // This selects the features that `cargo test --workspace` did, so nothing is compiled again.
        cargo.args(["--workspace", "--bins", "--examples"]);
    } else {
        cargo.args([&format!("--{kind}"), name]);
    }
    // Cargo set these for this test. Build scripts watch them, and would rebuild their dependents.
    for (variable, _) in env::vars_os() {
        let text = variable.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(&variable);
        }
    }
    let output = cargo.output().expect("cargo runs");
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{name} does not build:\n{errors}");
    String::from_utf8_lossy(&output.stdout)
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|message| message["target"]["name"] == name && message["target"]["kind"][0] == kind)
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .unwrap_or_else(|| panic!("cargo built no {kind} called {name}"))
}
