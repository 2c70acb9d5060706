//! The formats that release 0.3.0 added: a key's terms, exact results, a message's trail, shares of a
//! quota, and its journal.

use std::io;
use std::time::Duration;

use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::governance::CedarRules;
use tower_ballast::http::{Body, Http};
use tower_ballast::{Context, GovernanceLayer, Policies, ServicePolicy};
use tower_ballast_replay::Outcome;
use tower_ballast_store::outbox::Outbox;
use tower_ballast_store::{ConsentStore, Database, KeyStore};

use crate::{Fixture, runs::open};

crate::on_both!(
    for ["0.3.0"]:
    a_result_keeps_its_caller_and_the_consent_and_gate_that_it_needs,
    a_result_that_json_would_change_is_exact,
    a_message_keeps_the_host_that_it_may_have_reached,
    a_live_share_of_a_quota_is_left_to_its_holder,
    a_paused_run_goes_on_with_its_program_and_its_empty_folder,
);

fn surveys(database: &Database) -> ServicePolicy {
    let policy = "idempotency.scope = 'none'\nlimit = { max_rate = 100, shared = true }";
    let policies = Policies::parse("surveys", policy).unwrap();
    let policies = policies.with_store(KeyStore::new(database));
    policies.service("surveys").unwrap()
}

async fn a_result_keeps_its_caller_and_the_consent_and_gate_that_it_needs(fixture: Fixture) {
    let fixture = fixture.aged(Duration::ZERO).await;
    let database = fixture.open().await;
    // A process of its own would have only these records and this gate under that name.
    let purpose = format!("study {}", fixture.location());
    let rename = format!(
        "UPDATE ballast_keys SET terms = replace(terms, '{{\"name\":\"study\"', '{{\"name\":\"{purpose}\"')"
    );
    fixture.sql(&rename).await;
    let gate = |subject| {
        let rule = format!("permit (principal == Subject::\"{subject}\", action, resource);");
        GovernanceLayer::new(Http::new()).gate(CedarRules::parse(&rule).unwrap().named(&purpose))
    };
    let _rules = gate("subject-2").require_consent(ConsentStore::new(&database), &purpose);
    let repeat = async |credential| {
        let handler = service_fn(|_: Request<Body>| async {
            io::Result::Ok(Response::new(Body::from("ran again")))
        });
        let request = Request::post("/surveys")
            .header("authorization", credential)
            .header("idempotency-key", "consented")
            .body(Body::empty());
        let call = surveys(&database)
            .http_server()
            .layer(handler)
            .oneshot(request.unwrap());
        Context::current()
            .with_subject("subject-2")
            .scope(call)
            .await
            .unwrap()
    };
    let replayed = repeat("Bearer first").await.into_body();
    assert_eq!(replayed.bytes(100).await.unwrap(), "answers");
    assert_eq!(repeat("Bearer second").await.status(), 422);
    let stricter = gate("somebody-else");
    assert_eq!(repeat("Bearer first").await.status(), 403);
    drop(stricter);
    assert_eq!(repeat("Bearer first").await.status(), 200);
    fixture
        .sql("UPDATE ballast_consent SET expires_at = 1")
        .await;
    assert_eq!(repeat("Bearer first").await.status(), 403);
}

async fn a_result_that_json_would_change_is_exact(fixture: Fixture) {
    let fixture = fixture.aged(Duration::ZERO).await;
    let (surveys, again) = (surveys(&fixture.open().await), || async {
        io::Result::Ok(0.0_f64)
    });
    assert!(
        surveys
            .call()
            .run_once("exact", again)
            .await
            .unwrap()
            .is_nan()
    );
}

async fn a_message_keeps_the_host_that_it_may_have_reached(fixture: Fixture) {
    let outbox = Outbox::new(&fixture.open().await);
    let dead = outbox.list_dead(Some("hooks"), 1).await.unwrap();
    assert_eq!(dead[0].sent_to.as_deref(), Some("first"));
}

/// Processes of two releases share a quota only if they give it the same name.
async fn a_live_share_of_a_quota_is_left_to_its_holder(fixture: Fixture) {
    let holders = "SELECT holder FROM ballast_shares WHERE quota IN
                   (SELECT quota FROM ballast_shares GROUP BY quota HAVING count(*) = 2)";
    fixture
        .sql("UPDATE ballast_shares SET expires_at = 9000000000000000")
        .await;
    assert!(fixture.sql(holders).await.is_empty());
    let surveys = surveys(&fixture.open().await);
    let call = surveys.call().run(|| async { io::Result::Ok(()) });
    let joined = async {
        while fixture.sql(holders).await.is_empty() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let joined = tokio::time::timeout(Duration::from_secs(60), joined);
    tokio::join!(call, joined).1.unwrap();
}

async fn a_paused_run_goes_on_with_its_program_and_its_empty_folder(fixture: Fixture) {
    let fixture = fixture.aged(Duration::ZERO).await;
    let (runner, ids) = open(&fixture).await;
    let run = runner.resume(&ids[14]).await.unwrap();
    assert_eq!(run.outcome(), Outcome::Complete);
    let output = format!("state.jobs/runs/{}/outputs/use/o", ids[14]);
    assert_eq!(fixture.read(&output), "built\n");
}
