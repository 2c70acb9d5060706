//! Starting values for each kind of backend.

pub(crate) const NAMES: &[&str] = &[
    "http-api",
    "s3-metadata",
    "raster-download",
    "vector-ingest",
    "neo4j-write",
    "model",
];

const MODEL: &[(&str, &str)] = &[
    ("repeat", "inference"),
    ("timeout.idle", "30s"),
    ("warmup.max", "5m"),
];

/// Each path that the preset `name`, one of [`NAMES`], sets, with its value as text.
pub(super) fn settings(name: &str) -> Vec<(&'static str, &'static str)> {
    let (attempt, total, recovery, also): (_, _, _, &[_]) = match name {
        "http-api" => ("5s", "2m", "60s", &[]),
        "s3-metadata" => ("3s", "2m", "60s", &[("http.buffer_limit", "1MiB")]),
        "raster-download" => ("60s", "10m", "300s", &[]),
        "vector-ingest" => ("15s", "2m", "300s", &[]),
        "neo4j-write" => ("10s", "2m", "60s", &[]),
        _ => ("90s", "10m", "60s", MODEL),
    };
    let common = [
        ("timeout.attempt", attempt),
        ("timeout.total", total),
        ("breaker.recovery_timeout", recovery),
    ];
    [&common, also].concat()
}
