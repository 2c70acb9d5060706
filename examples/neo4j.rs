//! Writes to Neo4j with a whole transaction as the unit of retry.
//!
//! `cargo run --example neo4j`, with `NEO4J_URI` and `NEO4J_PASSWORD` set.

use std::env;

use neo4rs::{Graph, query};
use tower_ballast::{BoxError, Policies};
use tower_ballast_clients::transaction;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let uri = env::var("NEO4J_URI").map_err(|_| "set NEO4J_URI")?;
    let graph = Graph::new(uri, "neo4j", env::var("NEO4J_PASSWORD").unwrap_or_default())?;
    let policy = Policies::load("config")?.service("graph")?;

    let linked = transaction::neo4j(
        policy.call().operation("link"),
        &graph,
        |mut txn| async move {
            txn.run(query("MERGE (:Station {id: 1}) MERGE (:Station {id: 2})"))
                .await?;
            let link =
                "MATCH (a:Station {id: 1}), (b:Station {id: 2}) CREATE (a)-[:UPSTREAM_OF]->(b)";
            txn.run(query(link)).await
        },
    );
    match linked.await {
        Ok(()) => println!("linked"),
        Err(error) if error.is_outcome_unknown() => {
            println!("look before linking again: {error:#}")
        }
        Err(error) => return Err(error.into()),
    }
    Ok(())
}
