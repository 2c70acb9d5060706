use std::io::{BufRead, BufReader};
use std::process::Stdio;

use ballast_tests::Fault::{CutBody, LoseReply, Reset, Stall};
use ballast_tests::{FaultProxy, Llama, Minio, Neo4j, Nginx, example, repo_root};
use serde_json::{Value, json};

use crate::neo4j::COMMIT;
use crate::{output_of, stored};

const RECORDS: usize = 24;

/// An API with two records to a page, which allows one request a second.
fn source(records: &[Value]) -> Nginx {
    let nginx = Nginx::start_with(
        "limit_req_zone $server_port zone=all:1m rate=1r/s;",
        "limit_req zone=all; limit_req_status 429; add_header Retry-After 1 always;",
    );
    let pages = nginx.dir().join("www/pages");
    std::fs::create_dir(&pages).unwrap();
    for (page, number) in records.chunks(2).chain([&[][..]]).zip(1..) {
        std::fs::write(pages.join(number.to_string()), json!(page).to_string()).unwrap();
    }
    nginx
}

#[test]
#[ignore = "needs nginx, MinIO, llama.cpp and Neo4j"]
fn under_faults_and_a_kill_every_record_arrives_exactly_once() {
    let record = |id| json!({ "id": id, "text": format!("River gauge {id} rose after the rain.") });
    let records: Vec<Value> = (1..=RECORDS).map(record).collect();
    let mut etl = example("etl");
    let (api, minio, llama, neo4j) = (
        source(&records),
        Minio::start(),
        Llama::start(),
        Neo4j::start(),
    );
    minio.enable_versioning();

    // Drawn for each request, since a pooled connection would otherwise be lucky once and for all.
    let proxies = [api.addr(), minio.addr(), llama.addr(), neo4j.addr()].map(FaultProxy::start);
    let [to_api, to_s3, to_model, to_graph] = &proxies;
    to_api.share_of_requests(0.2, 1, b"GET /", &[Reset, Stall, LoseReply, CutBody(1)]);
    to_s3.share_of_requests(0.2, 2, b"PUT /", &[Reset, Stall, LoseReply, LoseReply]);
    to_model.share_of_requests(0.2, 3, b"POST /", &[Reset, LoseReply, CutBody(20)]);
    to_graph.share_of_requests(0.2, 4, COMMIT, &[Reset, LoseReply, LoseReply]);

    let state = tempfile::tempdir().unwrap();
    etl.current_dir(repo_root())
        .envs(minio.env())
        .env("AWS_ENDPOINT_URL", to_s3.http_url())
        .env("BUCKET", Minio::BUCKET)
        .env("SOURCE_URL", to_api.http_url())
        .env("MODEL_URL", to_model.http_url())
        .env("NEO4J_URI", to_graph.addr().to_string())
        .env("BALLAST_STORE", state.path().join("state.db"))
        .stdout(Stdio::piped());

    // One past half, so that the other record of its page is in flight.
    let mut first = etl.spawn().unwrap();
    let mut lines = BufReader::new(first.stdout.take().unwrap()).lines();
    let finished = lines.by_ref().take(RECORDS / 2 + 1).count();
    first.kill().unwrap();
    first.wait().unwrap();
    assert_eq!(finished, RECORDS / 2 + 1);
    assert!(minio.keys().len() < RECORDS);

    let asked_about_the_first = || to_model.count_sent(b"gauge 1 rose");
    let asked = asked_about_the_first();
    assert_eq!(output_of(&mut etl).lines().count(), RECORDS);
    assert!(
        asked > 0 && asked_about_the_first() == asked,
        "finished work was done again"
    );

    let rows =
        neo4j.cypher("MATCH (r:Record) WHERE r.topic <> '' RETURN r {.id, .text} ORDER BY r.id");
    assert_eq!(rows, json!(records.chunks(1).collect::<Vec<_>>()));
    assert_eq!(
        neo4j.cypher("MATCH (n) RETURN count(n)"),
        json!([[RECORDS]])
    );
    assert_eq!(minio.versions().len(), RECORDS);
    for record in &records {
        let archived = stored(&minio, &format!("records/{}.json", record["id"]));
        assert_eq!(serde_json::from_slice::<Value>(&archived).unwrap(), *record);
    }

    for proxy in &proxies {
        let (struck, connections) = (proxy.struck(), proxy.connections());
        println!("{} of {connections} connections: {struck:?}", struck.len());
        assert!(struck.contains(&LoseReply));
        // A connection has at most one fault, since that ends it.
        assert!(
            struck.len() * 5 >= connections,
            "under 20% of connections were broken"
        );
    }
    assert!(
        api.requests()
            .iter()
            .any(|request| request.ends_with(" 429"))
    );
}
