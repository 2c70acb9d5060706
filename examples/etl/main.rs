//! Pulls records from a rate-limited API, archives each in S3, has a model name its topic, and
//! writes it to Neo4j. Kill it and run it again: every record ends up there once.
//!
//! `cargo run --example etl`. See `docs/guides/etl.md` for the variables that it needs.

mod pipeline;

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use tower_ballast::{BoxError, ErrorKind, Policies, ServicePolicy};
use tower_ballast_store::{Database, KeyStore};

use pipeline::{Pipeline, Record};

const PARALLEL_RECORDS: usize = 3;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let state = std::env::var("BALLAST_STORE").unwrap_or(".ballast/state.db".into());
    let keys = KeyStore::new(&Database::open(&state).await?);
    let policies = Policies::load("examples/etl/config")?.with_store(keys);
    let records = policies.service("records")?;
    let pipeline = Arc::new(Pipeline::connect(&policies).await?);

    for number in 1.. {
        let page = pipeline.page(number).await?;
        if page.is_empty() {
            break;
        }
        let loads = stream::iter(page).map(|record| load_once(&records, &pipeline, record));
        loads
            .buffer_unordered(PARALLEL_RECORDS)
            .try_collect::<()>()
            .await?;
    }
    policies.shutdown().await;
    Ok(())
}

/// The key skips a record that an earlier run finished. One that it left halfway is run again from
/// the start, which is why each of its writes must be safe to repeat.
async fn load_once(
    records: &ServicePolicy,
    pipeline: &Arc<Pipeline>,
    record: Record,
) -> Result<(), BoxError> {
    loop {
        let (pipeline, owned) = (pipeline.clone(), record.clone());
        let call = records.call().input(&record.text);
        let load = move || pipeline.clone().load(owned.clone());
        match call.run_once(format!("record-{}", record.id), load).await {
            Ok(topic) => {
                println!("record {}: {topic:?}", record.id);
                return Ok(());
            }
            // Another run holds the key. If it was killed, its lease will run out.
            Err(error) if error.kind() == ErrorKind::KeyInFlight => {
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            }
            Err(error) => return Err(error.into()),
        }
    }
}
