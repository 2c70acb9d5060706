//! An in-toto statement with SLSA provenance. It is not signed.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::PRODUCER;
use crate::{
    inputs::Frozen,
    record::{Event, Record},
};

/// The name of its copy in the run's folder.
pub(crate) const OWN_FILE: &str = "provenance.intoto.json";

/// A folder's digest is in-toto's `dirHash`: the SHA-256 of its `sha256sum` listing, in order of name.
fn frozen(name: &str, frozen: &Frozen) -> Value {
    if let Some(file) = frozen.files.get("") {
        return described(name, &file.blob.sha256);
    }
    let lines = frozen
        .under("")
        .map(|(name, blob)| format!("{}  {name}\n", blob.sha256));
    let digest = hex::encode(Sha256::digest(lines.collect::<String>()));
    json!({ "name": name, "digest": { "dirHash": digest } })
}

fn described(name: &str, sha256: &str) -> Value {
    json!({ "name": name, "digest": { "sha256": sha256 } })
}

pub(crate) fn statement(record: &Record) -> Value {
    let plan = &record.plan;
    let inputs = plan.inputs.iter().map(|(name, files)| {
        let input = &plan.job.inputs[name];
        let mut descriptor = frozen(&format!("in/{name}"), files);
        descriptor["annotations"] =
            json!({ "source": input.source.to_string(), "model": input.model, "stac": files.stac });
        descriptor
    });
    let code = plan.code.iter().map(|(path, files)| frozen(path, files));
    let finished = record
        .entries
        .iter()
        .rfind(|entry| matches!(entry.event, Event::StepFinished { .. }));
    let reused: serde_json::Map<_, _> = (plan.job.order.iter())
        .filter_map(|step| Some((step.clone(), record.step(step).made_by.clone()?.into())))
        .collect();
    json!({
        "_type": "https://in-toto.io/Statement/v1",
        "subject": record.all_outputs().iter().map(|(name, blob)| described(name, &blob.sha256)).collect::<Value>(),
        "predicateType": "https://slsa.dev/provenance/v1",
        "predicate": {
            "buildDefinition": {
                "buildType": "pkg:cargo/tower-ballast-replay#job/v1",
                "externalParameters": {
                    "job": described(&plan.job.name, &hex::encode(Sha256::digest(&plan.job.text))),
                    "params": plan.job.params,
                    "replayOf": record.replay.as_ref().map(|replay| &replay.original),
                },
                // The statement is published, so it names the variables without their values.
                "internalParameters": { "platform": plan.platform, "env": plan.env.keys().collect::<Vec<_>>(), "reusedFrom": reused },
                "resolvedDependencies": inputs.chain(code).collect::<Value>(),
            },
            "runDetails": {
                "builder": { "id": PRODUCER },
                "metadata": {
                    "invocationId": record.id,
                    "startedOn": record.entries[0].at,
                    "finishedOn": finished.map(|entry| entry.at),
                },
            },
        },
    })
}
