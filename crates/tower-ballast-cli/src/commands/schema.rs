//! `ballast schema`

use std::process::ExitCode;

use crate::output;

pub(super) fn run() -> anyhow::Result<ExitCode> {
    output::print(tower_ballast::policy::json_schema().trim_end())?;
    Ok(ExitCode::SUCCESS)
}
