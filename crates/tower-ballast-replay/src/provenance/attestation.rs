//! An in-toto statement with SLSA provenance. It is not signed.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::PRODUCER;
use crate::record::{Event, Record};

/// Its name in a published bundle, which no step can have.
pub(crate) const FILE: &str = ".provenance.intoto.json";

/// The same finished steps always give the same statement, so a resumed publish repeats itself exactly.
pub(crate) fn statement(record: &Record) -> Value {
    let plan = &record.plan;
    let described =
        |name: &str, sha256: &str| json!({ "name": name, "digest": { "sha256": sha256 } });
    let inputs = plan.inputs.iter().map(|(name, frozen)| {
        let input = &plan.job.inputs[name];
        let mut descriptor = described(&format!("in/{name}"), &frozen.digest());
        descriptor["annotations"] = json!({ "source": input.source.to_string(), "model": input.model, "stac": frozen.stac });
        descriptor
    });
    let code = plan
        .code
        .iter()
        .map(|(path, frozen)| described(path, &frozen.digest()));
    let finished = record
        .entries
        .iter()
        .rfind(|entry| matches!(entry.event, Event::StepFinished { .. }));
    json!({
        "_type": "https://in-toto.io/Statement/v1",
        "subject": record.all_outputs().iter().map(|(name, blob)| described(name, &blob.sha256)).collect::<Value>(),
        "predicateType": "https://slsa.dev/provenance/v1",
        "predicate": {
            "buildDefinition": {
                "buildType": "pkg:cargo/tower-ballast-replay#job/v1",
                "externalParameters": {
                    "job": described(&plan.job.name, &hex::encode(Sha256::digest(&plan.job.text))),
                    "replayOf": record.replay.as_ref().map(|replay| &replay.original),
                },
                // The statement is published, so it names the variables without their values.
                "internalParameters": { "platform": plan.platform, "env": plan.env.keys().collect::<Vec<_>>() },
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
