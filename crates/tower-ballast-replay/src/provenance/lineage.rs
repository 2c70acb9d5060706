//! OpenLineage events, as a function of the journal.
//!
//! A run has one START and one terminal event. A step appears once it has finished, as a child run
//! with the times of the attempt that succeeded, so failed attempts leave no lineage. What happens
//! after the end is a child run too, since a server reads any later event as the run going on.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
};

use jiff::Timestamp;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::PRODUCER;
use crate::{
    error::{At, Result},
    job::Source,
    record::{Entry, Event, Finish, Record, State},
};

pub(crate) const FILE: &str = "lineage.jsonl";
const SPEC: &str = "https://openlineage.io/spec";

/// Every event of a run so far.
pub(crate) fn all(record: &Record) -> impl Iterator<Item = Value> {
    let mut replayed = Record::new(&record.id, record.entries[0].clone()).ok();
    record.entries[1..].iter().flat_map(move |entry| {
        let Some(replayed) = &mut replayed else {
            return Vec::new();
        };
        replayed.apply(entry.clone());
        latest(replayed)
    })
}

/// The events that the record's last entry gives rise to.
pub(crate) fn latest(record: &Record) -> Vec<Value> {
    let Some((entry, earlier)) = record.entries.split_last() else {
        return Vec::new();
    };
    let has_ended = record.end.is_some_and(|end| end < earlier.len());
    let sequel = |what| match entry.format {
        // As it was written then.
        1 => vec![run_event(record, "OTHER", entry.at)],
        _ => sequel_events(record, what, entry.at),
    };
    let is_start = |entry: &Entry| matches!(entry.event, Event::Started { .. });
    let kind = match &entry.event {
        Event::StepFinished { step, how, .. } => return step_events(record, step, *how, entry.at),
        Event::RolledBack(_) => return sequel("rollback"),
        Event::Moved(State::Complete) if has_ended && record.replay.is_some() => {
            return sequel("exception");
        }
        Event::Moved(State::Complete) if record.reopened => return sequel("resume"),
        Event::Moved(State::Complete) if has_ended => return sequel("overwrite"),
        _ if has_ended => return Vec::new(),
        Event::Started { .. } if !earlier.iter().any(is_start) => "START",
        Event::Moved(State::Fail) => "FAIL",
        Event::Moved(State::Complete) => "COMPLETE",
        Event::Moved(State::Superseded) => "ABORT",
        Event::Moved(State::Unknown) => "OTHER",
        _ => return Vec::new(),
    };
    vec![run_event(record, kind, entry.at)]
}

/// A child run of the job `JOB:WHAT`, which says how the run stands afterwards.
fn sequel_events(record: &Record, what: &str, at: Timestamp) -> Vec<Value> {
    let facets = json!({ "parent": parent(record), "ballast_run": run_facet(record) });
    let id = child_run_id(&record.id, &format!(":{what}"));
    let job = format!("{}:{what}", record.plan.job.name);
    let start = event(record, "START", at, (&id, &job), facets);
    let mut complete = start.clone();
    complete["eventType"] = "COMPLETE".into();
    if record.state == State::Complete {
        complete["outputs"] = all_outputs(record);
    }
    vec![start, complete]
}

/// A replay is related to its original here. As its `parent`, the job would be a child of itself.
fn run_facet(record: &Record) -> Value {
    let replay = record.replay.as_ref();
    let body = json!({
        "state": record.state,
        "params": record.plan.job.params,
        "replayOf": replay.map(|replay| &replay.original),
        "replayReason": replay.map(|replay| &replay.reason),
        "deltaOk": record.delta_ok(),
        "published": record.publication.as_ref().map(|publication| &publication.location),
        "energy": record.energy,
    });
    own_facet("BallastRunFacet", body)
}

fn all_outputs(record: &Record) -> Value {
    let steps = record.plan.job.order.iter();
    steps.flat_map(|step| outputs(record, step)).collect()
}

fn run_event(record: &Record, kind: &str, at: Timestamp) -> Value {
    let job = &record.plan.job;
    let mut facets = json!({ "ballast_run": run_facet(record) });
    if let Some(cause) = &record.cause {
        let body = json!({ "message": cause.to_string(), "programmingLanguage": "rust" });
        facets["errorMessage"] = facet("ErrorMessageRunFacet", "1-0-1", body);
    }
    let dag: serde_json::Map<_, _> = job
        .steps
        .iter()
        .map(|(name, step)| (name.clone(), json!(step.after)))
        .collect();
    let mut event = event(record, kind, at, (&record.id, &job.name), facets);
    event["job"]["facets"] =
        json!({ "ballast_dag": own_facet("BallastDagJobFacet", json!({ "after": dag })) });
    event["inputs"] = job.inputs.keys().map(|name| input(record, name)).collect();
    if record.state == State::Complete {
        event["outputs"] = all_outputs(record);
    }
    event
}

fn step_events(record: &Record, name: &str, how: Finish, at: Timestamp) -> Vec<Value> {
    let step = &record.plan.job.steps[name];
    let own = own_facet(
        "BallastStepRunFacet",
        json!({ "how": how, "effect": step.effect, "reusedFrom": record.step(name).made_by }),
    );
    let facets = json!({ "parent": parent(record), "ballast_step": own });
    let (id, job) = (
        child_run_id(&record.id, name),
        format!("{}.{name}", record.plan.job.name),
    );
    let mut start = event(
        record,
        "START",
        record.step(name).started.unwrap_or(at),
        (&id, &job),
        facets,
    );
    let from_steps = step
        .after
        .iter()
        .flat_map(|earlier| outputs(record, earlier));
    start["inputs"] = step
        .inputs
        .iter()
        .map(|name| input(record, name))
        .chain(from_steps)
        .collect();
    let mut complete = start.clone();
    complete["eventType"] = "COMPLETE".into();
    complete["eventTime"] = json!(at);
    complete["outputs"] = outputs(record, name).collect();
    vec![start, complete]
}

fn child_run_id(run_id: &str, child: &str) -> String {
    let digest = Sha256::digest(format!("{run_id}/{child}"));
    uuid::Builder::from_custom_bytes(std::array::from_fn(|index| digest[index]))
        .into_uuid()
        .to_string()
}

fn event(
    record: &Record,
    kind: &str,
    at: Timestamp,
    (run_id, job): (&str, &str),
    facets: Value,
) -> Value {
    json!({
        "eventType": kind,
        "eventTime": at,
        "producer": PRODUCER,
        "schemaURL": format!("{SPEC}/2-0-2/OpenLineage.json#/$defs/RunEvent"),
        "run": { "runId": run_id, "facets": facets },
        "job": { "namespace": record.namespace, "name": job },
    })
}

fn parent(record: &Record) -> Value {
    let job = json!({ "namespace": record.namespace, "name": record.plan.job.name });
    facet(
        "ParentRunFacet",
        "1-2-0",
        json!({ "run": { "runId": record.id }, "job": job }),
    )
}

fn input(record: &Record, name: &str) -> Value {
    let job = &record.plan.job;
    let (namespace, dataset_name) = match &job.inputs[name].source {
        Source::Path(path) => ("file".into(), job.folder.join(path).display().to_string()),
        Source::File(path) => ("file".into(), path.display().to_string()),
        Source::S3 { bucket, key, .. } => (format!("s3://{bucket}"), key.clone()),
        Source::Lakefs {
            repository,
            commit,
            path,
        } => (format!("lakefs://{repository}"), format!("{commit}/{path}")),
        web @ Source::Http(_) => ("web".into(), web.to_string()),
    };
    dataset(
        &namespace,
        &dataset_name,
        &record.plan.inputs[name].digest(),
    )
}

/// A replay's datasets have a namespace of their own, so they never become versions of the original's.
fn outputs<'a>(record: &'a Record, step: &'a str) -> impl Iterator<Item = Value> + 'a {
    let job = &record.plan.job;
    let namespace = format!(
        "{}://{}",
        if record.replay.is_some() {
            "ballast-replay"
        } else {
            "ballast"
        },
        job.name
    );
    let files = record.outputs(step);
    files.into_iter().flat_map(move |files| {
        let namespace = namespace.clone();
        job.steps[step].outputs.iter().map(move |output| {
            let version = files
                .get(output)
                .map(|blob| blob.sha256.clone())
                .unwrap_or_else(|| {
                    let folder = format!("{output}/");
                    crate::blobs::digest_of(
                        &files
                            .iter()
                            .filter(|(name, _)| name.starts_with(&folder))
                            .map(|(name, blob)| (name, blob.timeless()))
                            .collect::<Vec<_>>(),
                    )
                });
            dataset(&namespace, &format!("{step}/{output}"), &version)
        })
    })
}

fn dataset(namespace: &str, name: &str, sha256: &str) -> Value {
    let version = facet(
        "DatasetVersionDatasetFacet",
        "1-0-1",
        json!({ "datasetVersion": format!("sha256:{sha256}") }),
    );
    json!({ "namespace": namespace, "name": name, "facets": { "version": version } })
}

fn facet(name: &str, version: &str, body: Value) -> Value {
    with_schema(
        format!("{SPEC}/facets/{version}/{name}.json#/$defs/{name}"),
        body,
    )
}

fn own_facet(name: &str, body: Value) -> Value {
    with_schema(format!("{PRODUCER}#schemas/{name}.json"), body)
}

fn with_schema(url: String, mut body: Value) -> Value {
    body["_producer"] = PRODUCER.into();
    body["_schemaURL"] = url.into();
    body
}

/// The events in a run's file. A line that is not one is `null`.
pub(crate) fn written(path: &Path) -> impl Iterator<Item = Value> + use<> {
    let lines = fs::File::open(path)
        .into_iter()
        .flat_map(|file| BufReader::new(file).split(b'\n'));
    lines
        .map_while(Result::ok)
        .map(|line| serde_json::from_slice(&line).unwrap_or_default())
}

/// Whether the file has the run's events, and no others. One pair is in memory at a time.
pub(crate) fn is_complete(record: &Record, path: &Path) -> bool {
    let mut found = written(path);
    all(record).all(|wanted| found.next().is_some_and(|found| agree((&found, &wanted))))
        && found.next().is_none()
}

/// Whether two events say the same. Another release may have written one, with other facets.
fn agree((one, other): (&Value, &Value)) -> bool {
    one["eventType"] == other["eventType"]
        && one["run"]["runId"] == other["run"]["runId"]
        && datasets(one) == datasets(other)
}

/// Mends a file that a crash cut short, or left ahead of the journal.
pub(crate) fn repair(record: &Record, path: &Path) -> Result<()> {
    let (mut found, wanted) = (Vec::from_iter(written(path)), Vec::from_iter(all(record)));
    found.pop_if(|torn| torn.is_null());
    let ends_its_line = || fs::read(path).is_ok_and(|bytes| bytes.ends_with(b"\n"));
    let is_torn = path.metadata().is_ok_and(|file| file.len() > 0) && !ends_its_line();
    if (found.len() != wanted.len() || is_torn) && found.iter().zip(&wanted).all(agree) {
        found.truncate(wanted.len());
        let events = found.iter().chain(&wanted[found.len()..]);
        let text: String = events.map(|event| format!("{event}\n")).collect();
        fs::write(path, text).at(path)?;
    }
    Ok(())
}

/// The name and version of each dataset that an event reads or writes.
pub(crate) fn datasets(event: &Value) -> Value {
    let listed = ["inputs", "outputs"]
        .into_iter()
        .flat_map(|side| event[side].as_array().into_iter().flatten());
    listed
        .map(|dataset| {
            json!([
                dataset["name"],
                dataset["facets"]["version"]["datasetVersion"]
            ])
        })
        .collect()
}
