//! `ballast check`

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use serde::Serialize;
use tower_ballast::policy::{PolicySet, Problem, Severity};
use tower_ballast_proxy::RouteOptions;

use crate::simulation::scenario_file;
use crate::{output, policy_file};

/// Files that are not policies, by the end of their name, and what finds their problems.
type Checker = fn(&Path) -> Vec<Problem>;
const OTHER_KINDS: &[(&str, Checker)] = &[
    (".scenario.toml", scenario_file::check),
    #[cfg(unix)]
    (".job.toml", |path| tower_ballast_replay::Job::check(path)),
    #[cfg(not(unix))]
    (".job.toml", |path| {
        vec![Problem::error(UNIX_ONLY).in_file(path, None)]
    }),
];

#[cfg(not(unix))]
const UNIX_ONLY: &str = "jobs can be run and checked only on Unix";

/// Files that stand beside policies, and so are caught by `ballast check config/*`.
const PASSED_OVER: &[&str] = &[".schema.json", ".cedar", ".md"];

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Policy files, jobs (NAME.job.toml), scenarios (NAME.scenario.toml), or folders of them
    #[arg(required_unless_present = "run", value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// A recorded run or replay, or `last`: its retries, approvals, lineage, telemetry and bundle
    #[arg(long, value_name = "RUN")]
    run: Option<String>,
    #[cfg(unix)]
    #[command(flatten)]
    place: super::jobs::Place,
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut report = Report::default();
    for path in &args.paths {
        policy_file::require_existing(path)?;
        if path.is_dir() {
            report
                .check_folder(path)
                .with_context(|| format!("cannot read {}", path.display()))?;
        } else {
            report.check_file(path);
        }
    }
    if let Some(run) = &args.run {
        #[cfg(unix)]
        report.problems.extend(args.place.check(run)?);
        #[cfg(not(unix))]
        report
            .problems
            .push(Problem::error(format!("run {run}: {UNIX_ONLY}")));
        report.run = args.run;
    } else if report.files.is_empty() && report.problems.is_empty() {
        report
            .problems
            .push(Problem::error("none of these is a policy or job file"));
    }
    report.ok = if args.strict {
        report.problems.is_empty()
    } else {
        report.count(Severity::Error) == 0
    };
    output::print_report(&report, args.json)?;
    Ok(if report.ok {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn check_policies(path: &Path) -> Vec<Problem> {
    match PolicySet::load(path) {
        Ok(set) => {
            let bad_rules = set.iter().filter_map(|policy| policy.check_rules().err());
            let bad_rules = bad_rules.flat_map(|error| error.problems().to_vec());
            let bad_routes = check_routes(&set).into_iter();
            set.warnings()
                .iter()
                .cloned()
                .chain(bad_rules)
                .chain(bad_routes.map(|problem| problem.in_file(path, None)))
                .collect()
        }
        Err(error) => error.problems().to_vec(),
    }
}

/// A bad TLS file is only a warning, because such files are often put in place at deployment.
fn check_routes(set: &PolicySet) -> Vec<Problem> {
    match RouteOptions::default().plan(set) {
        Ok(_) => (set.iter().flat_map(tower_ballast_proxy::check_tls_files))
            .map(|why| Problem::warning(format!("{why:#}")))
            .collect(),
        Err(why) => vec![Problem::error(format!("{why:#}"))],
    }
}

fn has_suffix(path: &Path, suffix: &str) -> bool {
    path.to_string_lossy()
        .to_ascii_lowercase()
        .ends_with(suffix)
}

fn other_checker(path: &Path) -> Option<Checker> {
    OTHER_KINDS
        .iter()
        .find(|(suffix, _)| has_suffix(path, suffix))
        .map(|(_, checker)| *checker)
}

#[derive(Debug, Default, Serialize)]
struct Report {
    ok: bool,
    files: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    run: Option<String>,
    problems: Vec<Problem>,
}

impl Report {
    fn check_file(&mut self, path: &Path) {
        if !PASSED_OVER.iter().any(|suffix| has_suffix(path, suffix)) {
            let problems = match other_checker(path) {
                Some(checker) => checker(path),
                None => check_policies(path),
            };
            self.add(&[path.to_owned()], problems);
        }
    }

    fn check_folder(&mut self, folder: &Path) -> anyhow::Result<()> {
        let mut others = Vec::new();
        for entry in folder.read_dir()? {
            let entry = entry?;
            let hidden = entry.file_name().to_string_lossy().starts_with('.');
            others
                .extend(Some(entry.path()).filter(|path| !hidden && other_checker(path).is_some()));
        }
        others.sort();
        let policies = PolicySet::files_in(folder)?;
        // A folder of jobs needs no policy, but an empty folder must not pass for a good one.
        if !policies.is_empty() || others.is_empty() {
            let problems = check_policies(folder);
            self.add(&policies, problems);
        }
        others.iter().for_each(|path| self.check_file(path));
        Ok(())
    }

    /// Files of one folder share its defaults, whose problems are listed once.
    fn add(&mut self, files: &[PathBuf], problems: Vec<Problem>) {
        self.files
            .extend(files.iter().map(|file| file.display().to_string()));
        for problem in problems {
            if !self.problems.contains(&problem) {
                self.problems.push(problem);
            }
        }
    }

    fn count(&self, severity: Severity) -> usize {
        self.problems
            .iter()
            .filter(|problem| problem.severity() == severity)
            .count()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for problem in &self.problems {
            writeln!(f, "{problem}")?;
        }
        let counted = |count: usize, noun: &str| {
            format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
        };
        if self.run.is_some() {
            f.write_str("1 run and ")?;
        }
        write!(
            f,
            "{} checked: {}, {}",
            counted(self.files.len(), "file"),
            counted(self.count(Severity::Error), "error"),
            counted(self.count(Severity::Warning), "warning"),
        )
    }
}
