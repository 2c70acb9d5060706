mod config;
mod diagnostics;
mod precedence;
mod spelling;

use std::fs;

use tempfile::TempDir;

use super::{Environment, Policy, PolicySet, Problem};

fn parse(toml: &str) -> Policy {
    parse_in(toml, &[])
}

fn parse_in(toml: &str, variables: &[(&str, &str)]) -> Policy {
    let set = PolicySet::parse_with("my-api", toml, &variables.iter().copied().collect()).unwrap();
    set.get("my-api").unwrap().clone()
}

/// Errors and warnings alike.
fn problems(toml: &str) -> Vec<Problem> {
    match PolicySet::parse_with("my-api", toml, &Environment::default()) {
        Ok(set) => set.warnings().to_vec(),
        Err(error) => error.problems().to_vec(),
    }
}

fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

fn load(folder: &TempDir) -> Result<PolicySet, super::PolicyError> {
    PolicySet::load_with(folder.path(), &Environment::default())
}
