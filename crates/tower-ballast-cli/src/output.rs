//! How every command prints its result and its failure.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::process::ExitCode;

use serde::Serialize;
use tower_ballast::policy::PolicyError;

/// A mistake in the arguments that the argument parser could not see. It exits with 2.
#[derive(Debug)]
pub(crate) struct WrongCall(pub(crate) String);

impl Display for WrongCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for WrongCall {}

/// Prints a line. A reader that has had enough, such as `head`, is not an error.
pub(crate) fn print(text: impl Display) -> io::Result<()> {
    match writeln!(io::stdout().lock(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

pub(crate) fn print_json(report: &impl Serialize) -> anyhow::Result<()> {
    Ok(print(serde_json::to_string_pretty(report)?)?)
}

/// Prints a report as JSON or as text.
pub(crate) fn print_report(report: &(impl Serialize + Display), json: bool) -> anyhow::Result<()> {
    if json {
        print_json(report)
    } else {
        Ok(print(report.to_string().trim_end())?)
    }
}

pub(crate) fn report_error(error: &anyhow::Error) -> ExitCode {
    report_error_to(io::stderr(), error)
}

pub(crate) fn report_error_to(mut log: impl Write, error: &anyhow::Error) -> ExitCode {
    let of_proxy = error.downcast_ref::<tower_ballast_proxy::Error>();
    let problems = error.downcast_ref::<PolicyError>();
    let _ = match problems.or_else(|| of_proxy?.policy_error()) {
        Some(problems) => writeln!(log, "{problems}"),
        None => writeln!(log, "error: {error:#}"),
    };
    let is_bad_option = of_proxy.is_some_and(tower_ballast_proxy::Error::is_bad_option);
    ExitCode::from(if error.is::<WrongCall>() || is_bad_option {
        2
    } else {
        1
    })
}
