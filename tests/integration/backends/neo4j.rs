//! One test, since the server is slow to start. Each of its steps is named after a promise.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use ballast_tests::{Fault, FaultProxy, Neo4j, example};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use metrics_exporter_prometheus::PrometheusBuilder;
use neo4rs::{Graph, Query, query};
use serde_json::json;
use tokio::sync::Barrier;
use tower::{Layer, ServiceExt};
use tower_ballast::stack::Call;
use tower_ballast::{Effect, Error, EventKind, Policies, Report, Stop};
use tower_ballast_clients::transaction::neo4j;

use crate::{output_of, patient, policy};

/// Bolt's COMMIT message, after its length.
pub(crate) const COMMIT: &[u8] = &[0x00, 0x02, 0xb0, 0x12];

fn add(name: &str) -> Query {
    query("MERGE (c:Counter {name: $name}) SET c.n = coalesce(c.n, 0) + 1").param("name", name)
}

async fn add_one(call: Call<()>, graph: &Graph, name: &str) -> Result<(), Error> {
    neo4j(
        call,
        graph,
        |mut txn| async move { txn.run(add(name)).await },
    )
    .await
}

fn count(server: &Neo4j, name: &str) -> u64 {
    let rows = server.cypher(&format!(
        "MATCH (c:Counter {{name: '{name}'}}) RETURN sum(c.n)"
    ));
    rows[0][0].as_u64().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Neo4j"]
async fn transactions_follow_the_official_drivers_rules() {
    let server = Neo4j::start();
    let proxy = FaultProxy::start(server.addr());
    let graph = Graph::new(proxy.addr().to_string(), "neo4j", "unused").unwrap();

    a_deadlock_is_retried(&server, &graph).await;
    a_terminated_transaction_is_not_retried(&server, &graph).await;
    a_lost_commit_reply_is_unknown(&server, &proxy, &graph).await;
    a_connection_lost_before_the_commit_is_retried(&server, &proxy, &graph).await;
    a_failed_closure_releases_its_locks(&server, &graph).await;
    the_query_apis_error_bodies_are_classified(&server).await;
    an_error_after_many_rows_is_counted(&server).await;
    the_example_links_two_stations(&server);
    a_transaction_cut_by_a_restart_is_applied_once(server, &graph).await;
}

async fn a_deadlock_is_retried(server: &Neo4j, graph: &Graph) {
    server.cypher("CREATE (:Counter {name: 'a'}), (:Counter {name: 'b'})");
    let policies = Policies::parse("graph", "timeout.attempt = '1m'").unwrap();
    let mut events = policies.subscribe();
    let shared = Arc::new((
        policies.service("graph").unwrap(),
        graph.clone(),
        Barrier::new(2),
        AtomicU32::new(0),
    ));
    let both = [("a", "b"), ("b", "a")].map(|(first, second)| {
        let shared = shared.clone();
        tokio::spawn(async move {
            let (policy, graph, both_locked, runs) = &*shared;
            neo4j(policy.call(), graph, |mut txn| async move {
                txn.run(add(first)).await?;
                if runs.fetch_add(1, SeqCst) < 2 {
                    both_locked.wait().await;
                }
                txn.run(add(second)).await
            })
            .await
        })
    });
    for transaction in both {
        transaction.await.unwrap().unwrap();
    }
    assert_eq!((count(server, "a"), count(server, "b")), (2, 2));
    let retried = std::iter::from_fn(|| events.try_recv()).find_map(|event| match event.kind() {
        EventKind::Retrying { failure, .. } => Some(failure.code().to_owned()),
        _ => None,
    });
    assert_eq!(
        retried.unwrap(),
        "Neo.TransientError.Transaction.DeadlockDetected"
    );
}

async fn a_terminated_transaction_is_not_retried(server: &Neo4j, graph: &Graph) {
    let work = neo4j(policy(&[]).call(), graph, |mut txn| async move {
        txn.run(add("terminated")).await?;
        let held = server.cypher("SHOW TRANSACTIONS YIELD transactionId, activeLockCount WHERE activeLockCount > 0 RETURN transactionId");
        server.cypher(&format!("TERMINATE TRANSACTION {}", held[0][0]));
        txn.run(add("terminated")).await
    });
    let error = work.await.unwrap_err();
    assert!(
        error.failure().code().ends_with(".Transaction.Terminated"),
        "{error:#}"
    );
    assert_eq!(
        (error.attempts(), error.stop(), error.effect()),
        (1, Some(Stop::Permanent), Effect::NotApplied)
    );
    assert_eq!(count(server, "terminated"), 0);
}

async fn a_lost_commit_reply_is_unknown(server: &Neo4j, proxy: &FaultProxy, graph: &Graph) {
    proxy.once(COMMIT, Fault::LoseReply);
    let error = add_one(policy(&[]).call(), graph, "lost")
        .await
        .unwrap_err();
    assert!(error.is_outcome_unknown(), "{error:#}");
    assert_eq!((error.attempts(), count(server, "lost")), (1, 1));
}

async fn a_connection_lost_before_the_commit_is_retried(
    server: &Neo4j,
    proxy: &FaultProxy,
    graph: &Graph,
) {
    proxy.once(b"early", Fault::LoseReply);
    add_one(policy(&[]).call(), graph, "early").await.unwrap();
    assert_eq!((proxy.count_sent(b"early"), count(server, "early")), (2, 1));
}

async fn a_failed_closure_releases_its_locks(server: &Neo4j, graph: &Graph) {
    let work = neo4j::<(), anyhow::Error, _>(policy(&[]).call(), graph, |mut txn| async move {
        txn.run(add("a")).await?;
        anyhow::bail!("changed my mind")
    });
    assert_eq!(work.await.unwrap_err().effect(), Effect::NotApplied);
    // This needs the same lock, and does not go through the pool.
    let rows = server.cypher("MATCH (c:Counter {name: 'a'}) SET c.n = c.n + 10 RETURN c.n");
    assert_eq!(rows, json!([[12]]));
}

async fn the_query_apis_error_bodies_are_classified(server: &Neo4j) {
    let client = policy(&[])
        .http_client()
        .layer(Client::builder(TokioExecutor::new()).build_http());
    for (statement, status, code) in [
        ("RETURN 1", 202, None),
        ("MATC x", 400, Some("Neo.ClientError.Statement.SyntaxError")),
        // This fails once rows, and so a successful status, have been sent.
        (
            "UNWIND range(5000, 0, -1) AS n RETURN 1 / n",
            202,
            Some("Neo.ClientError.Other"),
        ),
    ] {
        let request =
            http::Request::post(server.query_url()).header("content-type", "application/json");
        let request = request
            .body(json!({ "statement": statement }).to_string())
            .unwrap();
        let response = client.clone().oneshot(request).await.unwrap();
        let found = response
            .extensions()
            .get::<Report>()
            .map(|report| report.failure().code());
        assert_eq!(
            (response.status().as_u16(), found),
            (status, code),
            "{statement}"
        );
    }
}

async fn an_error_after_many_rows_is_counted(server: &Neo4j) {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let client = policy(&[])
        .http_client()
        .layer(Client::builder(TokioExecutor::new()).build_http());
    let query_url = server.query_url();
    let older_url = format!("http://{}/db/neo4j/tx/commit", server.http_addr());
    // Only a range that ends at 0 fails.
    for last in [0, 1] {
        let statement = format!("UNWIND range(100000, {last}, -1) AS n RETURN 1 / n");
        let query = json!({ "statement": statement });
        let older = json!({ "statements": [query] });
        for (url, body, accept) in [
            (&query_url, &query, "application/json"),
            (&older_url, &older, "application/json"),
            (&older_url, &older, "application/vnd.neo4j.jolt-v2"),
        ] {
            let request = http::Request::post(url)
                .header("content-type", "application/json")
                .header("accept", accept)
                .body(body.to_string());
            let response = client.clone().oneshot(request.unwrap()).await.unwrap();
            let rows = response.into_body().bytes(8 << 20).await.unwrap();
            assert!(rows.len() > 256 << 10, "{url}");
        }
    }
    let metrics = recorder.handle().render();
    let failures = r#"code="Neo.ClientError.Other",category="client"} 3"#;
    assert!(metrics.contains(failures), "{metrics}");
}

fn the_example_links_two_stations(server: &Neo4j) {
    output_of(example("neo4j").env("NEO4J_URI", server.addr().to_string()));
    assert_eq!(
        server.cypher("MATCH (:Station)-[r:UPSTREAM_OF]->(:Station) RETURN count(r)"),
        json!([[1]])
    );
}

async fn a_transaction_cut_by_a_restart_is_applied_once(server: Neo4j, graph: &Graph) {
    let (server, runs) = (&RefCell::new(server), &AtomicU32::new(0));
    let work = neo4j(patient().call(), graph, |mut txn| async move {
        txn.run(add("restart")).await?;
        if runs.fetch_add(1, SeqCst) == 0 {
            server.borrow_mut().launch();
        }
        txn.run(add("restart")).await
    });
    work.await.unwrap();
    let mut server = server.borrow_mut();
    server.wait_ready();
    assert_eq!((runs.load(SeqCst), count(&server, "restart")), (2, 2));
}
