//! `ballast init`

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail};
use clap::builder::{PossibleValue, PossibleValuesParser};
use tower_ballast::policy::reading::format_duration;
use tower_ballast::policy::{Environment, PolicySet};

use crate::output::{self, WrongCall};

/// Each preset, what it is for, and the advice that is particular to it.
const PRESETS: [(&str, &str, &str); 6] = [
    (
        "http-api",
        "an HTTP or gRPC API",
        include_str!("http.toml.in"),
    ),
    (
        "s3-metadata",
        "small requests to an object store",
        include_str!("storage.toml.in"),
    ),
    (
        "raster-download",
        "large downloads",
        include_str!("download.toml.in"),
    ),
    (
        "vector-ingest",
        "batches of writes to an HTTP API",
        include_str!("http.toml.in"),
    ),
    (
        "neo4j-write",
        "write transactions to Neo4j",
        include_str!("neo4j.toml.in"),
    ),
    ("model", "a model server", include_str!("model.toml.in")),
];

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The file to create, such as config/weather-api.toml. It names the service
    file: PathBuf,
    /// The kind of backend
    #[arg(long, default_value = "http-api", ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(PRESETS.map(|(name, purpose, _)| PossibleValue::new(name).help(purpose))))]
    preset: String,
}

pub(super) fn run(Args { file, preset }: Args) -> anyhow::Result<ExitCode> {
    check_name(&file)?;
    let text = policy(&preset)?;
    let path = file.display();
    match create(&file, &text) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists && file.is_file() => {
            bail!("{path} already exists, and was left as it is")
        }
        created => created.with_context(|| format!("cannot write {path}"))?,
    }
    output::print(format_args!(
        "wrote {path}; `ballast explain` shows all of its settings"
    ))?;
    Ok(ExitCode::SUCCESS)
}

/// Refuses a name that a folder of policies would not take for a service's.
fn check_name(file: &Path) -> Result<(), WrongCall> {
    let name = file
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_ascii_lowercase();
    let is_other = |service: &str| {
        let is_hidden = service.is_empty() || service.starts_with('.');
        is_hidden
            || service == "defaults"
            || service.ends_with(".job")
            || service.ends_with(".scenario")
    };
    match name.strip_suffix(".toml") {
        Some(service) if !is_other(service) => Ok(()),
        _ => Err(WrongCall(format!(
            "{} is not a service's policy file: name it SERVICE.toml",
            file.display()
        ))),
    }
}

fn create(file: &Path, text: &str) -> io::Result<()> {
    file.parent().map_or(Ok(()), fs::create_dir_all)?;
    File::create_new(file)?.write_all(text.as_bytes())
}

/// The values in its comments are asked of the preset, so that they cannot go stale.
fn policy(preset: &str) -> anyhow::Result<String> {
    let known = PRESETS
        .iter()
        .find(|(name, ..)| name.eq_ignore_ascii_case(preset));
    let (name, purpose, advice) = known.context("there is no such preset")?;
    let mut text = include_str!("common.toml.in")
        .replace("{preset}", name)
        .replace("{purpose}", purpose)
        .replace("{advice}\n", advice);
    let set = PolicySet::parse_with("new", &text, &Environment::default())?;
    let settings = set.get("new")?.settings();
    let times = [
        ("timeout.attempt", Some(settings.timeout.attempt)),
        ("timeout.total", Some(settings.timeout.total)),
        ("timeout.idle", settings.timeout.idle),
        ("retry.base_delay", Some(settings.retry.base_delay)),
        ("warmup.max", settings.warmup.map(|warmup| warmup.max)),
    ];
    for (key, time) in times {
        if let Some(time) = time.map(format_duration) {
            text = text.replace(&format!("{key} = {{time}}"), &format!("{key} = \"{time}\""));
        }
    }
    Ok(text.replace("{max_attempts}", &settings.retry.max_attempts.to_string()))
}
