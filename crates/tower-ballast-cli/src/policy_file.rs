//! The `FILE` argument of the commands that work on one service.

use std::path::Path;

use tower_ballast::policy::{Policy, PolicySet};

use crate::output::WrongCall;

pub(crate) fn require_existing(path: &Path) -> Result<(), WrongCall> {
    match path.try_exists() {
        Ok(false) => Err(WrongCall(format!(
            "{}: no such file or folder",
            path.display()
        ))),
        // Any other trouble is reported by whoever reads it.
        Ok(true) | Err(_) => Ok(()),
    }
}

/// Loads one service's file, and prints its warnings to standard error.
pub(crate) fn load(file: &Path) -> anyhow::Result<(PolicySet, Policy)> {
    require_existing(file)?;
    let not_a_service = || {
        WrongCall(format!(
            "{} is not one service's policy file",
            file.display()
        ))
    };
    if file.is_dir() {
        return Err(not_a_service().into());
    }
    let set = PolicySet::load(file)?;
    let policy = set.iter().next().ok_or_else(not_a_service)?.clone();
    for warning in set.warnings() {
        eprintln!("{warning}");
    }
    Ok((set, policy))
}
