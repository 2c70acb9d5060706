//! OpenLineage's schemas, and the example items of STAC.

use ballast_tests::repo_root;
use jsonschema::Registry;
use serde_json::{Value, json};
use tower_ballast_replay::{Job, Report};

use crate::{reference, site::Site};

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

/// Validates against the schema that a document names for itself, with formats checked.
fn validate(document: &Value, url: &Value) -> Result<(), String> {
    let files = [
        "OpenLineage",
        "facets/ParentRunFacet",
        "facets/ErrorMessageRunFacet",
        "facets/DatasetVersionDatasetFacet",
    ];
    let registry = files.iter().fold(Registry::new(), |registry, file| {
        let schema = parse(&reference(&format!("openlineage/{file}.json")));
        registry
            .add(schema["$id"].as_str().unwrap(), schema.clone())
            .unwrap()
    });
    let registry = registry.prepare().unwrap();
    let schema = match url.as_str().unwrap().split_once("#schemas/") {
        Some((_, own)) => parse(
            &std::fs::read_to_string(
                repo_root()
                    .join("crates/tower-ballast-replay/schemas")
                    .join(own),
            )
            .unwrap(),
        ),
        None => json!({ "$ref": url }),
    };
    let validator = jsonschema::options()
        .with_registry(&registry)
        .offline()
        .should_validate_formats(true)
        .build(&schema)
        .unwrap();
    validator
        .validate(document)
        .map_err(|error| format!("{error} in {document}"))
}

fn facets(value: &Value) -> Vec<&Value> {
    match value {
        Value::Object(members) if members.contains_key("_schemaURL") => vec![value],
        Value::Object(members) => members.values().flat_map(facets).collect(),
        Value::Array(items) => items.iter().flat_map(facets).collect(),
        _ => Vec::new(),
    }
}

#[tokio::test]
#[ignore = "needs the reference data"]
async fn every_event_and_facet_fits_the_openlineage_schemas() {
    let site = Site::new(None, &[]).await;
    std::fs::write(site.folder.path().join("data"), "1").unwrap();
    let top = "inputs.x.path = 'data'\npublish.to = 'site'";
    let steady = site.run(top, "cp in/x out/o").await.unwrap();
    let unsteady = site.run(top, "echo $$ >out/o").await.unwrap();
    let failed = site.run(top, "exit 1").await.unwrap();
    let pay = "name = 'pay'\nsteps.a = { run = ['false'], effect = 'irreversible' }";
    let pay = Job::parse(pay, site.folder.path()).unwrap();
    let runs = [
        site.runner.run(&pay).await.unwrap(),
        site.replay(&steady).await,
        site.replay(&unsteady).await,
        site.roll_back(&unsteady).await,
        steady,
        failed,
    ];

    let lineage =
        |run: &Report| std::fs::read_to_string(run.folder().join("lineage.jsonl")).unwrap();
    let mut events: Vec<_> = runs
        .iter()
        .map(lineage)
        .collect::<String>()
        .lines()
        .map(parse)
        .collect();
    let mut seen = String::new();
    for event in &events {
        validate(event, &event["schemaURL"]).unwrap();
        for facet in facets(event) {
            validate(facet, &facet["_schemaURL"]).unwrap();
            seen += &format!("{} {} ", event["eventType"], facet["_schemaURL"]);
        }
    }
    for wanted in [
        "START",
        "COMPLETE",
        "FAIL",
        "OTHER",
        "ParentRun",
        "ErrorMessage",
        "DatasetVersion",
        "BallastRun",
        "BallastStep",
        "BallastDag",
    ] {
        assert!(seen.contains(wanted), "no {wanted} was checked");
    }

    events[0]["run"]["runId"] = "not a UUID".into();
    validate(&events[0], &events[0]["schemaURL"]).unwrap_err();
}

#[tokio::test]
#[ignore = "needs the reference data"]
async fn each_stac_example_is_refused_for_exactly_what_it_lacks() {
    let site = Site::new(None, &[]).await;
    let refusal = async |text: String| {
        std::fs::write(site.folder.path().join("item.json"), text).unwrap();
        site.run("inputs.x.stac = 'item.json'", "touch out/o")
            .await
            .unwrap_err()
            .to_string()
    };
    for (name, lacks_version, lacks_checksums) in [
        ("collectionless-item-1.0.0", true, 5),
        ("core-item-1.1.0", true, 6),
        ("extended-item-1.1.0", true, 6),
        ("simple-item-1.0.0", true, 2),
        ("file-item", true, 0),
        ("version-item", false, 1),
    ] {
        let refusal = refusal(reference(&format!("stac/examples/{name}.json"))).await;
        assert_eq!(
            (
                refusal.contains("no version"),
                refusal.matches("no checksum").count()
            ),
            (lacks_version, lacks_checksums),
            "{refusal}"
        );
        assert_eq!(
            refusal.split(". ").count(),
            usize::from(lacks_version) + lacks_checksums,
            "another reason in: {refusal}"
        );
    }

    // With a version, the item with BLAKE2b checksums is accepted, and its assets are looked for.
    let mut item = parse(&reference("stac/examples/file-item.json"));
    item["properties"]["version"] = "1".into();
    let refusal = refusal(item.to_string()).await;
    assert!(
        refusal.contains("asset `calibrations`") && refusal.contains("is missing"),
        "{refusal}"
    );
}
